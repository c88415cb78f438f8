"""Finds standing rules in what a user typed."""

from collections.abc import Iterator, Sequence

from pinfold.core.pin import Kind
from pinfold.core.typed import Span
from pinfold.protect.cues import framing, rules
from pinfold.protect.directives import Force, Sentence, kind_of
from pinfold.protect.prose import Passage, passages, sentences

LONGEST_RULE = 1200
"""Characters. A longer sentence is a paste."""
SHORT_MESSAGE = 500
"""Characters of prose. In a longer message, a plain order is most likely a step of the task."""
LONG_MESSAGE = 1500
"""A longer message is most likely a document, with a few typed words before or after it."""
LONGEST_ANTECEDENT = 200
LONGEST_LIST = 60
ANNOUNCED_SENTENCES = 4
"""How many sentences are kept after words such as "keep in mind:"."""


def detect(text: str, earlier: Sequence[str] = ()) -> list[tuple[Kind, str]]:
    """The standing rules in a user message, in order. Each is whole sentences, and a substring of `text`.

    `earlier` holds the texts of the pins so far. Sentences that lift, confirm or change one of them count as rules.
    """
    found = [text[start:end] for start, end in _rule_spans(text, earlier)]
    return [(kind_of(rule), rule) for rule in found]


def _rule_spans(text: str, earlier: Sequence[str]) -> list[Span]:
    found = passages(text)
    size = sum(passage.end - passage.start for passage in found)
    usual = _least_force(text, found, size)
    spans: list[Span] = []
    pins = list(earlier)
    for index, passage in enumerate(found):
        if spans and passage.end <= spans[-1][1]:
            continue
        if listed := _listed_rules(text, passage, found, index):
            spans += listed
            continue
        follows_rule = bool(spans) and spans[-1][1] == found[index - 1].end and not passage.after_gap
        at_edge = index in (0, len(found) - 1) and passage.end - passage.start <= SHORT_MESSAGE
        in_document = passage.pasted or passage.heading or (size > LONG_MESSAGE and not at_edge)
        least = Force.FIRM if in_document else usual
        known = () if in_document else pins
        for start, end, joins in _rules_in(text, passage, least, known, follows_rule):
            if joins and end - spans[-1][0] <= LONGEST_RULE:
                start = spans.pop()[0]
            spans.append((start, end))
            pins.append(text[start:end])
    return spans


def _least_force(text: str, found: list[Passage], size: int) -> Force:
    """How plainly a sentence must be a rule in this message."""
    if size > SHORT_MESSAGE:
        return Force.RULE
    prose = " ".join(text[passage.start : passage.end] for passage in found)
    if "?" not in prose and rules.STANDARDS.search(prose):
        return Force.ORDER
    return Force.RULE if rules.CONVERSATIONAL.search(prose) else Force.GENERAL


def _rules_in(
    text: str, passage: Passage, least: Force, earlier: Sequence[str], follows_rule: bool
) -> Iterator[tuple[int, int, bool]]:
    """Each rule's sentences, and whether each belongs with the one before it."""
    announced, previous = 0, passage.start
    for (start, end), masked in sentences(text, passage):
        if not 2 < end - start <= LONGEST_RULE:
            follows_rule = False
            continue
        sentence = Sentence(masked)
        force = sentence.force()
        if sentence.announces and not passage.pasted:
            announced = ANNOUNCED_SENTENCES
        qualifies = follows_rule and force > Force.QUESTION and sentence.qualifies
        joins = qualifies or (follows_rule and start > passage.start)
        follows_rule = (
            qualifies
            or force >= _least_for(sentence, least, joins)
            or (announced > 0 and not masked.endswith("?") and not sentence.opens(framing.SIGN_OFF))
            or (force > Force.QUESTION and bool(earlier) and sentence.revises(earlier, text[start:end]))
        )
        if follows_rule:
            needs_previous = not joins and sentence.refers_back and start - previous <= LONGEST_ANTECEDENT
            yield previous if needs_previous else start, end, joins
        announced, previous = announced - 1, start


def _least_for(sentence: Sentence, least: Force, follows_rule: bool) -> Force:
    if least is Force.FIRM:
        return least
    if sentence.opens(framing.ASIDE):
        return Force.ORDER
    return min(least, Force.GENERAL) if follows_rule or sentence.opens(framing.AFTERTHOUGHT) else least


def _listed_rules(text: str, heading: Passage, found: list[Passage], index: int) -> list[Span]:
    """A list of rules with its heading, since "- push to main" misleads without the "Never:" above it."""
    if heading.pasted or not (heading.heading or _leads_on(text, heading, found, index)):
        return []
    items = _items(found, index)
    if not items:
        return []
    *before, ((start, _), masked) = sentences(text, heading)
    last = Sentence(masked)
    if not (last.heads_rules or last.announces or last.force() >= Force.RULE):
        return []
    if any(Sentence(words).force() >= Force.RULE for _, words in before):
        start = heading.start
    spans = [(start, heading.end)]
    for item in items:
        if item.end - spans[-1][0] <= LONGEST_RULE:
            spans[-1] = (spans[-1][0], item.end)
        elif item.end - item.start <= LONGEST_RULE:
            spans.append((item.start, item.end))
    return spans


def _leads_on(text: str, passage: Passage, found: list[Passage], index: int) -> bool:
    if text[passage.start : passage.end].rstrip("*_").endswith((":", "：")):
        return True
    listed = index + 1 < len(found) and found[index + 1].item
    return listed and not passage.item and passage.end - passage.start <= 30


def _items(found: list[Passage], index: int) -> list[Passage]:
    items: list[Passage] = []
    for passage in found[index + 1 : index + 1 + LONGEST_LIST]:
        unmarked = not passage.item and (passage.after_gap or (items and items[0].item))
        if passage.heading or passage.pasted or unmarked:
            break
        items.append(passage)
    return items
