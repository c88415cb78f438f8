"""Marked and detected pins: finding them in new messages, and holding them to their share of the budget."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, takewhile
from typing import cast

from msgspec.structs import replace

from pinfold.core import user_text
from pinfold.core.context import PIN_TOKENS, Context
from pinfold.core.message import SYSTEM_ROLES, WITHDRAWN, Count, Message, quote
from pinfold.core.pin import KINDS, Kind, Pin, Source
from pinfold.core.profile import Profile
from pinfold.core.text import sentence_spans
from pinfold.core.user_text import is_output, typed_spans
from pinfold.protect.detection.changes import ended
from pinfold.protect.detection.detect import detect
from pinfold.protect.instruction_files import MOST_FILES, SIGNS, InstructionFile, instruction_files, read_only_files
from pinfold.wire.chat.message import text_parts

Name = Callable[[str], str]
"""Gives a pin's id from its text."""

_TAG = re.compile(r"""<pin(?:\s{1,8}kind\s{0,2}=\s{0,2}["'“”‘’]?(\w{1,20})["'“”‘’]?)?\s{0,8}>|(</pin\s{0,8}>)""", re.I)
_WORD = re.compile(r"[^\W\d]{4,}")
_FEW = 3
_LEAST_QUOTATION = 8
_MOST_PER_SOURCE = 1000
_MOST_PIECES = 8  # of one message, since detection reads up to its own limit in each
_MOST_PARTS = 500


def _tagged(text: str) -> Iterator[tuple[Kind, str]]:
    tags = list(_TAG.finditer(text))
    spans = iter(typed_spans(text) if tags else [])
    span, opening = next(spans, None), None
    for tag in tags:
        while span and span[1] <= tag.start():
            span = next(spans, None)
        if tag[2] and opening:
            kind = (opening[1] or "").lower()
            yield cast(Kind, kind if kind in KINDS else "policy"), text[opening.end() : tag.start()].strip()
            opening = None
        elif not tag[2] and span and span[0] <= tag.start():
            opening = tag


def _only_tagged(rule: str, tagged: Sequence[tuple[Kind, str]]) -> bool:
    """Whether a detected rule says nothing that tags have not pinned already."""
    rest = _TAG.sub("", rule)
    for _, text in tagged:
        if rest.strip() in text:
            return True
        rest = rest.replace(text, "")
    return rest != rule and len(rest.strip()) < _LEAST_QUOTATION


def _whole_sentences(text: str, guess: str) -> str | None:
    """An exact quotation of typed text, widened so that a model cannot turn a rule around by leaving out its "not"."""
    for start, end in typed_spans(text) if len(guess) >= _LEAST_QUOTATION else []:
        if (at := text.find(guess, start, end)) >= 0:
            held = [span for span in sentence_spans(text, start, end) if span[0] < at + len(guess) and span[1] > at]
            return text[held[0][0] : held[-1][1]] if held else None
    return None


def find_pins(
    number: int, message: Message, earlier: Sequence[Pin], profile: Profile, name: Name, quoted: Sequence[str] = ()
) -> list[Pin]:
    """A message's pins, in the order in which they stand in it. `quoted` is what a model took for its rules."""
    if message.role in SYSTEM_ROLES or not (message.pin or message.role == "user"):
        return []
    text = quote(message.text)
    if message.pin:
        text = text.strip()  # clients may strip it when they resend it
        identity = name(f"{message.role}\n{text or message.key.hex()}")
        return [Pin(identity, cast(Kind, message.pin), "marked", text, number=number, role=message.role)]
    pins: list[Pin] = []
    for piece in _pieces(message, text):
        found = _rules(piece, [pin.text for pin in (*earlier, *pins) if not pin.file], profile, quoted)
        pins += [Pin(name(rule), kind, source, rule, number=number, capped=True) for kind, rule, source in found]
    return pins


def ended_by(message: Message, pins: Sequence[Pin], previous: int | None) -> list[Pin]:
    """The detected pins that a user's message ends. `previous` is the number of the last message that they typed."""
    rules = [pin for pin in pins if pin.source == "detected"]
    if not rules or message.role != "user" or message.pin:
        return []
    texts, newest, text = [pin.text for pin in rules], sum(pin.number == previous for pin in rules), quote(message.text)
    return [rules[at] for at in sorted({at for piece in _pieces(message, text) for at in ended(piece, texts, newest)})]


def _pieces(message: Message, text: str) -> list[str]:
    """The text, cut after each part that holds a harness's passage, since the next part may be typed."""
    if not user_text.passages(text) or is_output(text):
        return [text]
    pieces: list[list[str]] = [[]]
    for part in text_parts(message):
        pieces[-1].append(quote(part))
        if len(pieces) < _MOST_PIECES and user_text.passages(part):
            pieces.append([])
    return ["\n".join(parts) for parts in pieces if parts]


def _rules(
    text: str, earlier: Sequence[str], profile: Profile, quoted: Sequence[str]
) -> list[tuple[Kind, str, Source]]:
    tagged = [(kind, rule) for kind, rule in _tagged(text) if rule][: 2 * _MOST_PER_SOURCE] if profile.tag_pins else []
    found: list[tuple[Kind, str, Source]] = [(kind, rule, "marked") for kind, rule in tagged]
    if profile.detect_pins:
        rules = detect(text, earlier=earlier)
        found += [(k, rule, "detected") for k, rule in rules if not _only_tagged(rule, tagged)]
    for rule in filter(None, (_whole_sentences(text, guess) for guess in quoted)):
        if not any(known in rule or rule in known for _, known, _ in found):
            found.append(("policy", rule, "detected"))
    return sorted(found, key=lambda row: text.find(row[1]))


def find_files(message: Message) -> list[InstructionFile]:
    """The instruction files in a user message. Those in a system message are protected along with it."""
    if message.role != "user" or message.pin:
        return []
    if is_output(message.text):
        return list(read_only_files(quote(message.text)))
    if not any(sign in message.text for sign in SIGNS):
        return []
    parts = takewhile(lambda part: not is_output(part), text_parts(message)[:_MOST_PARTS])
    return list(islice((file for part in parts for file in instruction_files(quote(part))), MOST_FILES))


def add_files(
    pins: Sequence[Pin], number: int, files: Sequence[InstructionFile], context: Context, name: Name
) -> tuple[Pin, ...]:
    """Pins each file whole, under no cap. Of two copies, the one that stands later in the history holds."""
    present, own = set(context.order), set[str]()
    for file in files:
        pin = Pin(name(file.text), "policy", "marked", file.text, number=number, file=file.path)
        copies = [old for old in pins if old.file and file.replaces(old.file, old.text) and old.id not in own]
        if not any(old.number in present and context.rank(old.number or 0) > context.rank(number) for old in copies):
            gone = {pin.id, *(old.id for old in copies)}
            pins = [*(old for old in pins if old.id not in gone), pin]
            own.add(pin.id)
    return tuple(pins)


def add_pins(pins: Sequence[Pin], new: Sequence[Pin]) -> tuple[Pin, ...]:
    """A duplicate counts once, in its newest place: a rule restated after it was lifted holds again."""
    merged = {pin.id: pin for pin in pins}
    for pin in new:
        known = merged.pop(pin.id, None)
        merged[pin.id] = replace(known, number=pin.number) if known and known.source == "marked" else pin
    return tuple(merged.values())


def insert_pins(pins: Sequence[Pin], new: Sequence[Pin], context: Context, replaces: int | None) -> tuple[Pin, ...]:
    """For a message that a client rewrote, such as its summary. A lifted rule that it quotes stays lifted.

    If it `replaces` one message, it takes over that one's pins, and what it newly marks replaces what that one marked.
    """
    found, ids = {pin.id: pin for pin in new}, {pin.id for pin in pins}
    # A message that was only cut marks nothing.
    marks = any(pin.source == "marked" and pin.id not in ids for pin in new)
    own = [at for at, pin in enumerate(pins) if pin.number == replaces and not pin.file]
    outgoing = {at for at in own if pins[at].id in found or (marks and pins[at].source == "marked")}
    edited = (at for at, pin in enumerate(pins) if context.transcript[pin.number or 0].text == WITHDRAWN)
    outgoing |= {at for at in edited if any(pin.id not in ids and _is_reworded(pins[at], pin) for pin in new)}
    others = [pin for at, pin in enumerate(pins) if at not in outgoing]
    known = {pin.id for pin in others}
    present, rank = set(context.order), context.rank(new[0].number or 0)
    ranks = {
        at: context.rank(pin.number or 0) for at, pin in enumerate(others) if pin.number in present and not pin.file
    }
    if own:
        place = max(
            [own[-1] + 1 - sum(at <= own[-1] for at in outgoing), *(at + 1 for at in ranks if ranks[at] < rank)]
        )
    else:
        place = next((at for at in ranks if ranks[at] > rank), len(others))
    return (*others[:place], *(pin for pin in found.values() if pin.id not in known), *others[place:])


def _is_reworded(old: Pin, new: Pin) -> bool:
    """Whether a rule was edited or redacted, as opposed to cut short."""
    before, after = (set(_WORD.findall(pin.text.casefold())) for pin in (old, new))
    return 2 * len(before & after) >= len(before) > 0 and not old.text.startswith(new.text.rstrip(".… "))


def over_cap(pins: Sequence[Pin], profile: Profile, budget: int, count: Count) -> list[Pin]:
    """The pins to demote. The earliest and the newest of each source stay, taken in turn from both ends.

    A pin stays only with the later ones on its subject, since without its correction it would mislead.
    """
    demoted = []
    for source, share in (("marked", profile.tag_share), ("detected", profile.detect_share)):
        own = [pin for pin in pins if pin.capped and pin.source == source]
        sizes, later, room = [count(pin.text) + PIN_TOKENS for pin in own], _later_on_subject(own), budget * share
        kept: set[int] = set()
        for index in sorted(range(len(own)), key=lambda index: min(index, len(own) - 1 - index)):
            # A much longer one is no correction, and could be a way to push the pin out.
            group = {index, *(other for other in later[index] if sizes[other] <= 4 * sizes[index])} - kept
            if (size := sum(sizes[member] for member in group)) <= room and len(kept) + len(group) <= _MOST_PER_SOURCE:
                kept, room = kept | group, room - size
        demoted += [pin for index, pin in enumerate(own) if index not in kept]
    return demoted


def _later_on_subject(pins: Sequence[Pin]) -> list[list[int]]:
    """For each pin, the later ones that have at least half of its telling words: those that few other pins have."""
    words = [set(_WORD.findall(pin.text.casefold())) for pin in pins]
    holders: dict[str, list[int]] = defaultdict(list)
    for index, own in enumerate(words):
        for word in own:
            holders[word].append(index)
    later = []
    for index, own in enumerate(words):
        telling = [holders[word] for word in own if len(holders[word]) <= _FEW]
        shared = Counter(other for found in telling for other in found if other > index)
        later.append([other for other, times in shared.items() if 2 * times >= len(telling)])
    return later
