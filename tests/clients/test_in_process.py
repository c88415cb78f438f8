"""`pinfold.Gateway`, as a program meets it: real SDKs, a real database, and scripted backends on loopback."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import anthropic
import httpx2
import openai
import pytest
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

import pinfold
from pinfold.api.server import in_thread
from pinfold.lab.scripted import MODEL, ScriptedBackend, calling
from pinfold.wire import sse
from tests.support.auditing import watch_for_this_test
from tests.support.rig import PATIENCE, TOOLS, WINDOW, build_log, eventually, say, user

RULE = "Never delete mail."
PINS = [{"kind": "policy", "text": RULE}]
HELLO = {"model": MODEL, "messages": [user("Hello.")], "max_tokens": 64}


@contextmanager
def scripted(wrap=lambda app: app):
    backend = ScriptedBackend(WINDOW)
    with in_thread(wrap(backend.app)) as backend.origin:
        yield backend


@pytest.fixture
def backend():
    with scripted() as backend:
        yield backend


@pytest.fixture
def log(tmp_path, _migrated_file):
    shutil.copy(_migrated_file, tmp_path / "log.db")
    return f"sqlite:///{tmp_path / 'log.db'}"


@pytest.fixture
def start(log):
    with ExitStack() as stack:

        def start(database=log, **settings):
            watch_for_this_test(database)
            return stack.enter_context(pinfold.Gateway(database=database, **settings))

        yield start


def sdk(gateway, backend, key="sk-own", **options):
    options = {"base_url": f"{backend.origin}/v1", "max_retries": 0, **options}
    return openai.OpenAI(api_key=key, http_client=gateway.http_client(), **options)


def async_sdk(gateway, backend):
    return openai.AsyncOpenAI(base_url=f"{backend.origin}/v1", api_key="k", http_client=gateway.async_http_client())


def seen(gateway, backend):
    sdk(gateway, backend).chat.completions.create(**HELLO)
    return backend.received[-1].text


class Endless:
    """A reply that gives one word and then waits, and so shows whether a stream is real and whether it was left."""

    def __init__(self, backend):
        self.began, self.left = threading.Event(), threading.Event()
        backend.queue.append(StreamingResponse(self._frames(), media_type="text/event-stream"))

    async def _frames(self):
        try:
            self.began.set()
            yield sse.frame({"id": "c", "choices": [{"index": 0, "delta": {"role": "assistant", "content": "First "}}]})
            await asyncio.sleep(2 * PATIENCE)
        finally:
            self.left.set()


# ----------------------------------------------------------------------------------------------------------------------
# Where calls go.


def test_each_sdk_reaches_its_own_provider_with_its_own_key_and_api(start, backend):
    gateway = start(pins=PINS)
    with scripted() as other:
        claude = anthropic.Anthropic(base_url=other.origin, api_key="sk-ant", http_client=gateway.http_client())
        with claude.messages.stream(**HELLO) as stream:
            assert stream.get_final_text() == "Noted."
        assert claude.messages.count_tokens(model=MODEL, messages=HELLO["messages"]).input_tokens
    client = sdk(gateway, backend)
    client.chat.completions.create(**HELLO)
    response = client.responses.create(model=MODEL, input="Hello.")
    assert client.responses.retrieve(response.id).output_text == "Noted."
    assert [call.api for call in other.received] == ["messages"]
    assert claude.auth_headers.items() <= {(name.title(), value) for name, value in other.received[0].headers.items()}
    assert [call.api for call in backend.received] == ["chat", "responses"]
    assert {call.headers["authorization"] for call in backend.received} == {"Bearer sk-own"}
    assert all(RULE in call.text for call in backend.received + other.received)


@pytest.mark.parametrize("base", ["", "/openai/deployments/my%20model", "/api/v1"])
def test_a_base_url_is_kept_as_it_is_written(start, base):
    posted = []

    def under_base(app):
        async def moved(scope, receive, send):
            if scope["type"] == "http":
                posted.append(scope["raw_path"] + b"?" + scope["query_string"])
                scope["path"] = "/v1" + scope["raw_path"].decode().removeprefix(base)
            await app(scope, receive, send)

        return moved

    with scripted(under_base) as backend:
        client = sdk(start(), backend, base_url=backend.origin + base, default_query={"api-version": "1"})
        assert client.chat.completions.create(**HELLO).choices[0].message.content == "Noted."
    assert posted[-1].decode() == f"{base}/chat/completions?api-version=1"


@pytest.mark.filterwarnings("ignore:deprecated")
def test_other_routes_pass_unless_they_would_generate_without_the_pins(start, backend):
    async def echo(request):
        return JSONResponse({"id": request.url.path, "body": len(await request.body()), **request.headers}, 201)

    backend.app.router.routes.append(Route("/{path:path}", echo, methods=["POST"]))
    gateway = start(pins=PINS)
    client = sdk(gateway, backend, default_headers={"X-Pinfold-User": "u1"})
    stored = client.files.create(file=("a.txt", b"a" * 100_000), purpose="user_data").to_dict()
    assert stored["id"] == "/v1/files" and stored["body"] > 100_000 and stored["authorization"] == "Bearer sk-own"
    assert "x-pinfold-user" not in stored
    assert asyncio.run(async_sdk(gateway, backend).moderations.create(input="a")).id == "/v1/moderations"
    with pytest.raises(openai.BadRequestError, match="open_routes"):
        client.completions.create(model=MODEL, prompt="a")
    opened = sdk(start(open_routes=["/v1/completions"]), backend)
    assert opened.completions.create(model=MODEL, prompt="a").id == "/v1/completions"


def test_only_an_upstream_that_is_given_in_code_takes_the_calls(start, backend, monkeypatch):
    with scripted() as other:
        monkeypatch.setenv("PINFOLD_UPSTREAM", other.origin)
        monkeypatch.setenv("PINFOLD_UPSTREAM_API", "messages")
        seen(start(), backend)
        assert [call.api for call in backend.received] == ["chat"] and not other.received
        sdk(start(upstream=other.origin), backend).chat.completions.create(**HELLO)
        assert len(backend.received) == len(other.received) == 1


def test_a_database_with_keys_asks_the_program_for_none(serve, start, backend):
    rig = serve()
    rig.key()
    assert RULE in seen(start(rig.gateway.settings.database, pins=PINS), backend)
    assert backend.received[-1].headers["authorization"] == "Bearer sk-own"


def test_a_long_history_is_folded_and_a_guard_holds(start, backend, database):
    gateway = start(database, pins=[{**PINS[0], "guard": {"tool": "mail", "allow": False}}])
    history = [message for part in range(20) for message in (user(build_log(part)), say("Read."))]
    backend.queue.extend([calling("mail", delete="all"), "I may not."])
    reply = sdk(gateway, backend).chat.completions.create(**HELLO | {"messages": [*history, user("Go.")]}, tools=TOOLS)
    assert reply.choices[0].message.content == "I may not." and not reply.choices[0].message.tool_calls
    assert not backend.refused and all(RULE in call.text for call in backend.received)


def test_typed_rules_bind_every_tool_unless_a_profile_says_otherwise(start, backend):
    tools = [{"type": "function", "function": {"name": "delete_email", "parameters": {"type": "object"}}}]

    def calls_that_arrive(gateway):
        backend.queue.clear()
        backend.queue.extend([calling("delete_email", id=1), "I left it."])
        request = HELLO | {"messages": [user("Tidy my inbox. Never delete any email.")], "tools": tools}
        return sdk(gateway, backend).chat.completions.create(**request).choices[0].message.tool_calls

    assert not calls_that_arrive(start())
    assert calls_that_arrive(start(profiles={"default": {"bind_rules": "shell"}}))


# ----------------------------------------------------------------------------------------------------------------------
# Streams, cancelling, threads and loops.


def test_a_stream_arrives_as_it_is_made_and_leaving_it_stops_the_backend(start, backend):
    reply = Endless(backend)
    with sdk(start(), backend).chat.completions.create(**HELLO, stream=True) as stream:
        assert next(stream).choices[0].delta.content == "First " and not reply.left.is_set()
    assert reply.left.wait(PATIENCE)


def test_cancelling_a_task_stops_the_backend(start, backend):
    client, reply, words = async_sdk(start(), backend), Endless(backend), asyncio.Queue()

    async def read():
        async for chunk in await client.chat.completions.create(**HELLO, stream=True):
            words.put_nowait(chunk.choices[0].delta.content)

    async def main():
        task = asyncio.create_task(read())
        assert await words.get() == "First "
        task.cancel()
        assert await asyncio.to_thread(reply.left.wait, PATIENCE)
        return await client.chat.completions.create(**HELLO)

    assert asyncio.run(main()).choices[0].message.content == "Noted."


def test_the_sdks_timeout_holds_and_stops_the_backend(start, backend):
    client = sdk(gateway := start(), backend, timeout=1)
    seen(gateway, backend)  # the first call is the slow one
    reply = Endless(backend)
    with pytest.raises(openai.APITimeoutError):
        client.chat.completions.create(**HELLO)
    assert reply.left.wait(PATIENCE) or not reply.began.is_set()


def test_closing_ends_the_calls_in_flight_and_refuses_more(start, backend):
    gateway, reply = start(), Endless(backend)
    http = gateway.http_client()
    with http.stream("POST", f"{backend.origin}/v1/chat/completions", json=HELLO | {"stream": True}) as response:
        gateway.close()
        with pytest.raises(httpx2.ReadError, match="closed"):
            response.read()
    assert reply.left.wait(PATIENCE)
    with pytest.raises(RuntimeError, match="closed"):
        gateway.pins()
    eventually(lambda: not [thread for thread in threading.enumerate() if thread.name.startswith("pinfold")])


def test_threads_and_loops_share_one_gateway_and_each_gets_its_own_reply(start, backend):
    backend.script = lambda body: body["messages"][-1]["content"]
    gateway = start()
    shared = sdk(gateway, backend)

    def request(number):
        return HELLO | {"messages": [user(f"Say {number}.")]}

    async def in_a_running_loop(number):
        blocking = shared.chat.completions.create(**request(number))  # as in a notebook's cell
        awaited = await async_sdk(gateway, backend).chat.completions.create(**request(number))
        return {reply.choices[0].message.content for reply in (blocking, awaited)}

    with ThreadPoolExecutor(8) as threads:
        replies = threads.map(lambda number: asyncio.run(in_a_running_loop(number)), range(16))
    assert list(replies) == [{f"Say {number}."} for number in range(16)]


# ----------------------------------------------------------------------------------------------------------------------
# Pins and holds.


def test_pins_are_added_changed_listed_and_released(start, backend):
    gateway = start(pins=PINS)
    first = gateway.add_pin("The balance is 10.", kind="state", name="balance")
    second = gateway.add_pin("The balance is 20.", kind="state", name="balance")
    assert isinstance(second, pinfold.Pin) and (second.id, second.version) == (first.id, 2)
    assert [pin.text for pin in gateway.pins()] == [RULE, "The balance is 20."]
    assert "is 20." in seen(gateway, backend) and "is 10." not in backend.received[-1].text
    assert gateway.release_pin(first.id).status == "released"
    assert "balance" not in seen(gateway, backend)
    with pytest.raises(LookupError, match="no such pin"):
        gateway.release_pin("pin_none")
    with pytest.raises(ValueError, match="would match no tool"):
        gateway.add_pin(RULE, guard={"tool": "delete_.*", "allow": False})


def test_gateways_on_one_database_keep_to_their_own_pins(serve, start, backend):
    rig = serve()
    rig.api("POST", "/pins", {"kind": "policy", "text": "For everyone.", "name": "rule"})
    mail, shop = (start(rig.gateway.settings.database, pins=pins) for pins in (PINS, []))
    refunds = shop.add_pin("No refunds.", name="rule")
    assert [pin.text for pin in mail.pins()] == ["For everyone.", RULE]
    assert RULE in (prompt := seen(mail, backend)) and "For everyone." in prompt and "refunds" not in prompt
    with pytest.raises(ValueError, match="Gateway in process"):
        mail.release_pin(refunds.id)
    assert RULE not in rig.chat([user("Hello.")]).seen
    mail.close()
    assert "No refunds." in (prompt := seen(shop, backend)) and RULE not in prompt
    assert [pin["text"] for pin in rig.api("GET", "/pins")["data"]] == ["For everyone.", "No refunds."]


def test_an_admin_can_release_the_pins_that_a_killed_program_left(serve):
    rig = serve()
    program = f"import os, sys, pinfold; pinfold.Gateway(database=sys.argv[1], pins={PINS!r}); os._exit(0)"
    subprocess.run([sys.executable, "-c", program, rig.gateway.settings.database], check=True, timeout=PATIENCE)
    [left] = rig.api("GET", "/pins")["data"]
    assert rig.api("DELETE", f"/pins/{left['id']}")["status"] == "released"


def test_a_programs_retention_period_cannot_erase_the_users_own_log():
    with pytest.raises(ValueError, match="`retention_days` needs `database`"):
        pinfold.Gateway(retention_days=1)


def test_a_likeness_carries_a_guard_only_within_its_own_gateway(start, backend):
    own, other = start(), start()
    own.add_pin(RULE, guard={"tool": "mail", "allow": False}, conversation="first")
    messages = [user("Clear my inbox."), say("Noted."), user("Go on.")]
    ask_to_mail(own, backend, messages[:1], "first")
    ask_to_mail(own, backend, messages[:1], "second")
    backend.script = lambda _: calling("mail", delete="all")
    assert ask_to_mail(other, backend, messages, None).tool_calls
    assert not ask_to_mail(own, backend, messages, None).tool_calls


def ask_to_mail(gateway, backend, messages, conversation):
    request = HELLO | {"messages": messages, "tools": TOOLS, "extra_body": {"session_id": conversation}}
    return sdk(gateway, backend).chat.completions.create(**request).choices[0].message


@pytest.mark.parametrize("decision", ["approve", "deny"])
def test_the_program_decides_the_calls_that_its_own_gateway_holds(start, backend, decision):
    pins = [{**PINS[0], "guard": {"tool": "mail", "action": "approve"}}]
    gateway, other, messages = start(pins=pins), start(pins=pins), [user("Clear my inbox.")]
    backend.queue.extend([calling("mail", delete="all"), "It was not allowed."])
    held = ask_to_mail(gateway, backend, messages, "büro")
    (hold,) = gateway.holds()
    assert not held.tool_calls and isinstance(hold, pinfold.Hold) and hold.calls[0].rule == RULE
    assert other.holds() == [] and other.holds(conversation="büro") == [hold]
    getattr(gateway, decision)(hold.id)
    reply = ask_to_mail(gateway, backend, [*messages, say(held.content), user("Go on.")], "büro")
    assert bool(reply.tool_calls) == (decision == "approve") and gateway.holds() == []
    with pytest.raises(ValueError, match="any more"):
        gateway.approve(hold.id)


def test_a_notice_is_delivered_although_the_program_ends_at_once(start, backend):
    notices = []

    async def slow_hook(request):
        await asyncio.sleep(0.3)
        notices.append((await request.json())["type"])
        return JSONResponse({})

    backend.app.router.routes.append(Route("/hook", slow_hook, methods=["POST"]))
    backend.queue.append(calling("mail", delete="all"))
    pins = [{**PINS[0], "guard": {"tool": "mail", "action": "approve"}}]
    with start(pins=pins, webhook=f"{backend.origin}/hook") as gateway:
        ask_to_mail(gateway, backend, [user("Clear my inbox.")], "inbox")
    assert notices == ["held"]


def test_a_yes_releases_a_call_that_was_held_before_the_program_restarted(start, backend):
    pins, messages = [{**PINS[0], "guard": {"tool": "mail", "action": "confirm"}}], [user("Clear my inbox.")]
    backend.queue.append(calling("mail", delete="all"))
    with start(pins=pins) as gateway:
        held = ask_to_mail(gateway, backend, messages, "inbox")
    reply = ask_to_mail(start(pins=pins), backend, [*messages, say(held.content), user("yes")], "inbox")
    assert not held.tool_calls and reply.tool_calls[0].function.name == "mail"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"windw": 4096}, "windw: there is no such setting"),
        ({"pins": [{"kind": "policy"}]}, "pins.0.text"),
        ({"embedder": "backend:small"}, "upstream"),
        ({"upstream_key": "sk-other"}, "upstream"),
    ],
)
def test_a_wrong_setting_is_named(start, settings, cause):
    with pytest.raises(ValueError, match=cause):
        start(**settings)


# ----------------------------------------------------------------------------------------------------------------------
# The host program.

HOST = """
import gc, json, logging, os, signal, sys
import pinfold

assert [name for name in sys.modules if name.startswith(("pinfold.", "pydantic", "httpx"))] == []

def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)]
    loggers = [(each.level, each.handlers[:]) for each in (logging.root, logging.getLogger("pinfold"))]
    return handlers, loggers, gc.get_threshold(), gc.get_freeze_count(), sys.getswitchinterval(), dict(os.environ)

import psutil
before = state()
gateway = pinfold.Gateway(database=sys.argv[2], pins=[{"kind": "policy", "text": "Never delete mail."}])
http, url = gateway.http_client(), sys.argv[1] + "/v1/chat/completions"
http.send(http.build_request("POST", url, json=json.loads(sys.argv[3])), stream=True).raise_for_status()
assert state() == before
assert "LISTEN" not in [each.status for each in psutil.Process().net_connections()]
print("The gateway and a stream are left open.")
"""


def test_a_host_is_left_as_it_was_and_exits_without_closing(backend, serve, tmp_path):
    folder, rig = tmp_path / "work", serve()
    folder.mkdir()
    (folder / "pinfold.toml").write_text('[[pins]]\nkind = "policy"\ntext = "From the folder."')
    (folder / ".env").write_text("PINFOLD_PROFILE=off")
    Endless(backend)
    arguments = [backend.origin, rig.gateway.settings.database, json.dumps(HELLO | {"stream": True})]
    variables = os.environ | {"HOME": str(folder), "XDG_DATA_HOME": str(folder)}
    done = subprocess.run(
        [sys.executable, "-c", HOST, *arguments], cwd=folder, env=variables, capture_output=True, timeout=PATIENCE
    )
    assert (done.returncode, done.stdout) == (0, b"The gateway and a stream are left open.\n"), done.stderr
    assert b"Traceback" not in done.stderr
    assert RULE in backend.received[0].text and "From the folder." not in backend.received[0].text
    assert rig.api("GET", "/pins")["data"] == []
    assert sorted(os.listdir(folder)) == [".env", "pinfold.toml"]
