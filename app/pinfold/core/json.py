"""Reads and writes JSON, within a nesting limit."""

import json
from typing import Any

import msgspec

Json = dict[str, Any]
MAX_NESTING = 100
TOO_DEEP = f"JSON is nested more than {MAX_NESTING} levels deep"
_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


def dump(value: Any) -> bytes:
    """Compact JSON. Half a surrogate pair is written back as the escape that it came from."""
    return _ENCODER.encode(value).encode(errors="backslashreplace")


def load(raw: bytes) -> Any:
    """Raises ValueError for anything but JSON within the nesting limit."""
    try:
        try:
            value = msgspec.json.decode(raw)
        except msgspec.DecodeError:  # it is quicker, but refuses NaN and half a surrogate pair, which peers do send
            value = json.loads(raw.decode())
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    if raw.count(b"[") + raw.count(b"{") > MAX_NESTING and _nested_too_deep(value):
        raise ValueError(TOO_DEEP)
    return value


def _nested_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        ]
        if not containers:
            return False
        level = [child for container in containers for child in container]
    return True
