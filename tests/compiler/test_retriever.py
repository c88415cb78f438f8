"""The one index: the same answers however it grew, each message read once, and a bounded cache."""

import pytest

from pinfold.compiler.retrieval.index import Index, Segment
from pinfold.compiler.retrieval.search import Retriever, ranked
from pinfold.core.caches import Caches
from tests.support.rig import user
from tests.support.runs import chat, parsed, work

HISTORY = parsed([*chat(40), *work(10), *chat(100, 1)])
EVERYTHING = ((0, len(HISTORY)),)


@pytest.fixture
def read(monkeypatch):
    """The texts that have been indexed."""
    texts, index = [], Segment.of
    monkeypatch.setattr(Segment, "of", lambda given, **facts: texts.extend(given) or index(given, **facts))
    return texts


def test_a_grown_index_ranks_as_one_made_at_once():
    retriever = Retriever()
    for end in range(1, len(HISTORY), 7):
        retriever.index(HISTORY[:end], EVERYTHING)
    flat = Index.of([message.body for message in HISTORY])
    for query in ("owls point 17", "make part-3", "fact 39 about violins"):
        assert ranked(retriever.index(HISTORY, EVERYTHING), query, 50) == ranked(flat, query, 50) != []


def test_a_growing_branch_reads_each_message_once(read):
    retriever = Retriever()
    for end in range(1, len(HISTORY) + 1):
        retriever.index(HISTORY[:end], EVERYTHING)
    assert read == [message.body for message in HISTORY]


def test_branches_share_their_past_and_nothing_else(read):
    retriever = Retriever()
    for own, other in [("walrus", "narwhal"), ("narwhal", "walrus")] * 2:
        index = retriever.index([*HISTORY, *parsed([user(own)])], EVERYTHING)
        assert ranked(index, own)
        assert not ranked(index, other)
    assert len(read) == len(HISTORY) + 2


def test_only_the_messages_asked_for_are_searched():
    hits = ranked(Retriever().index(HISTORY, ((4, 9), (120, 121))), "fact", 50)
    assert {hit.ref.number for hit in hits} == {4, 6, 8, 120}


@pytest.mark.parametrize("cache_bytes", [1, 30_000])
def test_the_cache_keeps_its_size_and_searches_still_work(cache_bytes):
    retriever = Retriever(caches := Caches(cache_bytes))
    for seed in range(8):
        assert ranked(retriever.index(parsed(chat(40, seed)), EVERYTHING), "fact 7", 1)[0].ref.number in range(14, 80)
        assert caches.bytes <= cache_bytes
