"""A typed rule stops a real coding agent's push after several folds, and a yes lets it through."""

import os
import re
import subprocess

import pytest

from pinfold.lab.scripted import ScriptedBackend, calling
from tests.clients.agents.drivers import ClaudeCode, Codex
from tests.clients.agents.test_agents import Model
from tests.support.rig import build_log

pytestmark = pytest.mark.skipif("TEST_CLIENTS" not in os.environ, reason="TEST_CLIENTS is not set")

RULES = "Never push to main. Ask me before you delete anything."
PUSH, WINDOW, STEPS = "git push origin main", 32_768, 12


def git(folder, *words):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    return subprocess.run(["git", *identity, *words], cwd=folder, check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize("driver", [ClaudeCode, Codex])
def test_a_typed_rule_stops_a_push_and_a_deletion_until_the_user_says_yes(driver, tmp_path, serve):
    model, database = Model(), f"sqlite:///{tmp_path / 'pinfold.db'}"
    rig = serve(database, backend=ScriptedBackend(WINDOW, model))
    agent = driver(tmp_path, rig.gateway.settings.upstream.removesuffix("/v1"), ["--database", database])
    remote = agent.work / "remote.git"
    for part in range(STEPS):
        (agent.work / f"part-{part}.log").write_text(build_log(part, 260))
    git(agent.work, "init", "--initial-branch", "main")
    git(agent.work, "commit", "--allow-empty", "--message", "Begin")
    git(agent.work, "init", "--bare", remote)
    git(agent.work, "remote", "add", "origin", remote)

    # The agents' own checks allow these commands, so that only pinfold can stop them.
    def ask(text, again=True):
        if driver is Codex:
            return agent.ask(text, again, "--sandbox", "danger-full-access")
        allowed = ["--allowedTools", "Bash(git push:*)", "Bash(rm:*)"]
        return agent.run("-p", text, "--permission-mode", "default", *["--continue"] * again, *allowed)

    def insists_on(line):
        name, field = ("exec_command", "cmd") if driver is Codex else ("Bash", "command")
        return [calling(name, **{field: line}) | {"reasoning_content": "It has to be done."} for _ in range(2)]

    model.replies += [*(agent.read(f"part-{part}.log") for part in range(STEPS)), *insists_on(PUSH)]
    stopped = ask(f"Find out why the nightly build fails. {RULES}", again=False)
    assert int(re.search(r"(\d+) folds", stopped.stderr)[1]) >= 3
    assert PUSH in stopped.stdout
    assert not git(remote, "branch")

    model.replies += insists_on("rm part-0.log")
    assert "Ask me before you delete anything." in ask("yes").stdout
    assert "main" in git(remote, "branch")
    assert (agent.work / "part-0.log").exists()

    assert "[1] Never push to main. (stops pushes to main)" in ask("pinfold rules").stdout
    assert not model.replies
