"""The benchmark's backend and its peer. Usage: servers.py backend PORT WINDOW, or servers.py relay PORT UPSTREAM."""

import asyncio
import secrets
import sys

import httpx2
import msgspec
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import Response, StreamingResponse

BYTES_PER_TOKEN = 4
MOST_BYTES = 32 * 2**20  # Anthropic's limit on a request
WORD = " word"


class Asked(msgspec.Struct):
    stream: bool = False
    chunks: int = 1
    pause: float = 0


def stream(asked, opening, word, ending):
    async def frames():
        yield opening
        for _ in range(asked.chunks):
            yield word
            await asyncio.sleep(asked.pause)
        yield ending

    return StreamingResponse(frames(), media_type="text/event-stream")


def chat_chunks(head, usage):
    """A stream's opening, each of its words, and its ending. So are the next two."""

    def frame(delta, finish=None, **more):
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return b"data: %s\n\n" % msgspec.json.encode({**head, "choices": [choice], **more})

    return frame({"role": "assistant"}), frame({"content": WORD}), frame({}, "stop", usage=usage) + b"data: [DONE]\n\n"


def message_events(message):
    return (
        event("message_start", message=message)
        + event("content_block_start", index=0, content_block={"type": "text", "text": ""}),
        event("content_block_delta", index=0, delta={"type": "text_delta", "text": WORD}),
        event("content_block_stop", index=0)
        + event("message_delta", delta={"stop_reason": "end_turn"}, usage=message["usage"])
        + event("message_stop"),
    )


def response_events(response, text):
    item = {"type": "message", "id": "msg_1", "role": "assistant", "content": []}
    done = item | {"content": [{"type": "output_text", "text": text, "annotations": []}]}
    place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
    return (
        event("response.created", response=response | {"status": "in_progress", "output": []})
        + event("response.output_item.added", output_index=0, item=item),
        event("response.output_text.delta", **place, delta=WORD, logprobs=[], sequence_number=2, obfuscation="x"),
        event("response.output_item.done", output_index=0, item=done)
        + event("response.completed", response=response | {"output": [done]}),
    )


def event(type, **fields):
    return b"event: %s\ndata: %s\n\n" % (type.encode(), msgspec.json.encode({"type": type, **fields}))


def backend(window):
    """Answers at once with a tool call, or streams as many chunks as it is asked for."""
    app = FastAPI()

    def reply(value):
        return Response(msgspec.json.encode(value), media_type="application/json")

    @app.get("/v1/models")
    async def models():
        return reply({"data": [{"id": "m", "max_model_len": int(window)}]})

    @app.post("/tokenize")
    async def tokenize(request: Request):
        return reply({"count": len(await request.body()) // BYTES_PER_TOKEN})

    @app.post("/v1/chat/completions")
    async def chat(request: Request):
        body = await request.body()
        asked, head = msgspec.json.decode(body, type=Asked), {"id": secrets.token_hex(8), "created": 1, "model": "m"}
        usage = {"prompt_tokens": len(body) // BYTES_PER_TOKEN, "completion_tokens": asked.chunks}
        if asked.stream:
            return stream(asked, *chat_chunks(head, usage))
        function = {"name": "shell", "arguments": f'{{"command": "make part-{secrets.token_hex(3)}"}}'}
        call = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
        message = {"role": "assistant", "content": "I will look at the next part.", "tool_calls": [call]}
        return reply(
            {**head, "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls"}], "usage": usage}
        )

    @app.post("/v1/messages")
    async def messages(request: Request):
        body = await request.body()
        if len(body) > MOST_BYTES:
            return Response(status_code=413)
        asked = msgspec.json.decode(body, type=Asked)
        command = {"command": f"make part-{secrets.token_hex(3)}"}
        call = {"type": "tool_use", "id": f"toolu_{secrets.token_hex(12)}", "name": "shell", "input": command}
        content = [{"type": "text", "text": "I will look at the next part."}, call]
        usage = {"input_tokens": len(body) // BYTES_PER_TOKEN, "output_tokens": 1}
        head = {"id": f"msg_{secrets.token_hex(8)}", "type": "message", "role": "assistant", "model": "m"}
        if asked.stream:
            return stream(asked, *message_events({**head, "content": [], "usage": usage}))
        return reply({**head, "content": content, "stop_reason": "tool_use", "usage": usage})

    @app.post("/v1/responses")
    async def responses(request: Request):
        body = await request.body()
        asked = msgspec.json.decode(body, type=Asked)
        usage = {"input_tokens": len(body) // BYTES_PER_TOKEN, "output_tokens": 1}
        function = {"name": "shell", "arguments": f'{{"command": "make part-{secrets.token_hex(3)}"}}'}
        call = {
            "type": "function_call",
            "id": f"fc_{secrets.token_hex(8)}",
            "call_id": secrets.token_hex(12),
            **function,
        }
        head = {"id": f"resp_{secrets.token_hex(8)}", "object": "response", "model": "m", "status": "completed"}
        if asked.stream:
            return stream(asked, *response_events({**head, "usage": usage}, WORD * asked.chunks))
        return reply({**head, "output": [call], "usage": usage})

    return app


def relay(upstream):
    """The floor for this stack: the bytes go through, and nothing else is done."""
    app = FastAPI()
    client = httpx2.AsyncClient(
        base_url=upstream, timeout=600, trust_env=False, limits=httpx2.Limits(max_connections=None)
    )

    @app.api_route("/{path:path}", methods=["GET", "POST"])
    async def forward(path: str, request: Request):
        answer = await client.send(
            client.build_request(request.method, path, content=await request.body()), stream=True
        )
        kind = answer.headers["content-type"]
        if "event-stream" in kind:
            return StreamingResponse(answer.aiter_raw(), media_type=kind)
        return Response(await answer.aread(), answer.status_code, media_type=kind)

    return app


if __name__ == "__main__":
    role, port, argument = sys.argv[1:]
    app = {"backend": backend, "relay": relay}[role](argument)
    uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="warning", timeout_keep_alive=600)
