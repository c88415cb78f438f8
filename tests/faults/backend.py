"""A backend that a test can make misbehave at the level of the socket."""

import hashlib
import json
import select
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.rig import PATIENCE

WINDOW = 4096


class Exchange(BaseHTTPRequestHandler):
    """One upstream call, with the steps that a test's `respond` is made of."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.whole({"data": [{"id": "m", "max_model_len": WINDOW}]}, 200 if self.path == "/v1/models" else 404)

    def do_POST(self):
        size = int(self.headers["content-length"])
        self.raw = self.rfile.read(size)
        if self.path != "/v1/chat/completions" or len(self.raw) < size:
            self.whole({}, 404)
            return
        self.server.prompts.append(self.raw)
        self.server.respond(self)

    def handle(self):
        with suppress(ConnectionError):  # many tests end with the gateway hanging up
            super().handle()

    def log_message(self, *_):
        pass

    def whole(self, body, status=200):
        raw = body if isinstance(body, bytes) else json.dumps(body).encode()
        self._head(status, "application/json", "content-length", len(raw))
        self.wfile.write(raw)

    def begin(self):
        self._head(200, "text/event-stream", "transfer-encoding", "chunked")

    def _head(self, status, kind, *framing):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header(*framing)
        self.end_headers()

    def write(self, raw):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(raw), raw))

    def event(self, data):
        self.write(b"data: %s\n\n" % json.dumps(data).encode())

    def say(self, text, finish_reason=None):
        self.event({"id": "c", "choices": [{"index": 0, "delta": {"content": text}, "finish_reason": finish_reason}]})

    def end(self):
        self.write(b"data: [DONE]\n\n")
        self.write(b"")

    def die(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)

    def hang(self):
        """Says nothing until the gateway hangs up."""
        if select.select([self.connection], [], [], PATIENCE)[0]:
            self.server.abandoned.set()
        self.close_connection = True

    def answer(self):
        """Each prompt gets a text of its own."""
        text = f"Answer {hashlib.sha256(self.raw).hexdigest()[:12]}."
        if json.loads(self.raw).get("stream"):
            self.begin()
            self.say(text[:7])
            self.say(text[7:], "stop")
            self.end()
            return
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        self.whole({"id": "c", "choices": [choice], "usage": {"prompt_tokens": len(self.raw) // 4}})


class Backend(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), Exchange)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.reset()

    def reset(self):
        self.respond, self.prompts, self.abandoned = Exchange.answer, [], threading.Event()

    def hold_streams(self):
        """Streams stop after "Half", until the event that this returns is set."""
        gate = threading.Event()

        def respond(exchange):
            exchange.begin()
            exchange.say("Half")
            gate.wait(PATIENCE)
            exchange.say(" and the rest.", "stop")
            exchange.end()

        self.respond = respond
        return gate

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
