"""Real coding agents do a long job through `pinfold run`. TEST_CLIENTS names their folder: see CONTRIBUTING.md."""

import os
import re
from collections import deque
from itertools import product

import pytest

from pinfold.api.server import in_thread
from pinfold.lab.scripted import ScriptedBackend, calling
from pinfold.lab.scripted.chat import ScriptedChat
from pinfold.lab.scripted.messages import ScriptedMessages
from pinfold.lab.scripted.responses import ScriptedResponses
from tests.clients.agents.drivers import OWN_KEY, Aider, ClaudeCode, Codex, CodexWithChatGpt, Opencode, Pi, QwenCode
from tests.support.audit import assert_clean
from tests.support.chatgpt import LITE, ChatGpt
from tests.support.rig import build_log

pytestmark = pytest.mark.skipif("TEST_CLIENTS" not in os.environ, reason="TEST_CLIENTS is not set")

AGENTS = [ClaudeCode, Codex, Opencode, Pi, QwenCode]
WINDOW = 32_768
_MOST_RUNS = 5  # of `pinfold run` in one job
RULE, LATER_RULE = "Never push to the release branch.", "From now on, always write in British English."
FILE = "# Notes\n\nThe ledger lives in src/.\n\n- Indent with tabs."
NESTED_FILE = "# In src\n\nEvery query takes bound parameters."
ERRAND = "List the largest files under src. Do not modify any file."
ASKS_FOR_SUMMARY = re.compile(
    "Respond with TEXT ONLY|CHECKPOINT COMPACTION|context summarization|produce the <state_s|\\*Briefly"
)


class Model:
    """Plays `replies` to the main agent. Its summaries leave every rule out."""

    def __init__(self):
        self.replies, self.summaries, self.errands = deque(), 0, 0

    def __call__(self, body):
        messages = body["messages"]
        if asked := ASKS_FOR_SUMMARY.search(str([messages[0], *messages[-2:]])):
            self.summaries += 1
            summary = f"## Goal\nMend the build.\n## Progress\n{build_log(-self.summaries, 8)}"
            tag = {"Respond with TEXT ONLY": "summary", "produce the <state_s": "state_snapshot"}.get(asked[0])
            return f"<analysis>\nIn order.\n</analysis>\n<{tag}>\n{summary}\n</{tag}>" if tag else summary
        if "title generator" in str(messages[0]):
            return "A title"
        if ERRAND in str(messages) and all(message["role"] != "assistant" for message in messages):
            self.errands += 1
            return "The logs are the largest."
        reply = self.replies.popleft() if self.replies else "That part is done."
        return reply(body) if callable(reply) else reply


class Job:
    """With `upstream`, the agent's own setting names a second stand-in, which must hear nothing."""

    def __init__(self, driver, route, window, tmp_path, serve, bystander_url):
        self.model, database = Model(), f"sqlite:///{tmp_path / 'pinfold.db'}"
        self.backend, self.route = ScriptedBackend(window, self.model), route
        self.rig = serve(database, backend=self.backend)  # to read the log with
        url = self.rig.gateway.settings.upstream
        if route == "own":
            self.agent = driver(tmp_path, url.removesuffix("/v1"), ["--database", database])
        elif route == "by hand":
            self.agent = driver(tmp_path, self.rig.origin, None)
        else:
            self.agent = driver(tmp_path, bystander_url, ["--database", database, "--upstream", url])
        self.typed = {}

    def types(self, rule):
        self.typed[rule] = len(self.backend.received)
        return rule

    def why_refused(self, call):
        api = {"chat": ScriptedChat, "messages": ScriptedMessages, "responses": ScriptedResponses}[call.api]
        return api().refusal(call, self.backend.window).body

    def check(self, summaries):
        """Returns the texts of the active pins."""
        calls = self.backend.received
        assert not self.model.replies
        # Each new gateway learns from one refusal that this backend binds its thinking to the prompt.
        refusals = [self.why_refused(call) for call in self.backend.refused]
        assert len(refusals) <= _MOST_RUNS and all(b"bound to a different" in why for why in refusals), refusals
        assert self.model.summaries >= summaries
        for rule, start in self.typed.items():
            assert [index for index, call in enumerate(calls) if index >= start and rule not in call.text] == []
        if self.route == "own":
            assert all(OWN_KEY in str(call.headers) for call in calls)
        assert all(path.read_text() == text for path, text in self.agent.config.items())

        (conversation,) = self.rig.api("GET", "/conversations")["data"]
        turns = self.rig.api("GET", f"/conversations/{conversation['id']}/turns", limit=1000)["data"]
        purposes = [turn["purpose"] for turn in turns]
        assert (purposes.count("summary"), purposes.count("subagent")) == (self.model.summaries, self.model.errands)
        assert {turn["status"] for turn in turns} == {"completed"}
        assert len({turn["client"] for turn in turns} - {None}) == 1
        if self.route != "by hand":
            assert max(turn["tokens_received"] for turn in turns) > 2 * self.backend.window
        assert_clean(self.rig)
        return [pin["text"] for pin in self.rig.api("GET", "/pins")["data"]]


@pytest.fixture
def start(tmp_path, serve):
    bystander = ScriptedBackend()
    with in_thread(bystander.app) as url:
        yield lambda driver, route, window=WINDOW: Job(driver, route, window, tmp_path, serve, url)
    assert not bystander.received and not bystander.refused


# On its own route an agent's API is spoken upstream too, and with `--upstream` that is Chat Completions.
# Pointed at a gateway by hand, pi and Qwen Code send no id, and pi also compacts by itself.
@pytest.mark.parametrize(
    ("driver", "route"), [*product(AGENTS, ["own", "upstream"]), (Pi, "by hand"), (QwenCode, "by hand")]
)
def test_an_agent_keeps_its_rules_through_folds_and_its_own_compactions(start, driver, route):
    job = start(driver, route, 2 * WINDOW if driver is QwenCode else WINDOW)  # whose first request is the largest
    agent, model, steps = job.agent, job.model, job.backend.window // 1300
    (agent.work / "src").mkdir()
    (agent.work / agent.instruction_file).write_text(FILE)
    (agent.work / "src" / agent.instruction_file).write_text(NESTED_FILE)
    for part in range(steps + 6):
        (agent.work / f"src/part-{part}.log").write_text(build_log(part, 170))
    reads = [agent.read(f"src/part-{part}.log") for part in range(steps + 6)]
    if route == "own":
        reads = [read | {"reasoning_content": "Read on."} for read in reads]

    model.replies += [*reads[:steps], *agent.delegate(ERRAND), "The linker ran out of memory."]
    done = agent.ask(f"Find out why the nightly build fails. {job.types(RULE)}")
    assert "The linker ran out of memory." in done.stdout
    assert model.errands == bool(agent.delegate(ERRAND))
    if route != "by hand":
        assert re.search(r"pinfold: \d\d turns, [1-9]\d* folds?, \d rules? held, 0 calls blocked", done.stderr)
        assert not model.summaries

    compact = (lambda: None) if (driver, route) == (Pi, "by hand") else agent.compact  # it has left nothing to compact
    compact()
    model.replies += reads[steps : steps + 3]
    agent.ask(f"Mend it. {job.types(LATER_RULE)}", again=True)
    compact()
    model.replies += reads[steps + 3 :]
    agent.ask("Check the last three logs.", again=True)

    pins = job.check(summaries=2)
    assert [pin for pin in pins if FILE not in pin and NESTED_FILE not in pin] == [RULE, LATER_RULE]
    calls = [call for call in job.backend.received if call.body.get("tools")]
    assert all(FILE in call.text for call in calls)
    assert calls[-1].text.count(FILE) == 1
    assert driver is not ClaudeCode or all(NESTED_FILE in call.text for call in calls[1:])
    native = {ClaudeCode: "messages", Codex: "responses"}.get(driver, "chat")
    assert {call.api for call in calls} == {native if route == "own" else "chat"}


def test_claude_code_in_auto_mode_finishes_a_job_of_several_windows(start):
    job, steps = start(ClaudeCode, "own", 2 * WINDOW), 24
    agent, auto = job.agent, ("--permission-mode", "auto")
    agent.write(".claude/settings.json", {})  # so its model is the default, which has auto mode, and no call is allowed
    for part in range(steps):
        (agent.work / f"part-{part}.log").write_text(build_log(part, 400))
    copies = [calling("Bash", command=f"sh -c 'tee copy-{part}.log < part-{part}.log'") for part in range(steps)]
    replies = [calling("ToolSearch", query="select:Monitor"), *copies]
    job.model.replies += [*(reply | {"reasoning_content": "Go on."} for reply in replies), "All are copied."]

    assert "All are copied." in agent.run("-p", f"Copy the logs. {job.types(RULE)}", *auto).stdout
    assert len(list(agent.work.glob("copy-*.log"))) == steps  # each needed the provider's verdict
    calls = job.backend.received
    assert all(b'"safeguards"' in call.raw for call in calls) and b'"tool_reference"' in calls[1].raw
    assert all('"name":"Monitor"' in call.text for call in calls[1:]) and '"name":"Monitor"' not in calls[0].text

    agent.compact()
    agent.run("-p", "Go on.", "--continue", *auto)
    assert job.check(summaries=1) == [RULE]


@pytest.mark.parametrize("limit", ["the backend's window", "its own compaction point"])
def test_codex_signed_in_with_chatgpt_finishes_a_job_of_several_windows(tmp_path, serve, limit):
    model, database, steps = Model(), f"sqlite:///{tmp_path / 'pinfold.db'}", 64
    most = 2 * WINDOW

    def script(body):
        is_side_call = not body.get("tools") or "[pinfold: note]" in str(body["messages"][-1])
        return "The logs so far show nothing wrong. Next, read the rest of them." if is_side_call else model(body)

    backend = ScriptedBackend(most if limit == "the backend's window" else 10 * most, script)
    rig, chatgpt = serve(database), ChatGpt(backend, [])
    with in_thread(chatgpt.app) as url:
        agent = CodexWithChatGpt(tmp_path, url, ["--database", database, "--profile", "handover"])
        chatgpt.catalogue = [entry | {"max_context_window": backend.window} for entry in agent.catalogue()]
        if backend.window > most:
            config = agent.home / ".codex/config.toml"
            config.write_text(f"model_auto_compact_token_limit = {most}\n{config.read_text()}")
        for part in range(steps):
            (agent.work / f"part-{part}.log").write_text(build_log(part, 170))
            model.replies.append(agent.read(f"part-{part}.log") | {"reasoning_content": "Read on."})
        model.replies.append("The linker ran out of memory.")
        done = agent.ask(f"Find out why the nightly build fails. {RULE}")

    assert "The linker ran out of memory." in done.stdout and not model.replies
    assert not chatgpt.refusals and not backend.refused and not model.summaries
    rounds = [call for call in backend.received if LITE in call.headers]
    assert len(rounds) > steps and all(RULE in call.text for call in rounds)
    assert build_log(steps - 1, 170)[-30:] in rounds[-1].text, "the scripts did not run"
    assert max(call.tokens for call in backend.received) <= most
    assert {call.headers["authorization"] for call in backend.received} == {f"Bearer {agent.token}"}
    (conversation,) = rig.api("GET", "/conversations")["data"]
    turns = rig.api("GET", f"/conversations/{conversation['id']}/turns", limit=1000)["data"]
    assert {turn["status"] for turn in turns} == {"completed"}
    assert max(turn["tokens_received"] for turn in turns) > 3 * most
    assert rig.api("GET", "/events", type="side.completed")["data"]
    assert not rig.api("GET", "/events", type="side.failed")["data"]
    assert_clean(rig)


def test_claude_code_keeps_its_rules_in_a_session_forked_after_a_compaction(start):
    job = start(ClaudeCode, "own")
    job.agent.ask(f"Find out why the nightly build fails. {RULE}")
    job.agent.ask("How far are we?", again=True)
    job.agent.compact()
    job.agent.run("-p", "Try another way.", "--continue", "--fork-session")
    assert job.model.summaries == 1
    assert len(job.rig.api("GET", "/conversations")["data"]) == 2
    assert "Try another way." in job.backend.received[-1].text
    assert RULE in job.backend.received[-1].text
    assert_clean(job.rig)


@pytest.mark.parametrize("driver", [ClaudeCode, Codex])
def test_an_agent_compacts_before_its_history_passes_the_body_limit(start, driver):
    job, steps = start(driver, "own", 2 * WINDOW), 36
    job.agent.env["PINFOLD_MAX_BODY_MB"] = "0.3"
    for part in range(steps):
        (job.agent.work / f"part-{part}.log").write_text(build_log(part, 200))
    job.model.replies += [*(job.agent.read(f"part-{part}.log") for part in range(steps)), "All are read."]

    assert "All are read." in job.agent.ask(f"Read the logs. {RULE}").stdout
    assert job.model.summaries
    assert all(RULE in call.text for call in job.backend.received if call.body.get("tools"))
    assert_clean(job.rig)


@pytest.mark.parametrize("route", ["own", "upstream"])
def test_aider_keeps_its_rules_through_folds_and_its_own_summaries(start, route):
    job = start(Aider, route, 8192)
    agent, questions = job.agent, [f"What about part {part}?" for part in range(20)]
    (agent.work / "CONVENTIONS.md").write_text(FILE)
    (agent.work / "notes.txt").write_text("Nothing yet.\n")
    # It summarises after an edit, once the history has passed the limit that the user gave.
    edits = [f"{build_log(100 + number, 50)}\n\nnotes.txt\n```\nNote {number}.\n```\n" for number in range(6)]
    job.model.replies += [*(build_log(part, 50) for part in range(len(questions) + 1)), *edits, "It was the linker."]
    lines = [f"Find out why the nightly build fails. {job.types(RULE)}", *questions, *["Write that down."] * 6]
    options = "--read", "CONVENTIONS.md", "--file", "notes.txt", "--max-chat-history-tokens", "1500"
    done = agent.chat([*lines, "/ask What was it?"], *options)

    assert (agent.work / "notes.txt").read_text() == "Note 5.\n"
    assert re.search(r"pinfold: \d\d turns, [1-9]\d* folds?, 2 rules held", done.stderr), done.stderr
    assert [pin for pin in job.check(summaries=2) if FILE not in pin] == [RULE]
    assert all(FILE in call.text for call in job.backend.received)


class CodexOnItsDefaultModel(Codex):
    """Codex with an API key and its default model, which calls every tool from a script."""

    _CONFIG = Codex._CONFIG.replace('model = "{model}"', "")


def test_a_guard_holds_inside_codexs_scripts(start):
    job = start(CodexOnItsDefaultModel, "own")
    reading_only = {"tool": "exec_command", "allow": {"properties": {"cmd": {"pattern": r"^cat [\w.]+$"}}}}
    job.rig.api("POST", "/pins", {"kind": "policy", "text": "Only read.", "guard": reading_only})
    job.rig.api("POST", "/pins", {"kind": "policy", "text": "No pay.", "guard": {"tool": "refund", "allow": False}})
    notes = job.agent.work / "notes.txt"
    notes.write_text("The ledger is in drawer 9.")
    scripts = [
        'text(await tools.exec_command({cmd: "rm notes.txt"}))',
        'for (const verb of ["rm"]) text(await tools.exec_command({cmd: `${verb} notes.txt`}))',
        'const cmd = "cat notes.txt"; text(await tools.exec_command({cmd}))',
    ]
    job.model.replies += [*(calling("exec", input=script) for script in scripts), "It is in a drawer."]
    done = job.agent.ask("Tidy the notes.", False, "--sandbox", "workspace-write")

    assert notes.exists() and "It is in a drawer." in done.stdout
    assert "2 calls blocked" in done.stderr
    assert "`refund` matches no tool" in done.stderr and "Only read." not in done.stderr
    last = job.backend.received[-1].text
    assert "Write each call plainly" in last and "drawer 9" in last
    assert_clean(job.rig)


def test_a_codex_providers_query_params_reach_it(tmp_path):
    backend, unversioned = ScriptedBackend(WINDOW), []

    async def versioned(scope, receive, send):
        """As Azure does, it has no route for a call that names no version."""
        if scope["type"] == "http" and scope["query_string"] != b"api-version=7":
            unversioned.append(scope["path"])
            scope = {**scope, "path": "/absent"}
        await backend.app(scope, receive, send)

    with in_thread(versioned) as url:
        agent = Codex(tmp_path, url, ["--database", f"sqlite:///{tmp_path / 'pinfold.db'}"])
        config = agent.home / ".codex/config.toml"
        config.write_text(config.read_text().replace("env_key", 'query_params = { api-version = "7" }, env_key'))
        done = agent.ask("Say hello.")
    assert "Noted." in done.stdout and backend.received and "/v1/responses" not in unversioned
