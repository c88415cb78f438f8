"""A real gateway on a real database, in front of a scripted backend, all on loopback."""

import asyncio
import json
import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import httpx2
import openai

from pinfold.api.app import create_app
from pinfold.api.server import in_thread
from pinfold.gateway.gateway import GatewayCore
from pinfold.gateway.settings import Settings
from pinfold.lab.scripted import MODEL, Received, ScriptedBackend, calling
from pinfold.store import keys
from pinfold.wire import sse
from pinfold.wire.chat.reply import Assembler
from tests.support.auditing import watched

WINDOW = 4096
PATIENCE = 60  # seconds: only a hang takes this long, however busy the machine
ADMIN_KEY = "the-admin-key-of-the-tests"
SYSTEM = {"role": "system", "content": "You look after the build farm."}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in ("shell", "mail")
]


def as_owner(request):
    """Gives a management request the admin key, unless it has a key already."""
    if request.url.path.startswith(("/api/", "/ui")):
        request.headers.setdefault("authorization", f"Bearer {ADMIN_KEY}")
    return request


def user(text):
    return {"role": "user", "content": text}


def say(text):
    return {"role": "assistant", "content": text}


def together(*messages):
    """One assistant message with the calls of several."""
    return {**messages[0], "tool_calls": [call for message in messages for call in message["tool_calls"]]}


def results(reply, output):
    return [{"role": "tool", "tool_call_id": call["id"], "content": output} for call in reply.get("tool_calls") or []]


def build_log(seed, lines=16):
    """Tool output of about 25 tokens a line, different for every seed."""
    rng = random.Random(seed)
    verbs, things = ["linked", "compiled", "packed", "checked"], ["parser", "socket", "ledger", "render", "vault"]
    return "\n".join(
        f"{rng.choice(verbs)} src/{rng.choice(things)}/unit_{rng.randrange(10**4)}.c in {rng.randrange(900)} ms"
        for _ in range(lines)
    )


def eventually(condition, seconds=PATIENCE):
    """Its first true value, for what happens in the background. Fails the test if there is none."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


@dataclass
class Exchange:
    """One request: its bytes, the client's response, and the upstream calls that it caused."""

    request: bytes
    response: httpx2.Response
    calls: list[Received]

    @property
    def turn(self):
        return self.response.headers["x-pinfold-turn"]

    @property
    def conversation(self):
        return self.response.headers["x-pinfold-conversation"]

    @property
    def error(self):
        return self.response.json()["error"]

    @property
    def seen(self):
        """The text of the last prompt."""
        assert self.calls, self.response.text
        return self.calls[-1].text

    @property
    def chunks(self):
        *events, last = sse.Decoder().feed(self.response.content)
        assert last == sse.DONE
        return [json.loads(event) for event in events]

    @property
    def message(self):
        assert self.response.status_code == 200, self.response.text
        if "event-stream" not in self.response.headers["content-type"]:
            return self.response.json()["choices"][0]["message"]
        assembler = Assembler()
        for chunk in self.chunks:
            assert "error" not in chunk, chunk
            assembler.add(chunk)
        return assembler.reply().message


def result_of(coroutine):
    """Runs a coroutine in a thread, since a browser test's own thread has an event loop already."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, coroutine).result()


@dataclass
class Rig:
    origin: str
    backend: ScriptedBackend
    gateway: GatewayCore
    http: httpx2.Client

    def chat(self, messages, *replies, headers=None, **fields):
        """Sends one request. The backend gives `replies` to its next calls, and follows its script after that."""
        self.backend.queue.clear()
        self.backend.queue.extend(replies)
        start = len(self.backend.received)
        body = json.dumps({"model": MODEL, "messages": messages, "max_tokens": 256, **fields}).encode()
        headers = {"content-type": "application/json", **(headers or {})}
        response = self.http.post("/v1/chat/completions", content=body, headers=headers)
        return Exchange(body, response, self.backend.received[start:])

    def api(self, method, path, body=None, **query):
        response = self.http.request(method, f"/api/v1{path}", json=body, params=query or None)
        assert response.is_success, response.text
        return response.json()

    def sent(self, turn, **query):
        return self.http.get(f"/api/v1/turns/{turn}/sent", params=query).content

    def sdk(self, **options):
        return openai.OpenAI(**{"base_url": f"{self.origin}/v1", "api_key": "none", "max_retries": 0, **options})

    def read(self, job):
        return result_of(self.gateway.database.read(job))

    def write(self, job):
        return result_of(self.gateway.database.write(job))

    def key(self, tenant="default", role="admin", user=None):
        """From then on, `http` sends only the keys that the test gives it."""
        self.http.auth = None
        return self.write(lambda connection: keys.create(connection, tenant, role, user))[1]

    def agent(self, **options):
        return Agent(self, **options)


class Agent:
    """A stateless client that resends its whole history. Other keywords become `X-Pinfold-*` headers."""

    def __init__(self, rig, *, named=True, tools=TOOLS, **headers):
        self.rig, self.id, self.tools = rig, uuid.uuid4().hex, tools
        self.headers = {f"x-pinfold-{name}": str(value) for name, value in headers.items()}
        if named:
            self.headers["x-pinfold-conversation"] = self.id
        self.messages = [SYSTEM, user(f"Find out why build {self.id[:6]} fails.")]

    def send(self, *replies, **fields):
        """Leaves the history as it is."""
        fields = {"tools": self.tools, **fields} if self.tools else fields
        exchange = self.rig.chat(self.messages, *replies, headers=self.headers, **fields)
        self.id = exchange.response.headers.get("x-pinfold-conversation", self.id)
        return exchange

    def step(self, output="ok", *replies, **fields):
        """Adds the reply, by default a shell call, and `output` as the result of each of its calls."""
        exchange = self.send(*(replies or [calling("shell", command=f"make part-{len(self.messages)}")]), **fields)
        self.messages += [exchange.message, *results(exchange.message, output)]
        return exchange

    def work(self, steps=24, **fields):
        """24 steps are more than two windows."""
        return [self.step(build_log(len(self.messages)), **fields) for _ in range(steps)]

    def tell(self, text):
        self.messages.append(user(text))

    def pin(self, text, kind="policy", **more):
        return self.rig.api("POST", "/pins", {"kind": kind, "text": text, "conversation": self.id, **more})["id"]

    def get(self, path="", **query):
        return self.rig.api("GET", f"/conversations/{self.id}{path}", **query)

    def events(self, type=None):
        return self.get("/events", limit=1000, **({"type": type} if type else {}))["data"]


@contextmanager
def running(database, backend=None, **settings):
    """Keywords are the gateway's settings."""
    backend = backend or ScriptedBackend(WINDOW)
    with watched(database), in_thread(backend.app) as upstream:
        gateway = GatewayCore(Settings(**{"upstream": f"{upstream}/v1", "database": database, **settings}))
        result_of(gateway.apply_configured_pins())
        with (
            in_thread(create_app(gateway)) as origin,
            httpx2.Client(base_url=origin, auth=as_owner, timeout=PATIENCE, trust_env=False, verify=False) as http,
        ):
            yield Rig(origin, backend, gateway, http)
