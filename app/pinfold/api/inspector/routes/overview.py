"""The overview: what the tenant's turns cost, and what went wrong, over time."""

from datetime import timedelta
from itertools import islice
from typing import Literal
from urllib.parse import urlencode

from fastapi import APIRouter, Request, Response

from pinfold.api.auth import Admin, TheGateway
from pinfold.api.inspector.display import words
from pinfold.api.inspector.display.charts import BarPeriod, Bars
from pinfold.api.inspector.pages import Route, page
from pinfold.api.inspector.routes import conversation_list
from pinfold.api.manage.schemas import moment
from pinfold.gateway.costs.report import ReportLine, findings, report
from pinfold.store import ids
from pinfold.store import listings as store
from pinfold.store.reports import PERIOD_MICROSECONDS, By, ReportFilter

Span = Literal["today", "day", "week", "month", "quarter"]

_SPANS: dict[Span, tuple[By, int]] = {
    "today": ("hour", 24),
    "day": ("hour", 24),
    "week": ("day", 7),
    "month": ("day", 30),
    "quarter": ("day", 90),
}
_MOST_ROWS = 8

router = APIRouter(route_class=Route)


@router.get("/overview")
async def show_overview(request: Request, gateway: TheGateway, caller: Admin, last: Span = "week") -> Response:
    services, tenant, (by, count) = gateway.services, caller.tenant, _SPANS[last]
    length = PERIOD_MICROSECONDS[by]
    current = ids.now() // length
    first = current - current % count if last == "today" else current - count + 1
    scope = ReportFilter(tenant, first * length)
    over_time = await report(services, scope, by)
    periods = [_period(by, number, over_time.lines.get(number, ReportLine())) for number in range(first, first + count)]
    total = over_time.total
    costliest = dict(islice((await report(services, scope, "conversation")).lines.items(), _MOST_ROWS))
    await conversation_list.refresh(gateway, store.Wanted(tenant), "progress", costliest)
    rows = {row.key: row for row in await gateway.database.read(lambda c: store.rows(c, tenant, costliest))}
    observed = None
    if total.would_block or total.rules_dropped:
        observed = await gateway.database.read(lambda connection: findings(connection, services, scope, _MOST_ROWS))
    return await page(
        request,
        "overview",
        last=last,
        by=by,
        total=total,
        periods=periods,
        plots=_plots(periods, total),
        since=f"{moment(first * length):%Y-%m-%dT%H:%M}",
        models=list((await report(services, scope, "model")).lines.values())[:_MOST_ROWS],
        costliest=[(rows[key], line) for key, line in costliest.items()],
        observed=observed,
    )


def _period(by: By, number: int, line: ReportLine) -> BarPeriod:
    start = moment(number * PERIOD_MICROSECONDS[by])
    end = start + timedelta(microseconds=PERIOD_MICROSECONDS[by])
    query = urlencode({"since": f"{start:%Y-%m-%dT%H:%M}", "until": f"{end:%Y-%m-%dT%H:%M}"})
    day = f"{start.day} {start:%b}"
    if by == "hour":
        return BarPeriod(f"{start:%H:%M}", f"{day}, {start:%H:%M} UTC", query, line)
    return BarPeriod(day, f"{start:%a} {day}", query, line)


def _plots(periods: list[BarPeriod], total: ReportLine) -> dict[str, Bars]:
    if total.cost is None:
        bill = Bars(periods, {"tokens_sent": "Sent", "tokens_received": "Received"}, words.short)
    else:
        planned = {"cost_planned": "Had observed turns been edited"} if total.observed else {}
        bill = Bars(periods, {"cost": "Cost", "cost_unedited": "Unedited estimate", **planned}, words.money)
    return {
        "bill": bill,
        "cache": Bars(periods, {"hit_rate": "Read from the cache"}, words.percent, is_share=True),
        "folds": Bars(periods, {"folds": "Folds"}, words.short),
        "blocked": Bars(periods, {"blocked": "Blocked calls"}, words.short, "blocked"),
        "failed": Bars(periods, {"failed": "Failed turns"}, words.short, "failed"),
    }
