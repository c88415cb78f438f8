"""Whatever bytes arrive, a parser gives a value or an error that the client can be sent."""

import json
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold.core.errors import ApiError
from pinfold.core.json import dump
from pinfold.wire import sse
from pinfold.wire.chat.message import parse_message
from pinfold.wire.chat.reply import Reply, read_chunk
from pinfold.wire.chat.request import Parser
from pinfold.wire.chat.stream import Relay
from tests.faults.damage import CHUNKS, COMPLETION, REQUEST, damaged, reshaped

fuzz = settings(max_examples=500, derandomize=True, deadline=None)


def assert_sendable(error, status):
    assert error.status == status
    assert json.loads(dump(error.body()))["error"]["message"]


def assert_storable(reply):
    """The reply comes back as a message in the next request."""
    assert parse_message(dump(reply.message | {"role": "assistant"}), len).calls == reply.calls
    assert isinstance(json.loads(reply.raw), dict)


@fuzz
@given(damaged(REQUEST))
def test_a_damaged_request_is_refused_with_400_or_kept_byte_for_byte(raw):
    parser = Parser(len)
    try:
        request = parser.request(parser.split(raw))
    except ApiError as error:
        assert_sendable(error, 400)
    else:
        assert b"".join(request.fragments) == raw
        assert len(request.system + request.history) == len(json.loads(raw)["messages"])
        assert all(message.body.encode() is not None for message in request.history)


@fuzz
@given(damaged(COMPLETION))
def test_a_damaged_completion_is_refused_with_502_or_can_be_stored(raw):
    try:
        reply = Reply.read(raw)
    except ApiError as error:
        assert_sendable(error, 502)
    else:
        assert reply.raw == raw
        assert_storable(reply)


@fuzz
@given(reshaped(CHUNKS), st.sampled_from([None, lambda name: True, lambda name: False]))
def test_a_damaged_stream_is_refused_with_502_or_the_client_gets_what_is_stored(chunks, withholds):
    relay = Relay(wants_usage=True)
    relay.begin_round(withholds)
    try:
        for chunk in chunks:
            relay.feed(read_chunk(dump(chunk)))
        if not relay.round.finished:
            return
        reply = relay.round.reply()
        relay.close(reply)
    except ApiError as error:
        assert_sendable(error, 502)
    else:
        assert_storable(reply)
        seen = relay.seen.reply()
        assert (seen.text, sorted(seen.calls)) == (reply.text, sorted(reply.calls))


def decode(pieces):
    decoder = sse.Decoder()
    return [event for piece in pieces for event in decoder.feed(piece)] + decoder.close()


def cut(raw, places):
    return [raw[start:end] for start, end in pairwise([0, *sorted(places), len(raw)])]


@fuzz
@given(st.lists(st.text(), max_size=4), st.sampled_from([b"\n", b"\r\n"]), st.sets(st.integers(0, 120)))
def test_events_survive_any_cutting_of_the_stream(texts, newline, places):
    raw = b"".join(sse.KEEP_ALIVE + sse.frame({"text": text}) for text in texts).replace(b"\n", newline)
    assert [json.loads(event)["text"] for event in decode(cut(raw, places))] == texts


@fuzz
@given(
    st.lists(st.sampled_from([b"data:", b"\n", b"\r", b":", b" "]) | st.binary(max_size=3)), st.sets(st.integers(0, 40))
)
def test_arbitrary_bytes_decode_the_same_however_they_are_cut(pieces, places):
    raw = b"".join(pieces)
    assert decode(cut(raw, places)) == decode([raw])
