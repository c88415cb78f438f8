"""The management routes that `pinfold run` uses: for its agent's key, and for its closing lines."""

from typing import Annotated

from fastapi import Path, Request
from pydantic import BaseModel, Field

from pinfold.api.auth import Admin, TheGateway, bearer
from pinfold.api.manage.base import management_router, not_found
from pinfold.audit.blocked import guard_warnings
from pinfold.store import keys, runs

router = management_router("log")


class Run(BaseModel):
    turns: int
    failed: int
    folds: int
    blocked: int = Field(description="Tool calls that a guard blocked.")
    rules: int = Field(description="The pins that are active in its conversations.")
    conversations: list[str] = Field(description="Oldest first.")
    warnings: list[str] = Field(description="Its guards that are unsound, or match no offered tool or field.")


class RunKey(BaseModel):
    key: str | None = Field(description="Null if generating needs no key.")


@router.post("/runs/key")
async def make_run_key(request: Request, gateway: TheGateway) -> RunKey:
    """A key for an agent. It only generates, and ends after 30 days, or with the admin key that asked for it."""
    if not await gateway.database.look_up(keys.required):
        return RunKey(key=None)
    return RunKey(key=await gateway.database.write(lambda c: keys.issue_token(c, "run", keys.digest(bearer(request)))))


class SignIn(BaseModel):
    token: str = Field(description="For `/ui/?sign-in=TOKEN`.")


@router.post("/sign-ins")
async def make_sign_in(request: Request, gateway: TheGateway) -> SignIn:
    """A token for a link that signs the caller in to the inspector, once, within 12 hours."""
    key_digest = keys.digest(bearer(request))
    return SignIn(token=await gateway.database.write(lambda c: keys.issue_token(c, "link", key_digest)))


@router.get("/runs/{run}")
async def get_run(run: Annotated[str, Path(max_length=256)], gateway: TheGateway, caller: Admin) -> Run:
    """Counts the turns that named this run, in `X-Pinfold-Run` or by a base URL of `/runs/ID/v1`."""
    key = gateway.database.key("run", caller.tenant, run)
    counts = await gateway.database.read(lambda connection: runs.count(connection, caller.tenant, key))
    if not counts.turns:
        raise not_found("run")
    found = await gateway.database.read(lambda c: guard_warnings(c, gateway.services.records, caller.tenant, run=key))
    warnings = [f'The guard of "{pin.text[:60]}" ({pin.id}) may not hold: {problem}.' for pin, problem in found]
    return Run(**counts._asdict(), warnings=warnings)
