"""Tells how a client rewrote its history: by summarising it, by trimming it, or by taking words back."""

import re
from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import islice
from typing import NamedTuple

from pinfold.core import user_text
from pinfold.core.json import dump
from pinfold.core.message import SYSTEM_ROLES, WITHDRAWN, Message
from pinfold.core.snapshot import Snapshot
from pinfold.core.user_text import after_context

# ----------------------------------------------------------------------------------------------------------------------
# Tells a client's summary of a conversation from a user's edit of it, where no retained reply settles the matter.

_PAST = r"(?:(?:the|our|this|earlier|previous|prior|older) ){0,3}(?:conversation|chat|session|context|history|work)"
_HEADING = (
    rf"[#*\[<( ]{{0,6}}(?:here(?: is|'s) )?(?:an? |the )?(?:{_PAST}[ _-])?summary"
    rf"(?: so far| of {_PAST}| of (?:earlier|previous|prior)\b| ?(?:[:\]>*)]|$))"
    r"|this session is being continued from"
)
_SUMMARY = re.compile(rf"^(?:{_HEADING}|{'|'.join(map(re.escape, user_text.SUMMARIES))})", re.I | re.M)
_HEADING_CHARACTERS = 200
_REMINDER = re.compile(r"<(?:system[-_]reminder|local-command-caveat)>")
_SUMMARY_TAGS = ("state_snapshot", "summary")
_OPENING_EDGE, _CLOSING_EDGE = re.compile(r"[:>\]]\s*|\n\s*"), re.compile(r"</\w+>|\n\s*")
_EDGES = 10  # how many lines or labels of its own a client may put before a summary, and after it
_SEGMENTS = 2  # Claude Code puts a reminder between its heading and the summary
_LONGEST_SUMMARY = 50_000  # characters
_WORD = re.compile(r"\w+")
_COMPARED = 4000  # characters; the comparison is quadratic
_ALIKE = 0.7
_SUM_UP = re.compile(r"summar|\bsum\b.{0,20}\bup\b|\brecap|\bcompact|\bcondense|hand-?(?:over|off)", re.I)
_OF_THE_PAST = re.compile(
    r"\b(?:so far|above|our|we|conversation|chat|session|history|context|progress|discussion)\b", re.I
)
_BARE_REQUEST = 20  # characters, as in "Sum up."


def is_summary(text: str) -> bool:
    return _summary_start(text) is not None


def is_agents_summary(text: str) -> bool:
    """Whether it is in the wording of a known agent, which a user would not type."""
    return bool(user_text.passages(text, user_text.SUMMARIES))


def _summary_start(text: str) -> int | None:
    """A summary opens its message, but for reminders. Only an agent's own wording also counts further in."""
    start = after_context(text)
    if _SUMMARY.match(text[start : start + _HEADING_CHARACTERS]):
        return start
    return next((passage.start for passage in user_text.passages(text, user_text.SUMMARIES)), None)


def kept_part(reply: str) -> str:
    """What a client keeps of a summary for which the model was told to think first, or to write between tags."""
    for tag in _SUMMARY_TAGS:
        before, closing, after = reply.rpartition(f"</{tag}>")
        if closing and f"<{tag}>" in before and (not after.strip() or reply.startswith(("<analysis>", f"<{tag}>"))):
            return before.rpartition(f"<{tag}>")[2].strip()
    return reply.rpartition("</analysis>")[2].strip() if reply.startswith("<analysis>") else reply


def before_summary(system_text: str) -> str:
    """Some clients keep their summary at the end of the system prompt, or in a system message of its own."""
    heading = _SUMMARY.search(system_text)
    return system_text[: heading.start() if heading else None].strip()


def unwrapped(message: Message) -> set[str]:
    """What a model may have written, if this is a summary that a client set between a few words of its own."""
    if message.role in SYSTEM_ROLES:
        heading = _SUMMARY.search(message.text)
        start = heading.start() if heading else None
    else:
        start = _summary_start(message.text) if message.role == "user" else None
    found: set[str] = set()
    for _ in range(_SEGMENTS):
        if start is None:
            break
        reminder = _REMINDER.search(message.text, start)
        found |= _between_edges(message.text[start : reminder.start() if reminder else None].strip())
        start = after_context(message.text, reminder.start()) if reminder else None
    return found


def _between_edges(text: str) -> set[str]:
    text = text[:_LONGEST_SUMMARY]
    starts = [0, *(edge.end() for edge in islice(_OPENING_EDGE.finditer(text), _EDGES))]
    ends = [len(text), *[edge.start() for edge in _CLOSING_EDGE.finditer(text)][-_EDGES:]]
    closings = [f"</{tag}>" for tag in _SUMMARY_TAGS]
    tagged = [kept_part(text[: text.rfind(closing) + len(closing)]) for closing in closings if closing in text]
    return {*tagged, *(text[start:end].strip() for start in starts for end in ends)}


def asks_for_summary(text: str) -> bool:
    """Whether a request is for a summary of the conversation itself, which no cache could give to anybody else."""
    return bool(_SUM_UP.search(text) and (len(text.strip()) <= _BARE_REQUEST or _OF_THE_PAST.search(text)))


def became_summary(request: Message, reply: Message, messages: Iterable[Message]) -> bool:
    """Whether a client asked for a summary, and made the reply a message of its own. It may have cut a preamble."""
    if "summar" not in request.text.lower() or len(reply.text) < 200:
        return False
    ending = kept_part(reply.text)[-200:-20]
    return bool(ending) and any(
        message.role in ("user", *SYSTEM_ROLES) and ending in message.text for message in messages
    )


def is_edit(transcript: Iterable[Message], history: Sequence[Message]) -> bool:
    """Whether a history is the transcript's start with its last message reworded. In doubt it is not."""
    for index, (new, old) in enumerate(zip(history, transcript, strict=False)):
        if old.key != new.key:
            return index == len(history) - 1 and old.role == new.role == "user" and _is_reworded(old.text, new.text)
    return False


def _is_reworded(old: str, new: str) -> bool:
    if is_summary(new) or old.strip() in new or max(len(old), len(new)) > _COMPARED:
        return False
    before, after = (_WORD.findall(text.casefold()) for text in (old, new))
    matcher = SequenceMatcher(None, before, after, autojunk=False)
    return matcher.ratio() >= _ALIKE or sum(block.size for block in matcher.get_matching_blocks()) == len(after) > 0


# ----------------------------------------------------------------------------------------------------------------------
# Tells the messages that a client took back, by redacting, editing or deleting them, from those that it only trimmed.
#
# A trimmed message stays searchable. A withdrawn one is blank on its branch from then on, so that no search, recall or
# fold can bring it back. Earlier turns still replay as they were.

_CLEARED = "[Old tool result content cleared]"  # how Claude Code and opencode make room
_COMPARED_WORD = re.compile(r"\w{3,}")
_REDACTION = re.compile(r"redact|[\[<(](?:message )?deleted[\]>)]|\*{4}|█", re.I)
_CUT = re.compile(r"…|\.{3}|truncat|omit|elid|abridg|shorten|summar|snip|trimm|cleared|\bcut\b", re.I)
_SENTENCE_ENDS = tuple(".!?。！？")
_KEPT_REPLIES = 1  # a client that trims may keep its opening exchange


class _Gap(NamedTuple):
    """A place where two histories differ, between messages that both have."""

    old: list[int]
    new: list[int]
    replies_before: int


def blank(role: str) -> bytes:
    return dump({"role": role, "content": WITHDRAWN})


def withdrawn(
    base: Snapshot, numbers: Sequence[int], reply: int, transcript: Sequence[Message], *, proven: bool
) -> set[int]:
    """The base's messages that the history `numbers` takes back, with the hidden steps that repeat them.

    `reply` is the place of the base's reply in that history. Without proof, all that was dropped counts.
    """
    if proven:
        gone = {number for gap in _gaps(base, numbers[:reply], transcript) for number in _taken_back(gap, transcript)}
    else:
        gone = set(base.history).difference(numbers)
    return gone.union(_repeating(gone, base, numbers, transcript)) if gone else gone


def revoked(base: Snapshot, numbers: Sequence[int], reply: int, transcript: Sequence[Message]) -> set[int]:
    """The user's messages that a person plainly deleted, edited or redacted, so that the rules in them end.

    It asks for more than `withdrawn`, since a client that only makes room must never cost its user a rule.
    """
    found: set[int] = set()
    new = (transcript[number] for number in set(numbers).difference(base.history))
    if any(message.role != "tool" and is_summary(message.text) for message in new):
        return found
    for gap in _gaps(base, numbers[:reply], transcript):
        taken = _taken_back(gap, transcript)
        typed = [number for number in taken if transcript[number].role == "user"]
        if not gap.new:
            # A client that keeps a long opening trims many exchanges at once, or goes on where it last trimmed.
            is_one_exchange = typed == gap.old[:1] and _follows_kept_step(base, gap.old[0], transcript)
            found.update(typed if is_one_exchange else ())
        for pairs in (zip(gap.old, gap.new, strict=False), zip(gap.old[::-1], gap.new[::-1], strict=False)):
            found.update(old for old, new in pairs if old in typed and _is_edited(transcript[old], transcript[new]))
    return found


def _follows_kept_step(base: Snapshot, number: int, transcript: Sequence[Message]) -> bool:
    return number - 1 in base.history and transcript[number - 1].role != "user"


def _is_edited(old: Message, new: Message) -> bool:
    """Whether a message was redacted or reworded, as opposed to cut short or cleared."""

    def gained(mark: re.Pattern[str]) -> bool:
        return len(mark.findall(new.text)) > len(mark.findall(old.text))

    if old.role != new.role or gained(_CUT):
        return False
    breaks_off = old.text.startswith(kept := new.text.rstrip()) and not kept.endswith(_SENTENCE_ENDS)
    return gained(_REDACTION) or (_is_version(old, new) and not breaks_off)


def _gaps(base: Snapshot, numbers: Sequence[int], transcript: Sequence[Message]) -> Iterator[_Gap]:
    places, retained = {number: place for place, number in enumerate(base.history)}, set(numbers)
    start, replies, new = 0, 0, list[int]()
    for number in (*numbers, None):
        if number is not None and number not in places:
            new.append(number)
            continue
        end = len(base.history) if number is None else places[number]
        if old := [each for each in base.history[start:end] if each not in retained]:
            yield _Gap(old, new, replies)
        start, new = max(start, end + 1), []
        replies += number is not None and transcript[number].role == "assistant"


def _taken_back(gap: _Gap, transcript: Sequence[Message]) -> list[int]:
    new = [transcript[number] for number in gap.new]
    cleared = {message.call_id for message in new if message.text.strip() == _CLEARED}
    old = [
        number for number in gap.old if transcript[number].role != "tool" or transcript[number].call_id not in cleared
    ]
    if not any(message.role != "tool" and is_summary(message.text) for message in new):
        roles = [transcript[number].role for number in gap.old]
        in_place = roles == [message.role for message in new]
        # A client trims whole steps, and the oldest first.
        if in_place or gap.replies_before > _KEPT_REPLIES or (gap.replies_before and "assistant" not in roles):
            return old
    # A request that trims may redact too. What it kept stands at one end of the gap.
    ends = (*zip(gap.old, new, strict=False), *zip(reversed(gap.old), reversed(new), strict=False))
    return [number for number, message in ends if number in old and _is_version(transcript[number], message)]


def _is_version(old: Message, new: Message) -> bool:
    if old.role != new.role or is_summary(new.text):
        return False
    if old.call_id or old.call_ids:
        return (old.call_id, old.call_ids) == (new.call_id, new.call_ids)
    before, after = _own_words(old), _own_words(new)
    return 2 * len(before & after) >= max(len(before), len(after))


def _own_words(message: Message) -> set[str]:
    """A message's words after a client's leading reminders, which make any two of its user's messages look alike."""
    return set(_COMPARED_WORD.findall(message.body, after_context(message.text))) or _words(message)


def _repeating(gone: set[int], base: Snapshot, numbers: Sequence[int], transcript: Sequence[Message]) -> Iterator[int]:
    """The hidden steps that hold a word which has left the client's history with the `gone` messages."""
    sent = {*numbers, *base.history}
    later = range(min(gone), len(base.transcript))
    results = [n for n in later if n not in sent and transcript[n].role == "tool" and transcript[n].imitates]
    if not results:
        return
    steps = {next(n for n in range(number, -1, -1) if transcript[n].role != "tool") for number in results}
    spans = [range(call, call + 1 + len(transcript[call].calls)) for call in steps]
    words = {span: set[str]().union(*(_words(transcript[number]) for number in span)) for span in spans}
    lost = set[str]().union(*(_words(transcript[number]) for number in gone)) & set[str]().union(*words.values())
    lost = {word for word in lost if not any(word in transcript[number].body for number in reversed(numbers))}
    for span in spans:
        if not lost.isdisjoint(words[span]):
            yield from span


def _words(message: Message) -> set[str]:
    return set(_COMPARED_WORD.findall(message.body))
