"""Reads a user's request as a query: its words, its exact keys, and how surely it is about the past."""

import re
from dataclasses import dataclass
from enum import Enum, auto

from pinfold.compiler.retrieval.dates import without_stamp
from pinfold.compiler.retrieval.terms import is_unspaced, terms

_END_CHARACTERS = 1000  # what is read from each end of a long request
_MOST_TERMS = 128
_SHORT_QUESTION = 24  # words
_FOLLOW_UP = 10  # words
_NAMED = 1.3  # the emphasis of a proper name
_SLIGHT = 0.3  # the emphasis of a term of one or two letters, or of one character in a script without spaces


class Intent(Enum):
    LOOKS_BACK = auto()
    """It speaks of something said earlier: "Remind me which hotel you suggested"."""
    ABOUT_SELF = auto()
    """It asks for a fact of the user's own, which only the conversation can hold: "What breed is my dog?"."""
    PERSONAL = auto()
    """It is a short request in which the user's circumstances may matter: "What should I cook tonight?"."""
    ASKS = auto()
    """It is some other short question."""
    OTHER = auto()


_LOOKS_BACK = re.compile(
    r"\b(?:remind (?:me|us)|(?:you|u) (?:still )?(?:remember|recall)|(?:go|going|went|come|coming|get) back to"
    r"|(?:earlier|previous|last|past|prior) (?:conversation|chat|discussion|message|session|answer)s?"
    r"|(?:you|we|i)(?:'ve|'d| have| had)? (?:\w+ly |just |already |once )?(?:said|told|mentioned|gave|wrote|suggested"
    r"|recommended|discussed|talked|listed|provided|quoted|promised|agreed|found|sent|shared|described|named)"
    r"|did (?:you|we)|(?:said|mentioned|discussed|from|read|saw) (?:earlier|before|above))\b"
    r"|之前|刚才|先前|前面|说过|提到|记得|以前|さっき|先ほど|前に|覚えて|言っ[たて]|아까|이전에|기억",
    re.I,
)
_ABOUT_SELF = re.compile(
    r"\b(?:(?:did|have|had|was|were|am) i|(?:have|had|were) we|(?:do|will) (?:i|we) (?:\w+ly |still )?(?:have|own|get)"
    r"|(?:how (?:many|much|long|often|old|far)|what time|which|where|when|who)\b[^.?!]{0,80}\b(?:i|my|our)"
    r"|what(?:'s| (?:\w+ ){0,3}(?:is|are|was|were|did|does))\b[^.?!]{0,60}\b(?:my|our|i))\b",
    re.I,
)
_ADVICE = re.compile(r"\b(?:should|can|could|would) (?:i|we)\b", re.I)
_FIRST_PERSON = re.compile(r"\b(?:i|my|our|mine)\b|我|私|僕", re.I)
_QUESTION = re.compile(
    r"[?？¿]|[吗呢か][。\s]*$|^\W*(?:what|which|who|whose|where|when|why|how|tell me|list|name)\b", re.I
)
_REFERS = re.compile(r"^\W*(?:and|what about|how about)\b|\b(?:he|she|him|her|his|it|its|they|them|their|that)\b", re.I)
_NAME = re.compile(r"(?<=[a-z,] )[A-Z][^\W\d_]{2,}")
_SENTENCE = re.compile(r"[^.!?。！？\n]+[.!?。！？]?")
_FILLER = frozenset(
    terms(
        "a about after all also am an and any are as at be been before but by can could d did do does for from get go "
        "had has have he her him his how i if in is it its just know let like ll m many me much my need no not now of "
        "ok on or our please re s she should so some t tell than thanks that the their them then there these they "
        "think this to up us ve want was we were what when where which who why will with wondering would yeah yes you "
        "your remind remember earlier previous conversation mentioned said told again"
    )
)


@dataclass(frozen=True)
class Query:
    text: str
    emphasis: dict[str, float]
    """For each term that says something."""
    intent: Intent
    follows_up: bool
    """Whether it is a few words that lean on the request before: "And how old is he?"."""

    @classmethod
    def of(cls, request: str) -> "Query":
        text = without_stamp(request).strip()
        if len(text) > 2 * _END_CHARACTERS:
            text = f"{text[-_END_CHARACTERS:]}\n{text[:_END_CHARACTERS]}"
        plain = text.replace("’", "'")
        words = [term for term in dict.fromkeys(terms(text)) if term not in _FILLER][:_MOST_TERMS]
        follows_up = _length(text) <= _FOLLOW_UP and bool(_REFERS.search(plain))
        names = frozenset(terms(" ".join(_NAME.findall(text))))
        return cls(
            text, {term: _NAMED if term in names else _emphasis(term) for term in words}, _intent(plain), follows_up
        )

    def continuing(self, earlier: "Query") -> "Query":
        """This follow-up, with the subject and the intent of the request that it follows."""
        return Query(f"{earlier.text}\n{self.text}", earlier.emphasis | self.emphasis, earlier.intent, True)

    @property
    def is_about_the_past(self) -> bool:
        return self.intent in (Intent.LOOKS_BACK, Intent.ABOUT_SELF)


def _emphasis(term: str) -> float:
    return _SLIGHT if len(term) < (2 if is_unspaced(term) else 3) else 1.0


def _length(text: str) -> int:
    """In words. A script without spaces has about two characters to the word."""
    return len(text.split()) + sum(map(is_unspaced, text)) // 2 if not text.isascii() else len(text.split())


def _intent(text: str) -> Intent:
    if _LOOKS_BACK.search(text):
        return Intent.LOOKS_BACK
    questions = [sentence for sentence in _SENTENCE.findall(text) if _QUESTION.search(sentence)]
    if any(_ABOUT_SELF.search(question) and not _ADVICE.search(question) for question in questions):
        return Intent.ABOUT_SELF
    if not questions or _length(text) > _SHORT_QUESTION:
        return Intent.OTHER
    return Intent.PERSONAL if _FIRST_PERSON.search(text) else Intent.ASKS
