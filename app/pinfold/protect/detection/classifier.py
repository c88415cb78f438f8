"""A linear model of how much a sentence sounds like a rule. benchmarks/detection/train.py makes its weights."""

import json
import re
from functools import cache
from importlib.resources import files
from itertools import pairwise

from pinfold.core.text import UNSPACED_RUN
from pinfold.protect.detection import cues
from pinfold.protect.detection.directives import Sentence

WEIGHTS = "weights.json"
VERSION = 3
"""Of the features. Raise it when they change, so that weights made for others are refused."""

Features = dict[str, float]

_TRAIT = 2.0
"""The value of a feature of the whole sentence, against about 1 for an n-gram."""
_USUAL_GRAMS = 45
_CLASSES = {
    "THE": "the",
    "A": "a an",
    "ALL": "all every each any anything everything",
    "THIS": "this that these those",
    "I": "i i'm i've i'll i'd",
    "ME": "me my",
    "WE": "we our us we're we've we'd",
    "YOU": "you your you're you'll",
    "IT": "it it's that's there there's they them he she",
    "MUST": "must shall should shouldn't mustn't cannot",
    "CAN": "can may can't",
    "WILL": "will would could might",
    "IS": "is are",
    "BE": "be",
    "WAS": "was were had did didn't been",
    "HAS": "has have does doesn't isn't",
    "NO": "no not nothing",
    "NEVER": "never don't always only",
    "IF": "if when whenever unless before after until while once where",
    "IN": "in on at for with from by of into under over through via as about per within without",
    "TO": "to",
    "AND": "and or but",
    "WHAT": "what why how which who",
    ",": ", ; ( ) - – —",
    ":": ":",
    "CODE": "_",
}
_CLASS_OF = dict.fromkeys(cues.VERBS, "VERB") | {
    word: name for name, words in _CLASSES.items() for word in words.split()
}
_CUES = {"lasting": cues.LASTING, "norm cue": cues.NORM, "particular": cues.PARTICULAR}
_SUFFIX = re.compile(r"(?<=...)(?:ing|ed|ly|(?<!s)s)$")


def score(sentence: Sentence) -> float:
    """The log-odds that a sentence is a rule, were it a message by itself."""
    weight = _weights().get
    return sum(value * weight(name, 0.0) for name, value in features(sentence).items())


def features(sentence: Sentence) -> Features:
    words = sentence.opening.split()
    grams = {f"w {word}" for word in sentence.words.split()} | {f"s {word[:5]}" for word in words if len(word) > 3}
    grams.update(f"w {first} {second}" for first, second in pairwise(["^", *words, "$"]))
    traits = {"bias", f"force {sentence.force.name}"}
    if sentence.foreign:
        grams |= _letter_grams(sentence.folded)
        traits.add("foreign")
    else:
        shape = ["^", *map(_word_class, words), "$"]
        grams |= _shape_grams(shape, sentence.mood, sentence.orders) | _mixed_grams(words, shape[1:-1], sentence)
        traits |= _english_traits(sentence, shape)
        grams |= _opening_grams(words, shape, sentence)
    # Scaled so that a long sentence does not outscore a short one by sheer number.
    return dict.fromkeys(grams, (_USUAL_GRAMS / max(len(grams), _USUAL_GRAMS)) ** 0.5) | dict.fromkeys(traits, _TRAIT)


def _english_traits(sentence: Sentence, shape: list[str]) -> set[str]:
    mood, case = sentence.mood, "upper" if sentence.written else "lower"
    length = min((len(shape) - 2) // 4, 4)
    traits = {mood, f"{mood} {case}", f"{mood} {shape[1]}", f"{case} {shape[1]}", f"{mood} length {length}"}
    marks = {
        "filler": sentence.opening != sentence.words[1:],
        "asks": sentence.asks,
        "formal": sentence.is_formal,
        **{name: bool(cue.search(sentence.words)) for name, cue in _CUES.items()},
    }
    return traits | {name for name, present in marks.items() if present}


def _opening_grams(words: list[str], shape: list[str], sentence: Sentence) -> set[str]:
    case = "upper" if sentence.written else "lower"
    grams = {" ".join(["p", *shape[1 : size + 1]]) for size in (3, 4)}
    return grams | {" ".join(["u", case, *words[:1]]), f"the {min(words.count('the'), 3)}"}


def _shape_grams(shape: list[str], mood: str, orders: list[str]) -> set[str]:
    """Runs of word classes, which carry over to words that no example has."""
    grams = {f"c {first} {second}" for first, second in pairwise(shape)}
    grams.update(f"c {a} {b} {c}" for a, b, c in zip(shape, shape[1:], shape[2:], strict=False))
    grams.update(f"m {mood} {name}" for name in shape)
    for order in orders:
        verb, *rest = order.split(maxsplit=2)[:2]
        grams |= {f"v {verb}", " ".join(["o", *map(_word_class, (verb, *rest))])}
    return grams


def _mixed_grams(words: list[str], classes: list[str], sentence: Sentence) -> set[str]:
    """Words in their setting: beside a class of word, in a mood, and at the start of a clause."""
    grams = {f"x {word} {after}" for word, after in zip(words, classes[1:], strict=False)}
    grams.update(f"y {before} {word}" for before, word in zip(classes, words[1:], strict=False))
    grams.update(f"i {sentence.mood} {word}" for word in words)
    for clause in sentence.clauses:
        opening = clause.split(maxsplit=2)[:2]
        grams |= {" ".join(["f", *opening[:1]]), " ".join(["g", *map(_word_class, opening)])}
    return grams


def _letter_grams(folded: str) -> set[str]:
    grams: set[str] = set()
    for word in folded.split():
        letters, sizes = (word, (1, 2)) if UNSPACED_RUN.search(word) else (f"<{word}>", (3, 4))
        grams.update(f"l {letters[at : at + size]}" for size in sizes for at in range(len(letters) - size + 1))
    return grams


def _word_class(word: str) -> str:
    if word in _CLASS_OF:
        return _CLASS_OF[word]
    if not word.isalpha():
        return "NUMBER" if any(map(str.isdigit, word)) else "NAME"
    suffix = _SUFFIX.search(word, len(word) - 3)
    return f"-{suffix[0]}" if suffix else "WORD"


@cache
def _weights() -> dict[str, float]:
    saved = json.loads(files("pinfold.protect.detection").joinpath(WEIGHTS).read_bytes())
    if saved["version"] != VERSION:
        raise ValueError(f"{WEIGHTS} is for features of version {saved['version']}, not {VERSION}. Train it again.")
    return {name: hundredths / 100 for name, hundredths in saved["hundredths"].items()}
