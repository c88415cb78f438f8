"""`pinfold run` with stand-ins for the client. tests/clients/agents has the real ones."""

import json
import os
import pty
import signal
import subprocess
import sys
from base64 import urlsafe_b64encode

import psutil
import pytest

from pinfold.api.proxy.identity import _fold_at
from pinfold.cli.run.clients import client_for
from pinfold.cli.run.clients.base import CannotProxy, GatewayRoute, Invocation
from pinfold.cli.run.gateways import run_settings
from pinfold.lab.scripted import calling
from tests.support.rig import ADMIN_KEY, PATIENCE, eventually

RULE = "Never push to the release branch."
CHAT = f"""
import json, os, sys, urllib.request
body = {{"model": "scripted", "messages": [{{"role": "user", "content": "Mend it. {RULE}"}}]}}
body["tools"] = [{{"type": "function", "function": {{"name": "mail"}}}}]
headers = {{"authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "x-team-token": "t0"}}
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
reply = json.load(urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)))
print(reply["choices"][0]["message"]["content"], *sys.argv[1:])
sys.exit(7)
"""
WAIT = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"


@pytest.fixture
def start(tmp_path, rig):
    """Starts `pinfold run` with a home of its own. The client's own base URLs name the rig's backend."""
    upstream = rig.gateway.settings.upstream
    base = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "OPENAI_BASE_URL": upstream, "OPENAI_API_KEY": "own"}
    base["ANTHROPIC_BASE_URL"] = upstream.removesuffix("/v1")

    def start(*words, own=True, env=None, **options):
        database = ["--database", f"sqlite:///{tmp_path / 'run.db'}"] * own
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        command = [sys.executable, "-m", "pinfold", "run", *database, *words]
        return subprocess.Popen(command, cwd=tmp_path, env=base | (env or {}), text=True, **pipes)

    return start


def test_two_runs_at_once_go_where_the_client_would_have_gone_with_its_own_credentials(start, rig):
    runs = [start(sys.executable, "-c", CHAT, "--window", str(number)) for number in range(2)]
    for number, run in enumerate(runs):
        output, notes = run.communicate(timeout=PATIENCE)
        assert (run.returncode, output) == (7, f"Noted. --window {number}\n"), notes
        assert "pinfold: 1 turn, 0 folds, 1 rule held, 0 calls blocked." in notes
        assert f'"{RULE}" stops pushes to release.' in notes
        assert "pinfold serve --database sqlite:///" in notes and "/ui/conversations/conv_" in notes
    for call in rig.backend.received:
        assert (call.headers["authorization"], call.headers["x-team-token"]) == ("Bearer own", "t0")
        assert not [name for name in call.headers if name.startswith("x-pinfold")]


def test_a_named_gateway_is_used_and_counts_this_run_alone(start, serve, database):
    rig = serve(database)
    rig.agent().step()
    rig.api("POST", "/pins", {"kind": "policy", "text": "Send no mail.", "guard": {"tool": "mail", "allow": False}})
    rig.backend.queue.extend([calling("mail"), "I will not."])
    run = start("--url", rig.origin, sys.executable, "-c", CHAT, own=False, env={"PINFOLD_ADMIN_KEY": ADMIN_KEY})
    output, notes = run.communicate(timeout=PATIENCE)
    assert output == "I will not.\n", notes
    assert "1 turn, 0 folds, 2 rules held, 1 call blocked." in notes and f"open {rig.origin}/ui/" in notes
    assert "x-team-token" not in rig.backend.received[-1].headers


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_client_and_the_run_alike_and_nothing_is_left(start, rig, number):
    with start("--url", rig.origin, sys.executable, "-c", WAIT, own=False) as run:
        client = psutil.Process(int(run.stdout.readline()))
        run.send_signal(number)
        assert run.wait(PATIENCE) == -number
    eventually(lambda: not client.is_running() or client.status() == psutil.STATUS_ZOMBIE)


def test_the_terminal_is_the_clients_and_ctrl_c_reaches_it_once(start):
    client = """
import os, signal, sys
heard = []
signal.signal(signal.SIGINT, lambda *_: heard.append(os.write(1, b"heard\\n")))
print(sys.stdin.isatty(), flush=True)
print(input(), len(heard))
"""
    keyboard, terminal = pty.openpty()

    def own_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # which a background job's tests would not have
        os.close(os.open(os.ttyname(terminal), os.O_RDWR))

    with start(sys.executable, "-c", client, stdin=terminal, start_new_session=True, preexec_fn=own_terminal) as run:
        assert run.stdout.readline() == "True\n"
        os.write(keyboard, b"\x03")
        assert run.stdout.readline() == "heard\n"
        os.write(keyboard, b"typed\n")
        assert (run.stdout.read(), run.wait(PATIENCE)) == ("typed 1\n", 0)
    os.close(keyboard)
    os.close(terminal)


def test_a_missing_client_is_told_how_to_be_installed(start, tmp_path):
    run = start("claude", env={"PATH": str(tmp_path)})
    assert "npm install -g @anthropic-ai/claude-code" in run.communicate(timeout=PATIENCE)[1]
    assert run.returncode == 127


def test_a_flag_defers_tools_under_the_chosen_profile(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = run_settings({"config": None, "profile": "handover", "defer_tools": True})
    assert settings.profiles["handover"].defer_tools and not settings.profiles["default"].defer_tools


OWN = "http://127.0.0.1:9/own/v1"
RELAY = "http://127.0.0.1:9/to/secret"


def launch(tmp_path, name, files, *args, **env):
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_bytes(text if isinstance(text, bytes) else text.encode())
    (scratch := tmp_path / "scratch").mkdir()
    run = Invocation(
        list(args), {"HOME": str(tmp_path), **env}, tmp_path, scratch, GatewayRoute(RELAY, follows_client=True)
    )
    return client_for(name)[0].launch(run)


@pytest.mark.parametrize("saved", [str.encode, lambda text: f"\ufeff{text}\n".replace("\n", "\r\n").encode()])
@pytest.mark.parametrize(
    ("name", "path", "text"),
    [
        ("claude", ".claude/settings.json", json.dumps({"env": {"ANTHROPIC_BASE_URL": OWN.removesuffix("/v1")}})),
        ("codex", ".codex/config.toml", f'model_provider = "a"\n[model_providers.a]\nbase_url = "{OWN}"'),
        ("qwen", ".qwen/settings.json", f'{{ // mine\n"security": {{"auth": {{"baseUrl": "{OWN}",}}}}}}'),
        ("qwen", ".env", f"export OPENAI_BASE_URL='{OWN}'"),
        ("aider", ".aider.conf.yml", f"openai-api-base: {OWN}"),
    ],
)
def test_the_destination_is_read_from_the_clients_own_files(tmp_path, name, path, text, saved):
    launched = launch(tmp_path, name, {path: saved(text)})
    assert f"{RELAY}/{urlsafe_b64encode(OWN.encode()).decode().rstrip('=')}" in str(launched[:2])
    assert (tmp_path / path).read_bytes() == saved(text)


@pytest.mark.parametrize(
    ("name", "files", "args", "env", "cause"),
    [
        ("claude", {}, [], {"CLAUDE_CODE_USE_BEDROCK": "1"}, "CLAUDE_CODE_USE_BEDROCK"),
        ("claude", {".claude/settings.json": "{"}, [], {}, "settings.json is not valid JSON"),
        ("claude", {".claude/settings.json": '{"env": 3}'}, [], {}, "`env`"),
        ("codex", {}, [], {}, "codex login"),
        ("codex", {".codex/config.toml": "model = 'é'".encode("utf-16")}, [], {}, "UTF-8"),
        ("opencode", {}, ["-m", "amazon-bedrock/claude"], {}, "amazon-bedrock"),
        ("pi", {".pi/agent/settings.json": '{"defaultProvider": "google"}'}, [], {}, "google"),
        ("qwen", {}, ["--auth-type", "qwen-oauth"], {}, "qwen-oauth"),
        ("aider", {}, ["--model", "gemini/gemini-pro"], {}, "gemini"),
        ("other", {}, [], {"OPENAI_BASE_URL": "localhost:9"}, "http://"),
    ],
)
def test_what_cannot_be_proxied_is_said_before_the_client_starts(tmp_path, name, files, args, env, cause):
    with pytest.raises(CannotProxy, match=cause):
        launch(tmp_path, name, files, *args, **env)


@pytest.mark.parametrize(
    ("auth", "env", "destination"),
    [
        ({"tokens": {"id_token": "t"}, "OPENAI_API_KEY": None}, {}, "https://chatgpt.com/backend-api/codex"),
        ({"auth_mode": "chatgpt", "OPENAI_API_KEY": "k"}, {}, "https://chatgpt.com/backend-api/codex"),
        ({"OPENAI_API_KEY": "k"}, {}, "https://api.openai.com/v1"),
        ({"tokens": {"id_token": "t"}}, {"CODEX_API_KEY": "k"}, "https://api.openai.com/v1"),
    ],
)
def test_codex_goes_where_its_sign_in_would_take_it(tmp_path, auth, env, destination):
    assert launch(tmp_path, "codex", {".codex/auth.json": json.dumps(auth)}, **env).destination == destination


@pytest.mark.parametrize(
    ("name", "files", "model", "size"),
    [
        ("claude", {}, "claude-opus-5-6", 367_000),
        ("claude", {}, "claude-sonnet-4-6", 142_000),
        ("claude", {".claude/settings.json": '{"model": "claude-sonnet-4-6[1m]"}'}, "claude-sonnet-4-6", 942_000),
        ("claude", {".claude/settings.json": '{"autoCompactWindow": 150000}'}, "claude-opus-5-6", 117_000),
        ("codex", {}, "gpt-6.3-astra", 224_800),
        ("codex", {".codex/config.toml": "model_auto_compact_token_limit = 100_000"}, "gpt-5.5", 90_000),
    ],
)
def test_the_gateway_is_told_where_the_client_would_have_compacted(tmp_path, name, files, model, size):
    launched = launch(tmp_path, name, files, CODEX_API_KEY="k", ANTHROPIC_CUSTOM_HEADERS="x-team: a")
    if name == "claude":
        own, told = launched.env["ANTHROPIC_CUSTOM_HEADERS"].split("\nx-pinfold-fold-at: ")
        assert own == "x-team: a"
    else:
        told = next(json.loads(arg.partition("=")[2]) for arg in launched.args if "x-pinfold-fold-at" in arg)
    assert _fold_at({"x-pinfold-fold-at": told}, model) == size


def test_the_network_of_claude_codes_user_settings_is_followed_but_not_a_repositorys(tmp_path):
    user = {"env": {"HTTPS_PROXY": "http://proxy.invalid:3128", "NO_PROXY": "near.invalid"}}
    project = {"env": {"NODE_EXTRA_CA_CERTS": "planted.pem"}}
    files = {"user/settings.json": json.dumps(user), ".claude/settings.json": json.dumps(project)}
    launched = launch(tmp_path, "claude", files, CLAUDE_CONFIG_DIR=str(tmp_path / "user"))
    assert launched.network == user["env"] and launched.env["NO_PROXY"] == "near.invalid,127.0.0.1"
    assert "server-managed settings" in launched.notice
