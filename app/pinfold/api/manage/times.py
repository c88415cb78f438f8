"""The `since` and `until` of a query."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated, NamedTuple

from fastapi import Depends, Query

from pinfold.core.errors import ApiError

_EPOCH = datetime.fromtimestamp(0, UTC)
_LOST_PLUS = re.compile(r"(?<=\d:\d\d) (?=\d\d:?\d\d$)|(?<=\.\d{3}) |(?<=\.\d{6}) ")  # a query reads `+` as a space
_FORM = "An ISO 8601 date or time; UTC unless it names a zone."


class Period(NamedTuple):
    """In microseconds."""

    since: int | None
    until: int | None


async def _period(
    since: Annotated[str | None, Query(max_length=64, description=f"From this moment on. {_FORM}")] = None,
    until: Annotated[str | None, Query(max_length=64, description=f"Before this moment. {_FORM}")] = None,
) -> Period:
    return Period(_microseconds("since", since), _microseconds("until", until))


During = Annotated[Period, Depends(_period)]


def _microseconds(name: str, written: str | None) -> int | None:
    if not written:
        return None
    try:
        moment = datetime.fromisoformat(_LOST_PLUS.sub("+", written.strip().upper()))
    except ValueError:
        cause = f"`{name}` must be an ISO 8601 date or time, such as 2026-03-01 or 2026-03-01T09:30Z, not {written!r}."
        raise ApiError(400, "invalid_request", cause, param=name) from None
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)
