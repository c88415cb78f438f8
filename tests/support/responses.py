"""Holds Responses API output to the OpenAI SDK's own types, and to the order of events that clients rely on."""

from openai import omit
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

_EVENT = TypeAdapter(ResponseStreamEvent)
_ENDS = ("response.completed", "response.incomplete", "response.failed")


def valid_response(response):
    Response.model_validate(response, strict=True)
    return response


def valid_stream(events):
    """Returns the final response."""
    state = ResponseStreamState(input_tools=omit, text_format=omit)
    for event in events:
        state.handle_event(_EVENT.validate_python(event, strict=True))
    types = [event["type"] for event in events]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert types[:2] == ["response.created", "response.in_progress"]
    assert [kind for kind in types if kind in _ENDS] == types[-1:]
    assert _items_one_at_a_time(events[2:-1]) == events[-1]["response"]["output"]
    return events[-1]["response"]


def _items_one_at_a_time(events):
    done, open_id, deltas = [], None, ""
    for event in events:
        kind = event["type"]
        if kind == "error":
            return done
        assert event["output_index"] == len(done)
        if kind == "response.output_item.added":
            assert open_id is None and event["item"]["id"] not in [item["id"] for item in done]
            open_id = event["item"]["id"]
        elif kind == "response.output_item.done":
            assert event["item"]["id"] == open_id and not deltas
            done, open_id = [*done, event["item"]], None
        else:
            assert event["item_id"] == open_id
            if kind.endswith(".delta"):
                deltas += event["delta"]
            elif kind.endswith(".done") and "part" not in event:
                whole = next(event[name] for name in ("text", "refusal", "arguments", "input") if name in event)
                assert deltas == whole
                deltas = ""
    assert open_id is None
    return done
