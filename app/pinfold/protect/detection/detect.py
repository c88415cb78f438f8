"""Finds standing rules in what a user typed."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pinfold.core.pin import Kind
from pinfold.core.text import Span
from pinfold.core.user_text import prose_spans
from pinfold.protect import typed_rules
from pinfold.protect.detection import cues
from pinfold.protect.detection.changes import revises
from pinfold.protect.detection.classifier import score
from pinfold.protect.detection.directives import Force, Sentence, kind_of
from pinfold.protect.detection.prose import TypedPassage, passages, sentences

LONGEST_RULE = 1200
"""Characters. A longer sentence is a paste."""
SHORT_MESSAGE = 500
"""Characters of prose."""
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

READ_CLOSELY = 8000
"""Characters at each end of a message. Between them, only a sentence with a plain cue is worth the time to judge."""
MOST_JUDGED = 1000

# The classifier judges a sentence as if it stood alone. These log-odds are for what stands around it.
LEAST_ODDS = 0.5
LEAST_IF_FIRM = -2.0
"""Wherever it stands. A plain prohibition that is missed is not enforced either."""
AMID_TALK = 1.5
"""Needed on top beside a question or talk about oneself, and in a step of the task."""
AFTER_TALK = 0.5
"""Needed on top after a sentence that is no rule, as the next is most likely about the same matter."""
FORMAL = 0.75
"""Given for a message that opens like a handbook, since people seldom word a passing request so."""

_PLACE_IN_CODE = re.compile(r"\w\.\w+:\d|\blines? \d\d")
_PLAIN_CUE = re.compile(
    r"\b(?:never|always|do ?n[o'’]?t|must|only|unless|until|without|before|from now|off.limits|hands off|leave"
    r"|nunca|jamais|nie(?:mals)?|nooit|mai|никогда)\b|不要|禁止|ないで|지 ?마",
    re.I,
)


class _Setting(NamedTuple):
    """What a passage's sentences stand in."""

    is_document: bool
    is_a_step: bool
    """It is in a long message or a numbered list, where a plain order is most likely a step of the task."""
    talk: int
    """How many of the message's words show that it is a conversation."""
    opening: int
    """Where the message's first sentence starts."""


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
    talk = sum(len(cues.CONVERSATIONAL.findall(text, p.start, p.end)) for p in found) if size <= SHORT_MESSAGE else 0
    spans: list[Span] = []
    pins = list(earlier)
    to_judge = iter(range(MOST_JUDGED))
    for index, passage in enumerate(found):
        if spans and passage.end <= spans[-1][1]:
            continue
        if listed := _listed_rules(text, passage, found, index):
            spans += listed
            continue
        follows_rule = bool(spans) and spans[-1][1] == found[index - 1].end and not passage.after_gap
        at_edge = index in (0, len(found) - 1) and passage.end - passage.start <= SHORT_MESSAGE
        is_document = passage.heading or (is_paste and not at_edge)
        setting = _Setting(is_document, is_paste or size > SHORT_MESSAGE or passage.numbered, talk, found[0].start)
        worth_judging = (
            (span, masked)
            for span, masked in sentences(text, passage)
            if min(span[0] - found[0].start, found[-1].end - span[1]) < READ_CLOSELY
            or (_PLAIN_CUE.search(masked) and next(to_judge, None) is not None)
        )
        for start, end, joins in _rules_in(text, worth_judging, setting, () if is_document else pins, follows_rule):
            if joins and end - spans[-1][0] <= LONGEST_RULE:
                start = spans.pop()[0]
            spans.append((start, end))
            pins.append(text[start:end])
    return spans


def _unfenced(text: str) -> int:
    return sum(end - start for start, end in prose_spans(text))


def _rules_in(
    text: str, found: Iterator[tuple[Span, str]], setting: _Setting, earlier: Sequence[str], follows_rule: bool
) -> Iterator[tuple[int, int, bool]]:
    """Each rule's sentences, and whether each belongs with the one before it."""
    announced, previous = 0, None
    for (start, end), masked in found:
        if not 1 < end - start <= LONGEST_RULE:
            follows_rule = False
            continue
        if previous and text[previous[1] : start].strip():  # sentences were skipped
            announced, previous, follows_rule = 0, None, False
        sentence = Sentence(masked)
        states = sentence.force > Force.QUESTION
        if sentence.announces:
            announced = ANNOUNCED_SENTENCES
        is_rule = states and _is_rule(sentence, text[start:end], setting, start == setting.opening, follows_rule)
        is_announced = announced > 0 and not masked.endswith("?") and (sentence.announces or not _is_sign_off(masked))
        qualifies = follows_rule and states and sentence.qualifies
        if is_rule or is_announced or qualifies or (states and earlier and revises(sentence, text[start:end], earlier)):
            goes_on = sentence.refers_back or (is_announced and not (is_rule or sentence.announces))
            joins = qualifies or (follows_rule and previous is not None and goes_on)
            if previous and not joins and sentence.refers_back and start - previous[0] <= LONGEST_ANTECEDENT:
                yield previous[0], end, False
            else:
                yield start, end, joins
            follows_rule = True
        else:
            follows_rule = False
        announced, previous = announced - 1, (start, end)


def _is_rule(sentence: Sentence, typed: str, setting: _Setting, is_first: bool, follows_rule: bool) -> bool:
    if not setting.is_document and typed_rules.names_an_action(typed):
        return True
    if sentence.force is Force.FIRM and not sentence.opening.startswith("let's "):  # that mostly picks an option
        return score(sentence) >= LEAST_IF_FIRM
    if sentence.foreign and sentence.force is Force.RULE and not setting.is_document:
        # No grammar takes these apart, so the request around a prohibition would outweigh it.
        clauses = (Sentence(clause) for clause in re.split("[,，]", typed)[1:])
        if any(clause.force is Force.RULE and score(clause) >= LEAST_ODDS + AMID_TALK for clause in clauses):
            return True
    if setting.is_document or not (sentence.is_wordy or sentence.force is Force.RULE):
        return False
    amid_talk = setting.is_a_step or setting.talk > len(cues.CONVERSATIONAL.findall(typed))
    amid_talk |= sentence.asks or bool(_PLACE_IN_CODE.search(typed))
    needed = LEAST_ODDS + AMID_TALK * (amid_talk and not follows_rule) + AFTER_TALK * (not (is_first or follows_rule))
    return score(sentence) + FORMAL * (sentence.is_formal and is_first and not amid_talk) >= needed


def _is_sign_off(masked: str) -> bool:
    """A sentence as short as "Thank you." closes a message, and is no part of what was announced."""
    return len(masked.split()) <= LONGEST_SIGN_OFF


def _listed_rules(text: str, heading: TypedPassage, found: list[TypedPassage], index: int) -> list[Span]:
    """A list of rules with its heading, since "- push to main" misleads without the "Never:" above it."""
    if not (heading.heading or _leads_on(text, heading, found, index)):
        return []
    items = _items(found, index)
    if not items:
        return []
    *before, ((start, _), masked) = sentences(text, heading)
    last = Sentence(masked)
    if not (last.heads_rules or last.announces or last.force >= Force.RULE):
        return []
    if not before and cues.BARE_HEADING.fullmatch(last.words):
        return [(item.start, item.end) for item in items if item.end - item.start <= LONGEST_RULE]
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
        if passage.heading or unmarked:
            break
        items.append(passage)
    return items
