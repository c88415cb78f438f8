"""Holds: tool calls that wait for a person, the reply that asks about them, and the words that answer it."""

import re
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from pinfold.core.json import Json
from pinfold.core.message import Message
from pinfold.core.pin import Guard
from pinfold.core.user_text import after_context, is_observation, passage_at

Status = Literal["waiting", "approved", "denied", "declined", "released", "expired"]
"""An admin approves or denies, and the user declines. A `released` call has gone to its client."""
Rule = tuple[str, Guard | None]
"""A pin's text and guard. Its id would not do, as each process of a program has its own pin for one rule."""


class HeldCall(Struct, frozen=True):
    """A call of a held reply, with one rule that stops it."""

    shown: str
    """Its name and arguments, as text."""
    cause: str
    pin: str
    rule: str


class HeldReply(Struct, frozen=True):
    """What a hold keeps."""

    action: Literal["confirm", "approve"]
    calls: tuple[HeldCall, ...]
    excused: frozenset[Rule]
    """The rules that its release lets it break. Any other is checked again then."""
    completion: Json
    """The model's reply, with all that its provider needs back."""


class Hold(Struct, frozen=True):
    id: str
    status: Status
    held: HeldReply
    conversation: str
    created_at: int
    expires_at: int
    """Both in microseconds."""


# ----------------------------------------------------------------------------------------------------------------------
# The reply that stands in for a held one.

_SHOWN_CHARACTERS = 2000
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def question(hold: Hold, *, to_user: bool) -> str:
    """Shows what waits, and says who can let it through. A sub-agent's reply is not `to_user`."""
    parts = ["pinfold is holding this call. It has not run."]
    for shown in dict.fromkeys(call.shown for call in hold.held.calls):
        parts.append(_fenced(shown))
        parts += [f"Rule: {call.rule}\nWhy: {call.cause}." for call in hold.held.calls if call.shown == shown]
    if hold.held.action == "approve":
        parts.append(f"It needs an admin's approval ({hold.id}). Once that is given, your next message runs it.")
    elif to_user:
        parts.append('Reply "yes" to run it once. Any other reply leaves it unrun.')
    else:
        parts.append("Only the user can allow it, in the main conversation. Make the call there, and they are asked.")
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], "\n\n".join(parts))


def _fenced(text: str) -> str:
    if len(text) > _SHOWN_CHARACTERS:
        text = f"{text[:_SHOWN_CHARACTERS]}\n… and {len(text) - _SHOWN_CHARACTERS:,} more characters"
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}\n{text}\n{fence}"


# ----------------------------------------------------------------------------------------------------------------------
# The user's answer.

_TYPED = re.compile(r"<(user_query|user_message|feedback|answer)>\s*([^<]*?)\s*</\1>|([^\n<]*)")
# A bare "ok" may only acknowledge, and harnesses send "continue" by themselves.
_ASSENT = (
    r"y|yes+|yeah?|ya|yep|yup|sure(?: thing)?|go ahead|go for it|do it|run it|allow(?: it)?"
    r"|(?:i )?(?:confirm|approve)|confirmed|approved"
    r"|s[ií]|sì|sim|oui|ja|да|是的?|确认|確認|可以|はい|네|예"
)
_AFTER_ASSENT = (
    r"please|pls|plz|thanks|thank you|thx|ok|okay|proceed|(?:that['’]?s|it['’]?s) (?:fine|ok)|(?:just )?this once"
)
_YES = re.compile(
    rf"(?:(?:ok|okay|please) )?(?:{_ASSENT})(?: (?:{_ASSENT}|{_AFTER_ASSENT}))*"
    r"(?:(?: and)? (?P<verb>push|commit|delete|install|deploy|merge|send)(?: it| them)?(?: please| pls)?)?"
)
_NO = re.compile(
    r"\W*(?:(?:actually|oh|ok|please|sorry)\W+)*"
    r"(?:(?:no|nope|non|nein|não|нет|아니요)\b(?! (?:news|update|word|rush|hurry|problem|worries))"
    r"|(?:cancel|stop|abort|wait|do not|don['’]?t|never ?mind|forget)\b|不要|取消|いいえ)",
    re.I,
)


def last_words(history: Sequence[Message]) -> str | None:
    """All that the user has typed since the model's last step, without what clients wrap around it."""
    typed: list[str] = []
    for message in reversed(history):
        if message.role in ("assistant", "tool"):
            break
        if message.role == "user" and not is_observation(message.text):
            typed.insert(0, _unwrapped(message.text) + " (an attachment)" * bool(message.images))
    return "\n".join(typed) or None


def _unwrapped(text: str) -> str:
    start = after_context(text)
    if found := _TYPED.match(text, start):
        end = after_context(text, found.end())
        if end == len(text) or passage_at(text, end):
            return (found[2] or found[3] or "").strip().strip("\"'`“”")
    return text[start:]


def is_yes(words: str, calls: Sequence[HeldCall] = ()) -> bool:
    """Whether these words are a plain yes, and nothing else. "Yes, push it" is one to `calls` that all push."""
    found = _YES.fullmatch(re.sub(r"[\s,.!，。！]+", " ", words.casefold()).strip()) if len(words) < 60 else None
    if not (found and found["verb"]):
        return bool(found)
    return bool(calls) and all(re.search(rf"[\s_]{found['verb']}s?[\s_`]", f"{call.cause} ") for call in calls)


def is_no(words: str) -> bool:
    """Whether these words begin by calling something off."""
    return bool(_NO.match(words[:200]))
