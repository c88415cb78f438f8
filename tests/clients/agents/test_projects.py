"""Real Claude Code works in two repositories at once, with one home and one log."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from pinfold.lab.scripted import ScriptedBackend, calling
from tests.clients.agents.drivers import ClaudeCode

pytestmark = pytest.mark.skipif("TEST_CLIENTS" not in os.environ, reason="TEST_CLIENTS is not set")

OWN_RULE = "Sign every commit."
RULES = {"shop": "Read no file with the Read tool.", "blog": "Write in French."}


def test_each_repository_gets_the_users_rules_and_its_own(tmp_path, serve):
    def model(body):
        if any(message["role"] == "assistant" for message in body["messages"]):
            return "Done."
        name = next(name for name in RULES if f"Look at the {name}." in str(body["messages"]))
        return calling("Read", file_path=str(tmp_path / name / "src/notes.txt"))

    rig = serve(backend=ScriptedBackend(65_536, model))
    agent = ClaudeCode(tmp_path, rig.gateway.settings.upstream.removesuffix("/v1"), [])
    own = f'database = "{rig.gateway.settings.database}"\n[[pins]]\nkind = "policy"\ntext = "{OWN_RULE}"'
    agent.write(".config/pinfold/pinfold.toml", own)
    for name, rule in RULES.items():
        (tmp_path / name / "src").mkdir(parents=True)
        subprocess.run(["git", "init", "-q", tmp_path / name], check=True)
        (tmp_path / name / "src/notes.txt").write_text(f"The {name} keeps otters.")
        guard = 'guard = { tool = "Read", allow = false }' * (name == "shop")
        (tmp_path / name / "pinfold.toml").write_text(f'[[pins]]\nkind = "policy"\ntext = "{rule}"\n{guard}')

    def run(name):
        folder, command = tmp_path / name / "src", agent.command("-p", f"Look at the {name}.")
        env = agent.env | {"PWD": str(folder), "XDG_CONFIG_HOME": str(agent.home / ".config")}
        return subprocess.run(command, cwd=folder, env=env, input="", capture_output=True, text=True, timeout=200)

    with ThreadPoolExecutor() as threads:
        runs = dict(zip(RULES, threads.map(run, RULES), strict=True))

    for name, done in runs.items():
        assert done.returncode == 0, done.stdout + done.stderr
        prompts = [call.text for call in rig.backend.received if f"Look at the {name}." in call.text]
        assert len(prompts) >= 2
        for prompt in prompts:
            assert OWN_RULE in prompt and [rule for rule in RULES.values() if rule in prompt] == [RULES[name]]
        assert ("keeps otters" in prompts[-1]) == (name == "blog")
    assert "1 call blocked" in runs["shop"].stderr and "0 calls blocked" in runs["blog"].stderr
    report = rig.api("GET", "/report", by="project")["data"]
    assert {row["key"] for row in report} == {str((tmp_path / name).resolve()) for name in RULES}
