"""Reads a user's request as a query: its words, its keys, and how surely it is about the past."""

import re
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import islice

from pinfold.compiler.retrieval.dates import without_stamp
from pinfold.compiler.retrieval.terms import ends, is_unspaced, terms, word_count
from pinfold.core.languages import with_english
from pinfold.core.text import sentences
from pinfold.core.user_text import prose_spans

# ----------------------------------------------------------------------------------------------------------------------
# Tells from a request's wording how surely it is about the past, and so how far recall should reach.
#
# A request without any cue still gets its exact keys and its strong matches.


class Intent(Enum):
    LOOKS_BACK = auto()
    """It speaks of something said earlier: "Remind me which hotel you suggested"."""
    ABOUT_SELF = auto()
    """It asks for a fact of the user's own, which only the conversation can hold: "What breed is my dog?"."""
    PERSONAL = auto()
    """It asks for advice in which the user's circumstances may matter: "What should I cook tonight?"."""
    WHAT_HAPPENED = auto()
    """It is a short question about the past, though maybe not this conversation's: "Where did Rachel move?"."""
    ASKS = auto()
    """It is some other short question."""
    OTHER = auto()


_SHORT_REQUEST_WORDS = 40  # words. A longer one brings its own context

_HAVE = r"(?:'ve|'d| have| had)? (?:\w+ly |just |already |once )?"
_ASKS_TO_RECALL = with_english(
    "remind",
    r"\b(?:remind (?:me|us)(?! to)|you (?:still )?(?:remember|recall)|(?:looking|thinking|going) back (?:at|to|on)"
    r"|(?:earlier|previous|last|past|prior) (?:conversation|chat|discussion|message|session|answer)s?"
    r"|(?:trying to|can't|cannot|don't) (?:recall|remember)|last time,|recap|(?:sum|wrap) (?:it |this |things )?up"
    r"|(?:everything|all) (?:we|so far))(?!\w)",
)
_MENTIONS_THE_PAST = with_english(
    "earlier",
    rf"\b(?:did (?:you|we)|(?:you|we){_HAVE}(?:said|told|mentioned|discussed|talked|agreed|decided|chose|settled)"
    rf"|you{_HAVE}(?:gave|wrote|suggested|recommended|listed|provided|quoted|promised|found|read|sent|described|named)"
    rf"|(?:we|i){_HAVE}(?:(?:gave|sent|showed|asked) you|pasted|said|told you|mentioned)"
    r"|(?:said|mentioned|discussed|from|read|saw) (?:earlier|before|above))(?!\w)",
)
_FIRST_PERSON = with_english("me", r"\b(?:i|me|my|mine|we|our)\b")
_COURTESY = re.compile(r"\b(?:(?:can|could|would|will) you )?(?:please )?(?:tell|give|show|let) (?:me|us)\b", re.I)
_ADVICE = with_english(
    "advice",
    r"\b(?:(?:should|shouldn't|can|can't|could|would|might|shall) (?:i|we)|(?:i|we) (?:should|can|could|might)"
    r"|if i|how (?:do|to)|^do i need|(?:what are|are there) (?:some|any)|(?:best|good) ways?|help|tips|advice|ideas"
    r"|recommend(?:ations?)?|suggest(?:ions?)?)\b",
)
_OWN_PAST = re.compile(
    r"\b(?:(?:did|have|had|was|were) (?:i|we)|(?:do|will) (?:i|we) (?:\w+ly |still )?(?:have|own|use)|since i"
    r"|(?:what|which|when|where|who)(?:'s| is| was| are| were) (?:my|our)"
    r"|how (?:many|much|long|often|old)\b[^,]{0,80}\b(?:i|my))\b",
    re.I,
)
_DID_I = re.compile(r"\bdid i\b", re.I)
_MUSES = re.compile(r"\b(?:i (?:wonder|mean|think|understand|guess|know)|more about|do i (?:still )?need|we)\b", re.I)
_HAPPENED = with_english("happened", r"\b(?:did|was|were|had|passed|happened|came|became|gave|got|went|took|won)\b")
_QUESTION = with_english(
    "question",
    r"[?？]|^\W*(?:what|which|who|whose|where|when|why|how|(?:tell|give) me|list|name|did|do i|have i|am i)\b",
)
_ADDRESSES = with_english("you", r"\b(?:you|your)\b")
_JOINT = with_english("we", r"\b(?:we|our|us)\b")
_TELLS_OF_SELF = with_english(
    "self",
    r"\b(?:my|our|(?:i|we)(?:'ve| have| had| was| were| am an?|'m an?| \w+ly| just| also| still| usually| prefer| love"
    r"| own| live| work| \w+ed| got| went| took| made| did| bought| spent| saw| met| found| ran| paid| gave| came))\b",
)

CHANGES = re.compile(
    r"\b(?:correct(?:ion|ed)|instead(?! of)|no longer|after all|disregard|mistake|in error"
    r"|scratch that|make that|update:"
    r"|(?:is|are|it's) (?:now|actually)|(?:has|have|was|were|been) (?:changed|moved|replaced|raised|lowered|put back)"
    r"|(?:changed|moves|moved) to|(?:has|have|ought) to be|should (?:read|have been)|actually,|(?<!'m )sorry,"
    r"|cancell?ed|called off|withdr[ae]wn?|revoked|void(?:ed)?|postponed|rescheduled|supersede[sd]|amended|revised)"
    r"(?!\w)|更正|改[为為成]|取消|作[废廢]|訂正|変更",
    re.I,
)
"""Words that announce a change to something said before."""


def intent_of(text: str, words: int) -> Intent:
    """A request's intent. `words` counts its paste too."""
    said = sentences(text.replace("’", "'"))
    questions = [sentence for sentence in said if _QUESTION.search(sentence)]
    # A request is not long for asking many plain questions: none of them is context for another.
    plain = [each for each in questions if not (_ADVICE.search(each) or _ADDRESSES.search(each))]
    is_short = words - sum(map(word_count, plain[1:])) <= _SHORT_REQUEST_WORDS
    back = [sentence for sentence in said if _ASKS_TO_RECALL.search(sentence)]
    # In a long request, "the trend you mentioned" is a passing remark unless it is part of the question.
    back += filter(_MENTIONS_THE_PAST.search, said if is_short else questions)
    is_alone = len(said) <= 2 and words == word_count(text)
    own = [question for question in questions if _asks_own_fact(question, is_alone=is_alone)]
    what_happened = is_short and any(_HAPPENED.search(each) and not _ADVICE.search(each) for each in questions)
    if not own and what_happened and any(map(tells_of_self, said)):
        own = said  # "I bought a lamp last week. What did it cost?"
    if own and not any(_ADDRESSES.search(sentence) or _JOINT.search(sentence) for sentence in back):
        return Intent.ABOUT_SELF
    if back:
        return Intent.LOOKS_BACK
    if not questions or not is_short:
        return Intent.OTHER
    if _FIRST_PERSON.search(_COURTESY.sub("", text)):
        return Intent.PERSONAL
    return Intent.WHAT_HAPPENED if what_happened else Intent.ASKS


def _asks_own_fact(question: str, *, is_alone: bool) -> bool:
    """Amid other talk, only a question that is plainly about the user's past or belongings counts."""
    plain = _COURTESY.sub("", question).strip()
    if _DID_I.search(plain):
        return True
    if _ADVICE.search(plain) or _ADDRESSES.search(plain):
        return False
    return bool(_OWN_PAST.search(plain) or (is_alone and _FIRST_PERSON.search(plain) and not _MUSES.search(plain)))


def tells_of_self(text: str) -> bool:
    """Whether a user's words say something of their life, which a later question about themselves may need."""
    return bool(_TELLS_OF_SELF.search(text.replace("’", "'")))


# ----------------------------------------------------------------------------------------------------------------------
# Reads a user's request as a query: the words that count, what it asks for, and the days that it asks about.

_END_CHARACTERS = 1000  # what is read from each end of a long request
_MOST_TERMS = 128
_FEW_WORDS = 16

_NEXT_THING = re.compile(
    r"(?:[,;:]|,? and|,? plus|,? or) (?=(?:the|my|our|what|which|when|where|who|how|whether)\b)|[;；、]", re.I
)
_MOST_PARTS = 8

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
FILLER = frozenset(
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
        words = word_count(text)
        if len(text) > 2 * _END_CHARACTERS:
            text = _around_paste(text)
        emphasis = {term: _emphasis(term) for term in terms(text) if term not in FILLER}
        named = [term for term in terms(" ".join(_NAME.findall(text))) if term in emphasis]
        intent = intent_of(text, words)
        follows_up = words <= _FEW_WORDS and bool(_REFERS.search(text))
        carries_on = bool(_CARRIES_ON.search(text))
        known = frozenset(named if words <= _FEW_WORDS else ())
        return cls(text, dict(islice(emphasis.items(), _MOST_TERMS)), known, intent, follows_up, carries_on)

    def parts(self) -> list["Query"]:
        """The several things that a request asks, each as a query of the same intent. None if it asks one."""
        if self.intent in (Intent.OTHER, Intent.PERSONAL) and word_count(self.text) > _SHORT_REQUEST_WORDS:
            return []
        said = sentences(self.text)
        asking = [each for each in said if _QUESTION.search(each) or _NEXT_THING.search(each) or each[0] in "-*•"]
        pieces = [piece for each in asking for piece in _NEXT_THING.split(each)]
        wanted = [{term: self.emphasis[term] for term in terms(piece) if term in self.emphasis} for piece in pieces]
        found = [replace(self, emphasis=emphasis) for emphasis in wanted if emphasis]
        return found[:_MOST_PARTS] if len(found) > 1 else []

    def continuing(self, earlier: "Query") -> "Query":
        """This follow-up, with the subject and the intent of the request that it follows."""
        text, emphasis = f"{earlier.text}\n{self.text}", earlier.emphasis | self.emphasis
        return replace(self, text=text, emphasis=emphasis, intent=earlier.intent, carries_on=False)

    @property
    def is_about_the_past(self) -> bool:
        return self.intent in (Intent.LOOKS_BACK, Intent.ABOUT_SELF)


def _around_paste(text: str) -> str:
    """What a long request asks. That stands in a short paragraph at either end, or else somewhere near its ends."""
    opening, closing = text.partition("\n\n")[0], text.rpartition("\n\n")[2]
    short = [paragraph for paragraph in (closing, opening) if len(paragraph) <= _END_CHARACTERS]
    return "\n".join(short or [text[-_END_CHARACTERS:], text[:_END_CHARACTERS]])


def typed_part(request: str) -> str:
    """A request without its date stamp, and without what was pasted or attached to it, unless that is all of it."""
    text = ends(without_stamp(request))
    return "\n".join(text[start:end] for start, end in prose_spans(text)).strip() or text.strip()


def _emphasis(term: str) -> float:
    """In a script without spaces, each character is in two pairs as well, and a pair is more like a word."""
    return 1 / 3 if len(term) == 1 and is_unspaced(term) else 1.0
