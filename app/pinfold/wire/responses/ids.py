"""Response and item ids. Each holds its turn's id, so the log of turns is the only store that they need."""

import re

_ITEM = re.compile(r"[a-z]{2,4}_([\w-]{1,64})_[0-9]{1,6}", re.ASCII)
_RESPONSE = re.compile(r"resp_([\w-]{1,64})", re.ASCII)


def response_id(turn: str) -> str:
    return f"resp_{turn}"


def item_id(prefix: str, turn: str, ordinal: int) -> str:
    return f"{prefix}_{turn}_{ordinal}"


def turn_of_response(id: str) -> str | None:
    return match[1] if (match := _RESPONSE.fullmatch(id)) else None


def is_own_item(id: object) -> bool:
    """Whether the gateway made up this id, so that no provider would know it."""
    return isinstance(id, str) and (turn_of_item(id) or "").startswith("turn_")


def turn_of_item(id: str) -> str | None:
    return match[1] if (match := _ITEM.fullmatch(id)) else None
