"""Management routes for what turns and runs came to."""

import asyncio
from dataclasses import fields
from typing import Annotated, Literal

import msgspec
from fastapi import Path, Query, Request, Response
from pydantic import BaseModel, Field

from pinfold.api.auth import Admin, TheGateway, bearer
from pinfold.api.manage.base import During, as_segment, find_conversation, management_router, not_found
from pinfold.api.manage.schemas import Limit
from pinfold.api.proxy.replying import json_response
from pinfold.audit.originals import guard_warnings, typed_rules
from pinfold.core.spreadsheet import as_csv
from pinfold.gateway.costs.report import ReportLine, TrialFindings, findings, report
from pinfold.protect.typed_rules import reading_of
from pinfold.store import keys, reports
from pinfold.store.reports import By, ReportFilter

# ----------------------------------------------------------------------------------------------------------------------
# Management routes for what turns cost, and for what `observe` found.

_COLUMNS = [field.name for field in fields(ReportLine)]

router = management_router("report")


class ReportBody(BaseModel):
    data: list[ReportLine] = Field(description="Periods in order, and otherwise the dearest first.")
    total: ReportLine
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
    found = await report(gateway.services, ReportFilter(caller.tenant, *period, keys), by)
    lines = list(found.lines.values())
    if format == "csv":
        text = await asyncio.to_thread(as_csv, _COLUMNS, map(msgspec.to_builtins, lines))
        return Response(text, media_type="text/csv", headers={"content-disposition": "attachment; filename=report.csv"})
    return json_response(msgspec.json.encode({"data": lines, "total": found.total, "has_more": False}))


@router.get("/report/observed")
async def get_observed(gateway: TheGateway, caller: Admin, period: During, limit: Limit = 100) -> TrialFindings:
    """The newest rules that clients dropped under `observe`, and the newest calls that a guard would have blocked."""
    scope = ReportFilter(caller.tenant, *period)
    return await gateway.database.read(lambda connection: findings(connection, gateway.services, scope, limit))


# ----------------------------------------------------------------------------------------------------------------------
# The management routes that `pinfold run` uses: for its agent's key, and for its closing lines.

runs_router = management_router("log")


class Reading(BaseModel):
    text: str
    stops: str | None = Field(description="The calls that it binds. Null if it is only shown to the model.")


class Run(BaseModel):
    turns: int
    failed: int
    folds: int
    blocked: int = Field(description="Tool calls that a guard blocked.")
    rules: int = Field(description="The pins that are active in its conversations.")
    conversations: list[str] = Field(description="Oldest first.")
    warnings: list[str] = Field(description="Its guards that are unsound, or match no offered tool or field.")
    typed: list[Reading] = Field(description="How each rule that the user typed was read.")


class RunKey(BaseModel):
    key: str | None = Field(description="Null if generating needs no key.")


@runs_router.post("/runs/key")
async def make_run_key(request: Request, gateway: TheGateway) -> RunKey:
    """A key for an agent. It only generates, and ends after 30 days, or with the admin key that asked for it."""
    if not await gateway.database.read(keys.required, is_quick=True):
        return RunKey(key=None)
    return RunKey(key=await gateway.database.write(lambda c: keys.issue_token(c, "run", keys.digest(bearer(request)))))


class SignIn(BaseModel):
    token: str = Field(description="For `/ui/?sign-in=TOKEN`.")


@runs_router.post("/sign-ins")
async def make_sign_in(request: Request, gateway: TheGateway) -> SignIn:
    """A token for a link that signs the caller in to the inspector, once, within 12 hours."""
    key_digest = keys.digest(bearer(request))
    return SignIn(token=await gateway.database.write(lambda c: keys.issue_token(c, "link", key_digest)))


@runs_router.get("/runs/{run}")
async def get_run(run: Annotated[str, Path(max_length=256)], gateway: TheGateway, caller: Admin) -> Run:
    """Counts the turns that named this run, in `X-Pinfold-Run` or by a base URL of `/runs/ID/v1`."""
    key = gateway.database.key("run", caller.tenant, run)
    counts = await gateway.database.read(lambda connection: reports.count(connection, caller.tenant, key))
    if not counts.turns:
        raise not_found("run")
    found = await gateway.database.read(lambda c: guard_warnings(c, gateway.services.records, caller.tenant, run=key))
    warnings = [f'The guard of "{pin.text[:60]}" ({pin.id}) may not hold: {problem}.' for pin, problem in found]
    rules = await gateway.database.read(lambda c: typed_rules(c, gateway.services.records, caller.tenant, run=key))
    binds = gateway.settings.profiles[gateway.settings.profile].bind_rules
    offered = {pin.text: tools for pin, tools in rules}  # a kept rule has two pins
    typed = [Reading(text=text, stops=reading_of(text, tools, binds)) for text, tools in offered.items()]
    return Run(**counts._asdict(), warnings=warnings, typed=typed)
