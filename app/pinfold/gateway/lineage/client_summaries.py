"""Tells a client's summary of a conversation from a user's edit of it, where no retained reply settles the matter."""

import re
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from itertools import islice

from pinfold.core.message import SYSTEM_ROLES, Message

_PAST = r"(?:(?:the|our|this|earlier|previous|prior|older) ){0,3}(?:conversation|chat|session|context|history|work)"
_HEADING = (
    rf"[#*\[<( ]{{0,6}}(?:here(?: is|'s) )?(?:an? |the )?(?:{_PAST}[ _-])?summary"
    rf"(?: so far| of {_PAST}| of (?:earlier|previous|prior)\b| ?(?:[:\]>*)]|$))"
    r"|this session is being continued from|the conversation history before this point was compacted"
    r"|another language model started to solve|i spoke to you previously about a number of things"
)
_SUMMARY = re.compile(rf"^(?:{_HEADING})", re.I | re.M)
_OPENING_EDGE, _CLOSING_EDGE = re.compile(r"[:>\]]\s*|\n\s*"), re.compile(r"</\w+>|\n\s*")
_EDGES = 6
_LONGEST_SUMMARY = 50_000  # characters
_WORD = re.compile(r"\w+")
_COMPARED = 4000  # characters; the comparison is quadratic
_ALIKE = 0.7


def is_summary(text: str) -> bool:
    return bool(_SUMMARY.match(text[:200].lstrip()))


def before_summary(system_text: str) -> str:
    """Some clients keep their summary at the end of the system prompt, or in a system message of its own."""
    heading = _SUMMARY.search(system_text)
    return system_text[: heading.start() if heading else None].strip()


def unwrapped(message: Message) -> set[str]:
    """What a model may have written, if this is a summary that a client set between a few words of its own."""
    heading = _SUMMARY.search(message.text) if message.role in SYSTEM_ROLES else None
    text = message.text[heading.start() if heading else 0 :].strip()
    if message.role in ("assistant", "tool") or len(text) > _LONGEST_SUMMARY or not is_summary(text):
        return set()
    starts = [0, *(edge.end() for edge in islice(_OPENING_EDGE.finditer(text), _EDGES))]
    ends = [len(text), *[edge.start() for edge in _CLOSING_EDGE.finditer(text)][-_EDGES:]]
    return {text[start:end].strip() for start in starts for end in ends}


def became_summary(request: Message, reply: Message, messages: Iterable[Message]) -> bool:
    """Whether a client asked for a summary, and made the reply a message of its own. It may have cut a preamble."""
    if "summar" not in request.text.lower() or len(reply.text) < 200:
        return False
    return any(message.role in ("user", *SYSTEM_ROLES) and reply.text[-200:-20] in message.text for message in messages)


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
