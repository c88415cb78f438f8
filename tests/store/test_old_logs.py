"""A log that any release wrote still replays and passes its audit.

Each release adds its own with `python -m tests.store.test_old_logs`. A released one is never written again.
"""

import hashlib
import json
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import select

from pinfold import __version__
from pinfold.lab.scripted import MODEL, ScriptedBackend, calling
from pinfold.store import tables
from tests.support.audit import assert_clean
from tests.support.old_log import restore
from tests.support.rig import ADMIN_KEY, build_log, result_of, running

FOLDER = Path(__file__).with_name("old_logs")
WINDOW = 2048


def digest(body):
    return hashlib.sha256(body).hexdigest()


@pytest.mark.parametrize("release", sorted(path.stem for path in FOLDER.glob("*.sql")))
def test_an_old_log_replays_and_passes_its_audit(serve, database, release):
    restore(FOLDER / f"{release}.sql", database)
    rig = serve(database)
    received_upstream = json.loads((FOLDER / f"{release}.json").read_text())
    for turn, rounds in received_upstream.items():
        assert [digest(rig.sent(turn, round=number)) for number in range(len(rounds))] == rounds
    assert_clean(rig)
    assert "Refunds resume on Monday." in rig.agent(user="ada").step().seen


def test_migrating_counts_the_tokens_and_folds_that_an_old_log_kept_in_its_events(serve, database):
    restore(FOLDER / "0.1.0.sql", database)
    store = serve(database).gateway.database
    turns, events = (
        result_of(store.read(lambda c, t=t: c.execute(select(t)).all())) for t in (tables.turns, tables.events)
    )
    assert sum(turn.folds for turn in turns) and sum(turn.cost_cached for turn in turns)
    for turn in turns:
        own = [event for event in events if event.turn == turn.id]
        assert turn.folds == sum(event.type == "edit.folded" for event in own)
        assert turn.cost_cached == sum(event.data.get("cached_tokens", 0) for event in own)
        assert 0 <= turn.unedited_cached <= turn.unedited_prompt == turn.tokens_received


def play(rig):
    """Every kind of pin, most kinds of edit, a hidden round, a model's edit and a Responses turn."""
    pin = rig.api("POST", "/pins", {"kind": "state", "text": "Refunds are paused.", "user": "ada", "placement": "tail"})
    agent = rig.agent(user="ada")
    agent.pin("No mail.", guard={"tool": "mail", "allow": False})
    agent.tell("<pin>The ledger is read-only.</pin>\nNever push to the release branch.")
    exchanges = [
        agent.step(build_log(0, 120)),
        agent.step("ok", calling("readChunk", ref="m3:40-42"), calling("shell")),
    ]
    rig.api("PUT", f"/pins/{pin['id']}", {"text": "Refunds resume on Monday."})
    exchanges += agent.work(5)
    assert agent.events("edit.offloaded") and agent.events("edit.folded")
    editor = rig.agent(profile="editor")
    edit = calling("editContext", edits=[{"op": "replace", "ref": "m2", "text": "It built."}])
    exchanges += [editor.step(build_log(1)), editor.step("ok", edit, calling("shell"))]
    rounds = {exchange.turn: [digest(call.raw) for call in exchange.calls] for exchange in exchanges}
    response = rig.http.post("/v1/responses", json={"model": MODEL, "input": "Hello."})
    return rounds | {response.headers["x-pinfold-turn"]: [digest(rig.backend.received[-1].raw)]}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        with running(f"sqlite:///{folder}/log.db", ScriptedBackend(WINDOW), admin_key=ADMIN_KEY) as rig:
            (FOLDER / f"{__version__}.json").write_text(json.dumps(play(rig), indent=1) + "\n")
        with closing(sqlite3.connect(f"{folder}/log.db")) as connection:
            (FOLDER / f"{__version__}.sql").write_text("\n".join(connection.iterdump()) + "\n")
