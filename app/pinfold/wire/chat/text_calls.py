"""Tool calls that a backend left in a reply's text, as the model's chat template writes them.

A server without the right parser does this, and many clients then parse the text themselves and run the call.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import regex

from pinfold.core.context import SEARCH_MARK
from pinfold.core.message import Call, clean

_OPENER = regex.compile(
    r"<(?:tool_call>|function_call>|function=|invoke name=|\|python_tag\|>|\|tool_call_begin\|>|｜tool▁call▁begin｜>)"
    r"|<\|channel\|>\w{1,12} to=|\[TOOL_CALLS\]"
    # JSON with no tag counts only as the start of the reply. Later on, it is more likely an example.
    r'|\A\s{0,8}(?:```(?:json)?\s{0,8})?(?=(?:\[\s{0,8})?\{\s{0,16}(?:"type": ?"function"'
    r'|"name": ?"[^"]{1,128}",\s{0,16}"(?:arguments|parameters)"))'
)
_LONGEST_OPENER = 256
_NAME = regex.compile(r"""\s*(?:function<｜tool▁sep｜>)?["']?([\w.:/-]+)""")
_QUOTED_NAME = regex.compile(r"""["']name["']\s*:\s*["']([^"']+)""")
_JSON_START = regex.compile(r"\s*(?:```(?:json)?\s*)?(?=[\[{])")
_PARAMETER = regex.compile(
    r"""<(?:parameter=|parameter name=["']|arg_key>)([^<>"']*)(?:["']?>|</arg_key>\s*<arg_value>)"""
)
_PARAMETER_END = regex.compile(r"</(?:parameter|arg_value)>")
_PAIRS = json.JSONDecoder(object_pairs_hook=lambda pairs: _Object(pairs), strict=False)


class _Object(dict[str, Any]):
    """A JSON object that is written back with any repeated keys, since a guard refuses those."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def before_calls(text: str) -> str:
    """The text up to the first thing that opens a call."""
    found = _OPENER.search(text)
    return text[: found.start()] if found else text


class TextGate:
    """Passes a streamed text on, up to where a call might begin."""

    def __init__(self) -> None:
        self.passed = 0
        """How many characters have gone through."""
        self._waiting, self._closed = "", False

    def feed(self, piece: str) -> str:
        if self._closed:
            return ""
        if self.passed and not (self._waiting or "<" in piece or "[" in piece):  # each later opener starts with one
            self.passed += len(piece)
            return piece
        # A stand-in for what has passed, so that the rest is not taken for the start of the reply.
        lead = "." if self.passed else ""
        text = lead + self._waiting + piece
        whole = _OPENER.search(text)
        begun = _OPENER.search(text, max(len(text) - _LONGEST_OPENER, 0), partial=True)
        end = min((found.start() for found in (whole, begun) if found), default=len(text))
        self._closed, self._waiting = bool(whole), text[end:]
        self.passed += end - len(lead)
        return text[len(lead) : end]


_SEARCH_OPENER = rf"^[`* ]{{0,4}}(?:\n[`* ]{{0,4}})??{SEARCH_MARK}"
_SEARCH_START = regex.compile(_SEARCH_OPENER, regex.M)
_SEARCH_LINE = regex.compile(rf"{_SEARCH_OPENER}(?P<words>.{{0,1000}}).*", regex.M)


def search_line(text: str) -> regex.Match[str] | None:
    """The marked line with which a model searches, if the text opens or ends with it. Amid a text it is a quotation."""
    found = _SEARCH_LINE.search(text) if SEARCH_MARK in text else None
    return found if found and not (text[: found.start()].strip() and text[found.end() :].strip("`* \n")) else None


class SearchGate:
    """Passes a streamed text on, up to where a line might be a search."""

    def __init__(self) -> None:
        self.passed = 0
        """How many characters have gone through."""
        self._last, self._waiting, self._closed = "\n", "", False

    def feed(self, piece: str) -> str:
        if self._closed:
            return ""
        text = self._last + self._waiting + piece  # the last character that passed tells whether a line starts
        found = _SEARCH_START.search(text, 1, partial=True) if "\n" in text else None
        end = found.start() if found else len(text)
        self._last, self._waiting, self._closed = text[end - 1], text[end:], bool(found and not found.partial)
        self.passed += end - 1
        return text[1:end]


def calls_in_text(text: str) -> Iterator[Call]:
    openers = list(_OPENER.finditer(text))
    ends = [found.start() for found in openers[1:]] + [len(text)]
    for opener, end in zip(openers, ends, strict=False):
        body = text[opener.end() : end]
        if start := _JSON_START.match(body):
            yield from _json_calls(body[start.end() :])
        elif named := _NAME.match(body):
            rest = body[named.end() :]
            try:
                yield Call("", named[1], _arguments(rest))
            except (ValueError, RecursionError):
                yield Call("", named[1], rest)


def _json_calls(body: str) -> Iterator[Call]:
    """Calls of the form `{"name": ..., "arguments": ...}`: one, several in a row, or a list of them."""
    at = 0
    with suppress(ValueError, RecursionError):
        while start := _JSON_START.match(body, at):
            value, at = _PAIRS.raw_decode(body, start.end())
            for entry in value if isinstance(value, list) else [value]:
                yield from _calls_of(entry)
            at += body[at : at + 1] in (",", ";")
        return
    # Clients repair broken JSON, so the names still count. The arguments cannot be read.
    yield from (Call("", name, body[at:]) for name in dict.fromkeys(_QUOTED_NAME.findall(body, at)))


def _calls_of(entry: Any) -> Iterator[Call]:
    if not isinstance(entry, _Object):
        return
    given = [value for key, value in entry.pairs if key in ("arguments", "parameters", "input", "args")]
    for name in (clean(str(value)) for key, value in entry.pairs if key == "name"):
        for arguments in given or [""]:
            yield Call("", name, clean(arguments) if isinstance(arguments, str) else _written(arguments))
    yield from _calls_of(entry.get("function"))


def _arguments(rest: str) -> str:
    """The arguments that follow a tool's name: a tag for each, or a JSON object."""
    if len(parts := _PARAMETER.split(rest)) > 1:
        values = (_typed(_PARAMETER_END.split(part, 1)[0].strip("\n")) for part in parts[2::2])
        return _written(_Object(list(zip(parts[1::2], values, strict=True))))
    if (start := rest.find("{")) < 0:
        return rest if rest.startswith("(") else ""
    return rest[start : _PAIRS.raw_decode(rest, start)[1]]


def _typed(value: str) -> Any:
    try:
        return _PAIRS.decode(value)
    except ValueError:
        return value


def _written(value: Any) -> str:
    if isinstance(value, _Object):
        return "{" + ", ".join(f"{json.dumps(key)}: {_written(inner)}" for key, inner in value.pairs) + "}"
    return json.dumps(value)
