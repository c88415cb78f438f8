"""Management routes for what turns cost, and for what `observe` found."""

import asyncio
from dataclasses import fields
from typing import Annotated, Literal

import msgspec
from fastapi import Query, Response
from pydantic import BaseModel, Field

from pinfold.api.auth import Admin, TheGateway
from pinfold.api.manage.base import as_segment, find_conversation, management_router
from pinfold.api.manage.schemas import Limit
from pinfold.api.manage.times import During
from pinfold.api.proxy.replying import json_response
from pinfold.core.spreadsheet import as_csv
from pinfold.gateway.costs.observed import Findings, findings
from pinfold.gateway.costs.report import Line, report
from pinfold.store.reports import By, Scope

_COLUMNS = [field.name for field in fields(Line)]

router = management_router("report")


class ReportBody(BaseModel):
    data: list[Line] = Field(description="Periods in order, and otherwise the dearest first.")
    total: Line
    has_more: Literal[False] = False


@router.get("/report", response_model=ReportBody, responses={200: {"content": {"text/csv": {}}}})
async def get_report(
    gateway: TheGateway,
    caller: Admin,
    period: During,
    by: By = "day",
    conversation: Annotated[str | None, Query(max_length=256, description="Only this one's turns.")] = None,
    format: Literal["json", "csv"] = "json",
) -> Response:
    """Turns, tokens and money. Beside each bill stands the estimate for the clients' unedited histories."""
    database, keys = gateway.database, None
    if conversation:
        keys = [(await database.read(lambda c: find_conversation(c, database, caller, as_segment(conversation)))).key]
    found = await report(gateway.services, Scope(caller.tenant, *period, keys), by)
    lines = list(found.lines.values())
    if format == "csv":
        text = await asyncio.to_thread(as_csv, _COLUMNS, map(msgspec.to_builtins, lines))
        return Response(text, media_type="text/csv", headers={"content-disposition": "attachment; filename=report.csv"})
    return json_response(msgspec.json.encode({"data": lines, "total": found.total, "has_more": False}))


@router.get("/report/observed")
async def get_observed(gateway: TheGateway, caller: Admin, period: During, limit: Limit = 100) -> Findings:
    """The newest rules that clients dropped under `observe`, and the newest calls that a guard would have blocked."""
    scope = Scope(caller.tenant, *period)
    return await gateway.database.read(lambda connection: findings(connection, gateway.services, scope, limit))
