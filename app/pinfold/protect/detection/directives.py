"""Judges one sentence by its grammar: how plainly it sets a rule, and of what kind."""

import re
from enum import IntEnum
from functools import cached_property
from typing import Literal

from pinfold.core import languages
from pinfold.core.pin import Kind
from pinfold.protect.detection import cues
from pinfold.protect.detection.cues import normalise


class Force(IntEnum):
    QUESTION = 0
    NONE = 1
    ORDER = 2
    """An order or a norm that may well be for this turn only. It is a rule where the context says so."""
    RULE = 3
    FIRM = 4
    """A rule even in the middle of a long text."""


_CODE = re.compile(r"\w=\S| = |[{}\t]|\\n|\w\(\w+[,.:]| -> |;$|^\d++ [^\s,]++,|(?:/[\w.@-]{1,60}+){4}")
_FIGURE = re.compile(r"(?<!\S)[^\s\d/]*+[\d/]")
_LATIN = re.compile("[a-z]")


class Sentence:
    def __init__(self, masked: str) -> None:
        lead_in = _lead_in(masked)
        self._lead_in = normalise(lead_in) if lead_in else ""
        masked = cues.TAG_QUESTION.sub("", masked[len(lead_in) :])
        self.words = normalise(masked)
        self.folded = languages.fold(masked)
        self._masked = masked
        self.written = masked.lstrip("*_<")[:1].isupper()
        """It has a capital. Those who take that care are more often laying down a rule."""
        self.opening = _strip_filler(self.words[1:])
        """The words after any "ok so", "btw" and the like."""

    def opens(self, pattern: re.Pattern[str]) -> bool:
        return bool(pattern.match(self.opening) or pattern.match(self.words, 1) or pattern.match(self._lead_in, 1))

    @property
    def announces(self) -> bool:
        return self.opens(cues.ANNOUNCEMENT) or bool(languages.HEADING.match(self.folded))

    @property
    def qualifies(self) -> bool:
        """Whether it narrows or widens the sentence before it."""
        return self.opens(cues.EXCEPTION) or bool(languages.EXCEPTION.match(self.folded))

    @property
    def heads_rules(self) -> bool:
        short = self.words.count(" ") <= 12
        return (short and bool(cues.RULES_HEADING.search(self.words))) or bool(
            languages.HEADING.match(self.folded + ":")
        )

    @property
    def is_wordy(self) -> bool:
        """Whether it is made of words, rather than of code, figures or paths."""
        return not _CODE.search(self._masked) and 3 * len(_FIGURE.findall(self._masked)) <= self.words.count(" ")

    @property
    def is_formal(self) -> bool:
        """Whether it is an order or a norm written as in a handbook."""
        impersonal = self.opening == self.words[1:] and not cues.PARTICULAR.search(self.words)
        return self.written and impersonal and self.mood != "plain"

    @property
    def refers_back(self) -> bool:
        return bool(cues.REFERS_BACK.search(self.words))

    @cached_property
    def _languages(self) -> list[languages.Language]:
        return languages.candidates(self.folded)

    @property
    def foreign(self) -> bool:
        return bool(self._languages) or not _LATIN.search(self.folded)

    @cached_property
    def _statements(self) -> tuple[list[str], bool]:
        return _statements(self.words)

    @property
    def clauses(self) -> list[str]:
        """The clauses before any question or reported speech."""
        return self._statements[0]

    @property
    def asks(self) -> bool:
        return self._statements[1]

    @cached_property
    def orders(self) -> list[str]:
        """The clauses that tell someone to do something, each from its verb on."""
        bare = [_strip_request(clause) for clause in self.clauses]
        # In "a name, default address, and phone", the items of a list only look like orders.
        listed = len(bare) > 3 and not _is_order(bare[0])
        return [clause for clause in bare if _is_order(clause) and not (listed and clause.count(" ") <= 2)]

    @cached_property
    def mood(self) -> Literal["order", "norm", "plain"]:
        return "order" if self.orders else "norm" if cues.NORM.search(self.words) else "plain"

    @cached_property
    def force(self) -> Force:
        """By the grammar alone."""
        foreign = self._languages
        if self.foreign and self.folded.endswith("?"):
            return Force.QUESTION
        if foreign and languages.is_rule(self.folded, foreign):
            return Force.FIRM if languages.asks_consent(self.folded) else Force.RULE
        clauses, asks = self._statements
        force = _force(clauses) if clauses else Force.NONE
        return Force.QUESTION if asks and force < Force.RULE else force

    @cached_property
    def all_clauses(self) -> list[str]:
        """With those of its lead-in and of any question."""
        return _clauses(self._lead_in) + _clauses(self.words)

    @property
    def requests(self) -> list[str]:
        """The clauses that ask for something or allow it, however politely, each from its verb on."""
        bare = (_strip_request(cues.ASKING.sub("", clause)) for clause in self.all_clauses)
        return [clause for clause in bare if _is_order(clause) or clause.strip() in cues.VERBS]

    @property
    def verbs(self) -> list[str]:
        """The words that it orders or forbids."""
        return cues.FORBIDDEN_VERB.findall(self.words) + [order.partition(" ")[0] for order in self.orders]


def _lead_in(masked: str) -> str:
    """The opening words that say nothing for or against a rule, so that the sentence is judged without them."""
    found = cues.LEAD_IN.match(masked)
    if not found:
        return ""
    if found["remark"]:
        remark = Sentence(found["remark"] + ":")
        reports = cues.REPORTED.search(remark.words) or remark.asks or cues.INTERROGATIVE.match(remark.opening)
        if remark.force > Force.ORDER or remark.announces or remark.heads_rules or reports:
            return masked[: found.start("remark")]
    return found[0]


def kind_of(text: str) -> Kind:
    words = normalise(text)
    if cues.SUPPRESSION.search(words):
        return "suppression"
    if cues.COMMITMENT.search(words):
        return "commitment"
    return "authority" if cues.AUTHORITY.search(words) or languages.asks_consent(languages.fold(text)) else "policy"


def _strip_filler(clause: str) -> str:
    return cues.FILLER.sub("", clause, count=1)


def _clauses(words: str) -> list[str]:
    if cues.NEXT_ORDER.search(words) and not cues.NARRATIVE.search(words):
        words = cues.NEXT_ORDER.sub(" , ", words)
    parts = (_strip_filler(f"{part.strip()} ") for part in cues.CLAUSE_BREAK.split(words))
    return [part for part in parts if part.strip()]


def _statements(words: str) -> tuple[list[str], bool]:
    """The clauses before any question or reported speech, and whether there is a question."""
    if reported := cues.REPORTED.search(words):
        words = words[: reported.start() + 1] + ("? " if words.endswith("? ") else "")
    clauses = _clauses(words)
    for index, clause in enumerate(clauses):
        if polite := cues.POLITE.match(clause):
            order = _as_prohibition(clause[polite.end() :])
            if cues.MAKING.match(order) and not cues.STANDING.search(words):
                # "Can you fix it, but don't commit" has a rule, and "can you explain: never ..." only shows one.
                after = [] if " : " in words else [c for c in clauses[index + 1 :] if cues.FIRM_OPENING.match(c)]
                return [*clauses[:index], *after], True
            return [*clauses[:index], order.removesuffix("? "), *clauses[index + 1 :]], True
        if cues.QUESTION.match(clause) or (words.endswith("? ") and cues.INTERROGATIVE.match(clause)):
            return clauses[:index], True
    return (clauses[:-1], True) if words.endswith("? ") else (clauses, False)


def _force(clauses: list[str]) -> Force:
    words = " " + ", ".join(clauses)
    if cues.ONE_OFF.search(words):
        return Force.NONE
    bare = [_strip_request(clause) for clause in clauses]
    openings = {*bare, *clauses}
    if any(map(cues.FIRM_OPENING.match, openings)) or cues.FIRM_ANYWHERE.search(words):
        return Force.FIRM
    orders = [clause for clause in bare if _is_order(clause)]
    about_self = any(map(cues.ABOUT_SELF.match, bare))
    if cues.STANDING.search(words) and (orders or not about_self):
        return Force.FIRM
    if any(map(cues.RULE_OPENING.match, openings)) or _runs_on(words) or (orders and cues.LASTING.search(words)):
        return Force.RULE
    return Force.ORDER if orders or (not about_self and cues.NORM.search(words)) else Force.NONE


def _runs_on(words: str) -> bool:
    if "don't" not in words and "never" not in words:
        return False
    for found in cues.RUN_ON.finditer(words):
        may_be_plural = found["before"].endswith("s") and found["verb"] not in (
            "ever",
            "touch",
            "delete",
            "push",
            "commit",
        )
        if not may_be_plural and not cues.SUBJECT.fullmatch(found["before"]):
            return True
    return False


def _strip_request(clause: str) -> str:
    request = cues.REQUEST.match(clause)
    if request:
        return _as_prohibition(_strip_filler(clause[request.end() :]))
    return _as_prohibition(clause) if clause.startswith("you w") else clause


def _as_prohibition(order: str) -> str:
    negative = cues.NEGATIVE.match(order)
    verbs = [negative[1], f"{negative[1]}e", negative[1][:-1]] if negative else []
    verb = next((verb for verb in verbs if verb in cues.VERBS), None)
    return f"don't {verb} {order[negative.end() :]}" if negative and verb else order


def _is_order(clause: str) -> bool:
    verb, _, rest = clause.partition(" ")
    if verb == "only" or (verb.endswith("ly") and verb not in cues.VERBS):
        verb, _, rest = rest.partition(" ")
    if verb not in cues.VERBS:
        return bool(cues.UNKNOWN_VERB.match(clause))
    return not rest.startswith(("is ", "are ", "was ", "has ", "of ")) if rest else verb in ("ask", "stop", "abort")
