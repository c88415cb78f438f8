"""Finds a text that a person saw or typed, in messages that may hold it with colour codes or inside JSON."""

import re
import unicodedata
from collections.abc import Iterator

from pinfold.core.markers import quote
from pinfold.core.message import clean

# Colours and cursor moves; titles and links; character sets; and the overstrike that manual pages use for bold.
_TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[()][A-Z0-9]|.\x08")
_ESCAPE = re.compile(r"""\\(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|([nrtbf"'/\\]))""")
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f"}
_DEEPEST_WRAPPING = 3


def _unescape(match: re.Match[str]) -> str:
    code = match[1] or match[2]
    return chr(int(code, 16)) if code else _ESCAPED.get(match[3], match[3])


def readings(text: str) -> Iterator[str]:
    """The text as it is, then as a terminal shows it, then with each layer of escapes undone.

    Escapes are undone wherever they stand, because a result that was cut or quoted is no longer valid JSON.
    """
    yield text
    for depth in range(_DEEPEST_WRAPPING + 1):
        shown = _TERMINAL_CODES.sub("", text) if "\x1b" in text or "\b" in text else text
        if depth or shown != text:
            yield shown
        text, escapes = _ESCAPE.subn(_unescape, text) if "\\" in text else (text, 0)
        if not escapes:
            return
        text = clean(text)  # joins the halves of a surrogate pair


def flatten(text: str) -> str:
    """People paste text from wrapped lines, and do not recall its case."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def haystack(text: str) -> str:
    """Every reading of a text, flattened. A needle has no line break, so it cannot match across two of them."""
    return "\n".join(map(flatten, readings(text)))


class Needle:
    def __init__(self, text: str) -> None:
        # The gateway quotes an imitation of its markers, which does not take it out of the prompt.
        self._forms = {flatten(text), flatten(quote(text))} - {""}

    def within(self, prepared: str) -> bool:
        """`prepared` comes from `haystack`."""
        return any(form in prepared for form in self._forms)

    def is_in(self, text: str) -> bool:
        return bool(self._forms) and self.within(haystack(text))
