"""Reads a request's fields, and names the one at fault."""

from collections.abc import Iterator
from typing import Any, TypeVar

from pinfold.core.errors import ApiError
from pinfold.core.json import Json

T = TypeVar("T")
_KINDS = {str: "a string", int: "an integer", bool: "true or false", list: "a list", dict: "an object"}


def invalid(path: str, problem: str, code: str = "invalid_request") -> ApiError:
    return ApiError(400, code, f"`{path}` {problem}", param=path)


class CompactionRefused(ApiError):
    """For a provider's own compaction. Its result is opaque, so nobody could tell whether a pin is still in it."""

    def __init__(self, path: str) -> None:
        problem = "belongs to the provider's own compaction, which could hide a pin."
        advice = "Send the whole history instead: pinfold folds it to fit."
        super().__init__(400, "unsupported", f"`{path}` {problem} {advice}", param=path)


def optional(source: Json, name: str, kind: type[T], path: str = "") -> T | None:
    return None if source.get(name) is None else required(source, name, kind, path)


def required(source: Json, name: str, kind: type[T], path: str = "") -> T:
    value = source.get(name)
    if type(value) is not kind:
        raise invalid(f"{path}.{name}".lstrip("."), f"must be {_KINDS[kind]}.")
    return value


def objects(source: Json, name: str, path: str = "") -> Iterator[tuple[str, Json]]:
    """The objects in a list field, each after its path."""
    for index, value in enumerate(optional(source, name, list, path) or []):
        where = f"{path}.{name}[{index}]".lstrip(".")
        if not isinstance(value, dict):
            raise invalid(where, "must be an object.")
        yield where, value


def present(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def without(source: Json, *names: str) -> Json:
    return {name: value for name, value in source.items() if name not in names}


def overlaid(below: Json, above: Json) -> Json:
    """The fields of both, at any depth. Where they differ, `above` wins."""
    both = (name for name, value in above.items() if isinstance(value, dict) and isinstance(below.get(name), dict))
    return below | above | {name: overlaid(below[name], above[name]) for name in both}


def pick(source: Json, *names: str) -> Json:
    return {name: source[name] for name in names if source.get(name) is not None}
