"""Chat messages, as the `system` and `messages` of a Messages request."""

from collections.abc import Sequence
from typing import NamedTuple

from pinfold.core.json import Json, dump
from pinfold.wire.messages.upstream.blocks import Block, Written, signature_of, text_block, write
from pinfold.wire.opaque import MESSAGES, native_list
from pinfold.wire.outgoing import Outgoing

_WRITTEN_BYTES = 1500
_GATEWAYS_TEXT = "[pinfold: "
_USER, _ASSISTANT = b'{"role":"user","content":[', b'{"role":"assistant","content":['


class Entry(NamedTuple):
    """One of the request's `messages`."""

    opening: bytes
    """Its JSON up to the first block."""
    blocks: list[Block]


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
        self._uses: dict[str, int] = {}
        self._renamed: dict[str, list[str]] = {}
        """For the newest calls: by chat's id, those that their results must name."""
        messages = _written(outgoing, raws)
        self._spent = outgoing.void_thinking([mark for message in messages for mark in message.signatures.values()])
        for message in messages:
            self._add(message)

    def messages(self) -> list[bytes]:
        return [b"".join([opening, b",".join([b.raw for b in blocks]), b"]}"]) for opening, blocks in self.entries]

    def _add(self, message: Written) -> None:
        if message.dropped:
            self.dropped |= message.dropped
        if message.role == "assistant":
            if blocks := self._assistant(message):
                self.entries.append(Entry(_ASSISTANT, blocks))
            return
        blocks = list(message.blocks)
        if message.role == "tool" and (waiting := self._renamed.get(blocks[0].value["tool_use_id"])):
            if (id := waiting.pop(0)) != blocks[0].value["tool_use_id"]:
                blocks[0] = blocks[0].changed(tool_use_id=id)
        elif message.role == "user" and blocks and not self.entries:
            self._part_task(blocks)
        if message.tail:
            self.tail = Block.of(text_block(message.tail))
            blocks.append(self.tail)
        if message.role in ("user", "tool"):
            self._add_to_user(blocks)
        elif not self.entries:
            self.system += [block.value for block in blocks]
        elif blocks or message.fields:
            fields = {name: value for name, value in message.fields.items() if name != "content"}
            self.entries.append(Entry(dump(fields | {"role": "system"})[:-1] + b',"content":[', blocks))

    def _add_to_user(self, blocks: list[Block]) -> None:
        if self.entries and self.entries[-1].opening is _USER:
            self.entries[-1].blocks.extend(blocks)
        elif blocks:
            self.entries.append(Entry(_USER, blocks))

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
