"""Helpers for writing queries."""

import json
from collections import namedtuple
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import JSON, ColumnElement, Connection, Dialect, Insert, Select, TextClause, Update, exc

# ----------------------------------------------------------------------------------------------------------------------
# Statements that run on every turn. They save a sixth of a turn's CPU (`benchmarks/plumbing.py`).


class _Compiled(NamedTuple):
    sql: str
    positions: Sequence[str] | None
    """None where the driver takes parameters by name."""
    constants: Mapping[str, Any]
    json: Sequence[str]


class CompiledStatement:
    """A statement that SQLAlchemy compiles once, and that then runs on the driver's cursor, which is quicker.

    Results skip SQLAlchemy's types, so select no JSON; SQLite gives booleans as numbers.
    """

    def __init__(self, statement: Select[*tuple[Any, ...]] | Insert | Update | TextClause) -> None:
        self._statement = statement
        self._compiled: dict[tuple[str, ...], _Compiled] = {}
        names = statement.selected_columns.keys() if isinstance(statement, Select) else []
        self._row: Any = namedtuple("Row", names)  # type: ignore[misc]

    def _compile(self, dialect: Dialect, names: Sequence[str]) -> _Compiled:
        compiled: Any = self._statement.compile(dialect=dialect, column_keys=list(names))
        binds = {name: bind for bind, name in compiled.bind_names.items()}
        constants = {name: bind.value for name, bind in binds.items() if not bind.required}
        as_json = [name for name, bind in binds.items() if isinstance(bind.type, JSON)]
        return _Compiled(str(compiled), compiled.positiontup, constants, as_json)

    def __call__(self, connection: Connection, values: Mapping[str, Any] | None = None) -> list[Any]:
        """Runs the statement and returns its rows. An insert or an update sets the columns that `values` names."""
        dialect, values = connection.dialect, values or {}
        key = dialect.name, *values
        compiled = self._compiled.get(key) or self._compiled.setdefault(key, self._compile(dialect, key[1:]))
        if compiled.constants or compiled.json:
            values = {**compiled.constants, **values, **{name: json.dumps(values[name]) for name in compiled.json}}
        parameters = values if compiled.positions is None else [values[name] for name in compiled.positions]
        driver: Any = connection.connection.driver_connection
        try:
            cursor = driver.execute(compiled.sql, parameters or ())
            return list(map(self._row._make, cursor.fetchall())) if self._row._fields else []
        except dialect.loaded_dbapi.Error as error:
            lost = dialect.is_disconnect(error, driver, None)
            if lost:
                connection.invalidate()
            raise exc.DBAPIError.instance(
                None, None, error, dialect.loaded_dbapi.Error, connection_invalidated=lost
            ) from None


# ----------------------------------------------------------------------------------------------------------------------
# Narrows a query to a period.


def during(time: ColumnElement[int], since: int | None, until: int | None) -> list[ColumnElement[bool]]:
    """The conditions for a period. It includes `since` but not `until`, so one can start where another ends."""
    conditions = [] if since is None else [time >= since]
    return conditions if until is None else [*conditions, time < until]
