"""The one stream of chat chunks that a client gets from all the rounds of a turn."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from pinfold.core.json import Json, dump
from pinfold.core.message import Call, clean
from pinfold.wire.body import present, without
from pinfold.wire.chat.reply import REVEALING, Assembler, Reply, is_call_part
from pinfold.wire.chat.text_calls import SearchGate, TextGate
from pinfold.wire.opaque import MESSAGES, call_extras, is_event_chunk, merge_extras, native_list

# ----------------------------------------------------------------------------------------------------------------------
# One tool call, as far as a client's stream has been given it.


@dataclass
class StreamedCall:
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    """Of its arguments."""
    extras: Json = field(default_factory=dict)
    """The opaque fields that the client has not been given yet."""

    def add(self, piece: Json) -> bool:
        """Returns whether the piece held any arguments."""
        function = piece.get("function") or {}
        self.id, self.name = self.id or piece.get("id") or "", self.name + (function.get("name") or "")
        merge_extras(self.extras, call_extras(piece))
        if arguments := function.get("arguments"):
            self.pieces.append(arguments if isinstance(arguments, str) else dump(arguments).decode())
        return bool(arguments)

    def take_extras(self) -> Json:
        extras, self.extras = self.extras, {}
        return extras

    def whole(self) -> Call:
        return Call(self.id, self.name, clean("".join(self.pieces)))

    def as_chat(self) -> Json:
        return {**self.extras, "id": self.id, "function": {"name": self.name, "arguments": "".join(self.pieces)}}


# ----------------------------------------------------------------------------------------------------------------------
# Makes one stream for the client out of a turn's rounds, without I/O.
#
# Text passes at once. A tool call passes as soon as it is known to be the client's to see, and the rest of the ending
# waits for `close`, because the reply must be stored before the client learns that it is finished.

_SIGNED_FIELDS = ("reasoning_details", "extra_content")  # they wait too: a hidden round's must not join the client's
_WAITING_FIELDS = frozenset({"tool_calls", "function_call", *_SIGNED_FIELDS})
_PLAIN_CHOICE = frozenset({"index", "delta", "finish_reason", *REVEALING})
_FRAME = frozenset({"id", "object", "created", "model", "system_fingerprint", "choices", "usage"})


class Relay:
    def __init__(self, wants_usage: bool, *, guarded: bool = False, one_document: bool = False) -> None:
        """If `guarded`, text waits for the round's end from where it may spell out a call.

        All of `one_document` waits while its round may yet be hidden, as the next round would write a second one.
        """
        self.wants_usage, self.guarded, self._one_document = wants_usage, guarded, one_document
        self.seen = Assembler()
        """What the client has been given."""
        self.begin_round(None)

    def begin_round(self, withholds: Callable[[str], bool] | None) -> None:
        """`withholds` says, by its name, whether a call must wait for the round's end. None passes every piece."""
        self.round = Assembler()
        self._holds_text = self._one_document and withholds is not None
        self._withholds = (lambda _: True) if self._holds_text else withholds  # calls keep their place after the text
        self._later = bool(self.seen.head)
        self._passed: dict[tuple[int, int], int] = {}
        self._gates: dict[int, TextGate] = defaultdict(TextGate)
        self._search_gates: dict[int, SearchGate] = defaultdict(SearchGate)
        self._endings: dict[int, Json] = {}
        self._usage: Json | None = None

    def feed(self, chunk: Json) -> Json | None:
        """What the client may see of a chunk now."""
        if is_event_chunk(chunk):
            return chunk
        self.round.add(chunk)
        if not chunk.get("choices"):
            self._usage = chunk if chunk.get("usage") else self._usage
            return None if chunk.get("usage") or _FRAME.issuperset(chunk) else chunk
        if not self.wants_usage:
            chunk.pop("usage", None)
        choices = [shown for choice in chunk["choices"] if (shown := self._filter(chunk, choice))]
        return self._give({**chunk, "choices": choices}) if choices else None

    def _filter(self, chunk: Json, choice: Json) -> Json | None:
        delta = dict(choice.get("delta") or {})
        untouched = not choice.get("finish_reason") and not (self._later and _PLAIN_CHOICE.issuperset(choice))
        if self._is_gated and isinstance(text := delta.get("content"), str):
            delta["content"] = self._through_gates(choice.get("index", 0), text)
            if delta["content"] != text:
                choice, untouched = {name: value for name, value in choice.items() if name not in REVEALING}, False
        if self._later:
            delta.pop("role", None)  # clients join the strings of deltas, this one included
            self._part_rounds(choice, delta)
        if self._withholds and _may_hold_calls(choice, delta):
            shown = self._hold_calls(choice, delta, self._withholds)
            untouched = untouched and shown == (choice, delta)
            choice, delta = shown
        has_news = any(delta.values())
        if choice.get("finish_reason"):
            ending = {name: value for name, value in choice.items() if not (has_news and name in REVEALING)}
            self._endings[choice.get("index", 0)] = {**chunk, "choices": [{**ending, "delta": {}}]}
            choice = {**choice, "finish_reason": None}
        return {**choice, "delta": delta} if has_news or untouched else None

    @property
    def _is_gated(self) -> bool:
        return self.guarded or self._withholds is not None

    def _through_gates(self, index: int, text: str) -> str:
        """What may pass now of a piece of text: none from where it may be a call that a guard must see, or a search."""
        if self._holds_text:
            return ""
        return self._search_gates[index].feed(self._gates[index].feed(text) if self.guarded else text)

    def _hold_calls(self, choice: Json, delta: Json, withholds: Callable[[str], bool]) -> tuple[Json, Json]:
        """The choice and its delta, without any call that must wait.

        A call in a shape that is not assembled cannot be checked either, so it never passes.
        """
        kept = {name: value for name, value in delta.items() if name not in _WAITING_FIELDS or not value}
        if isinstance(delta.get("content"), list):
            kept["content"] = [part for part in delta["content"] if not is_call_part(part)]
        if kept == delta and "message" not in choice:
            return choice, delta
        pieces = delta.get("tool_calls") or []
        if passing := [shown for piece in pieces if (shown := self._pass(choice, piece, withholds))]:
            kept["tool_calls"] = passing
        return {name: value for name, value in choice.items() if name not in (*REVEALING, "message")}, kept

    def _part_rounds(self, choice: Json, delta: Json) -> None:
        """Keeps a round's first words from running into the last round's."""
        for name, pieces in self.round.draft(choice).texts.items():
            before = self.seen.draft(choice).texts.get(name)
            if name != "content" and self.seen.draft(choice).extras:
                continue  # it may be signed, and then must not change
            if before and pieces == [delta.get(name)] and not (before[-1][-1].isspace() or pieces[0][0].isspace()):
                delta[name] = f"\n\n{pieces[0]}"

    def _pass(self, choice: Json, piece: Json, withholds: Callable[[str], bool]) -> Json | None:
        key = choice.get("index", 0), piece["index"]
        if key in self._passed:
            return {**piece, "index": self._passed[key]}
        calls = self.round.draft(choice).calls
        call = calls[piece["index"]]
        if not call["function"]["arguments"] or withholds(call["function"]["name"]):  # a name ends where they begin
            return None
        waiting = (other for index, other in calls.items() if index < key[1] and (key[0], index) not in self._passed)
        if not all(withholds(other["function"]["name"]) for other in waiting):
            return None  # clients run calls in order, so it waits with the one before it
        self._passed[key] = sum(index == key[0] for index, _ in self._passed)
        return {**call, "function": dict(call["function"]), "index": self._passed[key]}

    def _give(self, chunk: Json) -> Json:
        if "id" in self.seen.head:
            chunk["id"] = self.seen.head["id"]
        self.seen.add(chunk)
        return chunk

    def close(self, answer: Reply) -> list[Json]:
        """The last chunks, given the final round as the client may have it. `seen` is then complete."""
        chunks = []
        for choice in answer.choices:
            ending = self._endings[choice["index"]]
            if delta := self._owed(choice):
                rest = {"index": choice["index"], "delta": delta, "finish_reason": None}
                chunks.append({**ending, "choices": [rest]})
            chunks.append({**ending, "choices": [{**ending["choices"][0], "finish_reason": choice["finish_reason"]}]})
        if self._usage and self.wants_usage:
            chunks.append({**self._usage, "choices": []})
        chunks = [self._give(chunk) for chunk in chunks]
        self.seen.head["usage"] = self.round.head.get("usage")
        return chunks

    def _owed(self, choice: Json) -> Json:
        """What was withheld but proved allowed, and any text that the gateway added to the model's."""
        index, message, draft = choice["index"], choice["message"], self.round.draft(choice)
        delta: Json = {}
        given = self._search_gates[index].passed if self._is_gated else sum(map(len, draft.texts.get("content", [])))
        if added := (message.get("content") or "")[given:]:
            follows_hidden_text = "content" in self.seen.draft(choice).texts and not given
            delta["content"] = f"\n\n{added}" if follows_hidden_text else added
        if message.get("refusal") and "refusal" not in draft.texts:
            delta["refusal"] = message["refusal"]
        if self._withholds:
            delta |= {name: message[name] for name in _SIGNED_FIELDS if message.get(name)}
            passed = [draft.calls[number] for owner, number in self._passed if owner == index]
            calls = message.get("tool_calls") or []
            owed = [call for call in calls if not any(call["function"] is other["function"] for other in passed)]
            if owed:
                delta["tool_calls"] = [{**call, "index": number} for number, call in enumerate(owed, len(passed))]
            if message.get("function_call"):
                delta["function_call"] = message["function_call"]
        return delta


def _may_hold_calls(choice: Json, delta: Json) -> bool:
    return not _WAITING_FIELDS.isdisjoint(delta) or isinstance(delta.get("content"), list) or "message" in choice


def as_chunks(reply: Reply) -> list[Json]:
    """A whole reply of one choice, as a stream would have brought it."""
    head = {name: value for name, value in reply.completion.items() if name not in ("choices", "usage")}
    head["object"], message = "chat.completion.chunk", reply.message
    calls = [{**call, "index": index} for index, call in enumerate(message.pop("tool_calls", None) or [])]
    blocks = native_list(message, MESSAGES)
    if blocks:  # each has its own signature, so each thought comes with its block
        message = without(message, MESSAGES, "reasoning_content")
    deltas = [message, *({"reasoning_content": block.get("thinking"), MESSAGES: [block]} for block in blocks)]
    choices = [{"index": 0, "delta": present(**delta)} for delta in (*deltas, *({"tool_calls": [c]} for c in calls))]
    ending = {**without(reply.choices[0], "message"), "index": 0, "delta": {}}
    chunks = [{**head, "choices": [{"finish_reason": None, **choice}]} for choice in (*choices, ending)]
    return [*chunks, {**head, "choices": [], "usage": reply.completion.get("usage")}]
