"""The stream logic, at every byte boundary, on streams shaped as vLLM and llama.cpp write them."""

import copy
import json

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from pinfold.wire import sse
from pinfold.wire.chat.reply import Reply, read_chunk
from pinfold.wire.chat.stream import Relay

HIDDEN, SHOWN = ("searchContext", '{"query": "naïve ✓"}'), ("read_file", '{"path": "a/b.py"}')


def _stream(name, deltas, finish, last_delta, separator, extra):
    head = {"id": name, "object": "chat.completion.chunk", "created": 1, "model": "m"}
    choices = [{"index": 0, "delta": delta, "finish_reason": None, **extra} for delta in deltas]
    choices.append({"index": 0, "delta": last_delta, "finish_reason": finish, **extra})
    chunks = [{**head, "choices": [choice]} for choice in choices]
    chunks.append({**head, "choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 3, "total_tokens": 12}})
    lines = [f"data: {json.dumps(chunk, ensure_ascii=False)}" for chunk in chunks]
    return separator.join([lines[0], ": keep-alive", *lines[1:], "data: [DONE]", ""]).encode()


def vllm(name, text, calls):
    """A call opens with its name alone, and the last fragment rides with the finish reason."""
    deltas = [{"role": "assistant", "content": ""}, {"reasoning": "Hm."}, *({"content": piece} for piece in text)]
    for index, (tool, arguments) in enumerate(calls):
        opening = {"id": f"{name}-{index}", "type": "function", "index": index, "function": {"name": tool[:4]}}
        rest = [{"name": tool[4:]}, {"arguments": arguments[:9]}, {"arguments": arguments[9:]}]
        deltas += [
            {"content": None, "tool_calls": [piece]}
            for piece in [opening, *({"index": index, "function": f} for f in rest)]
        ]
    return _stream(
        name, deltas[:-1], "tool_calls" if calls else "stop", deltas[-1], "\n\n", {"logprobs": None, "token_ids": [7]}
    )


def llamacpp(name, text, calls):
    """A call opens with the start of its arguments, and the finish reason has a chunk of its own."""
    deltas = [
        {"role": "assistant", "content": None},
        {"reasoning_content": "Hm."},
        *({"content": piece} for piece in text),
    ]
    for index, (tool, arguments) in enumerate(calls):
        opening = {
            "index": index,
            "id": f"{name}-{index}",
            "type": "function",
            "function": {"name": tool, "arguments": "{"},
        }
        deltas += [
            {"tool_calls": [opening]},
            {"tool_calls": [{"index": index, "function": {"arguments": arguments[1:]}}]},
        ]
    return _stream(name, deltas, "tool_calls" if calls else "stop", {}, "\r\n\r\n", {})


def play(rounds, withholds, cut):
    """The chunks given before the turn's commit, and those after."""
    relay, early = Relay(wants_usage=True), []
    for raw in rounds:
        relay.begin_round(withholds)
        decoder = sse.Decoder()
        for piece in (raw[: cut % len(raw)], raw[cut % len(raw) :]):
            fed = (relay.feed(read_chunk(data)) for data in decoder.feed(piece) if data != sse.DONE)
            early += [copy.deepcopy(chunk) for chunk in fed if chunk]
    reply = relay.round.reply()
    message = reply.message
    if "tool_calls" in message:
        message["tool_calls"] = [call for call in message["tool_calls"] if call["function"]["name"] != HIDDEN[0]]
    return early, relay.close(Reply({"choices": [{**reply.choices[0], "message": message}]}))


@pytest.mark.parametrize("server", [vllm, llamacpp])
@pytest.mark.parametrize("withholds", [HIDDEN[0].__eq__, lambda _: True], ids=["proxy tools", "guards"])
def test_a_hidden_round_and_a_mixed_call_make_one_stream_wherever_the_bytes_are_cut(server, withholds):
    rounds = [server("one", ["Let me ", "look. "], [HIDDEN]), server("two", ["Voilà ✓"], [HIDDEN, SHOWN, SHOWN])]
    early, late = play(rounds, withholds, 0)
    assert all(play(rounds, withholds, cut) == (early, late) for cut in range(1, max(map(len, rounds))))

    state = ChatCompletionStreamState()
    for chunk in early + late:
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
    completion = state.get_final_completion()
    message = completion.choices[0].message
    assert (message.role, message.content, completion.usage.prompt_tokens) == ("assistant", "Let me look. Voilà ✓", 9)
    assert [(call.id, call.function.name, call.function.arguments) for call in message.tool_calls] == [
        ("two-1", *SHOWN),
        ("two-2", *SHOWN),
    ]
    assert {chunk["id"] for chunk in early + late} == {"one"}
    assert not any(choice["finish_reason"] for chunk in early for choice in chunk["choices"])
    assert [choice["finish_reason"] for chunk in late for choice in chunk["choices"] if choice["finish_reason"]] == [
        "tool_calls"
    ]
    assert not any(word in json.dumps(early + late) for word in ("sear", "query"))
    assert ("a/b.py" in json.dumps(early)) == (not withholds(SHOWN[0]))


def test_token_ids_of_a_withheld_call_are_dropped():
    early, late = play([vllm("one", [], [HIDDEN, SHOWN])], HIDDEN[0].__eq__, 0)
    assert not any(choice.get("token_ids") for chunk in early[2:] + late for choice in chunk["choices"])


@pytest.mark.parametrize("server", [vllm, llamacpp])
def test_with_nothing_to_withhold_chunks_pass_as_they_came(server):
    raw = server("one", ["Hel", "lo"], [SHOWN])
    chunks = [json.loads(data) for data in sse.Decoder().feed(raw)[:-1]]
    early, late = play([raw], None, 0)
    assert early[: len(chunks) - 2] == chunks[:-2]
    assert late[-1] == chunks[-1]


@pytest.mark.parametrize("text", ["naïve ✓", "half a pair \ud83d", "two\n\nlines }"])
def test_a_chunk_keeps_its_text_and_numbers_through_a_frame_of_its_own(text):
    chunk = {"choices": [{"delta": {"content": text}}], "seed": 2**70, "logprob": -1e-07}
    decoder = sse.Decoder()
    for written in (sse.frame(chunk), sse.frame(chunk, "named"), f"data: {json.dumps(chunk)}\r\n\r\n".encode()):
        assert list(map(read_chunk, decoder.feed(written))) == [chunk]
