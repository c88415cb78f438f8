"""Input items as chat messages. The same items always give the same messages, so a resent history keeps its prefix."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pinfold.core.caches import Cache
from pinfold.core.json import Json, dump, load
from pinfold.core.message import SYSTEM_ROLES
from pinfold.wire.fields import CompactionRefused, invalid, optional, pick, present, required, without
from pinfold.wire.opaque import ENVELOPE, RESPONSES, Parcel
from pinfold.wire.responses import assistant
from pinfold.wire.responses.content import chat_content, is_packed_reasoning, reasoning_text, text_content
from pinfold.wire.responses.ids import is_own_item
from pinfold.wire.responses.results import RESULT_TYPES, kept_fields, result_content
from pinfold.wire.responses.tools import CALL_TYPES, chat_call

_SETTING_TYPES = ("additional_tools", "configuration_update")
_GAP = "\n\n"
_RUN_ITEMS = 32
# The items whose chat form depends only on their own step, by type or else by role: the model's, and the client's.
_REPLIES = ("assistant", "reasoning", "function_call", "custom_tool_call")
_ANSWERS = ("user", "function_call_output", "custom_tool_call_output")


def item_type(item: Json, path: str) -> str:
    return optional(item, "type", str, path) or ("item_reference" if "id" in item and "role" not in item else "message")


class Run(NamedTuple):
    """Whole steps of a history with their chat form, kept so that a long history is not parsed again on every turn."""

    items: list[bytes]
    """With one more at each end, which show that it starts and ends between steps."""
    messages: list[bytes]
    called: frozenset[str]
    is_verbatim: bool


class Input(NamedTuple):
    items: list[tuple[str, Json]]
    """The items that are in no run, each after its path."""
    runs: dict[str, list[Run]]
    """By the path of the item that follows them."""


def read_input(raws: list[bytes], cache: Cache[tuple[bytes, bytes, bool], Run], *, native: bool) -> Input:
    """Parses the items that no known run holds, and makes runs of them. `raws` gets the cache's copies of its bytes."""
    found, runs, at = Input([], {}), list[Run](), 0
    opened: int | None = None  # how many of `found.items` come before the run that is being gathered
    side: tuple[str, ...] | None = None
    while at < len(raws):
        known = cache.get((raws[at - 1], raws[at], native)) if at else None
        if known and raws[at - 1 : at - 1 + len(known.items)] == known.items:
            raws[at - 1 : at - 1 + len(known.items)] = known.items
            runs.append(known)
            at, opened, side = at + len(known.items) - 2, None, _ANSWERS
            continue
        item = _item(raws[at], path := f"input[{at}]")
        before, side = side, _side(item, path)
        if side is None:
            opened = None
        elif (before, side) == (_ANSWERS, _REPLIES):
            if opened is not None and len(found.items) - opened >= _RUN_ITEMS:
                steps = found.items[opened:]
                run = _run(steps, raws[at - len(steps) - 1 : at + 1], native)
                cache.put((run.items[0], run.items[1], native), run, sum(map(len, run.items)))
                runs = [*found.runs.pop(steps[0][0], []), run]
                del found.items[opened:]
            opened = len(found.items) if runs or opened is None else opened
        if runs:
            found.runs[path], runs = runs, []
        found.items.append((path, item))
        at += 1
    return found


def _item(raw: bytes, path: str) -> Json:
    try:
        item = load(raw)
    except ValueError as error:
        raise invalid(path, f"is invalid: {error}.") from None
    if not isinstance(item, dict):
        raise invalid(path, "must be an object.")
    return item


def _side(item: Json, path: str) -> tuple[str, ...] | None:
    kind = item.get("role") if (kind_given := item_type(item, path)) == "message" else kind_given
    return next((side for side in (_REPLIES, _ANSWERS) if kind in side), None)


def _run(steps: Sequence[tuple[str, Json]], raws: list[bytes], native: bool) -> Run:
    history = History(native=native)
    for path, item in steps:
        history.add(item, path)
    return Run(raws, history.messages(None), frozenset(history.called()), history.is_verbatim)


@dataclass
class _Reply:
    """An assistant message that further items may still join."""

    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    marks: Json = field(default_factory=dict)
    outline: list[Json] = field(default_factory=list)
    """For a Responses backend."""
    parcel: Parcel = field(default_factory=Parcel)

    def message(self) -> Json:
        thought = "".join(self.thoughts) or None
        # Ollama reads only the first name for reasoning, and llama.cpp only the second.
        rest = present(reasoning=thought, reasoning_content=thought, tool_calls=self.calls or None)
        if self.outline:
            rest = present(reasoning_content=thought, tool_calls=self.calls or None) | {RESPONSES: self.outline}
        return self.parcel.restore({"role": "assistant", "content": "".join(self.texts), **rest, **self.marks})


class History:
    def __init__(
        self, messages: list[Json] | None = None, instructions: str | None = None, *, native: bool = False
    ) -> None:
        """Continues an earlier request's chat messages, without the `instructions` that it had.

        `native` is for a Responses backend, which is to get back the items that chat has no form for.
        """
        self._native = native
        self.is_verbatim = True
        """False once an item holds something that only the gateway understands."""
        self._rest = list(messages or [])
        self._system: list[str] = []
        self._system_fields: Json = {}
        self._reply: _Reply | None = None
        self._waiting: set[str] = set()  # the ids of the last reply's calls
        self._results_end = 0
        self._runs: list[tuple[int, Run]] = []  # each after its place among the other messages
        self.hosted: list[tuple[str, str]] = []
        """The path and type of each item that has no chat form."""
        if self._rest and self._rest[0]["role"] == "system":
            system = self._rest.pop(0)["content"]
            self._system.append(system.removeprefix(instructions).removeprefix(_GAP) if instructions else system)

    def messages(self, instructions: str | None) -> list[bytes]:
        """Strict chat templates take one leading system message, and know no developer role."""
        self.end_reply()
        system = _GAP.join(filter(None, [instructions, *self._system]))
        written = [dump({"role": "system", "content": system, **self._envelope(self._system_fields)})] if system else []
        done = 0
        for at, run in self._runs:
            written += [*map(dump, self._rest[done:at]), *run.messages]
            done = at
        return [*written, *map(dump, self._rest[done:])]

    def called(self) -> set[str]:
        """The chat names of the tools that the finished replies call."""
        calls = (call for message in self._rest for call in message.get("tool_calls") or [])
        return {call["function"]["name"] for call in calls}.union(*(run.called for _, run in self._runs))

    def add_run(self, run: Run) -> None:
        self._runs.append((len(self._rest), run))
        self._waiting = set()
        self.is_verbatim &= run.is_verbatim

    def _envelope(self, item: Json) -> Json:
        rest = without(item, "type", "id", "status", "role", "content", "pinfold")
        return {ENVELOPE: rest} if rest and self._native else {}

    def end_reply(self) -> None:
        if self._reply:
            self._rest.append(self._reply.message())
            self._waiting, self._results_end = {call["id"] for call in self._reply.calls}, len(self._rest)
        self._reply = None

    def add(self, item: Json, path: str) -> None:
        kind = item_type(item, path)
        if "pinfold" in item or is_own_item(item.get("id")):
            self.is_verbatim = False
        if is_own_item(item.get("id")) and (kind != "reasoning" or item.get("encrypted_content")):
            item = {name: value for name, value in item.items() if name != "id"}
        if kind == "message":
            self._add_message(item, path)
        elif kind == "reasoning":
            self._add_reasoning(item, path)
        elif kind.startswith("compaction"):
            raise CompactionRefused(path)
        elif self._native and kind not in _SETTING_TYPES:
            self._add_native(item, path)
        elif kind.startswith("tool_search") and item.get("execution") == "server":
            return  # the tools that it found are offered, which is all that it did
        elif kind in CALL_TYPES:
            self._assistant().calls.append(chat_call(item, path))
        elif kind in RESULT_TYPES:
            self._add_result(item, path)
        elif kind not in _SETTING_TYPES:
            self.hosted.append((path, kind))

    def _assistant(self) -> _Reply:
        self._reply = self._reply or _Reply()
        return self._reply

    def _add_reasoning(self, item: Json, path: str) -> None:
        if Parcel().add_packed(packed := optional(item, "encrypted_content", str, path) or ""):
            self.is_verbatim = False
            self._assistant().parcel.add_packed(packed)
            return
        if text := reasoning_text(item, path):
            self._assistant().thoughts.append(text)
        if is_packed_reasoning(item) or (is_own_item(item.get("id")) and not item.get("content")):
            self.is_verbatim = False
        elif self._native:
            self._assistant().outline.append(item)

    def _add_native(self, item: Json, path: str) -> None:
        """A call, a result, or an item of a tool that the provider runs, which stays with the reply that it is in."""
        is_result = item["type"] in RESULT_TYPES or (item["type"].endswith("_call_output") and "call_id" in item)
        if assistant.is_call(item):
            self._assistant().calls.append(call := assistant.native_call(item, path))
            self._assistant().outline.append(assistant.call_entry(call))
        elif is_result and item.get("execution") != "server":
            self._add_result(item, path)
        else:
            self._assistant().outline.append(item)

    def _add_message(self, item: Json, path: str) -> None:
        role = item.get("role")
        if role == "assistant":
            if self._reply and self._reply.texts and not (self._reply.calls or self._native):
                self.end_reply()
            self._assistant().texts.append(text := text_content(item, path))
            self._assistant().outline += [assistant.message_entry(item, text)] if self._native else []
            self._assistant().marks |= pick(item, "pinfold")
        elif role in SYSTEM_ROLES and not (self._rest or self._reply):
            self._system.append(text_content(item, path))
            self._system_fields |= item
        elif role in ("user", *SYSTEM_ROLES):
            self.end_reply()
            content = chat_content(item, "content", path, native=self._native)
            if role == "user" or not self._restates_system(content):
                self._rest.append({"role": role, "content": content, **pick(item, "pinfold"), **self._envelope(item)})
        else:
            raise invalid(f"{path}.role", 'must be "user", "assistant", "system" or "developer".')

    def _restates_system(self, content: str | list[Json]) -> bool:
        """Applications send theirs with every link of a chain, and strict chat templates refuse a second one."""
        known = isinstance(content, str) and f"{_GAP}{content}{_GAP}" in _GAP.join(["", *self._system, ""])
        return known and not any(message["role"] in SYSTEM_ROLES for message in self._rest)

    def _add_result(self, item: Json, path: str) -> None:
        self.end_reply()
        by_id = item["type"] == "local_shell_call_output" and "call_id" not in item
        call_id = required(item, "id" if by_id else "call_id", str, path)
        content = result_content(item, path, native=self._native)
        result = {"role": "tool", "tool_call_id": call_id, "content": content, **pick(item, "pinfold")}
        result |= {RESPONSES: kept_fields(item)} if self._native else {}
        if call_id in self._waiting:
            # Responses lets messages stand between a call and its result. Chat does not, so the result moves up.
            self._rest.insert(self._results_end, result)
            self._results_end += 1
        else:
            self._rest.append(result)
