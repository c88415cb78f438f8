"""Messages as a backend's API: a chat prompt as a request, and the API's record.

It builds up from one message to the history, its cache breakpoints and the whole request. `encode` is the way in.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from pinfold.core.json import Json, dump, load
from pinfold.core.message import MARKER_START, SYSTEM_ROLES
from pinfold.wire.api import Api
from pinfold.wire.body import CompactionRefused, Payload, assemble, invalid, optional, pick, present, required, without
from pinfold.wire.chat.message import is_text_part, reasoning_of
from pinfold.wire.messages.history import THINKING, blocks_of, referenced_tools
from pinfold.wire.messages.reply import MessageEventReader, read_reply
from pinfold.wire.messages.request import is_billing
from pinfold.wire.opaque import ENVELOPE, MESSAGES, RESPONSES, call_extras, native_fields, native_list
from pinfold.wire.outgoing import (
    TOOLS_KEPT_LOADED,
    Change,
    Encoded,
    Outgoing,
    adapt_fields,
    compaction_off,
    fingerprint,
    lost_options,
    passed_options,
    thinking_removed,
    untranslated,
)

# ----------------------------------------------------------------------------------------------------------------------
# One chat message, as Messages blocks. A message always gives the same ones, so they can be cached.

_DATA_URL = re.compile(r"data:([^;,]{1,200})(?:;[^;,]{1,200}){0,4};base64,")
_NOT_IN_ID = re.compile(r"[^A-Za-z0-9_-]")
_SOLITARY = ("tool_reference", "search_result")  # a result that has such blocks may have no others
_UNTRANSLATABLE = "cannot be translated for a backend that speaks Messages."


class ContentBlock(NamedTuple):
    """A block of a message, with its JSON. Requests share these, so a change makes a new one."""

    value: Json
    raw: bytes

    @classmethod
    def of(cls, value: Json) -> "ContentBlock":
        return cls(value, dump(value))

    def changed(self, **fields: object) -> "ContentBlock":
        return ContentBlock.of(self.value | fields)


class WrittenMessage(NamedTuple):
    """One chat message, written as blocks."""

    role: str
    """The chat message's own."""
    blocks: list[ContentBlock]
    """Of a tool's message: its result, and then any of the gateway's text that the result cannot hold."""
    is_native: bool
    """Whether it was written for a Messages client, whose unknown blocks pass as they are."""
    fields: Json
    """The message's other fields."""
    signatures: dict[int, str]
    """The `fingerprint` of each signed thinking block, by its place."""
    call_ids: dict[int, tuple[str, str]]
    """The id of each call, by its place: as chat has it, and in the characters that Messages allows."""
    dropped: set[str]
    """The names of the fields that Messages has no place for."""
    tail: str
    """The moving pins, if they were cut off its end."""
    loads: tuple[str, ...]
    """The deferred tools that it refers to."""


def text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def signature_of(block: Json) -> str | None:
    """The `fingerprint` of a signed thinking block."""
    signature = block.get("type") in THINKING and (block.get("signature") or block.get("data"))
    return fingerprint(signature) if signature else None


def write(raw: bytes, path: str, *, is_native: bool, tail: str = "") -> WrittenMessage:
    """`tail` is cut off the message's end, so that a breakpoint can stand before it."""
    message, writer = load(raw), _ContentWriter(is_native)
    role = message["role"]
    writer.dropped.update(pick(message, "name", "reasoning_details", RESPONSES))
    if role == "assistant":
        values = writer.assistant(message, path)
    elif role in ("user", "tool", *SYSTEM_ROLES):
        values = writer.content(message.get("content"), path)
        tail = tail if _cut_off(values, tail) else ""
        values = _result(message, values) if role == "tool" else values
    else:
        raise invalid(f"{path}.role", _UNTRANSLATABLE, "unsupported")
    own = list(enumerate(values)) if role == "assistant" else []
    signatures = {at: signature for at, value in own if (signature := signature_of(value))}
    ids = {at: value["id"] for at, value in own if value.get("type") == "tool_use"}
    call_ids = {at: (id, _NOT_IN_ID.sub("_", id) or "call") for at, id in ids.items()}
    fields = native_fields(message, MESSAGES if role in SYSTEM_ROLES else ENVELOPE if is_native else "")
    loads = tuple(referenced_tools(values)) if b'"tool_reference"' in raw else ()
    blocks = list(map(ContentBlock.of, values))
    return WrittenMessage(role, blocks, is_native, fields, signatures, call_ids, writer.dropped, tail, loads)


def _cut_off(blocks: list[Json], tail: str) -> bool:
    """Removes `tail` from the end of these blocks, if they end in it."""
    text = blocks[-1].get("text") if blocks else None
    if not (tail and isinstance(text, str) and text.endswith(tail)):
        return False
    last, rest = blocks.pop(), text.removesuffix(tail).removesuffix("\n\n")
    if rest.strip():
        blocks.append(last | {"text": rest})
    elif blocks:
        blocks[-1] |= pick(last, "cache_control")
    return True


def _result(message: Json, blocks: list[Json]) -> list[Json]:
    beside = []
    if any(block.get("type") in _SOLITARY for block in blocks):
        beside = [block for block in blocks if str(block.get("text")).startswith(MARKER_START)]
        blocks = [block for block in blocks if block not in beside]
    id = str(message.get("tool_call_id") or "")
    result = {**native_fields(message, MESSAGES), "type": "tool_result", "tool_use_id": id}
    if blocks and "cache_control" in blocks[-1]:
        result["cache_control"] = blocks[-1].pop("cache_control")
    is_plain = len(blocks) <= 1 and all(block.keys() == {"type", "text"} for block in blocks)
    return [result | {"content": "".join(block["text"] for block in blocks) if is_plain else blocks}, *beside]


class _ContentWriter:
    def __init__(self, is_native: bool) -> None:
        self._is_native = is_native
        self.dropped: set[str] = set()

    def content(self, content: str | list[Json | str] | None, path: str) -> list[Json]:
        parts = [content or ""] if not isinstance(content, list) else content
        blocks = [self._block(part, f"{path}.content[{index}]") for index, part in enumerate(parts)]
        texts = [block for block in blocks if block.get("type") == "text"]
        if all(block["text"].strip() for block in texts):
            return blocks
        # A blank block is refused, but its line is part of the message, which may be pinned.
        whole = text_block("\n".join(block["text"] for block in texts))
        for block in texts:
            whole |= pick(block, "cache_control")
        return [block for block in blocks if block.get("type") != "text"] + ([whole] if whole["text"].strip() else [])

    def _block(self, part: Json | str, path: str) -> Json:
        if isinstance(part, str):
            return text_block(part)
        if whole := native_fields(part, MESSAGES):
            return self._document(whole, path) | pick(part, "cache_control")
        if is_text_part(part):
            own = without(part, "type", "text") if self._is_native else pick(part, "cache_control", "citations")
            return text_block(part["text"]) | own
        kind = part.get("type")
        if kind in ("image_url", "file"):
            return self._media(part, path) | pick(part, "cache_control")
        if kind == "compaction":
            raise CompactionRefused(path)
        if not self._is_native or kind == "text":
            raise invalid(path, _UNTRANSLATABLE, "unsupported")
        return part

    def _document(self, block: Json, path: str) -> Json:
        """A block that chat form shows as text. Any other kind would reach the model without being counted or read."""
        if not self._is_native or block.get("type") not in ("document", *_SOLITARY):
            raise invalid(f"{path}.{MESSAGES}", "is pinfold's own field, which a client cannot set.")
        return block

    def _media(self, part: Json, path: str) -> Json:
        is_image, inner = part["type"] == "image_url", part.get(part["type"])
        about = inner if isinstance(inner, dict) else {"url": inner}
        self.dropped.update(pick(about, "detail"))
        url = about.get("url" if is_image else "file_data")
        if isinstance(url, str) and (data := _DATA_URL.match(url)):
            source = {"type": "base64", "media_type": data[1], "data": url[data.end() :]}
        elif isinstance(url, str) and is_image:
            source = {"type": "url", "url": url}
        else:
            raise invalid(path, "must hold its data as a `data:` URL for a Messages backend.", "unsupported")
        return present(type="image" if is_image else "document", source=source, title=about.get("filename"))

    def assistant(self, message: Json, path: str) -> list[Json]:
        blocks = [block for block in blocks_of(message) if block.get("type") != "text" or block["text"].strip()]
        if any(block.get("type") == "compaction" for block in blocks):  # the provider would ignore all before it
            raise CompactionRefused(path)
        if reasoning_of(message) and not any(entry.get("type") in THINKING for entry in native_list(message, MESSAGES)):
            self.dropped.add("reasoning")
        for call in message.get("tool_calls") or []:
            self.dropped.update(pick(call_extras(call), "extra_content", RESPONSES))
        content = message.get("content")
        if blocks and isinstance(content, list) and content and isinstance(content[-1], dict):
            blocks[-1] = blocks[-1] | pick(content[-1], "cache_control")
        return blocks


# ----------------------------------------------------------------------------------------------------------------------
# Chat messages, as the `system` and `messages` of a Messages request.

_WRITTEN_BYTES = 1500
_GATEWAYS_TEXT = "[pinfold: "


class SentMessage(NamedTuple):
    """One of the request's `messages`."""

    role: str
    blocks: list[ContentBlock]
    fields: Json

    def raw(self) -> bytes:
        opening = dump({"role": self.role, **without(self.fields, "role", "content")})[:-1]
        return b"".join([opening, b',"content":[', b",".join([block.raw for block in self.blocks]), b"]}"])


def signatures(messages: Sequence[Json]) -> list[str]:
    """The `fingerprint` of each signed thinking block in these chat messages, in order."""
    return list(filter(None, (signature_of(block) for message in messages for block in native_list(message, MESSAGES))))


class HistoryWriter:
    def __init__(self, outgoing: Outgoing, raws: Sequence[bytes]) -> None:
        self.system: list[Json] = []
        self.entries: list[SentMessage] = []
        self.task_blocks = 0
        """How many blocks the opening message has of its own. Folds change only what comes after them."""
        self.tail: ContentBlock | None = None
        self.thinking_removed = 0
        self.dropped: set[str] = set()
        self.loaded: set[str] = set()
        """The deferred tools that the prompt still refers to."""
        self.reordered = False
        """Whether any text stands elsewhere than in the chat form, because the API takes it only there."""
        self._beside: list[ContentBlock] = []  # what must follow the results of the newest step
        self._later_system: list[SentMessage] = []  # such a message must come just before an assistant's, or last
        self._uses: dict[str, int] = {}
        self._renamed: dict[str, list[str]] = {}
        """For the newest calls: by chat's id, those that their results must name."""
        messages = _written(outgoing, raws)
        self._spent = outgoing.void_thinking([mark for message in messages for mark in message.signatures.values()])
        for message in messages:
            self._add(message)
        self._end_turn()

    def messages(self) -> list[bytes]:
        return [entry.raw() for entry in self.entries]

    def trim_prefill(self) -> bool:
        """Removes white space from the end of a reply that is to be continued. Returns whether there was any."""
        blocks = self.entries[-1].blocks if self.entries and self.entries[-1].role == "assistant" else []
        if not (blocks and isinstance(text := blocks[-1].value.get("text"), str) and text != text.rstrip()):
            return False
        blocks[-1] = blocks[-1].changed(text=text.rstrip())
        return True

    def _add(self, message: WrittenMessage) -> None:
        if message.dropped:
            self.dropped |= message.dropped
        if message.loads:
            self.loaded.update(message.loads)
        if message.role == "assistant":
            if blocks := self._assistant(message):
                self._end_turn()
                self.entries.append(SentMessage("assistant", blocks, message.fields))
            return
        blocks = list(message.blocks)
        if message.role == "tool":
            self._add_result(blocks, message.fields)
        elif message.role == "user":
            if blocks and not self.entries:
                self._part_task(blocks)
            self._add_to_user([*self._beside, *blocks], message.fields)
            self._beside = []
        elif not self.entries:
            self.system += [block.value for block in blocks]
        elif blocks or message.fields or message.tail:
            self._later_system.append(SentMessage("system", blocks, message.fields))
        if message.tail:
            self._end_turn()
            self.tail = ContentBlock.of(text_block(message.tail))
            if message.role not in ("user", "tool") and not self.entries:
                self.system.append(self.tail.value)
            elif self.entries and self.entries[-1].role != "assistant":
                self.entries[-1].blocks.append(self.tail)
            else:
                self._add_to_user([self.tail], {})

    def _add_result(self, blocks: list[ContentBlock], fields: Json) -> None:
        result, *beside = blocks
        waiting = self._renamed.get(result.value["tool_use_id"])
        if waiting and (id := waiting.pop(0)) != result.value["tool_use_id"]:
            result = result.changed(tool_use_id=id)
        self._add_to_user([result], fields)
        if beside:
            self._beside, self.reordered = self._beside + beside, True

    def _add_to_user(self, blocks: list[ContentBlock], fields: Json) -> None:
        self.reordered |= bool(blocks and self._later_system)
        if self.entries and self.entries[-1].role == "user":
            self.entries[-1].blocks.extend(blocks)
            self.entries[-1].fields.update(fields)
        elif blocks:
            self.entries.append(SentMessage("user", blocks, dict(fields)))

    def _end_turn(self) -> None:
        """Writes what had to wait until the user's message was whole."""
        if self._beside:
            self._add_to_user(self._beside, {})
        self.entries += self._later_system
        self._beside, self._later_system = [], []

    def _part_task(self, blocks: list[ContentBlock]) -> None:
        """Parts the opening message from the fold that has joined it."""
        own, gap, added = str(blocks[-1].value.get("text", "")).partition(f"\n\n{_GATEWAYS_TEXT}")
        if gap and own.strip():
            blocks[-1:] = [ContentBlock.of(text_block(own)), blocks[-1].changed(text=_GATEWAYS_TEXT + added)]
        is_own = [not str(block.value.get("text")).startswith(_GATEWAYS_TEXT) for block in blocks]
        self.task_blocks = max((at + 1 for at, flag in enumerate(is_own) if flag), default=0)

    def _assistant(self, message: WrittenMessage) -> list[ContentBlock]:
        blocks, self._renamed = list(message.blocks), {}
        for at, (id, plain) in message.call_ids.items():
            # Ids must be unique in a request. Other backends' are often not.
            uses = self._uses[plain] = self._uses.get(plain, 0) + 1
            unique = plain if uses == 1 else f"{plain}--{uses}"
            self._renamed.setdefault(id, []).append(unique)
            if unique != id:
                blocks[at] = blocks[at].changed(id=unique)
        # A streamed reply repeats the thinking of the hidden rounds before it, which has its place there.
        spent = set()
        for at, signature in message.signatures.items():
            if signature in self._spent:
                spent.add(at)
            self._spent.add(signature)
        self.thinking_removed += len(spent)
        return [block for at, block in enumerate(blocks) if at not in spent] if spent else blocks


def _written(outgoing: Outgoing, raws: Sequence[bytes]) -> list[WrittenMessage]:
    cache, is_native = outgoing.cache, outgoing.original is not None

    def anew(at: int, raw: bytes) -> WrittenMessage:
        written = write(raw, f"messages[{at}]", is_native=is_native)
        cache.put(raw, written, _WRITTEN_BYTES + 2 * len(raw))  # each block is kept as a value and as JSON
        return written

    messages: list[WrittenMessage] = [
        known if known and known.is_native == is_native else anew(at, raws[at])
        for at, known in enumerate(cache.get_all(raws))
    ]
    last = next((at for at in reversed(range(len(raws))) if messages[at].role != "assistant"), None)
    if outgoing.tail and last is not None:
        messages[last] = write(raws[last], f"messages[{last}]", is_native=is_native, tail=outgoing.tail)
    return messages


# ----------------------------------------------------------------------------------------------------------------------
# Where a prompt asks Anthropic to cache it. An entry is written only at a breakpoint, and a request may have four.

MOST_BREAKPOINTS = 4
_FIVE_MINUTES = {"type": "ephemeral"}

_Place = tuple[int, int]
"""A list of blocks, where 0 is `system` and the messages follow; and a block in it."""


def add_breakpoints(
    fields: Mapping[str, bytes], system: list[ContentBlock], history: HistoryWriter, *, asked: bool, is_cut: bool
) -> list[Change]:
    """Keeps the client's breakpoints, and adds the gateway's in place while there is room for them.

    `asked` says that the client could have set its own, so that having none means that it wants no caching. Other
    clients get them once a prompt looks like one that will be sent again: writing to the cache costs extra.
    `is_cut` is for a side call, which may lack the client's newest message and so the breakpoint that finds its cache.
    """
    tools, lists = fields.get("tools", b""), [system, *(entry.blocks for entry in history.entries)]
    marks, automatic = _marks(lists), load(fields.get("cache_control", b"null"))
    on_tools = sum(bool(tool.get("cache_control")) for tool in load(tools)) if b'"cache_control"' in tools else 0
    used = len(marks) + on_tools + bool(automatic)
    if not used and (asked or not (tools or len(history.entries) > 1)):
        return []
    wanted = {
        # With automatic caching the provider would mark the moving pins, which no later prompt has in that place.
        "end": _end(lists, history.tail) if not used or (history.tail if automatic else is_cut) else None,
        "task": (1, history.task_blocks - 1) if history.task_blocks else None,
        "system": (0, len(system) - 1) if system else None,
    }
    added: list[str] = []
    for name, place in wanted.items():
        if place and used + len(added) < MOST_BREAKPOINTS:
            blocks, at = lists[place[0]], place[1]
            if not blocks[at].value.get("cache_control"):
                # That of the next breakpoint, since a shorter lifetime may not come before a longer one.
                lifetime = next((mark for later, mark in marks if later > place), automatic or _FIVE_MINUTES)
                blocks[at] = blocks[at].changed(cache_control=lifetime)
                added.append(name)
    reason = "the provider's cache should outlast the next fold"
    return [Change("breakpoints_added", reason, {"at": added})] if added else []


def _marks(lists: list[list[ContentBlock]]) -> list[tuple[_Place, Json]]:
    """The breakpoints that are there, in order. A tool's result may hold some among its own blocks."""
    marks = []
    for number, blocks in enumerate(lists):
        for at, (value, _) in enumerate(blocks):
            if isinstance(inner := value.get("content"), list):
                held = (block.get("cache_control") for block in inner if isinstance(block, dict))
                marks += [((number, at), mark) for mark in held if mark]
            if mark := value.get("cache_control"):
                marks.append(((number, at), mark))
    return marks


def _end(lists: list[list[ContentBlock]], tail: ContentBlock | None) -> _Place | None:
    """The last block that can hold a breakpoint and will be the same in the next prompt."""
    for number in reversed(range(len(lists))):
        for at, block in reversed(list(enumerate(lists[number]))):
            if block.value.get("type") not in THINKING and block is not tail:
                return number, at
    return None


# ----------------------------------------------------------------------------------------------------------------------
# A chat prompt, as a Messages request.

BINDING_BETA = "thinking-binding-controls-2026-08-01"

_TRANSLATED = (
    *("max_tokens", "max_completion_tokens", "stop", "tool_choice", "parallel_tool_calls", "response_format"),
    *("reasoning_effort", "user", "safety_identifier", "stream_options"),
)
_SHARED = ("temperature", "top_p", "top_k", "cache_salt", "output_config")
_CHOICES = {"auto": "auto", "required": "any", "none": "none"}
_EFFORTS = {"none": "low", "minimal": "low"}
_LEAST_THINKING_BUDGET = 1024
_COUNTED = ("model", "messages", "system", "tools", "tool_choice", "thinking", "output_config", "context_management")


def encode(outgoing: Outgoing) -> Encoded:
    outgoing.check_translatable("Messages")
    original, habits = outgoing.original, outgoing.habits
    fields = outgoing.fields(_options)
    if not original:
        fields.setdefault("max_tokens", dump(min(outgoing.output_room, habits.output_cap or outgoing.output_room)))
    fields.pop("tools", None)
    fields |= present(tools=outgoing.tools(_tool, lambda tool: str(tool.get("name") or tool.get("type"))))
    changes = adapt_fields(fields, outgoing, ["max_tokens"]) + _stop_compaction(fields, outgoing)
    changes += _adapt_thinking(fields, outgoing)
    betas = {"anthropic-beta": BINDING_BETA} if any(change.name == "thinking_unbound" for change in changes) else {}
    messages = outgoing.messages(changes)
    if body := outgoing.as_it_came(fields, changes, "messages") or _with_new_system(outgoing, fields, changes):
        return Encoded(body, changes, betas)
    history = HistoryWriter(outgoing, messages)
    system = list(map(ContentBlock.of, _system(history.system, outgoing)))
    changes += _mend_history(history, outgoing) + _keep_loaded(fields, history, outgoing)
    changes += add_breakpoints(fields, system, history, asked=original is not None, is_cut=outgoing.is_side_call)
    changes += thinking_removed(history.thinking_removed)
    changes += untranslated(history.dropped | lost_options(outgoing, _TRANSLATED, _SHARED))
    fields.pop("system", None)
    fields |= present(system=b"[%s]" % b",".join(block.raw for block in system) if system else None) | {"messages": b""}
    return Encoded(Payload.joined(assemble(fields, history.messages())), changes, betas)


def _mend_history(history: HistoryWriter, outgoing: Outgoing) -> list[Change]:
    changes = [Change("reordered", "the backend takes some text only in another place", {})] * history.reordered
    if not outgoing.original and history.trim_prefill():
        changes.append(Change("prefill_trimmed", "the backend continues no reply that ends in white space", {}))
    return changes


def _keep_loaded(fields: dict[str, bytes], history: HistoryWriter, outgoing: Outgoing) -> list[Change]:
    """The provider shows a deferred tool only where the prompt refers to it, and an edit can take that place away."""
    if not (outgoing.original and b'"defer_loading"' in fields.get("tools", b"")):
        return []
    tools, lost = load(fields["tools"]), outgoing.tool_names - history.loaded
    written = [
        without(tool, "defer_loading") if tool.get("defer_loading") and str(tool.get("name")) in lost else tool
        for tool in tools
    ]
    if written == tools:
        return []
    fields["tools"] = dump(written)
    return [TOOLS_KEPT_LOADED]


def _with_new_system(outgoing: Outgoing, fields: dict[str, bytes], changes: list[Change]) -> Payload | None:
    """The client's own messages, where the gateway has only added to the system prompt, as it does for most pins."""
    original, request, (first, *rest) = outgoing.original, outgoing.request, outgoing.prompt.items
    if not (original and original.verbatim and request and rest):
        return None
    if rest not in (request.items, request.items[1:]) or "system" in (_role(original.items[0]), _role(rest[0])):
        return None
    if _role(first) != "system":
        return None
    system = _system(HistoryWriter(replace(outgoing, tail=""), [first]).system, outgoing)
    unchanged = replace(outgoing, prompt=request)
    return unchanged.as_it_came(fields | {"system": dump(system)}, changes, "messages")


def _role(message: bytes) -> str:
    return str(load(message)["role"])


def _options(chat: Json) -> Json:
    effort, stop = optional(chat, "reasoning_effort", str), chat.get("stop")
    output = present(effort=effort and _EFFORTS.get(effort, effort), format=_format(chat))
    user = chat.get("safety_identifier") or chat.get("user")
    return passed_options(chat, _TRANSLATED, _SHARED) | present(
        max_tokens=chat.get("max_completion_tokens") or chat.get("max_tokens"),
        stop_sequences=[stop] if isinstance(stop, str) else stop or None,
        tool_choice=_tool_choice(chat),
        output_config=output or None,
        metadata={"user_id": user} if user else None,
    )


def _format(chat: Json) -> Json | None:
    form = optional(chat, "response_format", dict) or {}
    if form.get("type") in (None, "text"):
        return None
    if form["type"] != "json_schema":
        raise invalid("response_format", "needs a `json_schema` for a backend that speaks Messages.", "unsupported")
    described = required(form, "json_schema", dict, "response_format")
    return {"type": "json_schema", "schema": required(described, "schema", dict, "response_format.json_schema")}


def _tool_choice(chat: Json) -> Json | None:
    choice, single = chat.get("tool_choice"), chat.get("parallel_tool_calls") is False
    if choice is None and not single:
        return None
    if isinstance(choice, dict) and isinstance(choice.get("function"), dict):
        written = {"type": "tool", "name": required(choice["function"], "name", str, "tool_choice.function")}
    elif choice in (None, *_CHOICES):
        written = {"type": _CHOICES[choice or "auto"]}
    else:
        raise invalid("tool_choice", _UNTRANSLATABLE, "unsupported")
    return written | ({"disable_parallel_tool_use": True} if single and choice != "none" else {})


def _tool(tool: Json, path: str) -> Json:
    function = tool.get("function")
    if not isinstance(function, dict):
        raise invalid(path, "must be a function for a backend that speaks Messages.", "unsupported")
    return present(
        name=required(function, "name", str, f"{path}.function"),
        description=function.get("description"),
        input_schema={"type": "object"} | (optional(function, "parameters", dict, f"{path}.function") or {}),
        strict=function.get("strict") or None,
        cache_control=tool.get("cache_control"),
    )


def _system(blocks: list[Json], outgoing: Outgoing) -> list[Json]:
    """A Messages client's own blocks stay as they were, with what the gateway added in a block after them."""
    own = load(outgoing.original.fields.get("system", b"null")) if outgoing.original else None
    if not own:
        return blocks
    own = [text_block(own)] if isinstance(own, str) else own
    written = "\n".join(block["text"] for block in own if not is_billing(block))
    whole = "\n".join(block.get("text", "") for block in blocks)
    if not whole.startswith(written):
        return [*filter(is_billing, own), *blocks]
    added = whole.removeprefix(written).lstrip("\n")
    return [*own, text_block(added)] if added.strip() else own


def _stop_compaction(fields: dict[str, bytes], outgoing: Outgoing) -> list[Change]:
    """Only the clearing of old thinking is left on. Every other edit clears or summarises text that may be pinned."""
    management = load(fields.get("context_management", b"null"))
    edits = management.get("edits") if isinstance(management, dict) else None
    if not outgoing.protects or not isinstance(edits, list):
        return []
    kept = [edit for edit in edits if isinstance(edit, dict) and str(edit.get("type")).startswith("clear_thinking")]
    if len(kept) == len(edits):
        return []
    if kept:
        fields["context_management"] = dump(management | {"edits": kept})
    else:
        del fields["context_management"]
    return compaction_off(["context_management"])


def _adapt_thinking(fields: dict[str, bytes], outgoing: Outgoing) -> list[Change]:
    asked, limit = load(fields.get("thinking", b"null")), load(fields.get("max_tokens", b"null"))
    thinking, changes = dict(asked) if isinstance(asked, dict) else {}, []
    budget = thinking.get("budget_tokens")
    was_lowered = outgoing.original and outgoing.original.fields.get("max_tokens") != fields.get("max_tokens")
    if was_lowered and isinstance(budget, int) and isinstance(limit, int) and budget >= limit:
        fits = limit > _LEAST_THINKING_BUDGET
        thinking = (
            thinking | {"budget_tokens": max(limit // 2, _LEAST_THINKING_BUDGET)} if fits else {"type": "disabled"}
        )
        changes.append(Change("thinking_capped", "its budget must be below the output limit", {"fields": ["thinking"]}))
    if thinking and outgoing.protects and not outgoing.habits.thinks:
        thinking = {"type": "disabled"}
        reason = "the provider wants thinking before the call that awaits its result, and that has none"
        changes.append(Change("thinking_off", reason, {"fields": ["thinking"]}))
    if outgoing.habits.drops_void_thinking and outgoing.protects and thinking.get("type") != "disabled":
        thinking = {"type": "adaptive", **thinking, "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
        reason = "the provider is asked to drop the thinking that an edit has parted from its prefix"
        changes.append(Change("thinking_unbound", reason, {"fields": ["thinking"]}))
    if changes:
        fields["thinking"] = dump(thinking)
        if thinking.get("type") == "disabled" and "context_management" in fields:
            del fields["context_management"]  # all that is left of it is the clearing of thinking, now refused
            changes += compaction_off(["context_management"])
    return changes


MESSAGES_API = Api(
    "messages",
    "Messages",
    "/v1/messages",
    encode=encode,
    read_reply=read_reply,
    event_reader=MessageEventReader,
    signatures=signatures,
    counting_path="/v1/messages/count_tokens",
    counted_fields=_COUNTED,
    models_path="/v1/models?limit=1000",  # the list is paged
    resolves_aliases=True,
    key_header="x-api-key",
    required_headers={"anthropic-version": "2023-06-01"},
    reads_breakpoints=True,
    sends_late_system=True,  # Claude Code always does
    stop_field="stop_sequences",
)
