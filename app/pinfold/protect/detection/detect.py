"""Finds standing rules in what a user typed."""

from collections.abc import Iterator, Sequence

from pinfold.core.pin import Kind
from pinfold.core.text import Span
from pinfold.core.user_text import prose_spans
from pinfold.protect.detection import cues
from pinfold.protect.detection.classifier import score
from pinfold.protect.detection.directives import Force, Sentence, kind_of
from pinfold.protect.detection.prose import TypedPassage, passages, sentences

LONGEST_RULE = 1200
"""Characters. A longer sentence is a paste."""
SHORT_MESSAGE = 500
"""Characters of prose. In a longer message, a plain order is most likely a step of the task."""
LONG_MESSAGE = 1500
"""A longer message is most likely a document, with a few typed words before or after it."""
LEAST_OUTPUT = 100
"""Characters of logs or code that it takes to make a message a paste."""
LONGEST_ANTECEDENT = 200
LONGEST_LIST = 60
LONGEST_SIGN_OFF = 2
"""Words."""
ANNOUNCED_SENTENCES = 4
"""How many sentences are kept after words such as "keep in mind:"."""

# Scores of the classifier
SURE = 3.0
PROBABLE = 1.5
"""Enough beside a question, or amid talk about oneself."""
LIKELY = 0.25
"""Above even odds, since rules are rarer in chat than among the examples."""
LIKELY_IF_FORMAL = -0.25
"""Below even odds, since people seldom word a passing request like a handbook."""
LIKELY_IF_DESCRIPTIVE = 0.75
"""Higher, since such a sentence mostly says how things are."""
UNLIKELY = 0.0
"""Overrules the grammar, short of its firmest forms."""
AMID_TALK = 0.5
"""Taken off after a sentence that is no rule, as the next is most likely about the same matter."""


def detect(text: str, earlier: Sequence[str] = ()) -> list[tuple[Kind, str]]:
    """The standing rules in a user message, in order. Each is whole sentences, and a substring of `text`.

    `earlier` holds the texts of the pins so far. Sentences that lift, confirm or change one of them count as rules.
    """
    found = [text[start:end] for start, end in _rule_spans(text, earlier)]
    return [(kind_of(rule), rule) for rule in found]


def _rule_spans(text: str, earlier: Sequence[str]) -> list[Span]:
    found = passages(text)
    if not found:
        return []
    size = sum(passage.end - passage.start for passage in found)
    # A message that is mostly logs or code is a paste, however little prose it has.
    is_paste = size > LONG_MESSAGE or _unfenced(text) > 2 * size + LEAST_OUTPUT
    usual = Force.RULE if is_paste else _least_force(text, found, size)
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
        in_document = passage.pasted or passage.heading or (is_paste and not at_edge)
        least = Force.FIRM if in_document else usual
        known = () if in_document else pins
        for start, end, joins in _rules_in(text, passage, least, known, follows_rule):
            if joins and end - spans[-1][0] <= LONGEST_RULE:
                start = spans.pop()[0]
            spans.append((start, end))
            pins.append(text[start:end])
    return spans


def _unfenced(text: str) -> int:
    return sum(end - start for start, end in prose_spans(text))


def _least_force(text: str, found: list[TypedPassage], size: int) -> Force:
    """How plainly a sentence must be a rule in this message."""
    prose = cues.TAG_QUESTION.sub("", " ".join(text[passage.start : passage.end] for passage in found))
    if cues.STANDARDS.search(prose):
        return Force.GENERAL if "?" in prose or size > SHORT_MESSAGE else Force.ORDER
    if size > SHORT_MESSAGE:
        return Force.RULE
    return Force.PROBABLE if cues.CONVERSATIONAL.search(prose) else Force.GENERAL


def _rules_in(
    text: str, passage: TypedPassage, least: Force, earlier: Sequence[str], follows_rule: bool
) -> Iterator[tuple[int, int, bool]]:
    """Each rule's sentences, and whether each belongs with the one before it."""
    announced, previous = 0, passage.start
    for (start, end), masked in sentences(text, passage):
        if not 2 < end - start <= LONGEST_RULE:
            follows_rule = False
            continue
        sentence = Sentence(masked)
        amid_talk = start > passage.start and not follows_rule
        force = sentence.force if least is Force.FIRM else _weigh(sentence, amid_talk)
        if sentence.announces and not passage.pasted:
            announced = ANNOUNCED_SENTENCES
        qualifies = follows_rule and force > Force.QUESTION and sentence.qualifies
        joins = qualifies or (follows_rule and start > passage.start)
        follows_rule = (
            qualifies
            or force >= _least_for(sentence, least, joins)
            or (announced > 0 and not masked.endswith("?") and (sentence.announces or not _is_sign_off(masked)))
            or (force > Force.QUESTION and bool(earlier) and sentence.revises(earlier, text[start:end]))
        )
        if follows_rule:
            needs_previous = not joins and sentence.refers_back and start - previous <= LONGEST_ANTECEDENT
            yield previous if needs_previous else start, end, joins
        announced, previous = announced - 1, start


def _is_sign_off(masked: str) -> bool:
    """A sentence as short as "Thank you." closes a message, and is no part of what was announced."""
    return len(masked.split()) <= LONGEST_SIGN_OFF


def _weigh(sentence: Sentence, amid_talk: bool) -> Force:
    """The grammar's verdict, raised or lowered by the classifier."""
    force = sentence.force
    if force in (Force.QUESTION, Force.FIRM) or not sentence.is_wordy:
        return force
    odds = score(sentence)
    if odds >= SURE or (force is Force.RULE and odds > UNLIKELY):
        return Force.RULE
    if odds >= PROBABLE:
        return Force.PROBABLE
    likely = LIKELY_IF_FORMAL if sentence.is_formal else LIKELY_IF_DESCRIPTIVE if sentence.is_descriptive else LIKELY
    if odds - AMID_TALK * amid_talk >= likely:
        return Force.GENERAL
    return min(force, Force.ORDER)


def _least_for(sentence: Sentence, least: Force, follows_rule: bool) -> Force:
    if least is Force.FIRM:
        return least
    if sentence.opens(cues.ASIDE):
        return Force.ORDER
    return min(least, Force.GENERAL) if follows_rule or sentence.opens(cues.AFTERTHOUGHT) else least


def _listed_rules(text: str, heading: TypedPassage, found: list[TypedPassage], index: int) -> list[Span]:
    """A list of rules with its heading, since "- push to main" misleads without the "Never:" above it."""
    if heading.pasted or not (heading.heading or _leads_on(text, heading, found, index)):
        return []
    items = _items(found, index)
    if not items:
        return []
    *before, ((start, _), masked) = sentences(text, heading)
    last = Sentence(masked)
    if not (last.heads_rules or last.announces or last.force >= Force.RULE):
        return []
    if any(Sentence(words).force >= Force.RULE for _, words in before):
        start = heading.start
    spans = [(start, heading.end)]
    for item in items:
        if item.end - spans[-1][0] <= LONGEST_RULE:
            spans[-1] = (spans[-1][0], item.end)
        elif item.end - item.start <= LONGEST_RULE:
            spans.append((item.start, item.end))
    return spans


def _leads_on(text: str, passage: TypedPassage, found: list[TypedPassage], index: int) -> bool:
    if text[passage.start : passage.end].rstrip("*_").endswith((":", "：")):
        return True
    listed = index + 1 < len(found) and found[index + 1].item
    return listed and not passage.item and passage.end - passage.start <= 30


def _items(found: list[TypedPassage], index: int) -> list[TypedPassage]:
    items: list[TypedPassage] = []
    for passage in found[index + 1 : index + 1 + LONGEST_LIST]:
        unmarked = not passage.item and (passage.after_gap or (items and items[0].item))
        if passage.heading or passage.pasted or unmarked:
            break
        items.append(passage)
    return items
