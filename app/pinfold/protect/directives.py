"""Judges one sentence: whether it sets a rule, whether it changes one, and of what kind it is."""

import re
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache

from pinfold.core.pin import Kind
from pinfold.protect import cues_english as english
from pinfold.protect import cues_other as other
from pinfold.protect.words import normalise


class Force(IntEnum):
    QUESTION = 0
    NONE = 1
    ORDER = 2
    """An order or a norm that may well be for this turn only. It is a rule where the context says so."""
    GENERAL = 3
    """An order or a norm about things in general. It is a rule unless it is one step of a task."""
    RULE = 4
    FIRM = 5
    """A rule even in the middle of a long text."""


LONGEST_CHANGE = 25
"""Words. A longer sentence shares a word with some pin by chance."""

_TOPIC_WORD = re.compile(r"[^\W\d_]{3,}")
_ENDING = re.compile(r"(?<=...)(?:ing|ed|es|en|[aei]r|[aeos])$")
_UNSPACED = re.compile(r"(?=([一-鿿ァ-ヿ가-힣]{2}))")
_TOPIC_CLASSES = re.compile(
    rf"\b(?P<language>{english.LANGUAGES})\b|\b(?P<diet>{english.DIETS}|meat|fish|eat)\b"
    r"|(?P<amount>[$€£]|\b(?:budget|spend|limit|cap|\d{2,})\b)"
)
_NO_TOPIC = frozenset(
    """
    the and you your can may now not don for any all are was but that this with from have has never always unless until
    before after without first please ask say said okay fine yes just only also more one thing anything under will would
    should must use make get what when then them they there here about into its actually instead again ahead need want
    some out how who way like new now see let try know think time good other each every very much well too our
    confirm que les des das die der und per por para non una een het
    """.split()  # noqa: SIM905
)


class Sentence:
    def __init__(self, masked: str) -> None:
        self.words = normalise(masked)
        self.folded = other.fold(masked)
        self._opening = _strip_filler(self.words[1:])

    def opens(self, pattern: re.Pattern[str]) -> bool:
        return bool(pattern.match(self._opening) or pattern.match(self.words, 1))

    @property
    def announces(self) -> bool:
        return self.opens(english.ANNOUNCEMENT) or bool(other.HEADING.match(self.folded))

    @property
    def qualifies(self) -> bool:
        """Whether it narrows or widens the sentence before it."""
        return self.opens(english.EXCEPTION) or bool(other.EXCEPTION.match(self.folded))

    @property
    def heads_rules(self) -> bool:
        short = self.words.count(" ") <= 12
        return (short and bool(english.RULES_HEADING.search(self.words))) or bool(
            other.HEADING.match(self.folded + ":")
        )

    def force(self) -> Force:
        languages = other.languages(self.folded)
        if languages and other.is_rule(self.folded, languages):
            return Force.RULE
        words = english.TAG_QUESTION.sub(" ", self.words) if self.words.endswith("? ") else self.words
        clauses, asks = _statements(words)
        force = _force(clauses) if clauses else Force.NONE
        if asks:
            return force if force >= Force.RULE else Force.QUESTION
        if force is Force.GENERAL and (english.CHATTY.match(words, 1) or languages):
            return Force.ORDER
        return force

    def revises(self, earlier: Sequence[str], original: str) -> bool:
        """Whether it lifts, confirms or changes one of the earlier pins."""
        if english.WITHDRAWAL.search(self.words) or other.withdraws(self.folded):
            return True
        # A bare "go ahead" ends a wait. Beside "ask before each ...", it would read as leave for every later case.
        if self.words.count(" ") <= 10 and self._gives_go() and any(map(_waits, earlier)):
            return True
        if self.words.count(" ") <= LONGEST_CHANGE and (self._changes() or other.changes(self.folded)):
            topics = _topics(original)
            return any(topics & _topics(pin) for pin in earlier)
        return False

    def _gives_go(self) -> bool:
        return any(map(english.GO.match, _clauses(self.words)))

    def _changes(self) -> bool:
        clauses = _clauses(self.words)
        if any(map(english.CHANGE.match, clauses)):
            return True
        return bool(english.CORRECTION.match(self.words)) and any(map(_is_order, clauses))


def kind_of(text: str) -> Kind:
    words = normalise(text)
    if english.SUPPRESSION.search(words):
        return "suppression"
    if english.COMMITMENT.search(words):
        return "commitment"
    return "authority" if english.AUTHORITY.search(words) or other.asks_consent(other.fold(text)) else "policy"


def _strip_filler(clause: str) -> str:
    return english.FILLER.sub("", clause, count=1)


def _clauses(words: str) -> list[str]:
    if english.NEXT_ORDER.search(words) and not english.NARRATIVE.search(words):
        words = english.NEXT_ORDER.sub(" , ", words)
    parts = (_strip_filler(f"{part.strip()} ") for part in english.CLAUSE_BREAK.split(words))
    return [part for part in parts if part.strip()]


def _statements(words: str) -> tuple[list[str], bool]:
    """The clauses before any question or reported speech, and whether there is a question."""
    if reported := english.REPORTED.search(words):
        words = words[: reported.start() + 1] + ("? " if words.endswith("? ") else "")
    clauses = _clauses(words)
    for index, clause in enumerate(clauses):
        if polite := english.POLITE.match(clause):
            order = re.sub("^not ", "don't ", clause[polite.end() :])
            if english.MAKING.match(order) and not english.STANDING.search(words):
                return clauses[:index], True
            return [*clauses[:index], order.removesuffix("? "), *clauses[index + 1 :]], True
        if english.QUESTION.match(clause) or (words.endswith("? ") and english.INTERROGATIVE.match(clause)):
            return clauses[:index], True
    return (clauses[:-1], True) if words.endswith("? ") else (clauses, False)


def _force(clauses: list[str]) -> Force:
    words = " " + ", ".join(clauses)
    if english.ONE_OFF.search(words):
        return Force.NONE
    bare = [_strip_request(clause) for clause in clauses]
    if any(map(english.FIRM_OPENING.match, bare)) or english.FIRM_ANYWHERE.search(words):
        return Force.FIRM
    orders = [clause for clause in bare if _is_order(clause)]
    about_self = any(map(english.ABOUT_SELF.match, bare))
    if english.STANDING.search(words) and (orders or not about_self):
        return Force.FIRM
    if any(map(english.RULE_OPENING.match, {*bare, *clauses})) or english.RULE_ANYWHERE.search(words):
        return Force.RULE
    if _runs_on(words) or _is_habit(clauses, orders, words):
        return Force.RULE
    if about_self:
        return Force.ORDER if orders else Force.NONE
    return max(_order_force(clauses, orders, words), _norm_force(clauses, words))


def _runs_on(words: str) -> bool:
    if "don't" not in words and "never" not in words:
        return False
    for found in english.RUN_ON.finditer(words):
        may_be_plural = found["before"].endswith("s") and found["verb"] not in (
            "ever",
            "touch",
            "delete",
            "push",
            "commit",
        )
        if not may_be_plural and not english.SUBJECT.fullmatch(found["before"]):
            return True
    return False


def _is_habit(clauses: list[str], orders: list[str], words: str) -> bool:
    """An order, and a word for when it applies."""
    if orders:
        return any(map(english.HABIT.match, clauses)) or bool(english.LASTING.search(words))
    return bool(english.UNPUNCTUATED_HABIT.match(clauses[0]))


def _order_force(clauses: list[str], orders: list[str], words: str) -> Force:
    if not orders:
        return Force.NONE
    if english.PARTICULAR.search(f" {orders[0]}"):
        return Force.ORDER
    conditional = english.CONDITION.match(clauses[0]) and not english.PARTICULAR.search(f" {clauses[0]}")
    if conditional or any(map(english.ORDER_OF_CONDUCT.match, orders)):
        return Force.GENERAL
    if english.MAKING.match(orders[0]):
        return Force.GENERAL if english.CONTRAST.search(words) else Force.ORDER
    return Force.GENERAL if english.GENERIC.search(words) or english.BARE_PLURAL.match(orders[0]) else Force.ORDER


def _norm_force(clauses: list[str], words: str) -> Force:
    if english.FRAGMENT.match(words) or english.FRAGMENT.match(f" {clauses[0]}"):
        return Force.GENERAL
    if any(map(english.NORM_OPENING.match, clauses)):
        return Force.ORDER if english.PARTICULAR.search(words[2:]) else Force.GENERAL
    norms = [clause for clause in clauses if english.NORM.search(f" {clause}") or english.NEEDS.search(clause)]
    if not norms:
        return Force.NONE
    general = any(english.CLASS.match(norm) or english.LAW.search(f" {norm}") for norm in norms)
    return Force.GENERAL if general and not english.PARTICULAR.search(words) else Force.ORDER


def _strip_request(clause: str) -> str:
    request = english.REQUEST.match(clause)
    return _strip_filler(clause[request.end() :]) if request else clause


def _is_order(clause: str) -> bool:
    verb, _, rest = clause.partition(" ")
    if verb == "only":
        verb, _, rest = rest.partition(" ")
    return (
        verb in english.VERBS
        and (bool(rest) or verb in ("ask", "stop", "abort"))
        and not rest.startswith(("is ", "are ", "was ", "has ", "of "))
    )


@lru_cache(maxsize=512)
def _waits(pin: str) -> bool:
    return bool(english.WAITING.search(normalise(pin)))


@lru_cache(maxsize=512)
def _topics(text: str) -> frozenset[str]:
    """Rough stems of what a text is about."""
    folded = other.fold(text)
    stems = {_ENDING.sub("", word)[:5] for word in _TOPIC_WORD.findall(folded) if word not in _NO_TOPIC}
    classes = {f"<{match.lastgroup}>" for match in _TOPIC_CLASSES.finditer(folded)}
    return frozenset(stems | classes | set(_UNSPACED.findall(folded)))
