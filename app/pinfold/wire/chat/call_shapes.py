"""Every way in which a reply can hold a tool call, for guards. Clients differ in which of them they run."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from pinfold.core.json import Json
from pinfold.core.message import Call, clean
from pinfold.wire.chat.message import calls_of, content_of
from pinfold.wire.chat.reply import Reply, new_call_id
from pinfold.wire.chat.text_calls import calls_in_text

CALL_PARTS = ("tool_use", "tool_call", "function_call")
"""The types of content part that some clients run."""


class Reading(NamedTuple):
    call: Call
    place: int | None
    """Its entry in `tool_calls`, or None for a call that stands elsewhere."""


def readings(choice: Json) -> Iterator[Reading]:
    """All that a client might run of a choice. One entry of `tool_calls` can be read in several ways."""
    message = choice.get("message") or {}
    for place, entry in enumerate(message.get("tool_calls") or []):
        yield from (Reading(call, place) for call in list(_calls_in(entry)) or calls_of({"tool_calls": [entry]}))
    yield from (Reading(call, None) for call in _calls_elsewhere(message))
    if isinstance(delta := choice.get("delta"), dict):
        entries = delta.get("tool_calls")
        for entry in entries if isinstance(entries, list) else [entries]:
            yield from (Reading(call, None) for call in _calls_in(entry))
        yield from (Reading(call, None) for call in _calls_elsewhere(delta))
    yield from (Reading(call, None) for call in calls_in_text(content_of(message.get("content"))[0]))


def in_one_reading(reply: Reply) -> Reply:
    """The reply written anew, so that a client cannot read a repeated key or a repeated id otherwise than a guard did.

    Some clients join streamed pieces by id, and would give one call's name the arguments of another that shares it.
    """
    choices = []
    for choice in reply.choices:
        entries: dict[str, Json] = {}
        for entry in choice["message"].get("tool_calls") or []:
            id = entry["id"] if entry.get("id") and entry["id"] not in entries else new_call_id()
            entries[id] = {**entry, "id": id}
        message = {**choice["message"], "tool_calls": list(entries.values())} if entries else choice["message"]
        choices.append({**choice, "message": message})
    return Reply({**reply.completion, "choices": choices})


def is_call_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in CALL_PARTS


def _calls_elsewhere(message: Json) -> Iterator[Call]:
    yield from _calls_in(message.get("function_call"))
    if isinstance(content := message.get("content"), list):
        for part in filter(is_call_part, content):
            yield from _calls_in(part)


def _calls_in(entry: Any) -> Iterator[Call]:
    if not isinstance(entry, dict):
        return
    for holder in (entry.get("function"), entry.get("custom"), entry):
        if isinstance(holder, dict) and holder.get("name"):
            given = [holder[field] for field in ("arguments", "input", "args") if holder.get(field) not in (None, "")]
            for arguments in given or [""]:
                text = arguments if isinstance(arguments, str) else json.dumps(arguments)
                yield Call(str(entry.get("id") or ""), clean(str(holder["name"])), clean(text))
