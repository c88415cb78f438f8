"""Reads the tool calls out of a script, without running it.

Codex's default models have one tool for all their work, `exec`. Its input is JavaScript that calls the real tools as
`tools.NAME(arguments)`. A call can be read if its name is written out, and an argument if it is a literal or a `const`
that holds a text or a number. This finds what a model writes in good faith; it is no sandbox.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import tree_sitter_javascript
from tree_sitter import Language, Node, Parser

from pinfold.core.message import clean

_JAVASCRIPT = Language(tree_sitter_javascript.language())
_LONGEST_SCRIPT = 1_000_000  # characters, and so also the longest text that one may build
_MOST_CALLS = 500

# The ways to the `tools` object, other than its name.
_GLOBALS = ("globalThis", "eval", "Function")
_PROPERTIES = ("constructor", "valueOf")
_MAY_REACH_TOOLS = re.compile("|".join(["tools", r"\\u", *_GLOBALS, *_PROPERTIES]))

_NAMES = ("identifier", "shorthand_property_identifier", "shorthand_property_identifier_pattern")
# The nodes in which a name is only read. Anywhere else it might be declared anew, and hide a constant.
_READERS = (
    *("arguments", "array", "object", "pair", "template_substitution", "binary_expression", "ternary_expression"),
    *("member_expression", "subscript_expression", "parenthesized_expression"),
)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f", "v": "\v", "0": "\0"}


class Unreadable(Exception):
    """The script may call any tool. The message says why, for the model."""


class _Computed(Exception):
    """A value is known only when the script runs."""


class ScriptCall(NamedTuple):
    name: str
    arguments: dict[str, Any] | None
    """None if they are computed as a whole. A text stands as `input`, as it does in a call of a custom tool."""
    computed: frozenset[str] = frozenset()
    """The arguments whose values are computed. Each stands as null."""


def calls_in(script: str) -> list[ScriptCall]:
    """Every call that the script might make, whether or not it would get that far."""
    if not _MAY_REACH_TOOLS.search(script):
        return []
    if len(script) > _LONGEST_SCRIPT:
        raise Unreadable("it is too long")
    root = Parser(_JAVASCRIPT).parse(clean(script).encode()).root_node
    if root.has_error:
        raise Unreadable("it is not valid JavaScript")
    try:
        return _Script(root).calls()
    except RecursionError:
        raise Unreadable("it is nested too deeply") from None


def _text(node: Node) -> str:
    return (node.text or b"").decode()


def _parts(node: Node) -> list[Node]:
    return [child for child in node.named_children if child.type != "comment"]


class _Place(NamedTuple):
    """A node with its ancestors, which tree-sitter would otherwise find by a search from the root."""

    node: Node
    outer: "_Place | None"

    def first_in(self, *types: str) -> "_Place | None":
        """The enclosing place, if it is of one of these types and this node is its first part."""
        outer = self.outer
        return outer if outer and outer.node.type in types and _parts(outer.node)[0] == self.node else None


def _walk(root: Node) -> Iterator[_Place]:
    waiting = [_Place(root, None)]
    while waiting:
        yield (place := waiting.pop())
        waiting += [_Place(child, place) for child in reversed(place.node.named_children)]


class _Script:
    def __init__(self, root: Node) -> None:
        self._names: dict[str, list[_Place]] = defaultdict(list)
        self._constants: dict[str, Any] = {}
        for place in _walk(root):
            kind = place.node.type
            if kind in _NAMES:
                self._names[_text(place.node)].append(place)
            elif kind == "property_identifier" and (name := _text(place.node)) in _PROPERTIES:
                if place.outer and place.outer.node.type == "member_expression":
                    raise Unreadable(f"it uses `{name}`")
            elif kind == "this" and (member := place.first_in("member_expression")):
                if _text(_parts(member.node)[-1]) == "tools":
                    raise Unreadable("it uses `this.tools`")
            elif kind == "html_comment":  # a module reads on where this grammar stops
                raise Unreadable("it has an HTML comment")

    def calls(self) -> list[ScriptCall]:
        for name in self._names:
            if name in _GLOBALS or "\\" in name:
                raise Unreadable(f"it uses `{name[:100]}`")
        if len(self._names["tools"]) > _MOST_CALLS:
            raise Unreadable(f"it has over {_MOST_CALLS} calls")
        return [call for place in self._names["tools"] if (call := self._call(place))]

    def _call(self, tools: _Place) -> ScriptCall | None:
        """What one mention of `tools` does. None if it only looks at which tools there are."""
        member = tools.first_in("member_expression", "subscript_expression")
        if not member:
            listing = tools.outer and tools.outer.outer
            if listing and _text(listing.node) == "Object.keys(tools)":
                return None
            raise Unreadable("it uses `tools` other than to call a tool by its name")
        key = _parts(member.node)[-1]
        try:
            name = _text(key) if member.node.type == "member_expression" else self._value(key)
        except _Computed:
            name = None
        if not isinstance(name, str) or "\\" in name or name in _PROPERTIES:
            raise Unreadable("it computes a tool's name")
        if member.first_in("unary_expression"):  # such as `typeof`
            return None
        if (call := member.first_in("call_expression")) and (given := _parts(call.node)[-1]).type == "arguments":
            with suppress(_Computed):
                return ScriptCall(name, *self._arguments(_parts(given)))
        return ScriptCall(name, None)

    def _arguments(self, given: list[Node]) -> tuple[dict[str, Any], frozenset[str]]:
        if not given:
            return {}, frozenset()
        if given[0].type != "object":
            if not isinstance(text := self._value(given[0]), str):
                raise _Computed
            return {"input": text}, frozenset()
        arguments, computed = {}, set()
        for name, node in self._fields(given[0]).items():
            try:
                arguments[name] = self._value(node)
            except _Computed:
                arguments[name] = None
                computed.add(name)
        return arguments, frozenset(computed)

    def _fields(self, literal: Node) -> dict[str, Node]:
        fields = {}
        for entry in _parts(literal):
            if entry.type not in ("pair", "shorthand_property_identifier"):
                raise _Computed  # a spread or a getter could replace any field
            key, value = _parts(entry) or (entry, entry)
            name = self._value(key) if key.type in ("string", "computed_property_name") else _text(key)
            if not isinstance(name, str) or "\\" in name or name in ("__proto__", "toJSON"):
                raise _Computed
            fields[name] = value
        return fields

    def _value(self, node: Node) -> Any:
        parts = _parts(node)
        match node.type:
            case "true" | "false" | "null":
                return json.loads(node.type)
            case "number" | "unary_expression":
                return _number(_text(node))
            case "string" | "template_string":
                return _joined([self._piece(part) for part in parts])
            case "binary_expression" if (sign := node.child_by_field_name("operator")) and sign.type == "+":
                return _joined([self._value(part) for part in parts])
            case "parenthesized_expression" | "computed_property_name":
                return self._value(parts[0])
            case "array" if sum(child.type == "," for child in node.children) <= len(parts):
                return [self._value(part) for part in parts]
            case "object":
                return {name: self._value(value) for name, value in self._fields(node).items()}
            case "identifier" | "shorthand_property_identifier":
                return self._constant(_text(node))
        raise _Computed

    def _piece(self, node: Node) -> Any:
        """A part of a string or a template."""
        if node.type == "template_substitution":
            value = self._value(_parts(node)[0])
            return str(value) if type(value) is int else value
        text = _text(node).replace("\r\n", "\n").replace("\r", "\n")
        return _unescaped(text[1:]) if node.type == "escape_sequence" else text

    def _constant(self, name: str) -> Any:
        """The value of a name that is declared once, by `const`. An object's contents could still change."""
        if name not in self._constants:
            places = [place for place in self._names[name] if place.outer and place.outer.node.type not in _READERS]
            declarator = places[0].first_in("variable_declarator") if len(places) == 1 else None
            if not (declarator and declarator.outer and declarator.outer.node.children[0].type == "const"):
                raise _Computed
            self._constants[name] = self._value(_parts(declarator.node)[-1])
        if isinstance(value := self._constants[name], list | dict):
            raise _Computed
        return value


def _joined(pieces: list[Any]) -> str:
    if not all(isinstance(piece, str) for piece in pieces) or sum(map(len, pieces)) > _LONGEST_SCRIPT:
        raise _Computed
    return clean("".join(pieces))


def _number(written: str) -> float:
    if not re.fullmatch(r"-?(0|[1-9][\d_]{0,20})(\.\d+)?([eE][+-]?\d\d?)?", written):
        raise _Computed
    number: float = json.loads(written.replace("_", ""))
    return number


def _unescaped(escape: str) -> str:
    """The text for what follows a backslash."""
    if escape[0] in "\n\u2028\u2029":
        return ""
    if len(escape) == 1:
        return _ESCAPES.get(escape, escape)
    if escape[0] not in "xu" or (code := int(escape[1:].strip("{}"), 16)) > 0x10FFFF:
        raise _Computed
    return chr(code)
