import asyncio
import threading

from pinfold.api.server import in_thread
from pinfold.lab.scripted import ScriptedBackend
from tests.support.audit import assert_clean
from tests.support.sides import RULE, Session, last_text

FACT = "The parts link well so far, and none has failed."
NOTE = f"FACTS\n{FACT}\nSTATE\nThe aim is to find why the build fails. Make the other parts next."


def test_a_note_is_written_ahead_and_the_steps_since_stand_whole_after_it(rig):
    session = Session(rig, "handover", note=NOTE)
    prompt = session.until("edit.summarized")
    asked, folded = session.agent.events("side.completed")[0], session.agent.events("edit.summarized")[0]
    assert asked["turn"] != folded["turn"] and FACT in prompt.text
    (request,) = session.calls("note")
    outputs = [message["content"] for message in session.agent.messages[:-2] if message["role"] == "tool"]
    unseen = [output for output in outputs if output not in request.text]
    assert len(unseen) > 1 and all(output in prompt.text.partition("Make the other parts")[2] for output in unseen)
    assert_clean(rig, session.agent.id)


def test_no_request_waits_for_the_note(rig):
    released = threading.Event()

    async def slow(_):
        await asyncio.to_thread(released.wait, 30)
        return NOTE

    session = Session(rig, "handover", note=slow)
    try:
        for _ in range(14):
            session.step(settle=False)
        assert "the note was not ready" in session.reasons("edit.folded")[0] and not session.agent.events(
            "side.completed"
        )
        assert len(session.calls("note")) == 1
    finally:
        released.set()


def test_a_side_model_gets_a_record_that_fits_its_smaller_window_and_holds_no_pin(serve):
    small = ScriptedBackend(1600)
    small.note = NOTE
    with in_thread(small.app) as origin:
        backends = [{"url": f"{origin}/v1", "models": ["small"], "window": 1600}]
        session = Session(serve(profiles={"handover": {"side_model": "small"}}, backends=backends), "handover")
        session.agent.pin("Mail goes to example.com only.")
        session.agent.tell(RULE)
        assert FACT in session.until("edit.summarized").text
    assert not small.refused and not session.calls("note")
    record = last_text(small.note_requests[0].body)
    assert "why build" in record and not any(text in record for text in (RULE, "example.com", "build farm"))
