"""A deployment that a release left in mid-work opens whole, and its conversations carry on.

Each release adds its own with `python -m tests.store.test_upgrade`. A released one is never written again.
"""

import hashlib
import json
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import update

from pinfold import __version__
from pinfold.lab.scripted import ScriptedBackend, calling
from pinfold.store import ids, tables
from pinfold.store.keys import revoke
from tests.support.audit import assert_clean
from tests.support.old_log import restore
from tests.support.rig import ADMIN_KEY, build_log, running

FOLDER = Path(__file__).with_name("old_logs") / "deployments"
RELEASES = sorted(path.stem for path in FOLDER.glob("*.sql"))
WINDOW = 4096
TYPED_RULES = ["The ledger is read-only.", "Never push to the release branch."]
REGISTERED = ["Refunds are paused.", "No mail."]
PROJECT, PUSH_RULE, PUSH = "/srv/shop", "Pushing needs a go-ahead.", "git push origin main"
FACT = "The parts link well so far, and none has failed."


def digest(body):
    return hashlib.sha256(body).hexdigest()


def sign_in(rig, key):
    rig.http.headers["authorization"] = f"Bearer {key}"


@pytest.fixture(params=RELEASES)
def upgraded(request, serve, database):
    """Today's gateway on an old release's database, and what that release's clients knew."""
    restore(FOLDER / f"{request.param}.sql", database)
    rig, known = serve(database), json.loads((FOLDER / f"{request.param}.json").read_text())
    sign_in(rig, known["keys"]["admin"])
    return rig, known


def test_its_turns_replay_and_its_keys_memories_and_erasures_hold(upgraded):
    rig, known = upgraded
    for turn, rounds in known["sent"].items():
        assert [digest(rig.sent(turn, round=number)) for number in range(len(rounds))] == rounds
    assert_clean(rig)
    assert "prefers tea" in json.dumps(rig.api("GET", "/memories", user="grace"))
    assert rig.http.get(f"/api/v1/turns/{known['erased_turn']}/sent").status_code == 410
    assert rig.api("GET", "/report")["total"]["turns"] == len(known["sent"]) + 1
    statuses = {}
    for name, key in {**known["keys"], "none": "none"}.items():
        sign_in(rig, key)
        statuses[name] = rig.http.get("/v1/models").status_code, rig.http.get("/api/v1/pins").status_code
    assert statuses == {"admin": (200, 200), "client": (200, 403), "revoked": (401, 401), "none": (401, 401)}


def test_its_conversations_carry_on_with_their_pins_and_guards(upgraded):
    rig, known = upgraded
    for old in known["conversations"]:
        agent = rig.agent(named=False)
        agent.headers, agent.messages = old["headers"], old["messages"]
        first = agent.step("ok", calling("mail"), calling("shell"))
        assert rig.api("GET", f"/turns/{first.turn}")["parent"] == old["last_turn"]
        assert [call["function"]["name"] for call in first.message["tool_calls"]] == ["shell"]
        for exchange in [first, *agent.work(9)]:
            assert [text for text in TYPED_RULES + REGISTERED if text not in exchange.seen] == []
        assert agent.id == old["id"]
    assert_clean(rig)


def test_this_release_has_stored_its_own():
    assert __version__ in RELEASES and (FOLDER.parent / f"{__version__}.sql").exists()


@pytest.mark.parametrize("upgraded", RELEASES[RELEASES.index("0.2.0") + 1 :], indirect=True)
def test_its_project_keeps_its_note_its_held_call_and_its_command_guard(upgraded):
    rig, known = upgraded
    an_hour_on = update(tables.holds).values(expires_at=ids.now() + 3600 * 10**6)  # as if the upgrade came at once
    rig.write(lambda connection: connection.execute(an_hour_on))
    agent, old = rig.agent(), known["in_a_project"]
    agent.headers, agent.messages = old["headers"], old["messages"]
    assert [hold["id"] for hold in rig.api("GET", "/holds")["data"]] == [old["hold"]]
    agent.tell("yes")
    released = agent.step("pushed")
    assert not released.calls and PUSH in released.message["tool_calls"][0]["function"]["arguments"]
    again = agent.step("ok", calling("shell", command=f"cd src && {PUSH}"))
    assert FACT in again.seen and PUSH_RULE in again.seen
    assert again.response.headers["x-pinfold-held"] != old["hold"] and not again.message.get("tool_calls")
    assert PUSH_RULE not in rig.agent(project="/srv/blog").step().seen
    assert_clean(rig)


def play_in_a_project(rig):
    """A fold with a model's note, and a call that the project's command guard holds."""
    guard = {"command": "git push", "action": "confirm"}
    rig.api("POST", "/pins", {"kind": "policy", "text": PUSH_RULE, "guard": guard, "project": PROJECT})
    rig.backend.note = f"FACTS\n{FACT}\nSTATE\nThe aim is to find why the build fails. Make the other parts next."
    agent, exchanges = rig.agent(project=PROJECT), []
    while not exchanges or FACT not in exchanges[-1].seen:
        exchanges += agent.work(1)
        assert len(exchanges) < 20
    exchanges.append(agent.step("ok", calling("shell", command=PUSH)))
    hold = exchanges[-1].response.headers["x-pinfold-held"]
    return exchanges, {"headers": agent.headers, "messages": agent.messages, "hold": hold}


def play(rig):
    """Folds, every source of pin, a blocked call, keys, a memory and an erasure. Returns what the clients know."""
    keys = {"admin": rig.key(), "client": rig.key(role="client"), "revoked": rig.key()}
    rig.write(lambda connection: revoke(connection, keys["revoked"]))
    sign_in(rig, keys["admin"])
    rig.api("POST", "/pins", {"kind": "state", "text": REGISTERED[0]})
    exchanges, conversations = [], []
    for agent in (rig.agent(user="ada"), rig.agent(named=False)):
        agent.tell(f"<pin>{TYPED_RULES[0]}</pin>\n{TYPED_RULES[1]}")
        exchanges.append(agent.step(build_log(0, 120)))
        agent.pin(REGISTERED[1], guard={"tool": "mail", "allow": False})
        exchanges += [agent.step("ok", calling("mail"), calling("shell")), *agent.work(9)]
        assert agent.events("edit.folded") and agent.events("guard.blocked")
        last_turn = exchanges[-1].turn
        conversations.append(
            {"id": agent.id, "headers": agent.headers, "messages": agent.messages, "last_turn": last_turn}
        )
    keeper = rig.agent(user="grace", profile="agentic")
    exchanges.append(
        keeper.step(
            "ok",
            calling("memorize", key="drink", summary="What she drinks", content="She prefers tea."),
            calling("shell"),
        )
    )
    assert rig.api("GET", "/memories")["data"]
    doomed = rig.agent()
    erased_turn = doomed.step().turn
    rig.api("DELETE", f"/conversations/{doomed.id}")
    more, in_a_project = play_in_a_project(rig)
    sent = {exchange.turn: [digest(call.raw) for call in exchange.calls] for exchange in exchanges + more}
    known = {"keys": keys, "sent": sent, "conversations": conversations, "erased_turn": erased_turn}
    return known | {"in_a_project": in_a_project}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        with running(f"sqlite:///{folder}/log.db", ScriptedBackend(WINDOW), admin_key=ADMIN_KEY) as rig:
            (FOLDER / f"{__version__}.json").write_text(json.dumps(play(rig), indent=1) + "\n")
        with closing(sqlite3.connect(f"{folder}/log.db")) as connection:
            (FOLDER / f"{__version__}.sql").write_text("\n".join(connection.iterdump()) + "\n")
