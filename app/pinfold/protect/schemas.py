"""Checks a call's arguments against a guard's JSON Schema, within a time limit.

An operator writes the schema and a model writes the arguments, so even an everyday pattern can meet a text on which
`re` would hold the interpreter for minutes. `regex` takes the same patterns, has a timeout, and lets other threads run.
"""

import json
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import regex
from jsonschema import Draft202012Validator, FormatChecker, ValidationError
from jsonschema.protocols import Validator
from jsonschema.validators import extend, validator_for
from referencing import Registry, Resource
from referencing.jsonschema import DRAFT202012

from pinfold.core.caches import erasable
from pinfold.core.guard_schema import tightened

TIME_LIMIT_SECONDS = 1.0
_LONGEST_PATTERNED_KEY = 256
# jsonschema takes any text with an @ for an email address, and checks the others only if more packages are installed.
_FORMAT_PATTERNS = {
    "email": r"\A[\w.!#$%&'*+/=?^`{|}~-]+@[\w-]+(\.[\w-]+)*\Z",
    "uri": r"\A[A-Za-z][A-Za-z0-9+.-]*:[^\s<>\"]+\Z",
    "date-time": r"(?i)\A\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)\Z",
}
_STOCK_FORMATS = FormatChecker(["date", "ipv4", "ipv6", "uuid"])

Keyword = Callable[[Any, Any, Any, Any], Iterator[ValidationError] | None]
_deadline: ContextVar[float] = ContextVar("deadline")


def first_error(allow: str, arguments: Any) -> ValidationError | None:
    """Raises TimeoutError once the check has used its share of processor time."""
    validators = _validators(allow)
    _deadline.set(time.thread_time() + TIME_LIMIT_SECONDS)
    return next((error for validator in validators for error in validator.iter_errors(arguments)), None)


@lru_cache(maxsize=256)
def _validators(allow: str) -> list[Validator]:
    """The schema as written counts too, since a tighter part under a `not` or a `oneOf` can make the whole looser."""
    schema = json.loads(allow)
    tight = tightened(schema)
    return [_validator(each) for each in ([schema] if tight == schema else [schema, tight])]


def _validator(schema: Any) -> Validator:
    draft = validator_for(schema, Draft202012Validator)
    key_patterns = []
    for subschema in _subschemas(Resource.from_contents(schema, DRAFT202012)):
        subschema.pop("$schema", None)  # at which jsonschema would go back to its own keywords
        key_patterns += subschema.get("patternProperties", ())
    stock = draft.VALIDATORS
    keywords = stock | {
        "pattern": _pattern,
        "format": _format,
        "patternProperties": _pattern_properties,
        "additionalProperties": _without_patterned_keys(stock["additionalProperties"]),
        "uniqueItems": _unique_items,
    }
    if key_patterns and "unevaluatedProperties" in stock:
        keywords["unevaluatedProperties"] = _after_trying(key_patterns, stock["unevaluatedProperties"])
    limited = extend(draft, {name: _in_time(keyword) for name, keyword in keywords.items()})  # type: ignore[no-untyped-call]
    validator: Validator = limited(schema, registry=Registry())  # an empty one, or a `$ref` to a URL would be fetched
    return validator


erasable(_validators.cache_clear)


def _subschemas(resource: Resource[Any]) -> list[dict[str, Any]]:
    own = [resource.contents] if isinstance(resource.contents, dict) else []
    return own + [schema for inner in resource.subresources() for schema in _subschemas(inner)]


def _seconds_left() -> float:
    left = _deadline.get() - time.thread_time()
    if left <= 0:
        raise TimeoutError
    return left


def _in_time(keyword: Keyword) -> Keyword:
    """Nested `anyOf` can take exponential time without any pattern, so every keyword looks at the clock."""

    def check(validator: Any, value: Any, instance: Any, schema: Any) -> Iterator[ValidationError] | None:
        _seconds_left()
        return keyword(validator, value, instance, schema)

    return check


def _matches(pattern: str, text: str) -> bool:
    return bool(regex.search(pattern, text, timeout=_seconds_left(), concurrent=True))


def _pattern(validator: Any, pattern: str, instance: Any, _: Any) -> Iterator[ValidationError]:
    if isinstance(instance, str) and not _matches(pattern, instance):
        yield ValidationError(f"{instance!r} does not match {pattern!r}")


def _format(validator: Any, name: str, instance: Any, _: Any) -> Iterator[ValidationError]:
    pattern = _FORMAT_PATTERNS.get(name, "")
    if isinstance(instance, str) and not (_matches(pattern, instance) and _STOCK_FORMATS.conforms(instance, name)):
        yield ValidationError(f"{instance!r} is not in the format {name!r}")


def _pattern_properties(validator: Any, by_pattern: Any, instance: Any, _: Any) -> Iterator[ValidationError]:
    for key, value in instance.items() if isinstance(instance, dict) else ():
        for pattern, subschema in by_pattern.items():
            if _matches(pattern, key):
                yield from validator.descend(value, subschema, path=key, schema_path=pattern)


def _without_patterned_keys(additional_properties: Keyword) -> Keyword:
    """Takes out the keys that `patternProperties` covers, so that jsonschema's own keyword runs no pattern."""

    def check(validator: Any, value: Any, instance: Any, schema: Any) -> Iterator[ValidationError] | None:
        if isinstance(instance, dict) and (patterns := schema.get("patternProperties")):
            instance = {key: inner for key, inner in instance.items() if not any(_matches(p, key) for p in patterns)}
            schema = {"properties": schema.get("properties", {})}
        return additional_properties(validator, value, instance, schema)

    return check


def _after_trying(patterns: list[str], unevaluated_properties: Keyword) -> Keyword:
    """jsonschema's own keyword runs the patterns with no limit, so it gets only short keys that were quick to match."""

    def check(validator: Any, value: Any, instance: Any, schema: Any) -> Iterator[ValidationError] | None:
        for key in instance if isinstance(instance, dict) else ():
            if len(key) > _LONGEST_PATTERNED_KEY:
                raise TimeoutError
            for pattern in patterns:
                _matches(pattern, key)
        return unevaluated_properties(validator, value, instance, schema)

    return check


def _unique_items(validator: Any, wanted: bool, instance: Any, _: Any) -> Iterator[ValidationError]:
    """jsonschema's own keyword compares every pair of objects."""
    if wanted and isinstance(instance, list):
        items = json.loads(json.dumps(instance), parse_float=_whole_as_int)  # 1.0 equals 1
        if len({json.dumps(item, sort_keys=True) for item in items}) < len(items):
            yield ValidationError(f"{instance!r} has non-unique elements")


def _whole_as_int(written: str) -> float:
    number = float(written)
    return int(number) if number.is_integer() else number
