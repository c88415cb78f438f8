"""Brings loosely typed text to the one spelling that the cues are written in."""

import re

from pinfold.protect.detection.prose import HIDDEN

_TOKEN = re.compile(rf"[\w$€£¥@/~]++(?:[-.'*:/@]++[\w/]++)*+|{HIDDEN}++|[,;:()?–—]|(?<!\S)-++(?!\S)")
_TAG = re.compile(r"</?[A-Za-z_]{1,20}>")
_OFTEN_MISTYPED = (
    "never",
    "always",
    "without",
    "before",
    "unless",
    "until",
    "confirm",
    "approval",
    "permission",
    "don't",
)
_REAL_WORDS = {"unit", "don", "newer", "dot", "done"}
_SHORTHAND = {
    "don't": "dont dnt donot",
    "you": "u ya",
    "your": "ur",
    "please": "pls plz plse",
    "before": "b4",
    "without": "w/o",
    "until": "till til untill",
    "always": "allways",
    "never": "nvr",
    "i'm": "im",
    "can't": "cant",
    "you're": "youre",
    "shouldn't": "shouldnt",
    "mustn't": "mustnt",
    "doesn't": "doesnt",
    "that's": "thats",
    "what's": "whats",
    "let's": "lets",
    "nevermind": "nvm",
}


def _slips(word: str) -> set[str]:
    """The word with one letter after the first left out, or swapped with the next."""
    dropped = {word[:i] + word[i + 1 :] for i in range(1, len(word))}
    swapped = {word[:i] + word[i + 1] + word[i] + word[i + 2 :] for i in range(len(word) - 1)}
    return (dropped | swapped) - _REAL_WORDS


_SPELLING = {slip: word for word in _OFTEN_MISTYPED for slip in _slips(word)} | {
    short: word for word, shorts in _SHORTHAND.items() for short in shorts.split()
}


def normalise(sentence: str) -> str:
    """Lower-case words and marks, each with a space on both sides."""
    tokens = _TOKEN.findall(_TAG.sub(" ", sentence).lower().replace("’", "'").replace("´", "'"))
    words = " ".join(["_" if token[0] == HIDDEN else _SPELLING.get(token, token) for token in tokens])
    return (
        f" {words} ".replace(" do not ", " don't ")
        .replace(" double check ", " check ")
        .replace(" id rather ", " i'd rather ")
    )
