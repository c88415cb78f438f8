"""Reports of turns and their cost, by period, model, user, project or conversation."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from operator import attrgetter
from typing import Annotated, Any

from pydantic import Field

from pinfold.core.prices import Tariff, Tokens
from pinfold.core.threads import compute
from pinfold.gateway.services import Services
from pinfold.store import reports
from pinfold.store.reports import PERIOD_MICROSECONDS, By, Scope

_PERIOD_FORMATS = {"day": "%Y-%m-%d", "hour": "%Y-%m-%dT%H:00Z"}
_MONEY_DIGITS = 8
_MANY_ROWS = 200


def _means(description: str) -> Any:
    return Field(description=description)


@dataclass(slots=True)
class Line:
    key: Annotated[str | None, _means("A day or hour in UTC, or a name. Null for none, or an erased one.")] = None
    turns: int = 0
    failed: int = 0
    blocked: Annotated[int, _means("Tool calls that a guard blocked.")] = 0
    folds: int = 0
    tokens_received: int = 0
    tokens_sent: Annotated[int, _means("Prompt tokens of every call, hidden rounds and side calls included.")] = 0
    tokens_cached: Annotated[int, _means("The part of `tokens_sent` that was read from the backend's cache.")] = 0
    tokens_written: Annotated[int, _means("The part that was written to it.")] = 0
    tokens_output: int = 0
    cost: Annotated[float | None, _means("Null if no turn has a price.")] = None
    cost_unedited: Annotated[float | None, _means("The estimate for the clients' own histories.")] = None
    overflowed: Annotated[int, _means("Turns whose own history would not have fitted the window.")] = 0
    unpriced: Annotated[int, _means("Turns that `cost` leaves out, wholly or in part, for want of a price.")] = 0
    estimated: Annotated[int, _means("Turns with a call whose usage the backend did not report.")] = 0
    observed: Annotated[int, _means("Turns under `observe`.")] = 0
    tokens_planned: Annotated[int, _means("`tokens_sent`, had the observed turns been edited.")] = 0
    cost_planned: Annotated[float | None, _means("`cost`, had the observed turns been edited.")] = None
    would_fold: int = 0
    would_block: int = 0
    rules_dropped: Annotated[int, _means("Rules that clients dropped from their histories, under `observe`.")] = 0

    @property
    def hit_rate(self) -> float | None:
        return self.tokens_cached / self.tokens_sent if self.tokens_sent else None


_FIGURES = [field.name for field in fields(Line) if field.name != "key"]


def _sum(key: str | None, lines: Sequence[Line]) -> Line:
    """Money stays None unless some line has any."""
    total = Line(key)
    for name in _FIGURES:
        if known := [value for value in map(attrgetter(name), lines) if value is not None]:
            setattr(total, name, round(sum(known), _MONEY_DIGITS))
    return total


@dataclass
class Report:
    lines: dict[Any, Line]
    """Periods in order, and otherwise the dearest first. Conversations are found here by their stored key."""
    total: Line


async def report(services: Services, scope: Scope, by: By) -> Report:
    rows = await services.database.read(lambda connection: reports.sums(connection, scope, by))
    models = {row.unpriced_model for row in rows if row.unpriced_model is not None and row.charged}
    tariffs = {model: await _tariff_today(services, model.decode()) for model in models}
    return await compute(len(rows) > _MANY_ROWS, _merge, rows, by, tariffs)


async def _tariff_today(services: Services, model: str) -> Tariff | None:
    """For turns that had no price when they ran. The log does not say which backend served them."""
    backends = services.models.backends
    named = [backend for backend in backends if any(fnmatchcase(model, pattern) for pattern in backend.models)]
    possible = named[:1] or [backend for backend in backends if not backend.models]
    return await services.prices.find(possible[0].url if len(possible) == 1 else "", model)


def _merge(rows: Iterable[Any], by: By, tariffs: Mapping[bytes, Tariff | None]) -> Report:
    parts: dict[Any, list[Line]] = defaultdict(list)
    for row in rows:
        parts[row.key].append(_line(row, _label(row, by), tariffs.get(row.unpriced_model)))
    lines = {key: own[0] if len(own) == 1 else _sum(own[0].key, own) for key, own in parts.items()}
    total = _sum(None, list(lines.values()))
    if by in PERIOD_MICROSECONDS:
        return Report(dict(sorted(lines.items())), total)
    return Report(dict(sorted(lines.items(), key=lambda entry: (-(entry[1].cost or 0), -entry[1].tokens_sent))), total)


def _label(row: Any, by: By) -> str | None:
    if by in PERIOD_MICROSECONDS:
        return datetime.fromtimestamp(row.key * PERIOD_MICROSECONDS[by] // 10**6, UTC).strftime(_PERIOD_FORMATS[by])
    if by == "conversation":
        return str(row.name.decode() if row.name else row.key)
    return None if row.key is None else str(row.key.decode())


def _line(row: Any, key: str | None, tariff: Tariff | None) -> Line:
    bills = _priced_now(row, tariff) if tariff and row.charged else (row.bill, row.bill_unedited, row.bill_planned)
    cost, unedited, planned = (None if bill is None else round(bill, _MONEY_DIGITS) for bill in bills)
    sent = row.cost_prompt + row.tokens_uncharged
    return Line(
        key=key,
        turns=row.turns,
        failed=row.failed,
        blocked=row.blocked,
        folds=row.folds,
        tokens_received=row.tokens_received,
        tokens_sent=sent,
        tokens_cached=row.cost_cached,
        tokens_written=row.cost_written,
        tokens_output=row.cost_completion,
        cost=cost,
        cost_unedited=unedited,
        overflowed=row.overflowed,
        unpriced=row.charged if cost is None else row.partly_priced,
        estimated=row.estimated,
        observed=row.observed,
        tokens_planned=row.planned_prompt if row.observed else sent,
        cost_planned=planned if row.observed else cost,
        would_fold=row.observed_folds,
        would_block=row.observed_blocked,
        rules_dropped=row.observed_dropped,
    )


def _priced_now(row: Any, tariff: Tariff) -> Sequence[float]:
    """The bill, the unedited estimate and the planned one, each at the price for its prompts' average size."""
    sums = (
        Tokens(row.cost_prompt, row.cost_cached, row.cost_written, row.cost_completion),
        Tokens(row.unedited_prompt, row.unedited_cached, row.unedited_written, row.unedited_completion),
        Tokens(row.planned_prompt, row.planned_cached, row.planned_written, row.unedited_completion),
    )
    return [tariff.at(tokens.prompt // row.charged).charge(tokens) for tokens in sums]
