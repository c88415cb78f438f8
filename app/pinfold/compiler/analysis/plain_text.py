"""Takes the packaging off a text: escapes around it, colour codes and base64."""

import ast
import json
import re
from contextlib import suppress

from pinfold.core.json import load
from pinfold.core.message import MARKER_START, Message, clean, marker, quote
from pinfold.core.text import without_colours
from pinfold.wire.chat.message import content_of

_BASE64 = re.compile(
    r"(?<![A-Za-z0-9+/])(?:[A-Za-z0-9+/]{200,}+|(?:[A-Za-z0-9+/]{60,80}+(?:\r?\n|\\n)){4,}+[A-Za-z0-9+/]*+(?=[=\n\"]|\Z))"
    r"={0,2}"
)
_MIXED = re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d)")  # which a run of one letter, or of hex digits, is not
_HANDLE = re.compile(r"(?i:cursor|token|next|after|continu|marker|page)\w*\W{1,6}\Z")  # a later call must quote it
_LONGEST_HANDLE = 2000
# A string may lack its closing quote, since tools cut long results short.
_JSON_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
_JSON_STRINGS, _PYTHON_STRINGS = re.compile(_JSON_STRING), re.compile(rf"{_JSON_STRING}|'(?:[^'\\\n]++|\\.)*+'?")
_JSON_START = re.compile(r'\s*(?:\{\s*"|\[\s*[{"]|")')
_JSON_ESCAPES = re.compile(r'(?:\\(?:u[0-9a-fA-F]{4}|["\\/bfnrt]))+')
_REPR_START = re.compile(r"[\w\[({][^\n'\"]{0,200}['\"]")
_UNKNOWN_ESCAPE = re.compile(r"""\\[^nrtxuU'"]""")  # Python would warn of it, quoting the text
_MEDIA = {"image": "an image", "audio": "attached audio", "video": "attached video", "file": "an attached file"}
_DEEPEST = 3
_MOST_CHARACTERS = 1_000_000  # a longer text stays wrapped, to bound the work


def media_of(message: Message) -> tuple[str, ...]:
    """What to call each part of a message that is not text."""
    kinds = [str(part.get("type")) for part in content_of(load(message.raw)["content"])[1]] if message.images else []
    return tuple(next((name for word, name in _MEDIA.items() if word in kind), "an attachment") for kind in kinds)


def as_shown(quoted: str) -> str:
    """A quoted text without its colours. They can hide an imitation of a marker, so it is quoted again."""
    if "\x1b" not in quoted:
        return quoted
    return MARKER_START.join(quote(without_colours(piece)) for piece in quoted.split(MARKER_START))


def without_base64(text: str) -> str:
    """The text with a note in place of each run of base64 that is data. Its lines keep their numbers."""

    def note(run: re.Match[str]) -> str:
        is_handle = len(run[0]) <= _LONGEST_HANDLE and _HANDLE.search(text, max(run.start() - 60, 0), run.start())
        if is_handle or not _MIXED.match(run[0][:400].replace("\n", "")):
            return run[0]
        return marker(f"{len(run[0])} characters of base64") + "\n" * run[0].count("\n")

    return _BASE64.sub(note, text)


def unwrapped(text: str, depth: int = 0) -> str:
    """JSON, or a Python object printed on one line, with each string of several lines written out as those lines.

    Any other text is returned as it is.
    """
    if "\\n" not in text or depth == _DEEPEST or len(text) > _MOST_CHARACTERS:
        return text
    if _JSON_START.match(text) and (depth or text.rstrip().endswith(("}", "]", '"'))):
        strings = _JSON_STRINGS if '":' in text or "'" not in text else _PYTHON_STRINGS
    elif _REPR_START.match(text) and text.count("\\n") > 2 * text.count("\n") + 1 and "\n" not in text[:200]:
        strings = _PYTHON_STRINGS
    else:
        return text

    def written_out(string: re.Match[str]) -> str:
        value = _decoded(string[0]) if "\\n" in string[0] else None
        if value is None:
            return string[0]
        # An escape can hide an imitation of a marker, so what is decoded is quoted again.
        return "\n" + unwrapped(quote(clean(value)), depth + 1).strip("\n") + "\n"

    return strings.sub(written_out, text)


def without_escapes(text: str) -> str:
    """A stretch of JSON with its escapes written out, so that none is read as the start of the next word."""
    return quote(clean(_JSON_ESCAPES.sub(lambda escapes: json.loads(f'"{escapes[0]}"'), text)))


def _decoded(string: str) -> str | None:
    closed = string if len(string) > 1 and string.endswith(string[0]) else string + string[0]
    with suppress(ValueError):
        return str(json.loads(closed))
    if not _UNKNOWN_ESCAPE.search(closed.replace("\\\\", "")):
        with suppress(ValueError, SyntaxError):
            return str(ast.literal_eval(closed))
    return None
