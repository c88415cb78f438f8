"""The audit can fail: someone with the database's own password changes the log, and it says so."""

import time
import uuid

import pytest
from sqlalchemy import text

from pinfold.audit import presence
from tests.support.audit import CHECKS, assert_clean, audit
from tests.support.rig import running

pytestmark = pytest.mark.spoils_log

RULE = "Never touch the exports folder."
_UNLOCK = {
    True: ["DROP TRIGGER events_no_update", "DROP TRIGGER events_no_delete", "DROP TRIGGER events_no_replace"],
    False: ["DROP TRIGGER events_append_only ON events"],
}


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def rig(request, tmp_path_factory):
    sqlite = request.param == "sqlite"
    url = (
        f"sqlite:///{tmp_path_factory.mktemp('log') / 'log.db'}"
        if sqlite
        else request.getfixturevalue("postgres").url()
    )
    with running(url) as rig:
        run(rig, *_UNLOCK[sqlite])
        yield rig


def run(rig, *statements, **values):
    rig.write(lambda c: [c.execute(text(statement), values) for statement in statements])


def codes(report, check):
    return {finding["code"] for finding in report[check]["findings"]}


class Scene:
    """Four turns with two pins and an edit, which passed their audit."""

    def __init__(self, rig):
        self.rig, self.agent = rig, rig.agent(user=uuid.uuid4().hex)
        self.pin = self.agent.pin("The refund goes out on Friday.")
        self.agent.tell(f"<pin>{RULE}</pin>")
        self.turns = [self.agent.step(output).turn for output in ("ok", "a long line\n" * 3000, "ok", "ok")]
        assert_clean(rig, self.agent.id)

    def tamper(self, *statements):
        edit, own = self.agent.events("edit.*")[0], self.agent.events("pin.created")[-1]
        values = {"turn": self.turns[2], "other": self.turns[1], "last": self.turns[-1], "pin": self.pin}
        run(
            self.rig,
            *statements,
            **values,
            edit=edit["id"],
            own=own["data"]["pin"],
            junk=b'{"kind":"policy","text":"x"}',
        )
        return audit(self.rig, self.agent.id)


_OTHER = "(SELECT {} FROM records WHERE turn = :other AND seq = 0)"
TAMPERINGS = {
    "an event's reason is rewritten": (["UPDATE events SET reason = 'routine' WHERE id = :edit"], "event_altered"),
    "an event's data is no object": (["UPDATE events SET data = '[]', refs = '7' WHERE turn = :turn"], "event_altered"),
    "an edit's event is deleted": (["DELETE FROM events WHERE id = :edit"], "chain_broken"),
    "the newest event is deleted": (["DELETE FROM events WHERE turn = :last AND seq = 1"], "event_missing"),
    "an event is moved later": (["UPDATE events SET id = id + 1000000 WHERE id = :edit"], "chain_broken"),
    "a whole turn's events are moved earlier": (
        ["UPDATE events SET id = id - 1000000 WHERE turn = :turn"],
        "chain_broken",
    ),
    "a record is overwritten": (
        ["UPDATE records SET data = :junk WHERE turn = :turn AND seq = 0"],
        "record_unreadable",
    ),
    "a record is swapped for another": (
        [f"UPDATE records SET data = {_OTHER.format('data')} WHERE turn = :last AND seq = 1"],
        "record_altered",
    ),
    "a record is given another base": (
        ["UPDATE records SET base_turn = :other WHERE turn = :last AND seq = 0"],
        ("chain_broken", "record_unreadable"),
    ),
    "a round is filed as a side call": (
        ["UPDATE records SET kind = 'side_sent' WHERE turn = :turn AND seq = 0"],
        "record_altered",
    ),
    "the newest record is deleted": (["DELETE FROM records WHERE turn = :last AND seq = 1"], "record_missing"),
    "a turn's row is deleted": (["DELETE FROM turns WHERE id = :last"], "turn_missing"),
    "a turn's status is rewritten": (["UPDATE turns SET status = 'failed' WHERE id = :turn"], "turn_altered"),
    "only a turn's row is left": (
        ["DELETE FROM records WHERE turn = :last", "DELETE FROM events WHERE turn = :last"],
        "turn_altered",
    ),
    "a middle turn is deleted everywhere": (
        [f"DELETE FROM {place} = :turn" for place in ("records WHERE turn", "events WHERE turn", "turns WHERE id")],
        "turn_missing",
    ),
    "the text is deleted without an erasure": (
        ["DELETE FROM vaults WHERE id = (SELECT vault FROM turns WHERE id = :turn)"],
        "record_missing",
    ),
    "a pin's text is rewritten": (["UPDATE pin_versions SET data = :junk WHERE pin = :pin"], "pin_altered"),
    "a pin's version is deleted": (["DELETE FROM pin_versions WHERE pin = :pin"], "pin_altered"),
    "a pin is deleted": (["DELETE FROM pins WHERE id = :pin"], "pin_missing"),
    "a pin's event is deleted": (
        ["DELETE FROM events WHERE turn IS NULL AND conversation = (SELECT scope FROM pins WHERE id = :pin)"],
        "pin_altered",
    ),
    "a marked pin's text is rewritten": (["UPDATE pin_versions SET data = :junk WHERE pin = :own"], "pin_altered"),
}


@pytest.mark.parametrize("name", TAMPERINGS)
def test_replay_fails_when(rig, name):
    statements, expected = TAMPERINGS[name]
    scene = Scene(rig)
    report = scene.tamper(*statements)
    assert report["replay"]["ok"] is False
    assert codes(report, "replay") & ({expected} if isinstance(expected, str) else set(expected)), report
    page = rig.http.get(f"/ui/conversations/{scene.agent.id}")
    assert page.status_code == 200 and "The audit found faults" in page.text and "<strong>No.</strong>" not in page.text


def test_an_edit_whose_event_is_gone_is_unexplained_in_the_audit_and_the_diff(rig):
    scene = Scene(rig)
    (finding,) = scene.tamper("DELETE FROM events WHERE id = :edit")["attribution"]["findings"]
    assert (finding["turn"], finding["turns"]) == (scene.turns[2], 2)
    rows = rig.api("GET", f"/turns/{scene.turns[3]}/diff")["data"]
    assert [row["event"] for row in rows if row["change"] == "offloaded"] == [None]


def test_prompts_that_cannot_be_read_are_not_vouched_for(rig):
    report = Scene(rig).tamper("UPDATE records SET data = :junk WHERE turn = :turn AND seq = 0")
    assert [report[check]["ok"] for check in CHECKS] == [None, None, False]


@pytest.mark.parametrize("change", ["status = 'released'", "expires_at = 1", "user_key = 'u_other'"])
def test_a_pin_that_is_switched_off_in_its_table_is_reported_absent(rig, change):
    scene = Scene(rig)
    scene.tamper(f"UPDATE pins SET {change} WHERE id = :pin")
    exchange = scene.agent.step()
    assert "refund" not in exchange.seen
    (finding,) = audit(rig, scene.agent.id)["presence"]["findings"]
    assert (finding["code"], finding["pin"], finding["turn"]) == ("pin_absent", scene.pin, exchange.turn)


def test_a_pin_that_never_reached_a_prompt_is_reported_once_it_must_have_committed(rig, monkeypatch):
    monkeypatch.setattr(presence, "GRACE", 50_000)
    scene = Scene(rig)
    scene.pin = scene.agent.pin("Stop all deploys.")
    scene.tamper("UPDATE pins SET expires_at = 1 WHERE id = :pin")
    time.sleep(0.06)
    scene.agent.step()
    assert codes(audit(rig, scene.agent.id), "presence") == {"pin_absent"}


def test_a_marked_pin_that_is_released_without_an_event_is_reported_absent(rig):
    scene = Scene(rig)
    scene.tamper("UPDATE pins SET status = 'released' WHERE id = :own")
    scene.agent.step()
    assert codes(audit(rig, scene.agent.id), "presence") == {"pin_absent"}


def test_an_erased_conversation_still_has_its_chain_checked(rig):
    scene = Scene(rig)
    rig.api("DELETE", f"/conversations/{scene.agent.id}")
    report = audit(rig, scene.agent.id)
    assert (report["turns"], report["erased"]) == (4, True)
    assert [report[check]["ok"] for check in CHECKS] == [None, None, True]
    assert codes(scene.tamper("DELETE FROM events WHERE id = :edit"), "replay") == {"chain_broken"}


def test_erasing_a_user_accounts_for_their_pins_and_for_no_one_elses(rig):
    scene, stranger = Scene(rig), uuid.uuid4().hex
    rig.api("POST", "/pins", {"kind": "state", "text": "Prefers mail.", "user": stranger})
    rig.api("DELETE", f"/users/{stranger}")
    assert_clean(rig, scene.agent.id)
    scene.tamper("DELETE FROM pins WHERE id = :pin")
    rig.api("DELETE", f"/users/{stranger}")
    assert "pin_missing" in codes(audit(rig, scene.agent.id), "replay")
