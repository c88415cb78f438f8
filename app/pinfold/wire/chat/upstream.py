"""Chat Completions as a backend's API: its record, and a prompt as one backend will take it. Most need no change."""

from pinfold.core.json import Json, dump, load
from pinfold.core.message import marker
from pinfold.wire.api import Api
from pinfold.wire.body import Payload, assemble
from pinfold.wire.chat.message import content_of
from pinfold.wire.chat.reply import Reply, read_chunk
from pinfold.wire.opaque import ENVELOPE, NATIVE_FIELDS
from pinfold.wire.outgoing import Change, Encoded, Outgoing, adapt_fields, compaction_off, untranslated

_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens")
_REASONING = frozenset({"reasoning", "reasoning_content"})
_MEDIA_FOLLOWS = marker("attachments of this result follow")
_MEDIA_OPENING = marker("attachments of the tool results above, not from the user")
_MEDIA_CLOSING = marker("end of the attachments")


def encode(outgoing: Outgoing) -> Encoded:
    prompt, client = outgoing.prompt, outgoing.client_api or CHAT_API
    fields = dict(prompt.fields)
    changes = compaction_off(_stop_cutting(fields) if outgoing.protects else [])
    changes += _rename_output_limit(fields, outgoing) + adapt_fields(fields, outgoing, _OUTPUT_LIMITS)
    messages = outgoing.messages(changes, presume_late_system=not client.sends_late_system)
    messages = _without_foreign_fields(messages, outgoing, changes)
    if client is not CHAT_API:
        messages = _with_media_after_results(messages, outgoing.tail, changes)
    if not changes:
        return Encoded(Payload(prompt.raw, prompt.fragments()), [])
    return Encoded(Payload.joined(assemble(fields, messages)), changes)


def _stop_cutting(fields: dict[str, bytes]) -> list[str]:
    """OpenRouter has two ways to ask for the middle of a long prompt to be cut out."""
    stopped = []
    for name in fields.keys() & {"transforms", "plugins"}:
        entries = load(fields[name])
        if isinstance(entries, list) and len(kept := [entry for entry in entries if not _cuts(entry)]) < len(entries):
            fields[name] = dump(kept)
            stopped.append(name)
    return sorted(stopped)


def _cuts(entry: object) -> bool:
    if isinstance(entry, dict):
        return entry.get("id") == "context-compression" and entry.get("enabled") is not False
    return entry == "middle-out"


def _rename_output_limit(fields: dict[str, bytes], outgoing: Outgoing) -> list[Change]:
    """A chat client's own choice of name is left alone, so that it learns of its mistake."""
    name, is_clients = outgoing.habits.output_field, outgoing.original and not outgoing.is_side_call
    if name == "max_tokens" or "max_tokens" not in fields or is_clients:
        return []
    fields[name] = fields.pop("max_tokens")
    return [Change("renamed", "the backend knows the output limit by this name", {"fields": ["max_tokens", name]})]


def _with_media_after_results(messages: list[bytes], tail: str, changes: list[Change]) -> list[bytes]:
    """Chat's tool messages hold only text, so their images and files follow the step in a user message."""
    written: list[bytes] = []
    media: list[Json | str] = []
    ending: list[Json | str] = []

    def as_user(rest: Json) -> bytes:
        said = rest.get("content") or []
        parts = [_MEDIA_OPENING, *media, _MEDIA_CLOSING, *([said] if isinstance(said, str) else said), *ending]
        media.clear()
        content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
        return dump(rest | {"role": "user", "content": content})

    for at, raw in enumerate(messages):
        message = load(raw) if media or b'"content":[' in raw else {}  # most can be passed on unread
        if message.get("role") == "tool":
            text, parts = content_of(message.get("content"))
            media += parts
            if media and tail and at == len(messages) - 1 and text.endswith(tail):
                text, ending = text.removesuffix(tail).rstrip("\n"), [tail]
            text = "\n".join(filter(None, [text, _MEDIA_FOLLOWS])) if parts else text
            written.append(dump(message | {"content": text}) if parts or ending else raw)
        elif media:
            written += [as_user(message)] if message["role"] == "user" else [as_user({}), raw]
        else:
            written.append(raw)
    written += [as_user({})] if media else []
    if written != messages:
        changes.append(Change("media_as_user", "a tool's message can hold only text in the backend's API", {}))
    return written


def _without_foreign_fields(messages: list[bytes], outgoing: Outgoing, changes: list[Change]) -> list[bytes]:
    """Removes another API's opaque parts, which a change of backend leaves, and our own names for reasoning."""
    foreign = {*NATIVE_FIELDS, ENVELOPE} if b'"native_' in outgoing.prompt.raw else set()
    if not outgoing.original:
        foreign |= outgoing.habits.refused & _REASONING
    if not foreign:
        return messages
    removed: set[str] = set()

    def cleaned(source: Json) -> Json:
        removed.update(foreign & source.keys())
        return {name: value for name, value in source.items() if name not in foreign}

    written = []
    for raw in messages:
        message = cleaned(before := load(raw))
        if message.get("tool_calls"):
            message["tool_calls"] = list(map(cleaned, message["tool_calls"]))
        written.append(raw if message == before else dump(message))
    changes += untranslated(removed)
    return written


CHAT_API = Api(
    "chat",
    "Chat Completions",
    "/v1/chat/completions",
    encode=encode,
    read_reply=Reply.read,
    event_reader=lambda: lambda data: [read_chunk(data)],
    is_stored_form=True,
    streams_usage_unasked=False,
    continue_fields={"continue_final_message": True, "add_generation_prompt": False},
)
