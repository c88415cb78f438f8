"""Reads a user's request as a query: the words that count, what it asks for, and the days that it asks about."""

import re
from dataclasses import dataclass, replace
from itertools import islice

from pinfold.compiler.retrieval.query.dates import without_stamp
from pinfold.compiler.retrieval.query.intent import Intent, intent_of
from pinfold.compiler.retrieval.query.keys import ends
from pinfold.compiler.retrieval.query.terms import is_unspaced, terms, word_count
from pinfold.core.user_text import prose_spans

_END_CHARACTERS = 1000  # what is read from each end of a long request
_MOST_TERMS = 128
_LONG_REQUEST, _SHORT_REQUEST, _FOLLOW_UP = 30, 16, 12  # words
_ASIDE = 0.6  # the emphasis of a long request's words outside the sentences that point at the past
_NAMED = 1.3  # the emphasis of what a request takes as known
_SLIGHT = 0.3  # the emphasis of a term of one or two letters, or of one character in a script without spaces

_REFERS = re.compile(
    r"^\W*(?:and|what about|how about|why\W*$)|\b(?:he|she|him|her|his|it|its|they|them|their|that|me more)\b"
    r"|[他她它那]|そ[れの]",
    re.I,
)
_CARRIES_ON = re.compile(
    r"^\W*(?:thanks?|wow|great|ok(?:ay)?|yes|yeah|no|nice|cool|perfect|hmm+|oh|ah|but|and|also|that|those|these|it's)\b"
    r"|\b(?:these|those|also|another|other|else|more about|i'll|sounds?)\b",
    re.I,
)
_NAME = re.compile(r"(?<=[a-z,] )[A-Z][^\W\d_]{2,}|(?:(?<=\bthe )|(?<=\bmy )|(?<=\bour ))[^\W\d_]{3,}\b(?! of)")
_FILLER = frozenset(
    terms(
        "a about after all also am an and any are as at be been before but by can could d did do does for from get go "
        "had has have he her him his how i if in is it its just know let like ll m many me much my need no not now of "
        "ok on or our please re s she should so some t tell than thanks that the their them then there these they "
        "think this to up us ve want was we were what when where which who why will with wondering would yeah yes you "
        "your remind remember recall earlier previous conversation chat mentioned said told again ago total currently "
        "recommend recommendations suggest suggestions tips advice ideas might back goes"
    )
)


@dataclass(frozen=True)
class Query:
    text: str
    emphasis: dict[str, float]
    """For each term that says something."""
    known: frozenset[str]
    """In a short request, the terms for what it takes as known: proper names, and "the chalice"."""
    intent: Intent
    follows_up: bool
    """Whether it is a few words that lean on the request before: "And how old is he?"."""
    carries_on: bool
    """Whether its wording ties it to the last reply: "Thanks! Which of those is cheapest?"."""

    @classmethod
    def of(cls, request: str) -> "Query":
        text = typed_part(request)
        if len(text) > 2 * _END_CHARACTERS:
            text = f"{text[-_END_CHARACTERS:]}\n{text[:_END_CHARACTERS]}"
        emphasis = {term: _emphasis(term) for term in terms(text) if term not in _FILLER}
        named = [term for term in terms(" ".join(_NAME.findall(text))) if term in emphasis]
        emphasis |= dict.fromkeys(named, _NAMED)
        intent, pointing = intent_of(text)
        words = word_count(text)
        if pointing and words > _LONG_REQUEST:
            asked = frozenset(terms(pointing))
            emphasis = {term: weight if term in asked else _ASIDE * weight for term, weight in emphasis.items()}
        follows_up = words <= _FOLLOW_UP and bool(_REFERS.search(text))
        carries_on = bool(_CARRIES_ON.search(text))
        known = frozenset(named if words <= _SHORT_REQUEST else ())
        return cls(text, dict(islice(emphasis.items(), _MOST_TERMS)), known, intent, follows_up, carries_on)

    def continuing(self, earlier: "Query") -> "Query":
        """This follow-up, with the subject and the intent of the request that it follows."""
        text, emphasis = f"{earlier.text}\n{self.text}", earlier.emphasis | self.emphasis
        return replace(self, text=text, emphasis=emphasis, intent=earlier.intent, carries_on=False)

    @property
    def is_about_the_past(self) -> bool:
        return self.intent in (Intent.LOOKS_BACK, Intent.ABOUT_SELF)


def typed_part(request: str) -> str:
    """A request without its date stamp, and without what was pasted or attached to it, unless that is all of it."""
    text = ends(without_stamp(request))
    return "\n".join(text[start:end] for start, end in prose_spans(text)).strip() or text.strip()


def _emphasis(term: str) -> float:
    return _SLIGHT if len(term) < (2 if is_unspaced(term) else 3) else 1.0
