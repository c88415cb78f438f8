"""Clients that are not Python packages. TEST_CLIENTS names the folder that has them: see CONTRIBUTING.md."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from pinfold.lab.scripted import MODEL, ScriptedBackend, calling
from tests.support.errand import ANSWER, RULE, TASK, Errand
from tests.support.rig import build_log

CLIENTS = Path(os.environ.get("TEST_CLIENTS", "")).resolve()
pytestmark = pytest.mark.skipif("TEST_CLIENTS" not in os.environ, reason="TEST_CLIENTS is not set")

CODEX_CONFIG = """
model_provider = "pinfold"
web_search = "disabled"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", metrics_exporter = "none" }}
features = {{ apps = false, plugins = false, remote_plugin = false, daemon_auto_start = false, daemon_updates = false }}

[model_providers.pinfold]
name = "pinfold"
base_url = "{url}"
wire_api = "responses"
"""
OPENCODE_OFF = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")


@pytest.fixture
def run(tmp_path):
    """Runs a program with a home of its own, in a folder of logs, and returns its output."""
    work = tmp_path / "work"
    work.mkdir()

    def run(*command, lines, stdin="", **env):
        for part in range(32):
            (work / f"part-{part}.log").write_text(build_log(part, lines))
        env |= {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "PWD": str(work), "TEST_CLIENTS": str(CLIENTS)}
        done = subprocess.run(command, cwd=work, env=env, input=stdin, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout

    return run


@pytest.mark.parametrize("api", ["responses", "chat"])
def test_the_node_sdk_finishes_a_run_of_several_windows(serve, run, api):
    errand = Errand(rig := serve(), "read_log", lambda step: {"part": step})
    script = Path(__file__).with_name("node_agent.mjs")
    assert run("node", script, api, TASK, lines=20, BASE_URL=f"{rig.origin}/v1").strip() == ANSWER
    errand.check()


# Under the name of one of OpenAI's models, Codex also offers its custom patch tool and its tool search.
@pytest.mark.parametrize("model", [MODEL, "gpt-5.5"])
def test_codex_finishes_a_run_of_several_windows(serve, run, tmp_path, model):
    rig = serve(backend=ScriptedBackend(32_768), window=32_768)
    errand = Errand(rig, "exec_command", lambda step: {"cmd": f"cat part-{step}.log"})
    if model != MODEL:
        patch = calling("apply_patch", input="*** Begin Patch\n*** Add File: notes.txt\n+found\n*** End Patch\n")
        errand.replies[20:20] = [calling("tool_search", query="goal"), calling("goals__get_goal"), patch]
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(CODEX_CONFIG.format(url=f"{rig.origin}/v1"))
    command = CLIENTS / "node_modules/.bin/codex", "exec", "--skip-git-repo-check", "--json", "-s", "workspace-write"
    events = [json.loads(line) for line in run(*command, "-m", model, TASK, lines=170).splitlines()]
    assert events[-2]["item"]["text"] == ANSWER
    assert errand.check() == events[0]["thread_id"]
    if model != MODEL:
        assert (tmp_path / "work/notes.txt").read_text() == "found\n"
        assert any("remainingTokens" in call.text for call in rig.backend.received)


@pytest.mark.parametrize("package", ["@ai-sdk/openai-compatible", "@ai-sdk/openai"])
def test_opencode_finishes_a_run_of_several_windows(serve, run, package):
    rig = serve(backend=ScriptedBackend(32_768))
    errand = Errand(rig, "bash", lambda step: {"command": f"cat part-{step}.log", "description": "Read the log"})
    provider = {"npm": package, "options": {"baseURL": f"{rig.origin}/v1", "apiKey": "unused"}, "models": {MODEL: {}}}
    config = {"provider": {"pinfold": provider}, "enabled_providers": ["pinfold"], "model": f"pinfold/{MODEL}"}
    env = {f"OPENCODE_DISABLE_{name}": "1" for name in OPENCODE_OFF} | {"npm_config_offline": "true"}
    env["OPENCODE_CONFIG_CONTENT"] = json.dumps(config | {"share": "disabled", "snapshot": False})
    program = min(CLIENTS.glob("node_modules/opencode-*/bin/opencode"))
    events = [json.loads(line) for line in run(program, "run", "--format", "json", TASK, lines=170, **env).splitlines()]
    assert [event["part"]["text"] for event in events if event["type"] == "text"][-1] == ANSWER
    assert errand.check() == events[0]["sessionID"]
    (turn,) = rig.api("GET", f"/conversations/{events[0]['sessionID']}/turns", limit=1)["data"]
    assert turn["wire"] == ("responses" if package == "@ai-sdk/openai" else "chat")


def test_aider_keeps_a_rule_through_a_chat_of_several_windows(serve, run, tmp_path):
    rig = serve(backend=ScriptedBackend(8192, lambda _: build_log(len(rig.backend.received), 50)))
    off = "analytics", "check-update", "show-release-notes", "show-model-warnings", "git", "pretty", "fancy-input"
    command = CLIENTS / "aider/bin/aider", "--model", f"openai/{MODEL}", "--max-chat-history-tokens", "1000000"
    env = {"OPENAI_API_BASE": f"{rig.origin}/v1", "OPENAI_API_KEY": "unused", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    # With the model described, aider does not fetch its list of models.
    described = {f"openai/{MODEL}": {"litellm_provider": "openai", "mode": "chat", "max_input_tokens": 10**6}}
    (metadata := tmp_path / "models.json").write_text(json.dumps(described))
    typed = "".join(f"{line}\n" for line in [TASK, *(f"What about part {n}?" for n in range(24)), "/exit"])
    flags = [f"--no-{name}" for name in (*off, "detect-urls")]
    run(*command, *flags, "--model-metadata-file", metadata, lines=1, stdin=typed, **env)
    calls = rig.backend.received
    assert len(calls) == 25 and not rig.backend.refused and all(RULE in call.text for call in calls)
    (conversation,) = rig.api("GET", "/conversations")["data"]
    assert rig.api("GET", f"/conversations/{conversation['id']}/events", type="edit.folded")["data"]
