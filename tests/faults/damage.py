"""Strategies that damage a valid document in a few places. Wholly random JSON would stop at a parser's first check."""

import copy
import json

from hypothesis import strategies as st

_ODD_TEXT = ["", "\x00", "\ud83d", "<|endoftext|>", "<pin>", "[pinfold: x]", "{", "user", "tool", "assistant", "system"]
_SCALARS = st.sampled_from([None, True, False, 0, -1, 1, 2**31, 2**64, 0.5, 1e308, *_ODD_TEXT]) | st.text(max_size=8)
_KEYS = st.sampled_from(["type", "text", "name", "function", "index", "role", "content", "id", "\ud83d"])
VALUES = st.recursive(
    _SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner, max_size=2), max_leaves=4
)


def _places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from _places(value[key])


@st.composite
def reshaped(draw, document):
    """The document with up to three values replaced or removed."""
    document = copy.deepcopy(document)
    for _ in range(draw(st.integers(1, 3))):
        if places := list(_places(document)):
            holder, key = places[draw(st.integers(0, len(places) - 1))]
            if draw(st.integers(0, 3)):
                holder[key] = copy.deepcopy(draw(VALUES))
            else:
                del holder[key]
    return document


@st.composite
def _spliced(draw, raw):
    start = draw(st.integers(0, len(raw)))
    odd = st.sampled_from([b"\xff", b"\xed\xa0\xbd", b'"', b"\\", b"NaN", b"1e999", b"9" * 5000, b"[" * 2000])
    return raw[:start] + draw(odd | st.binary(max_size=3)) + raw[start + draw(st.integers(0, 3)) :]


def damaged(document):
    """Bytes: the document reshaped, or its text broken."""
    return reshaped(document).map(lambda value: json.dumps(value).encode()) | _spliced(json.dumps(document).encode())


CALL = {"id": "call_1", "type": "function", "function": {"name": "read", "arguments": '{"path": "a.py"}'}}
REQUEST = {
    "model": "m",
    "messages": [
        {"role": "system", "content": "Be brief."},
        {
            "role": "user",
            "content": [
                {"type": "text", "text": "<pin>Never deploy.</pin> Read a.py."},
                {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
            ],
        },
        {"role": "assistant", "content": None, "reasoning_content": "First read it.", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "call_1", "content": "print(1)"},
        {"role": "user", "content": "Ask before you write.", "pinfold": {"pin": "policy"}},
    ],
    "tools": [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}],
    "tool_choice": "auto",
    "response_format": {"type": "text"},
    "stream": False,
    "stream_options": {"include_usage": True},
    "max_tokens": 50,
    "n": 1,
    "user": "u",
}
USAGE = {"prompt_tokens": 9, "completion_tokens": 3, "total_tokens": 12, "prompt_tokens_details": {"cached_tokens": 0}}
COMPLETION = {
    "id": "c",
    "object": "chat.completion",
    "choices": [
        {
            "index": 0,
            "message": {"role": "assistant", "content": "Reading.", "reasoning": "So.", "tool_calls": [CALL]},
            "finish_reason": "tool_calls",
        }
    ],
    "usage": USAGE,
}
_DELTAS = [
    ({"role": "assistant", "content": "Réading."}, None),
    ({"tool_calls": [{"index": 0, "id": "call_1", "type": "function", "function": {"name": "read"}}]}, None),
    ({"tool_calls": [{"index": 0, "function": {"arguments": '{"path": "a.py"}'}}]}, "tool_calls"),
]
CHUNKS = [
    *({"id": "c", "choices": [{"index": 0, "delta": delta, "finish_reason": end}]} for delta, end in _DELTAS),
    {"id": "c", "choices": [], "usage": USAGE},
]
_CACHED = {"cache_control": {"type": "ephemeral"}}
_PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
_PAGE = {"type": "document", "title": "Notes", "source": {"type": "text", "media_type": "text/plain", "data": "Calm."}}
MESSAGES_REQUEST = {
    "model": "m",
    "system": [{"type": "text", "text": "Be brief.", **_CACHED}],
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "<pin>Never deploy.</pin> Read a.py."}, _PAGE]},
        {"role": "system", "content": "The agent types are: Explore."},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "First read it.", "signature": "c2ln"},
                {"type": "tool_use", "id": "toolu_1", "name": "read", "input": {"path": "a.py"}},
            ],
        },
        {
            "role": "user",
            "content": [
                {
                    "type": "tool_result",
                    "tool_use_id": "toolu_1",
                    "is_error": False,
                    "content": [{"type": "text", "text": "print(1)"}, _PICTURE],
                },
                {"type": "text", "text": "Ask before you write.", **_CACHED},
            ],
        },
    ],
    "tools": [
        {"name": "read", "description": "Reads a file.", "input_schema": {"type": "object"}},
        {"name": "fetch", "input_schema": {"type": "object"}, "defer_loading": True},
    ],
    "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 20},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {"type": "object"}}},
    "context_management": {"edits": [{"type": "compact_20260112", "trigger": {"type": "input_tokens", "value": 9000}}]},
    "metadata": {"user_id": "u"},
    "stop_sequences": ["END"],
    "stream": False,
    "max_tokens": 50,
}
RESPONSES_REQUEST = {
    "model": "m",
    "instructions": "Be brief.",
    "input": [
        {
            "type": "additional_tools",
            "role": "developer",
            "tools": [{"type": "namespace", "name": "functions", "tools": [{"type": "custom", "name": "exec"}]}],
        },
        {"role": "user", "content": [{"type": "input_text", "text": "Read a.py."}]},
        {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "First read it."}]},
        {"type": "function_call", "call_id": "call_1", **CALL["function"]},
        {"type": "function_call_output", "call_id": "call_1", "output": "print(1)"},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "And now to run it."}]},
        {"type": "custom_tool_call", "call_id": "call_2", "name": "exec", "input": "text(1)"},
        {"type": "custom_tool_call_output", "call_id": "call_2", "output": [{"type": "input_text", "text": "1"}]},
    ],
    "tools": [{"type": "function", "name": "read", "parameters": {"type": "object"}}],
    "tool_choice": "auto",
    "text": {"format": {"type": "text"}},
    "reasoning": {"effort": "low"},
    "previous_response_id": None,
    "truncation": "auto",
    "include": ["reasoning.encrypted_content"],
    "context_management": [{"type": "compaction", "compact_threshold": 9000}],
    "stream": False,
    "max_output_tokens": 50,
    "user": "u",
}
