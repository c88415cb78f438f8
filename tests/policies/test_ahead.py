import threading

import pytest

from pinfold.compiler.analysis.facts import is_studied
from pinfold.policies.background import MOST_JOBS
from pinfold.wire.body import split
from tests.support.audit import assert_clean
from tests.support.lingua import stand_in
from tests.support.rig import WINDOW, build_log, say, user
from tests.support.sides import RULE, Session

SENTENCES = (
    "The keeper of the lighthouse wrote that the lamp was very hard to clean in the winter of {year}. "
    "It is a really long climb to the top of the tower, and the oil was not to be left on the stairs. "
)


def prose(index):
    return SENTENCES.format(year=1800 + index) * 4


def mixed(index):
    return prose(index) if index % 2 else build_log(index)


class Recording:
    """Stands where the compressor does, to see what it is given."""

    available = True

    def __init__(self, cut=lambda text: text.replace("the ", "")):
        self.given, self.cut = [], cut

    def compress(self, text, rate):
        self.given.append(text)
        return self.cut(text)


def with_compressor(serve, compressor):
    rig = serve()
    rig.gateway.services.compressor = compressor
    return rig


@pytest.mark.torch
def test_llmlinguas_output_is_prepared_in_the_background_and_used_at_the_next_fold(serve, tmp_path):
    session = Session(serve(compressor=stand_in(tmp_path / "weights")))
    prompt = session.until("edit.folded", mixed)
    compressed = session.agent.events("edit.compressed")
    assert compressed and all(e["actor"] == "llmlingua" and e["tokens_after"] < e["tokens_before"] for e in compressed)
    assert {event["turn"] for event in compressed} == {session.last.turn}
    kept = prompt.text.partition("with words left out]\n")[2].partition("\n")[0]
    original = session.agent.get(f"/messages/{compressed[0]['refs'][0]}")["text"]
    words = iter(original.split())
    assert len(original) // 4 < len(kept) < 0.8 * len(original) and all(word in words for word in kept.split())
    assert " not " in kept
    assert_clean(session.rig)


def test_the_compressor_gets_prose_only_each_text_once_and_never_a_pin(serve):
    compressor = Recording()
    session = Session(with_compressor(serve, compressor))
    session.agent.tell(f"{RULE} <pin>The lamp stays lit.</pin>\n" + prose(50) * 3)
    session.step()
    session.agent.tell("Now build the rest.")
    prompt = session.until("edit.compressed", mixed)
    assert RULE in prompt.text and "The lamp stays lit." in prompt.text
    assert any("(pinned)" in text for text in compressor.given)
    assert len(set(compressor.given)) == len(compressor.given) > 1
    assert not any(word in text for text in compressor.given for word in ("exports", "stays lit", "unit_"))


def test_a_compressor_that_fails_leaves_the_fold_as_it_would_be(serve):
    compressor = Recording(lambda _: None)
    session = Session(with_compressor(serve, compressor))
    assert "words left out" not in session.until("edit.folded", mixed).text
    assert compressor.given and not session.agent.events("edit.compressed")


def test_a_stuck_compressor_holds_up_no_request_and_the_jobs_behind_it_are_bounded(serve):
    released = threading.Event()
    rig = with_compressor(serve, Recording(lambda _: released.wait(60) and None))
    try:
        for _ in range(MOST_JOBS + 3):
            session = Session(rig)
            session.agent.messages += [m for index in range(10) for m in (say(prose(index)), user("More."))]
            session.step(settle=False)
        for _ in range(8):
            session.step(settle=False)
        assert session.agent.events("edit.folded")
        assert len(rig.gateway.services._jobs) - 1 == MOST_JOBS
    finally:
        released.set()


def test_a_short_conversation_is_not_worked_on(serve):
    compressor = Recording()
    session = Session(with_compressor(serve, compressor))
    for index in range(3):
        session.step(prose(index))
    assert not compressor.given


def test_messages_are_studied_between_turns_once_a_fold_is_near(serve):
    session = Session(serve())

    def is_newest_result_studied():
        raw = session.step().raw
        return is_studied(session.rig.gateway.services.parser.message(split(raw, "messages", 100).items[-1]))

    studied = [(is_newest_result_studied(), session.last.response.headers["x-pinfold-tokens-sent"]) for _ in range(9)]
    near = [is_done for is_done, tokens in studied if 0.6 * WINDOW < int(tokens) < 0.7 * WINDOW]
    assert near and all(near) and not any(is_done for is_done, _ in studied[:3])
