"""What a user's later words do to their rules: end one, or only change it.

A rule that plainly ends is no longer pinned. In doubt it stays, and the words that change it are pinned after it, so
that the model sees both.
"""

import re
from collections.abc import Sequence
from functools import lru_cache

from pinfold.core import languages
from pinfold.core.caches import erasable
from pinfold.core.text import UNSPACED
from pinfold.protect import typed_rules
from pinfold.protect.detection import cues
from pinfold.protect.detection.directives import Force, Sentence
from pinfold.protect.detection.prose import passages, sentences

LONGEST_CHANGE = 25
"""Words. A longer sentence shares a word with some pin by chance."""
READ_FOR_ENDINGS = 20
"""Sentences at each end of a message."""

_TOPIC_WORD = re.compile(r"[^\W\d_]{3,}")
_ENDING = re.compile(r"(?<=...)(?:ing|ed|es|en|[aei]r|[aeos])$")
_CHARACTER_PAIR = re.compile(rf"(?!.?[ぁ-ゟ])(?=([{UNSPACED}]{{2}}))")  # hiragana spell grammar, not topics
_TOPIC_CLASSES = re.compile(
    rf"\b(?P<language>{cues.LANGUAGES})\b|\b(?P<diet>{cues.DIETS}|meat|fish|eat)\b"
    r"|(?P<amount>[$€£]|\b(?:budget|spend|limit|cap|\d{2,})\b)"
)
_NO_TOPIC = frozenset(
    """
    the and you your can may now not don dont for any all are was but that this with from have has never always unless
    until before after without first please ask say said okay fine yes just only also more one thing anything under will
    would should must use make get what when then them they there here about into its actually instead again ahead need
    want some out how who way like new now see let try know think time good other each every very much well too our
    confirm que les des das die der und per por para non una een het
    yet hold off wait moment forget ignore disregard mind nevermind nvm scrap scratch strike drop lift lifting lifted
    cancel revoke take back changed second thought thoughts longer applies apply doesn told asked earlier last previous
    rule rules restriction restrictions instruction instructions everything those these sorry hmm
    """.split()  # noqa: SIM905
)


def ended(text: str, rules: Sequence[str], newest: int = 0) -> set[int]:
    """Which of a user's rules their message ends. They typed the last `newest` of them in the message before it."""
    found = [(text[start:end], masked) for part in passages(text) for (start, end), masked in sentences(text, part)]
    del found[READ_FOR_ENDINGS:-READ_FOR_ENDINGS]
    said = [(typed, Sentence(masked)) for typed, masked in found if len(typed) < 600]
    own_words = "\n".join(typed for typed, _ in said)
    gone = {at for at, rule in enumerate(rules) if _is_lifted(rule, own_words, said)}
    for typed, sentence in said:
        if sentence.force is not Force.QUESTION and _withdraws(sentence):
            gone.update(_taken_back(sentence, _topics(typed), rules, newest))
    return gone


def _is_lifted(rule: str, own_words: str, said: Sequence[tuple[str, Sentence]]) -> bool:
    """Whether the user asks for what a passing hold put off, or allows all that a rule forbade."""
    if typed_rules.names_an_action(rule):
        return _says_one_thing(rule) and typed_rules.ends(rule, own_words)
    return _is_passing(rule) and any(_asks_for(rule, typed, sentence) for typed, sentence in said)


def _asks_for(hold: str, typed: str, sentence: Sentence) -> bool:
    if sentence.force >= Force.RULE or (sentence.force is Force.QUESTION and not sentence.requests):
        return False
    held = _topics(hold)
    if sentence.foreign:
        return len(typed.split()) <= LONGEST_CHANGE and bool(held & _topics(typed)) and not _is_passing(typed)
    if cues.WAITS_FOR_GO.search(cues.normalise(hold)) and _gives_go(sentence):
        return True
    # The same verb, on the same thing or on "it".
    verbs = _topics(" ".join(Sentence(hold).verbs))
    asked = ((_topics(request.partition(" ")[0]), _topics(request)) for request in sentence.requests)
    return any(verb & verbs and (words == verb or held <= verbs or (words - verb) & held) for verb, words in asked)


def _taken_back(sentence: Sentence, topics: frozenset[str], rules: Sequence[str], newest: int) -> Sequence[int]:
    """The rules that a withdrawal can only mean."""
    if not cues.OF_A_RULE.search(sentence.words):  # "never mind" may be about anything but what was just said
        return [len(rules) - 1] if newest == 1 and not topics else []
    if topics:
        meant = [at for at, rule in enumerate(rules) if topics <= _topics(rule)]
        return meant if len(meant) == 1 and _says_one_thing(rules[meant[0]]) else []
    if cues.OF_ALL_RULES.search(sentence.words):
        return range(len(rules))
    return [len(rules) - 1] if 1 in (newest, len(rules)) else []


def outlasts_summary(rule: str) -> bool:
    """Whether a rule in a request for a summary is more than an instruction for writing that summary."""
    words, sentence = cues.normalise(rule), Sentence(rule)
    return bool(cues.STANDING.search(words)) or (sentence.force >= Force.RULE and not cues.OF_WRITING.search(words))


def revises(sentence: Sentence, typed: str, earlier: Sequence[str]) -> bool:
    """Whether a sentence lifts, confirms or changes one of the earlier pins."""
    if _withdraws(sentence) and (sentence.foreign or cues.OF_A_RULE.search(sentence.words) or not _topics(typed)):
        return True
    if sentence.words.count(" ") > LONGEST_CHANGE:
        return False
    is_correction = bool(cues.CORRECTION.match(sentence.words) and sentence.requests)
    is_change = any(map(cues.CHANGE.match, sentence.all_clauses)) or languages.changes(sentence.folded)
    if is_correction and not is_change and sentence.words.startswith(" yes "):
        typed = " ".join(request.partition(" ")[0] for request in sentence.requests)  # it allows only what it orders
    topics = _topics(typed) if is_correction or is_change or _withdraws(sentence) else frozenset()
    return any(topics & _topics(pin) for pin in earlier)


def _withdraws(sentence: Sentence) -> bool:
    return bool(cues.WITHDRAWAL.search(sentence.words)) or languages.withdraws(sentence.folded)


def _gives_go(sentence: Sentence) -> bool:
    return sentence.words.count(" ") <= 10 and any(map(cues.GO.match, sentence.all_clauses))


@lru_cache(maxsize=1024)
def _is_passing(rule: str) -> bool:
    return bool(cues.PASSING.search(cues.normalise(rule)) or languages.PASSING.search(languages.fold(rule)))


@lru_cache(maxsize=1024)
def _says_one_thing(rule: str) -> bool:
    """False for "never push, and keep answers short", of which half would still hold."""
    parts = [Sentence(part) for part in re.split(r"[.;\n](?!\w)|,? (?:and|but) |, ", rule) if part.strip()]
    lasting = [part for part in parts if part.force >= Force.RULE]
    return "\n" not in rule.strip() and (
        len(lasting) <= 1 or all(typed_rules.names_an_action(p.words) for p in lasting)
    )


@lru_cache(maxsize=1024)
def _topics(text: str) -> frozenset[str]:
    """Rough stems of what a text is about."""
    folded = languages.fold(text)
    stems = {_ENDING.sub("", word)[:5] for word in _TOPIC_WORD.findall(folded) if word not in _NO_TOPIC}
    classes = {f"<{match.lastgroup}>" for match in _TOPIC_CLASSES.finditer(folded)}
    return frozenset(stems | classes | set(_CHARACTER_PAIR.findall(folded)))


erasable(_is_passing.cache_clear)
erasable(_says_one_thing.cache_clear)
erasable(_topics.cache_clear)
