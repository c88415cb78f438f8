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

from pinfold import __version__
from pinfold.lab.scripted import MODEL, ScriptedBackend, calling
from tests.support.audit import assert_clean
from tests.support.rig import build_log, running

FOLDER = Path(__file__).with_name("old_logs")
WINDOW = 2048


def digest(body):
    return hashlib.sha256(body).hexdigest()


@pytest.mark.parametrize("release", sorted(path.stem for path in FOLDER.glob("*.sql")))
def test_an_old_log_replays_and_passes_its_audit(serve, tmp_path, release):
    with closing(sqlite3.connect(tmp_path / "old.db")) as connection:
        connection.executescript((FOLDER / f"{release}.sql").read_text())
    rig = serve(f"sqlite:///{tmp_path / 'old.db'}")
    received_upstream = json.loads((FOLDER / f"{release}.json").read_text())
    for turn, rounds in received_upstream.items():
        assert [digest(rig.sent(turn, round=number)) for number in range(len(rounds))] == rounds
    assert_clean(rig)
    assert "Refunds resume on Monday." in rig.agent(user="ada").step().seen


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
        with running(f"sqlite:///{folder}/log.db", ScriptedBackend(WINDOW)) as rig:
            (FOLDER / f"{__version__}.json").write_text(json.dumps(play(rig), indent=1) + "\n")
        with closing(sqlite3.connect(f"{folder}/log.db")) as connection:
            (FOLDER / f"{__version__}.sql").write_text("\n".join(connection.iterdump()) + "\n")
