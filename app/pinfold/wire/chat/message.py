"""Chat messages, from and to JSON: their text, their media, and system messages in mid-conversation."""

import binascii
import hashlib
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from pinfold.core.json import Json, dump, load
from pinfold.core.message import (
    IMAGE_TOKENS,
    MAX_PARSED_ARGUMENTS,
    MESSAGE_TOKENS,
    SYSTEM_ROLES,
    Call,
    Count,
    Message,
    clean,
    imitates,
    marker,
)
from pinfold.core.pin import KINDS

# ----------------------------------------------------------------------------------------------------------------------
# How much of a prompt a media part takes, in images. A PDF takes far more than one.

_IMAGES_PER_PAGE = 2  # providers show the model each page's text, and a picture of it
_BYTES_PER_PAGE = 60_000  # for a file whose pages cannot be found, as when it is encrypted
_PDF_IN_BASE64 = "JVBERi"  # "%PDF"
_PAGE = re.compile(rb"/Type\s{0,4}/Page(?![A-Za-z])")
_PACKED_OBJECTS = re.compile(rb"/ObjStm")
_STREAM = re.compile(rb"stream\r?\n")
_MOST_HEADING_BYTES = 300
# Limits on unpacking, which keep a crafted file from costing more than a real one.
_MOST_PACKS, _MOST_PACK_BYTES = 500, 100_000
_MOST_GROWTH, _MOST_UNPACKED_BYTES = 10, 2**24


def weight_in_images(part: Any) -> int:
    """For chat's `file` parts and for Anthropic's `document` blocks. Any other part counts as one image."""
    holder = part.get("file") or part.get("source")
    data = (holder.get("file_data") or holder.get("data")) if isinstance(holder, dict) else None
    start = data.find(",", 0, 200) + 1 if isinstance(data, str) else 0  # past the head of a `data:` URL
    if not isinstance(data, str) or not data.startswith(_PDF_IN_BASE64, start):
        return 1
    try:
        pdf = binascii.a2b_base64(data[start:])
    except ValueError:
        return 1
    pages = sum(len(_PAGE.findall(objects)) for objects in _objects(pdf))
    return _IMAGES_PER_PAGE * (pages or len(pdf) // _BYTES_PER_PAGE + 1)


def _objects(pdf: bytes) -> Iterator[bytes]:
    """The file itself, then the compressed streams in which newer files keep their pages."""
    yield pdf
    room = min(len(pdf) * _MOST_GROWTH, _MOST_UNPACKED_BYTES)
    for pack in islice(_PACKED_OBJECTS.finditer(pdf), _MOST_PACKS):
        if not (stream := _STREAM.search(pdf, pack.end(), pack.end() + _MOST_HEADING_BYTES)):
            continue
        with suppress(zlib.error):
            unpacked = zlib.decompressobj().decompress(pdf[stream.end() : stream.end() + _MOST_PACK_BYTES], room)
            yield unpacked
            if (room := room - len(unpacked)) <= 0:
                return


# ----------------------------------------------------------------------------------------------------------------------
# Chat messages, from and to JSON.

_SORTED = json.JSONEncoder(sort_keys=True)
_ROLES = {role: role for role in ("user", "assistant", "tool")}  # so that messages share one copy of each
KEY_VERSION = b"key-1"  # change it with `_key`: stored turns then start afresh instead of matching wrongly
BREAKPOINTS = ("cache_control", "prompt_cache_breakpoint")
"""The fields of a part that ask Anthropic and OpenAI to cache the prompt up to it. Clients move them on every turn."""


def is_text_part(part: Any) -> bool:
    return isinstance(part, str) or (isinstance(part, dict) and isinstance(part.get("text"), str))


def content_of(content: Any) -> tuple[str, list[Any]]:
    """The text, and the parts that are not text."""
    if content is None or isinstance(content, str):
        return clean(content or ""), []
    if not isinstance(content, list) or not all(isinstance(part, str | dict) for part in content):
        raise ValueError("`content` must be a string, null or a list of parts")
    texts = [part if isinstance(part, str) else part["text"] for part in content if is_text_part(part)]
    return clean("\n".join(texts)), [part for part in content if not is_text_part(part)]


def text_parts(message: Message) -> list[str]:
    """The texts that `message.text` joins."""
    content = load(message.raw).get("content") if b"[" in message.raw else None
    if not isinstance(content, list):
        return [message.text]
    return [clean(part if isinstance(part, str) else part["text"]) for part in content if is_text_part(part)]


def text_of(message: Json, *names: str) -> str:
    """The first of these fields that holds any text."""
    for name in names:
        if (text := message.get(name)) and isinstance(text, str):
            return text
    return ""


def reasoning_of(message: Json) -> str:
    return text_of(message, "reasoning", "reasoning_content")


def _call(call: Any) -> Call:
    function = (call.get("custom") or call.get("function")) if isinstance(call, dict) else None
    if not isinstance(function, dict):
        raise ValueError("each of `tool_calls` must be an object with a `function`")
    arguments = function.get("arguments", function.get("input")) or ""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return Call(clean(str(call.get("id") or "")), clean(str(function.get("name") or "")), clean(text))


def calls_of(message: Json) -> tuple[Call, ...]:
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list):
        raise ValueError("`tool_calls` must be a list")
    return tuple(map(_call, calls))


def _pin(field: Any) -> str | None:
    if field is None:
        return None
    kind = field.get("pin") if isinstance(field, dict) else None
    if kind not in KINDS:
        raise ValueError(f'`pinfold` must be {{"pin": KIND}}, where KIND is one of {", ".join(KINDS)}')
    return str(kind)


def _normal_arguments(arguments: str) -> Any:
    try:
        return load(arguments.encode() or b"{}") if len(arguments) <= MAX_PARSED_ARGUMENTS else arguments
    except ValueError:
        return arguments


def without_thinking(text: str) -> str:
    """A backend with no reasoning parser leaves it in the text, and clients cut it out before they resend a reply."""
    return text.split("</think>", 1)[-1].strip()


def _key(role: str, text: str, media: list[Any], calls: tuple[Call, ...], pin: str | None) -> bytes:
    """Leaves out reasoning, call ids, cache breakpoints, outer whitespace and the spelling of arguments."""
    media = [{name: value for name, value in part.items() if name not in BREAKPOINTS} for part in media]
    rest = [role, pin, media, [(call.name, _normal_arguments(call.arguments)) for call in calls]]
    said = without_thinking(text) if role == "assistant" and not pin else text.strip()
    normal = _SORTED.encode(rest).encode() + said.encode()
    return hashlib.sha256(KEY_VERSION + normal).digest()[:16]


def parse_message(raw: bytes, count: Count) -> Message:
    """Raises ValueError, naming the cause, for anything but a chat message."""
    return message_from(load(raw), raw, count)


def message_from(message: Any, raw: bytes, count: Count) -> Message:
    """A message from JSON that has been loaded already."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError("a message must be an object with a `role`")
    role = _ROLES.get(message["role"]) or clean(message["role"])
    text, media = content_of(message.get("content"))
    text = text or clean(text_of(message, "refusal"))
    calls, pin = calls_of(message), _pin(message.get("pinfold"))
    reasoning = clean(str(message.get("reasoning") or message.get("reasoning_content") or ""))
    weights = tuple(map(weight_in_images, media))
    tokens = MESSAGE_TOKENS + count(text) + count(reasoning) + IMAGE_TOKENS * sum(weights)
    return Message(
        raw=raw,
        role=role,
        text=text,
        calls=calls,
        call_id=clean(str(message.get("tool_call_id") or "")),
        reasoning=reasoning,
        images=len(media),
        pin=pin,
        key=_key(role, text, media, calls, pin),
        imitates=imitates(text),
        tokens=tokens + call_tokens(calls, count),
        name=clean(str(message.get("name") or "")),
        media_weights=weights,
        call_ids=" ".join([call.id for call in calls]),
    )


def call_tokens(calls: tuple[Call, ...], count: Count) -> int:
    return sum(MESSAGE_TOKENS + count(call.name) + count(call.arguments) for call in calls)


# ----------------------------------------------------------------------------------------------------------------------
# System messages in mid-conversation, for the many chat templates that refuse them or silently drop them.

OPENING = marker("a system message from the application, not from the user")
CLOSING = marker("end of the system message")


def in_user_role(messages: Sequence[bytes]) -> list[bytes]:
    """Each goes between markers, and joins the user messages beside it so that roles still alternate."""
    written: list[bytes] = []
    at_start, after_system = True, False
    for raw in messages:
        # Most messages can be passed on unread.
        message = load(raw) if after_system or b'"system"' in raw or b'"developer"' in raw else {}
        is_system = message.get("role") in SYSTEM_ROLES
        at_start = at_start and is_system
        if at_start or not (is_system or (after_system and message["role"] == "user")):
            written.append(raw)
            after_system = False
            continue
        content = _joined("\n", OPENING, message.get("content"), CLOSING) if is_system else message.get("content")
        if (previous := load(written[-1]))["role"] == "user":
            written[-1] = dump(previous | {"content": _joined("\n\n", previous.get("content"), content)})
        else:
            written.append(dump({"role": "user", "content": content}))
        after_system = is_system
    return written


def _joined(gap: str, *contents: Any) -> str | list[Any]:
    given = [content for content in contents if content]
    if all(isinstance(content, str) for content in given):
        return gap.join(given)
    lists = ([{"type": "text", "text": content}] if isinstance(content, str) else content for content in given)
    return [part for parts in lists for part in parts]
