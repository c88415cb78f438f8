"""Narrows a query to a period."""

from sqlalchemy import ColumnElement


def during(time: ColumnElement[int], since: int | None, until: int | None) -> list[ColumnElement[bool]]:
    """`since` is included and `until` is not, so that one period can start where another ends."""
    conditions = [] if since is None else [time >= since]
    return conditions if until is None else [*conditions, time < until]
