"""Tells from a request's wording how surely it is about the past, and so how far recall should reach.

The cues are English, Chinese and Japanese, with the commonest of a few other languages. A request without any still
gets its exact keys and its strong matches.
"""

import re
from enum import Enum, auto

from pinfold.compiler.retrieval.query.terms import word_count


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


_SHORT_REQUEST = 40  # words. A longer one brings its own context

_HAVE = r"(?:'ve|'d| have| had)? (?:\w+ly |just |already |once )?"
_ASKS_TO_RECALL = re.compile(
    r"\b(?:remind (?:me|us)(?! to)|you (?:still )?(?:remember|recall)|(?:looking|thinking|going) back (?:at|to|on)"
    r"|(?:earlier|previous|last|past|prior) (?:conversation|chat|discussion|message|session|answer)s?"
    r"|(?:trying to|can't|cannot|don't) (?:recall|remember)|last time,"
    r"|rappelle[sz]?-moi|te souviens|vous souvenez|erinnerst du|erinnere mich"
    r"|recuérdame|recuerdas|lembra|напомни)(?!\w)"
    r"|[记記]得|覚えて|思い出|기억",
    re.I,
)
_MENTIONS_THE_PAST = re.compile(
    rf"\b(?:did (?:you|we)|(?:you|we){_HAVE}(?:said|told|mentioned|discussed|talked|agreed|decided|chose|settled)"
    rf"|you{_HAVE}(?:gave|wrote|suggested|recommended|listed|provided|quoted|promised|found|read|sent|described|named)"
    rf"|(?:we|i){_HAVE}(?:(?:gave|sent|showed|asked) you|pasted|said|told you|mentioned)"
    r"|(?:said|mentioned|discussed|from|read|saw) (?:earlier|before|above))(?!\w)"
    r"|之前|[刚剛]才|先前|前面|[说說][过過]|提到|以前|さっき|先ほど|前に|言っ[たて]|아까|이전에",
    re.I,
)
_FIRST_PERSON = re.compile(
    r"\b(?:i|me|my|mine|we|our|je|j'|mon|mes|ma(?= \w)|ich|mein\w{0,2}|mis?|meu|minha|mi[oa]|я|меня|мо[йяиеё]\w{0,2})\b"
    r"|[我私僕俺]|うちの",
    re.I,
)
_COURTESY = re.compile(r"\b(?:(?:can|could|would|will) you )?(?:please )?(?:tell|give|show|let) (?:me|us)\b", re.I)
_ADVICE = re.compile(
    r"\b(?:(?:should|shouldn't|can|can't|could|would|might|shall) (?:i|we)|(?:i|we) (?:should|can|could|might)"
    r"|if i|how (?:do|to)|^do i need|(?:what are|are there) (?:some|any)|(?:best|good) ways?|help|tips|advice|ideas"
    r"|recommend(?:ations?)?|suggest(?:ions?)?)\b|推荐|建议|应该|おすすめ|べき",
    re.I,
)
_OWN_PAST = re.compile(
    r"\b(?:(?:did|have|had|was|were) (?:i|we)|(?:do|will) (?:i|we) (?:\w+ly |still )?(?:have|own|use)|since i"
    r"|(?:what|which|when|where|who)(?:'s| is| was| are| were) (?:my|our)"
    r"|how (?:many|much|long|often|old)\b[^,]{0,80}\b(?:i|my))\b",
    re.I,
)
_DID_I = re.compile(r"\bdid i\b", re.I)
_MUSES = re.compile(r"\b(?:i (?:wonder|mean|think|understand|guess|know)|more about|do i (?:still )?need|we)\b", re.I)
_HAPPENED = re.compile(
    r"\b(?:did|was|were|had|passed|happened|came|became|gave|got|went|took|won)\b|[了过過]|[たっ]の?[か？]|でした", re.I
)
_QUESTION = re.compile(
    r"[?？¿]|[吗嗎呢か][。\s]*$"
    r"|^\W*(?:what|which|who|whose|where|when|why|how|tell me|list|name|did|do i|have i|am i)\b",
    re.I,
)
_ADDRESSES = re.compile(r"\b(?:you|your)\b|[你您]|あなた", re.I)
_JOINT = re.compile(r"\b(?:we|our|us)\b|我[们們]", re.I)
_SENTENCE = re.compile(r"(?:[^.!?。！？\n]|\.(?=\w))+[.!?。！？]?")
_TELLS_OF_SELF = re.compile(
    r"\b(?:my|our|(?:i|we)(?:'ve| have| had| was| were| am an?|'m an?| \w+ly| just| also| still| usually| prefer| love"
    r"| own| live| work| \w+ed| got| went| took| made| did| bought| spent| saw| met| found| ran| paid| gave| came))\b"
    r"|[我私僕俺]",
    re.I,
)


def intent_of(text: str) -> tuple[Intent, str]:
    """A request's intent, and those of its sentences that point at the past."""
    sentences = _SENTENCE.findall(text.replace("’", "'"))
    is_short = word_count(text) <= _SHORT_REQUEST
    questions = [sentence for sentence in sentences if _QUESTION.search(sentence)]
    back = [sentence for sentence in sentences if _ASKS_TO_RECALL.search(sentence)]
    # In a long request, "the trend you mentioned" is a passing remark unless it is part of the question.
    back += filter(_MENTIONS_THE_PAST.search, sentences if is_short else questions)
    own = [question for question in questions if _asks_own_fact(question, is_alone=len(sentences) <= 2)]
    what_happened = is_short and any(_HAPPENED.search(each) and not _ADVICE.search(each) for each in questions)
    if not own and what_happened and any(map(tells_of_self, sentences)):
        own = sentences  # "I bought a lamp last week. What did it cost?"
    if own and not any(_ADDRESSES.search(sentence) or _JOINT.search(sentence) for sentence in back):
        return Intent.ABOUT_SELF, " ".join(own + back)
    if back:
        return Intent.LOOKS_BACK, " ".join(back + questions)
    if not questions or not is_short:
        return Intent.OTHER, ""
    if _FIRST_PERSON.search(_COURTESY.sub("", text)):
        return Intent.PERSONAL, ""
    return Intent.WHAT_HAPPENED if what_happened else Intent.ASKS, ""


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
