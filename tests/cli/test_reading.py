"""`log`, `show`, `diff`, `audit` and `export`, against a real gateway."""

import json

import pytest
from sqlalchemy import text
from starlette.responses import HTMLResponse, JSONResponse
from typer.testing import CliRunner

from pinfold.api.server import in_thread
from pinfold.cli import make_app
from pinfold.lab.scripted import MODEL, calling
from tests.support.rig import TOOLS, running, user

ESCAPE = "\x1b]0;title\x07\x1b[2J[bold]"


def pinfold(rig, name, *arguments, url=None):
    words = [name, *map(str, arguments), "--url", url or rig.origin]
    return CliRunner().invoke(make_app(loaded=[name]), words, catch_exceptions=False)


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    """Fourteen turns with folds, and then a retry of the last."""
    with running(f"sqlite:///{tmp_path_factory.mktemp('cli') / 'log.db'}") as rig:
        agent = rig.agent()
        agent.exchanges = [agent.step(f"{ESCAPE} \ud83d"), *agent.work(12), agent.send("First try.")]
        agent.exchanges.append(agent.step())
        yield agent


def test_log_lists_conversations_then_turns_then_events(agent):
    assert pinfold(agent.rig, "log").stdout.split("\n")[1].split()[:2] == [agent.id, "15"]
    lines = pinfold(agent.rig, "log", agent.id).stdout.splitlines()
    assert lines[7].split()[:2] == ["7", agent.exchanges[6].turn] and "continues turn 13" in lines[15]
    folds = agent.events("edit.folded")
    assert folds[0]["reason"] in pinfold(agent.rig, "log", agent.id, "--events").stdout
    assert json.loads(pinfold(agent.rig, "log", "--type", "edit.folded", "--limit", 1, "--json").stdout) == folds[-1:]


def test_the_tenants_events_name_their_conversation(agent):
    assert pinfold(agent.rig, "log", "--events", "--limit", 1).stdout.splitlines()[1].split()[1] == agent.id


def test_show_gives_the_prompt_as_harmless_text_or_as_its_exact_bytes(agent):
    shown = pinfold(agent.rig, "show", agent.id, 2).stdout
    assert "[3] tool\n    \\x1b]0;title\\x07\\x1b[2J[bold]" in shown and "\x1b" not in shown
    last = agent.exchanges[-1]
    assert pinfold(agent.rig, "show", "--json").stdout_bytes == last.calls[0].raw
    assert pinfold(agent.rig, "show", last.turn, "--received", "--json").stdout_bytes == last.request


def test_diff_names_each_change_with_its_cause(agent):
    result, fold = pinfold(agent.rig, "diff", "--text"), agent.events("edit.folded")[0]
    assert result.exit_code == 0 and f"{fold['reason']} (event {fold['id']})" in result.stdout
    assert "    [pinfold:" in result.stdout and "\x1b" not in result.stdout
    rows = json.loads(pinfold(agent.rig, "diff", agent.id, 1, "--json").stdout)["data"]
    assert [row["change"] for row in rows] == ["kept", "kept"]


def test_export_writes_the_clients_own_history_and_reply(agent, tmp_path):
    out = tmp_path / "runs.jsonl"
    assert pinfold(agent.rig, "export", "--out", out).exit_code == 0
    assert json.loads(out.read_text()) == {"messages": agent.messages[:-1], "tools": TOOLS}
    lines = pinfold(agent.rig, "export", agent.id, "--branches").stdout.splitlines()
    assert [json.loads(line)["messages"][-1]["content"] for line in lines] == ["First try.", None]
    assert pinfold(agent.rig, "export", "unknown", "--out", out).exit_code == 2 and out.read_text()


def test_eval_reads_an_export(agent, tmp_path):
    out = tmp_path / "runs.jsonl"
    pinfold(agent.rig, "export", "--out", out)
    result = CliRunner().invoke(make_app(loaded=["eval"]), ["eval", str(out), "--window", "4096"])
    assert result.exit_code == 0 and "default" in result.stdout


def test_a_responses_turn_is_shown_and_exported_in_chat_form(serve):
    rig = serve()
    rig.http.post("/v1/responses", json={"model": MODEL, "input": "Hello."})
    assert "[0] user\n    Hello." in pinfold(rig, "show", "--received").stdout
    assert [m["content"] for m in json.loads(pinfold(rig, "export").stdout)["messages"]] == ["Hello.", "Noted."]


@pytest.mark.parametrize("api", ["messages", "responses"])
@pytest.mark.parametrize("pinned", [False, True])
def test_a_prompt_that_was_sent_in_another_api_is_shown_and_can_be_had_exactly(serve, api, pinned):
    rig = serve(upstream_api=api, pins=[{"kind": "policy", "text": "Be brief."}] * pinned)
    history = {"input": "Hello."} if api == "responses" else {"messages": [user("Hello.")], "max_tokens": 50}
    rig.http.post(f"/v1/{api}", json={"model": MODEL, **history}).raise_for_status()
    shown = pinfold(rig, "show").stdout
    assert "] user\n    Hello." in shown and ("Be brief." in shown) == pinned
    assert pinfold(rig, "show", "--json").stdout_bytes == rig.backend.received[-1].raw


def test_a_reply_without_a_role_is_searched_like_any_other(serve):
    rig = serve()
    choice = {"index": 0, "message": {"content": "Round half to even."}, "finish_reason": "stop"}
    assert rig.chat([user("Hello")], JSONResponse({"choices": [choice]})).response.is_success
    assert "Round half to even." in pinfold(rig, "search", "rounding").stdout


def test_no_id_that_a_client_chooses_stops_the_audit_or_the_export(serve):
    rig, names = serve(), ["..", ".", "a/../b", "odd\uffff/id", "50%2F?#", "two\nlines"]
    for name in names:
        rig.chat([user("Hello")], session_id=name)
    audited = pinfold(rig, "audit", "--json")
    assert audited.exit_code == 0, audited.stderr
    assert [report["turns"] for report in json.loads(audited.stdout)] == [1] * len(names)
    assert len(pinfold(rig, "export").stdout.splitlines()) == len(names)
    following = [rig.api("GET", "/conversations", after=name, limit=1)["data"][0]["id"] for name in names[1:]]
    assert following == names[:-1]


def test_a_url_that_is_no_gateways_is_named_as_such(rig):
    async def site(scope, receive, send):
        if scope["type"] == "http":
            await HTMLResponse("<p>Any page.</p>")(scope, receive, send)

    with in_thread(site) as other:
        for url, cause in ((other, "Is that a pinfold gateway?"), (rig.origin.removeprefix("http://"), "http://")):
            result = pinfold(rig, "log", url=url)
            assert result.exit_code == 2 and cause in result.stderr


@pytest.mark.spoils_log
def test_audit_and_diff_exit_with_1_once_an_event_is_gone(serve):
    rig = serve()
    agent = rig.agent()
    agent.step("a long line\n" * 3000, calling("shell"))
    agent.step()
    clean = pinfold(rig, "audit")
    assert clean.exit_code == 0 and clean.stdout.count(" ok ") == 3
    statements = "DROP TRIGGER events_no_delete", "DELETE FROM events WHERE type = 'edit.offloaded'"
    rig.write(lambda connection: [connection.execute(text(each)) for each in statements])
    failed, diff = pinfold(rig, "audit", agent.id), pinfold(rig, "diff")
    assert failed.exit_code == 1 and "turn 2: Message m2 was offloaded, and no event says so." in failed.stdout
    assert diff.exit_code == 1 and "NO EVENT" in diff.stdout
    assert json.loads(pinfold(rig, "audit", "--json").stdout)[0]["replay"]["ok"] is False


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["audit", "unknown"], "no such conversation: unknown"),
        (["audit", ""], "cannot be empty"),
        (["show", "turn_unknown"], "no such turn"),
        (["show", "", 99], "There is no turn 99. The conversation has 15."),
        (["diff", "--round", 5], "no such round"),
        (["export", "--out", "."], "cannot be written"),
    ],
)
def test_what_cannot_be_done_exits_with_2_and_names_the_cause(agent, arguments, cause):
    result = pinfold(agent.rig, *arguments)
    assert result.exit_code == 2 and cause in result.stderr and not result.stdout
