"""What a guard's JSON Schema is taken to mean, and the mistakes for which one is refused.

JSON Schema passes whatever it has no word for: an unknown keyword, an absent field, a string under `maximum`. For a
guard that is the wrong way to fail. Where the intent is plain, `tightened` adds what was left out. Where it is not,
`schema_fault` says what to write.
"""

import re
from collections.abc import Iterator
from copy import deepcopy
from difflib import get_close_matches
from typing import Any

from pinfold.core.json import Json

FORMATS = ("date", "date-time", "email", "ipv4", "ipv6", "uri", "uuid")
"""The values of `format` that are checked."""

_KEYWORDS_OF_TYPE = {
    "number": {"maximum", "minimum", "exclusiveMaximum", "exclusiveMinimum", "multipleOf"},
    "string": {"pattern", "format", "maxLength", "minLength"},
    "array": {"items", "prefixItems", "contains", "maxItems", "minItems", "uniqueItems"},
    "object": {"properties", "patternProperties", "additionalProperties", "propertyNames", "required"},
}
_NOTES = {
    *("$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$comment", "$defs", "definitions"),
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
}
_NEEDS = {"then": "if", "else": "if", "minContains": "contains", "maxContains": "contains"}

# Keywords that hold schemas: for the same value, for its parts, and those whose schema is a test and no demand.
_SAME_VALUE = ("allOf", "anyOf", "oneOf", "then", "else", "dependentSchemas", "dependencies")
_PARTS = (
    *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "$defs", "definitions"),
)
_TESTS = ("not", "if")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions")
_ON_ANY_FIELD = {"patternProperties", "additionalProperties", "unevaluatedProperties", "const", "enum"}
_ON_ANY_FIELD |= {"$ref", "$dynamicRef", "$recursiveRef"}

_ESCAPED_TWICE = re.compile(r"^(\(\?\w+\))?\\\\b|\\\\b$|\\\\[sdw][*+]")
_IN_SLASHES = re.compile(r"/.+/(i|g|gi|ig)")


def _inner(schema: Json, keywords: tuple[str, ...]) -> Iterator[tuple[str, Json]]:
    """The schemas under these keywords, each with its path."""
    for keyword in keywords:
        value = schema.get(keyword)
        if isinstance(value, list) or (isinstance(value, dict) and keyword in _BY_NAME):
            entries = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{keyword}.{name}", inner) for name, inner in entries if isinstance(inner, dict))
        elif isinstance(value, dict):
            yield keyword, value


def _on_same_value(schema: Any) -> list[Json]:
    if not isinstance(schema, dict):
        return []
    return [schema, *(each for _, inner in _inner(schema, _SAME_VALUE + _TESTS) for each in _on_same_value(inner))]


def _types_meant(schema: Json) -> list[str]:
    return [name for name, keywords in _KEYWORDS_OF_TYPE.items() if keywords & schema.keys()]


def named_fields(schema: Any) -> set[str]:
    """The arguments that the schema names."""
    return {
        name for each in _on_same_value(schema) for name in (*each.get("properties", ()), *each.get("required", ()))
    }


def looks_at(schema: Any, field: str) -> bool:
    """Whether the verdict may depend on this argument's value."""
    return any(field in each.get("properties", ()) or _ON_ANY_FIELD & each.keys() for each in _on_same_value(schema))


def tightened(schema: Any) -> Any:
    """The schema with the `type` and `required` that its limits imply, wherever it gives none of its own."""
    schema = deepcopy(schema)
    if isinstance(schema, dict):
        _tighten(schema, set(), optional=False)
    return schema


def _tighten(schema: Json, given: set[str], *, optional: bool) -> None:
    """Adds the keywords that a schema implies. `given` has those of the enclosing schemas for the same value."""
    given = given | schema.keys()
    limited = [name for name, inner in schema.get("properties", {}).items() if _limits_a_value(inner)]
    if limited and "required" not in given:
        schema["required"] = limited
    if (types := _types_meant(schema)) and not given & {"type", "enum", "const"}:
        schema["type"] = [*types, "null"] if optional else types  # models write null for what they leave unset
    for _, inner in _inner(schema, _SAME_VALUE):
        _tighten(inner, given, optional=optional)
    for path, inner in _inner(schema, _PARTS):
        keyword, _, name = path.partition(".")
        is_optional = keyword == "properties" and name not in schema.get("required", ())
        _tighten(inner, set(), optional=is_optional)
    for _, inner in _inner(schema, ("not",) if "else" in schema else _TESTS):
        _widen(inner)


def _widen(test: Json) -> None:
    """Makes a test such as "not a number above 200" catch "5000" too, by dropping the type beside its limit."""
    if _types_meant(test):
        test.pop("type", None)
    for _, inner in _inner(test, ("properties", "items", "contains", "allOf", "anyOf")):
        _widen(inner)


def _limits_a_value(schema: Any) -> bool:
    """Whether a schema limits a field's value. Allowing its whole type, or only absence or emptiness, does not."""
    if not isinstance(schema, dict) or schema.get("not") in ({}, True):
        return False
    if 0 in (schema.get("maxItems"), schema.get("maxLength")):
        return False
    containers = ("properties", "items", "prefixItems")
    own = schema.keys() - _NOTES - {"type", *containers}
    return bool(own) or any(_limits_a_value(inner) for _, inner in _inner(schema, containers))


def schema_fault(schema: Any) -> str | None:
    """Why a valid JSON Schema would not do what it seems to, with the mend."""
    try:
        return None if schema is False else _first_fault(schema)
    except (TypeError, AttributeError, re.error):  # older drafts leave some of their parts unchecked
        return "a part of it is not a JSON Schema. Leave out `$schema` to be told which"


def _first_fault(schema: Any) -> str | None:
    if isinstance(schema, dict):
        from jsonschema.validators import Draft202012Validator, validator_for  # slow to import

        known = {*validator_for(schema, Draft202012Validator).VALIDATORS, *_NOTES, *_NEEDS}
        if fault := next(_faults(schema, "", known), None):
            return fault
        for each in _on_same_value(schema):
            if stray := [
                word for name in ("number", "string", "array") for word in _KEYWORDS_OF_TYPE[name] & set(each)
            ]:
                return f"`{min(stray)}` names no argument. Write it as properties.NAME.{min(stray)}"
        if not _allows_all({name: value for name, value in schema.items() if (name, value) != ("type", "object")}):
            return None
    return "it allows every call. Limit an argument under `properties`, or write allow = false to forbid the tool"


def _allows_all(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return bool(schema)

    def is_idle(keyword: str, value: Any) -> bool:
        match keyword:
            case "properties" | "patternProperties":
                return all(map(_allows_all, value.values()))
            case "allOf":
                return all(map(_allows_all, value))
            case "anyOf":
                return any(map(_allows_all, value))
            case "additionalProperties" | "unevaluatedProperties" | "items" | "then" | "else":
                return not isinstance(value, list) and _allows_all(value)
        return keyword in (*_NOTES, "if") or keyword.startswith("x-") or (keyword, value) == ("required", [])

    return all(is_idle(keyword, value) for keyword, value in schema.items())


def _faults(schema: Json, path: str, known: set[str]) -> Iterator[str]:
    for fault in (*_keyword_faults(schema, known), *_type_faults(schema), *_pattern_faults(schema)):
        yield f"at {path[1:]}, {fault}" if path else fault
    for step, inner in _inner(schema, _SAME_VALUE + _PARTS + _TESTS):
        yield from _faults(inner, f"{path}.{step}", known)


def _keyword_faults(schema: Json, known: set[str]) -> Iterator[str]:
    for word, value in schema.items():
        if word not in known and not word.startswith("x-"):
            yield f"`{word[:100]}` is no keyword of JSON Schema, so it would be ignored. {_mend(word, value, known)}"
        elif word in _NEEDS and _NEEDS[word] not in schema:
            yield f"`{word}` does nothing without `{_NEEDS[word]}`. Add that"
    if "if" in schema and not {"then", "else"} & schema.keys():
        yield "`if` does nothing without `then` or `else`. Add one"
    if "$ref" in schema and "unevaluatedProperties" not in known and schema.keys() - _NOTES - {"$ref"}:
        yield "this draft ignores the keywords beside `$ref`. Put it in an `allOf`"
    if "format" in schema and schema["format"] not in FORMATS:
        yield f"the format `{schema['format'][:100]}` is not checked. Write a `pattern`, or use {', '.join(FORMATS)}"


def _mend(word: str, value: Any, known: set[str]) -> str:
    usual = {"max": "maximum", "min": "minimum", "regex": "pattern", "matches": "pattern", "equals": "const"}
    close = get_close_matches(word, known - _NOTES, n=1, cutoff=0.8)
    if meant := usual.get(word.lower()) or next(iter(close), None):
        return f"Write `{meant}`"
    if isinstance(value, dict):
        return f"If it is an argument, write properties.{word[:100]}"
    return "Limit an argument with properties.NAME and `enum`, `pattern` or `maximum`"


def _type_faults(schema: Json) -> Iterator[str]:
    written, meant = schema.get("type"), _types_meant(schema)
    if not written or not meant:
        return
    types = {"number" if name == "integer" else name for name in ([written] if isinstance(written, str) else written)}
    for name in meant:
        if name not in types:
            word = min(_KEYWORDS_OF_TYPE[name] & schema.keys())
            yield f"`{word}` limits only the type {name}, which `type` rules out. Change one of the two"
    if not schema.keys() & {"enum", "const", "$ref", *_SAME_VALUE, *_TESTS}:
        for name in sorted(types - {*meant, "null", "boolean"}):
            yield f"any {name} would pass, since no keyword limits that type. Take it out of `type`"


def _pattern_faults(schema: Json) -> Iterator[str]:
    own = [schema["pattern"]] if "pattern" in schema else []
    for pattern in (*own, *schema.get("patternProperties", ())):
        if "\b" in pattern:
            yield r"the pattern has a backspace, which is what \b means in double quotes. Write \\b there"
        elif _ESCAPED_TWICE.search(pattern):
            yield r"the pattern looks for a real backslash. In TOML's single quotes, write \b or \s with only one"
        elif _IN_SLASHES.fullmatch(pattern):
            yield "the pattern's slashes would be taken as text. Leave them out, and start it with (?i) to ignore case"
    for pattern in own:
        if "(?!" not in pattern and all(_has_empty_match(text, pattern) for text in ("", "\0§\0")):
            yield "the pattern matches every text, since it may match an empty part. Put it between ^ and $"


def _has_empty_match(text: str, pattern: str) -> bool:
    return any(not found[0] for found in re.finditer(pattern, text))
