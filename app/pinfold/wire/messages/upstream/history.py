"""Chat messages, as the `system` and `messages` of a Messages request."""

from collections.abc import Sequence
from typing import NamedTuple

from pinfold.core.json import Json, dump
from pinfold.wire.fields import without
from pinfold.wire.messages.upstream.blocks import Block, Written, signature_of, text_block, write
from pinfold.wire.opaque import MESSAGES, native_list
from pinfold.wire.outgoing import Outgoing

_WRITTEN_BYTES = 1500
_GATEWAYS_TEXT = "[pinfold: "


class Entry(NamedTuple):
    """One of the request's `messages`."""

    role: str
    blocks: list[Block]
    fields: Json

    def raw(self) -> bytes:
        opening = dump({"role": self.role, **without(self.fields, "role", "content")})[:-1]
        return b"".join([opening, b',"content":[', b",".join([block.raw for block in self.blocks]), b"]}"])


def signatures(messages: Sequence[Json]) -> list[str]:
    """The `fingerprint` of each signed thinking block in these chat messages, in order."""
    return list(filter(None, (signature_of(block) for message in messages for block in native_list(message, MESSAGES))))


class History:
    def __init__(self, outgoing: Outgoing, raws: Sequence[bytes]) -> None:
        self.system: list[Json] = []
        self.entries: list[Entry] = []
        self.task_blocks = 0
        """How many blocks the opening message has of its own. Folds change only what comes after them."""
        self.tail: Block | None = None
        self.thinking_removed = 0
        self.dropped: set[str] = set()
        self.loaded: set[str] = set()
        """The deferred tools that the prompt still refers to."""
        self.reordered = False
        """Whether any text stands elsewhere than in the chat form, because the API takes it only there."""
        self._beside: list[Block] = []  # what must follow the results of the newest step
        self._later_system: list[Entry] = []  # such a message must come just before an assistant's, or last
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

    def _add(self, message: Written) -> None:
        if message.dropped:
            self.dropped |= message.dropped
        if message.loads:
            self.loaded.update(message.loads)
        if message.role == "assistant":
            if blocks := self._assistant(message):
                self._end_turn()
                self.entries.append(Entry("assistant", blocks, message.fields))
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
            self._later_system.append(Entry("system", blocks, message.fields))
        if message.tail:
            self._end_turn()
            self.tail = Block.of(text_block(message.tail))
            if message.role not in ("user", "tool") and not self.entries:
                self.system.append(self.tail.value)
            elif self.entries and self.entries[-1].role != "assistant":
                self.entries[-1].blocks.append(self.tail)
            else:
                self._add_to_user([self.tail], {})

    def _add_result(self, blocks: list[Block], fields: Json) -> None:
        result, *beside = blocks
        waiting = self._renamed.get(result.value["tool_use_id"])
        if waiting and (id := waiting.pop(0)) != result.value["tool_use_id"]:
            result = result.changed(tool_use_id=id)
        self._add_to_user([result], fields)
        if beside:
            self._beside, self.reordered = self._beside + beside, True

    def _add_to_user(self, blocks: list[Block], fields: Json) -> None:
        self.reordered |= bool(blocks and self._later_system)
        if self.entries and self.entries[-1].role == "user":
            self.entries[-1].blocks.extend(blocks)
            self.entries[-1].fields.update(fields)
        elif blocks:
            self.entries.append(Entry("user", blocks, dict(fields)))

    def _end_turn(self) -> None:
        """Writes what had to wait until the user's message was whole."""
        if self._beside:
            self._add_to_user(self._beside, {})
        self.entries += self._later_system
        self._beside, self._later_system = [], []

    def _part_task(self, blocks: list[Block]) -> None:
        """Parts the opening message from the fold that has joined it."""
        own, gap, added = str(blocks[-1].value.get("text", "")).partition(f"\n\n{_GATEWAYS_TEXT}")
        if gap and own.strip():
            blocks[-1:] = [Block.of(text_block(own)), blocks[-1].changed(text=_GATEWAYS_TEXT + added)]
        is_own = [not str(block.value.get("text")).startswith(_GATEWAYS_TEXT) for block in blocks]
        self.task_blocks = max((at + 1 for at, flag in enumerate(is_own) if flag), default=0)

    def _assistant(self, message: Written) -> list[Block]:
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


def _written(outgoing: Outgoing, raws: Sequence[bytes]) -> list[Written]:
    cache, is_native = outgoing.cache, outgoing.original is not None

    def anew(at: int, raw: bytes) -> Written:
        written = write(raw, f"messages[{at}]", is_native=is_native)
        cache.put(raw, written, _WRITTEN_BYTES + 2 * len(raw))  # each block is kept as a value and as JSON
        return written

    messages: list[Written] = [
        known if known and known.is_native == is_native else anew(at, raws[at])
        for at, known in enumerate(cache.get_all(raws))
    ]
    last = next((at for at in reversed(range(len(raws))) if messages[at].role != "assistant"), None)
    if outgoing.tail and last is not None:
        messages[last] = write(raws[last], f"messages[{last}]", is_native=is_native, tail=outgoing.tail)
    return messages
