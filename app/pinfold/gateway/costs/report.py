"""Reports of what turns cost, and of what a trial under `observe` found."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from operator import attrgetter
from typing import Annotated, Any

from pydantic import BaseModel, Field
from sqlalchemy import Connection, Row

from pinfold.core.json import load
from pinfold.core.message import Call
from pinfold.core.prices import Tariff, Tokens
from pinfold.gateway.services import Services
from pinfold.store import records, reports
from pinfold.store.pins import Registry
from pinfold.store.reports import PERIOD_MICROSECONDS, By, ReportFilter
from pinfold.wire.chat.reply import readings

# ----------------------------------------------------------------------------------------------------------------------
# Reports of turns and their cost, by period, model, user, project or conversation.

_PERIOD_FORMATS = {"day": "%Y-%m-%d", "hour": "%Y-%m-%dT%H:00Z"}
_MONEY_DIGITS = 8


def _means(description: str) -> Any:
    return Field(description=description)


@dataclass(slots=True)
class ReportLine:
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
    tokens_observed: Annotated[int, _means("The part of `tokens_sent` that is from observed turns.")] = 0
    cost_observed: Annotated[float | None, _means("The part of `cost` that is from observed turns.")] = None
    cache_reported: Annotated[int, _means("Turns for which the backend said what it read from its cache.")] = 0

    @property
    def hit_rate(self) -> float | None:
        """None if no backend reported on its cache. Some report only hits, so other turns count as misses."""
        return self.tokens_cached / self.tokens_sent if self.tokens_sent and self.cache_reported else None

    @property
    def tokens_switched_on(self) -> int:
        """What the observed turns alone would have sent, had they been edited."""
        return self.tokens_planned - self.tokens_sent + self.tokens_observed

    @property
    def cost_switched_on(self) -> float | None:
        """What the observed turns alone would have cost, had they been edited."""
        if not self.cost_observed or self.cost is None or self.cost_planned is None:
            return None
        return self.cost_planned - self.cost + self.cost_observed

    @property
    def applied_costs(self) -> tuple[float, float] | None:
        """The cost and the unedited estimate without the observed turns, in which the two cannot differ."""
        if self.cost is None or not self.cost_unedited:
            return None
        observed = self.cost_observed or 0
        has_others = self.tokens_sent > self.tokens_observed and round(self.cost_unedited - observed, _MONEY_DIGITS) > 0
        return (self.cost - observed, self.cost_unedited - observed) if has_others else None


_FIGURES = [field.name for field in fields(ReportLine) if field.name != "key"]


def _sum(key: str | None, lines: Sequence[ReportLine]) -> ReportLine:
    """Money stays None unless some line has any."""
    total = ReportLine(key)
    for name in _FIGURES:
        if known := [value for value in map(attrgetter(name), lines) if value is not None]:
            setattr(total, name, round(sum(known), _MONEY_DIGITS))
    return total


@dataclass
class CostReport:
    lines: dict[Any, ReportLine]
    """Periods in order, and otherwise the dearest first. Conversations are found here by their stored key."""
    total: ReportLine


async def report(services: Services, scope: ReportFilter, by: By) -> CostReport:
    rows = await services.database.read(lambda connection: reports.sums(connection, scope, by))
    models = {row.unpriced_model for row in rows if row.unpriced_model is not None and row.charged}
    tariffs = {model: await _tariff_today(services, model.decode()) for model in models}
    return await asyncio.to_thread(_merge, rows, by, tariffs)


async def _tariff_today(services: Services, model: str) -> Tariff | None:
    """For turns that had no price when they ran. The log does not say which backend served them."""
    backends = services.models.backends
    named = [backend for backend in backends if any(fnmatchcase(model, pattern) for pattern in backend.models)]
    possible = named[:1] or [backend for backend in backends if not backend.models]
    return await services.prices.find(possible[0].url if len(possible) == 1 else "", model)


def _merge(rows: Iterable[Any], by: By, tariffs: Mapping[bytes, Tariff | None]) -> CostReport:
    parts: dict[Any, list[ReportLine]] = defaultdict(list)
    for row in rows:
        parts[row.key].append(_line(row, _label(row, by), tariffs.get(row.unpriced_model)))
    lines = {key: own[0] if len(own) == 1 else _sum(own[0].key, own) for key, own in parts.items()}
    total = _sum(None, list(lines.values()))
    if by in PERIOD_MICROSECONDS:
        return CostReport(dict(sorted(lines.items())), total)
    return CostReport(
        dict(sorted(lines.items(), key=lambda entry: (-(entry[1].cost or 0), -entry[1].tokens_sent))), total
    )


def _label(row: Any, by: By) -> str | None:
    if by in PERIOD_MICROSECONDS:
        return datetime.fromtimestamp(row.key * PERIOD_MICROSECONDS[by] // 10**6, UTC).strftime(_PERIOD_FORMATS[by])
    if by == "conversation":
        return str(row.name.decode() if row.name else row.key)
    return None if row.key is None else str(row.key.decode())


def _line(row: Any, key: str | None, tariff: Tariff | None) -> ReportLine:
    bills = _priced_now(row, tariff) if tariff and row.charged else (row.bill, row.bill_unedited, row.bill_planned)
    cost, unedited, planned = (None if bill is None else round(bill, _MONEY_DIGITS) for bill in bills)
    sent = row.cost_prompt + row.tokens_uncharged
    return ReportLine(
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
        tokens_observed=sent if row.observed else 0,
        cost_observed=cost if row.observed else None,
        cache_reported=row.cache_reported,
    )


def _priced_now(row: Any, tariff: Tariff) -> Sequence[float]:
    """The bill, the unedited estimate and the planned one, each at the price for its prompts' average size."""
    sums = (
        Tokens(row.cost_prompt, row.cost_cached, row.cost_written, row.cost_completion),
        Tokens(row.unedited_prompt, row.unedited_cached, row.unedited_written, row.unedited_completion),
        Tokens(row.planned_prompt, row.planned_cached, row.planned_written, row.unedited_completion + row.planned_note),
    )
    return [tariff.at(tokens.prompt // row.charged).charge(tokens) for tokens in sums]


# ----------------------------------------------------------------------------------------------------------------------
# What a trial under `observe` found: the rules that clients dropped, and the calls that guards would have blocked.

_ARGUMENT_CHARACTERS = 2000


class DroppedRule(BaseModel):
    created_at: datetime
    conversation: str
    turn: str
    pin: str
    rule: str | None = Field(description="The pin's text. Null once it is erased.")


class WouldBlock(DroppedRule):
    tool: str | None
    arguments: str | None = Field(description=f"The first {_ARGUMENT_CHARACTERS} characters.")


class TrialFindings(BaseModel):
    rules_dropped: list[DroppedRule]
    would_block: list[WouldBlock]


def findings(connection: Connection, services: Services, scope: ReportFilter, limit: int) -> TrialFindings:
    registry = Registry(connection, services.database, scope.tenant)

    def facts(event: Row[Any]) -> dict[str, Any]:
        pin, version = event.data["pin"], event.data.get("version", 1)
        texts = (json.loads(row.data)["text"] for row in registry.versions(pin) if row.version == version)
        return {
            "created_at": datetime.fromtimestamp(event.created_at / 10**6, UTC),
            "conversation": event.name.decode() if event.name else event.conversation,
            "turn": event.turn,
            "pin": pin,
            "rule": next(texts, None),
        }

    def would_block(event: Row[Any]) -> WouldBlock:
        call = _call(connection, services, event) if event.name else None
        arguments = call.arguments[:_ARGUMENT_CHARACTERS] if call else None
        return WouldBlock(**facts(event), tool=call.name if call else None, arguments=arguments)

    dropped = reports.observed_events(connection, scope, "pin.dropped", limit)
    blocked = reports.observed_events(connection, scope, "guard.blocked", limit)
    return TrialFindings(
        rules_dropped=[DroppedRule(**facts(event)) for event in dropped], would_block=list(map(would_block, blocked))
    )


def _call(connection: Connection, services: Services, event: Row[Any]) -> Call | None:
    """An event holds no text, so it names the call by its place in the reply that it was committed with."""
    with suppress(records.Damaged, LookupError):
        reply = services.records.load(connection, records.Place(event.turn, event.seq)).snapshot.reply
        calls = [call for call, _ in readings(load(reply[0])["choices"][event.data["choice"]])]
        return calls[int(event.data["call"])]
    return None
