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


_TOPIC_WORD = re.compile(r"[^\W\d_]{3,}")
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
            return force if force is Force.RULE else Force.QUESTION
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
        if english.CHANGE.search(self.words) or other.changes(self.folded):
            topics = _topics(original)
            return any(topics & _topics(pin) for pin in earlier)
        return False

    def _gives_go(self) -> bool:
        return any(english.GO.match(_strip_filler(f"{part.strip()} ")) for part in self.words.split(","))


def kind_of(text: str) -> Kind:
    words = normalise(text)
    if english.SUPPRESSION.search(words):
        return "suppression"
    if english.COMMITMENT.search(words):
        return "commitment"
    return "authority" if english.AUTHORITY.search(words) or other.asks_consent(other.fold(text)) else "policy"


def _strip_filler(clause: str) -> str:
    return english.FILLER.sub("", clause, count=1)


def _statements(words: str) -> tuple[list[str], bool]:
    """The clauses before any question or reported speech, and whether there is a question."""
    if reported := english.REPORTED.search(words):
        words = words[: reported.start() + 1] + ("? " if words.endswith("? ") else "")
    clauses = [
        clause for part in english.CLAUSE_BREAK.split(words) if (clause := _strip_filler(f"{part.strip()} ").strip())
    ]
    clauses = [f"{clause} " for clause in clauses]
    for index, clause in enumerate(clauses):
        if polite := english.POLITE.match(clause):
            order = re.sub("^not ", "don't ", clause[polite.end() :])
            return [*clauses[:index], order.removesuffix("? "), *clauses[index + 1 :]], True
        if english.QUESTION.match(clause):
            return clauses[:index], True
    return (clauses[:-1], True) if words.endswith("? ") else (clauses, False)


def _force(clauses: list[str]) -> Force:
    words = " " + ", ".join(clauses)
    if english.ONE_OFF.search(words):
        return Force.NONE
    bare = [_strip_request(clause) for clause in clauses]
    if english.RULE_ANYWHERE.search(words) or any(map(english.RULE_OPENING.match, bare)):
        return Force.RULE
    orders = [clause for clause in bare if _is_order(clause)]
    if english.STANDING.search(words) and (orders or not any(map(english.ABOUT_SELF.match, clauses))):
        return Force.RULE
    habit = any(map(english.HABIT.match, clauses))
    if orders and (habit or english.LASTING.search(words)):
        return Force.RULE
    if orders:
        return (
            Force.GENERAL
            if _is_general(clauses, orders) and not english.PARTICULAR.search(f" {orders[0]}")
            else Force.ORDER
        )
    if any(map(english.NORM_OPENING.match, clauses)):
        return Force.ORDER if english.PARTICULAR.search(words[2:]) else Force.GENERAL
    if english.NORM.search(words):
        return (
            Force.ORDER
            if english.PARTICULAR.search(words) or words.startswith((" we ", " it ", " that "))
            else Force.GENERAL
        )
    return Force.NONE


def _strip_request(clause: str) -> str:
    request = english.REQUEST.match(clause)
    return _strip_filler(clause[request.end() :]) if request else clause


def _is_order(clause: str) -> bool:
    verb, _, rest = clause.partition(" ")
    if verb == "only":
        verb, _, rest = rest.partition(" ")
    return verb in english.VERBS and bool(rest) and not rest.startswith(("is ", "are ", "was ", "has ", "of "))


def _is_general(clauses: list[str], orders: list[str]) -> bool:
    if english.CONDITION.match(clauses[0]) and not english.PARTICULAR.search(f" {clauses[0]}"):
        return True
    if english.GENERIC.search(" " + ", ".join(clauses)):
        return True
    return any(english.ORDER_OF_CONDUCT.match(order) or english.BARE_PLURAL.match(order) for order in orders)


@lru_cache(maxsize=512)
def _waits(pin: str) -> bool:
    return bool(english.WAITING.search(normalise(pin)))


@lru_cache(maxsize=512)
def _topics(text: str) -> frozenset[str]:
    """Rough stems of what a text is about."""
    folded = other.fold(text)
    stems = {word[:4] for word in _TOPIC_WORD.findall(folded) if word not in _NO_TOPIC}
    classes = {f"<{match.lastgroup}>" for match in _TOPIC_CLASSES.finditer(folded)}
    return frozenset(stems | classes | set(_UNSPACED.findall(folded)))
