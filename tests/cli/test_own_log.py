"""The commands on a user's own log: with no server, beside one, and within a run. Nobody gives them a key."""

import json
import os
import re
import socket
import sys
import time

import httpx2
import pytest
from starlette.responses import JSONResponse

from pinfold.api.server import in_thread
from pinfold.store import ids
from tests.support import command
from tests.support.process import Process
from tests.support.rig import ADMIN_KEY, running, user


@pytest.fixture
def env(tmp_path):
    """A user with a fresh home, at whose usual port nothing listens."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        kept = {name: os.environ[name] for name in ("PATH", "TIKTOKEN_CACHE_DIR") if name in os.environ}
        folders = {"HOME": str(tmp_path), "XDG_DATA_HOME": str(tmp_path / "data")}
        yield kept | folders | {"PINFOLD_PORT": str(unused.getsockname()[1])}


def pinfold(env, *words, **variables):
    return command.pinfold(*words, home=env["HOME"], env=env | variables)


def test_the_log_is_read_pinned_and_erased_with_no_server(env, database, tmp_path):
    with running(database) as rig:
        rig.chat([user("How do we round?")], "Half to even.", session_id="a/b")
    (tmp_path / "pinfold.toml").write_text('database = "sqlite:///the-folders.db"')
    (tmp_path / ".config/pinfold").mkdir(parents=True)
    (tmp_path / ".config/pinfold/pinfold.toml").write_text(f'database = "{database}"\nretention_days = 1e-9')
    assert "How do we round?" in pinfold(env, "show", "a/b").stdout
    assert pinfold(env, "pin", "add", "Send no mail.").returncode == 0
    assert "Half to even." in pinfold(env, "search", "rounding").stdout
    assert pinfold(env, "erase", "a/b", "--yes").stdout == "Erased.\n"
    with running(database) as rig:
        assert "Send no mail." in rig.chat([user("Hello")]).seen
        assert rig.api("GET", "/search", q="rounding")["data"] == []


def test_a_server_makes_its_key_and_its_link_signs_in_and_commands_find_both(env, rig, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", env["XDG_DATA_HOME"])
    with Process(rig.gateway.settings.upstream, f"sqlite:///{tmp_path / 'served.db'}", admin_key="") as server:
        file = tmp_path / "data/pinfold/admin.key"
        assert file.stat().st_mode & 0o777 == 0o600 and file.read_text().strip() not in server.log
        assert pinfold(env, "key", "admin").stdout == file.read_text()
        added = pinfold(env, "pin", "add", "Send no mail.", PINFOLD_PORT=str(server.port))
        assert f"Using the gateway at {server.origin}" in added.stderr
        with httpx2.Client(follow_redirects=True, trust_env=False) as browser:
            assert browser.get(f"{server.origin}/ui/pins").status_code == 401
            browser.get(re.search(r"http\S+sign-in=\S+", server.log)[0])
            assert "Send no mail." in browser.get(f"{server.origin}/ui/pins").text


def test_the_key_is_not_given_to_another_program_at_the_usual_port(env):
    heard = []

    async def other(scope, receive, send):
        if scope["type"] == "http":
            heard.append(scope)
            await JSONResponse({"status": "ok"})(scope, receive, send)

    with in_thread(other) as origin:
        done = pinfold(env, "log", PINFOLD_PORT=origin.rpartition(":")[2], PINFOLD_ADMIN_KEY=ADMIN_KEY)
    assert "No conversations yet" in done.stdout and "has another admin key" in done.stderr
    assert heard and ADMIN_KEY not in repr(heard)


AGENT = """
import json, os, subprocess, sys, urllib.error, urllib.request
def call(url, key, body=None):
    request = urllib.request.Request(url, body and json.dumps(body).encode(), {"authorization": "Bearer " + key})
    try:
        return urllib.request.urlopen(request).status
    except urllib.error.HTTPError as error:
        return error.code
def command(*words):
    return subprocess.run([sys.executable, "-m", "pinfold", *words], capture_output=True, text=True)
base, key = os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"]
body = {"model": "scripted", "messages": [{"role": "user", "content": "Otters!"}]}
chat = call(base + "/chat/completions", key, body)
pins = "/".join(base.split("/")[:3]) + "/api/v1/pins"
print(json.dumps([chat, dict(os.environ), eval(sys.argv[1])]))
"""


def run(env, code, *flags, **variables):
    done = pinfold(env, "run", *flags, sys.executable, "-c", AGENT, code, **variables)
    assert done.returncode == 0, done.stderr
    chat, environment, result = json.loads(done.stdout)
    assert chat == 200 and "1 turn" in done.stderr
    return environment, result, re.search(r"/ui/\S+", done.stderr)[0]


def test_an_agent_can_read_the_log_but_gets_no_key_and_no_way_to_weaken_a_rule(env, rig, serve, tmp_path):
    code = f"[call(pins, {ADMIN_KEY!r}), command('search', 'otter').stdout, command('pin', 'release', 'pin_1').stderr]"
    variables = dict.fromkeys(("PINFOLD_ADMIN_KEY", "MY_COPY"), ADMIN_KEY) | {"OPENAI_API_KEY": "own"}
    environment, (managing, found, releasing), link = run(
        env, code, OPENAI_BASE_URL=rig.gateway.settings.upstream, **variables
    )
    assert ADMIN_KEY not in repr(environment) and managing == 404
    assert "user: Otters!" in found and "another terminal" in releasing
    later = serve(f"sqlite:///{tmp_path / 'data/pinfold/pinfold.db'}")
    assert "Otters!" in later.http.get(link, auth=None, follow_redirects=True).text


def test_on_a_gateway_with_keys_the_agent_gets_one_that_only_generates(env, serve):
    rig = serve()
    key = rig.key("shop")
    environment, managing, link = run(env, "call(pins, key)", "--url", rig.origin, PINFOLD_KEY=key)
    assert key not in repr(environment) and managing == 403
    assert "Otters!" in rig.http.get(link, follow_redirects=True).text


def test_a_question_finds_what_was_decided_on_its_day(env, serve, database, monkeypatch):
    rig, now = serve(database), ids.now
    for days, reply in ((5, "Always down."), (1, "Half to even."), (0, "Always up.")):
        monkeypatch.setattr(ids, "now", lambda days=days: now() - days * 86_400 * 10**6)
        rig.chat([user(f"How should invoice {days} be rounded?")], reply)
        rig.chat([user(f"We decided on lunch {days}. We talked about it yesterday.")], "Good.")

    def search(question):
        noon = f"UTC{time.gmtime().tm_hour - 12:+}"  # so that midnight cannot pass during the test
        return pinfold(env, "search", question, "--url", rig.origin, "--key", ADMIN_KEY, TZ=noon)

    found = search("What did we decide yesterday about rounding?").stdout
    assert found.splitlines()[1:] == ["    user: How should invoice 1 be rounded?", "    then assistant: Half to even."]
    elsewhen = search("rounding two months ago")
    assert elsewhen.stdout.count("rounded") == 3 and "from other days" in elsewhen.stderr


def test_talk_ranks_above_a_tools_output_and_a_last_reply_is_found(serve):
    rig = serve()
    agent = rig.agent()
    agent.step("rounding.py: rounding rounding")
    agent.step("ok", "Then the größe of a parcel is rounded up, since the carrier bills by whole steps.")
    for query, roles in (("rounding", ["assistant", "tool"]), ("Größe", ["assistant"]), ("farm", []), ("?", [])):
        assert [found["role"] for found in rig.api("GET", "/search", q=query)["data"]] == roles


def test_what_a_client_redacted_is_not_found(serve):
    rig = serve()
    agent = rig.agent()
    agent.step("STRIPE_KEY=otter48213\nDEBUG=1")
    agent.work(2)
    agent.messages[3]["content"] = "STRIPE_KEY=[redacted]\nDEBUG=1"
    agent.step()
    (found,) = rig.api("GET", "/search", q="STRIPE_KEY")["data"]
    assert found["lines"] == [{"number": 1, "text": "STRIPE_KEY=[redacted]"}]


def test_help_answers_to_h_and_shows_a_switch_without_a_value(env):
    shown = pinfold(env, "pin", "list", "-h").stdout
    assert re.search(r"--json +Print JSON", shown) and re.search(r"--url <\w+>", shown)
