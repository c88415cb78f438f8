"""Finds standing rules in what a user typed."""

from collections.abc import Iterator, Sequence

from pinfold.core.pin import Kind
from pinfold.core.typed import Span
from pinfold.protect import cues_english as english
from pinfold.protect.directives import Force, Sentence, kind_of
from pinfold.protect.prose import Passage, passages, sentences

LONGEST_RULE = 1200
"""Characters. A longer sentence is a paste."""
SHORT_MESSAGE = 500
"""Characters of prose. In a longer message, a plain order is most likely a step of the task."""
LONG_MESSAGE = 1500
"""A longer message is most likely a document, with a few typed words before or after it."""
ANNOUNCED_SENTENCES = 4


def detect(text: str, earlier: Sequence[str] = ()) -> list[tuple[Kind, str]]:
    """The standing rules in a user message, in order. Each is whole sentences, and a substring of `text`.

    `earlier` holds the texts of the pins so far. Sentences that lift, confirm or change one of them count as rules.
    """
    rules = [text[start:end] for start, end in _rule_spans(text, earlier)]
    return [(kind_of(rule), rule) for rule in rules]


def _rule_spans(text: str, earlier: Sequence[str]) -> list[Span]:
    found = passages(text)
    size = sum(passage.end - passage.start for passage in found)
    terse = size <= SHORT_MESSAGE and not any(english.CONVERSATIONAL.search(text, p.start, p.end) for p in found)
    spans: list[Span] = []
    for index, passage in enumerate(found):
        if spans and passage.end <= spans[-1][1]:
            continue
        if listed := _listed_rules(text, passage, found, index):
            spans += listed
            continue
        follows_rule = bool(spans) and spans[-1][1] == found[index - 1].end and not passage.after_gap
        at_edge = index in (0, len(found) - 1) and passage.end - passage.start <= SHORT_MESSAGE
        in_document = passage.pasted or passage.heading or (size > LONG_MESSAGE and not at_edge)
        least = Force.FIRM if in_document else Force.GENERAL if terse else Force.RULE
        known = () if in_document else earlier
        for start, end, joins in _rules_in(text, passage, least, known, follows_rule):
            if joins and end - spans[-1][0] <= LONGEST_RULE:
                start = spans.pop()[0]
            spans.append((start, end))
    return spans


def _rules_in(
    text: str, passage: Passage, least: Force, earlier: Sequence[str], follows_rule: bool
) -> Iterator[tuple[int, int, bool]]:
    """Each rule's sentences, and whether each belongs with the one before it."""
    announced = 0
    for (start, end), masked in sentences(text, passage):
        if end - start > LONGEST_RULE:
            follows_rule = False
            continue
        sentence = Sentence(masked)
        force = sentence.force()
        if sentence.announces and not passage.pasted:
            announced = ANNOUNCED_SENTENCES
        qualifies = follows_rule and force > Force.QUESTION and sentence.qualifies
        same_passage = follows_rule and start > passage.start
        follows_rule = (
            qualifies
            or force >= least
            or (announced > 0 and not masked.endswith("?") and not sentence.opens(english.SIGN_OFF))
            or (force >= Force.ORDER and least < Force.FIRM and sentence.opens(english.ASIDE))
            or (
                force >= Force.GENERAL and (same_passage or sentence.opens(english.AFTERTHOUGHT)) and least < Force.FIRM
            )
            or (force > Force.QUESTION and bool(earlier) and sentence.revises(earlier, text[start:end]))
        )
        announced -= 1
        if follows_rule:
            yield start, end, qualifies or same_passage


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
    lead = Passage(heading.start, start)
    spans = [(a, b) for a, b, _ in _rules_in(text, lead, Force.RULE, (), False)] if before else []
    end = heading.end
    for item in items:
        if item.end - start > LONGEST_RULE:
            break
        end = item.end
    return [*spans, (start, end)] if end > heading.end else []


def _leads_on(text: str, passage: Passage, found: list[Passage], index: int) -> bool:
    if text[passage.start : passage.end].rstrip("*_").endswith((":", "：")):
        return True
    listed = index + 1 < len(found) and found[index + 1].item
    return listed and not passage.item and passage.end - passage.start <= 30


def _items(found: list[Passage], index: int) -> list[Passage]:
    items: list[Passage] = []
    for passage in found[index + 1 : index + 60]:
        unmarked = not passage.item and (passage.after_gap or (items and items[0].item))
        if passage.heading or passage.pasted or unmarked:
            break
        items.append(passage)
    return items
