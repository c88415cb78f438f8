"""The management route that `pinfold run` reads its closing lines from."""

from typing import Annotated

from fastapi import Path
from pydantic import BaseModel, Field

from pinfold.api.auth import Admin, TheGateway
from pinfold.api.manage.base import management_router, not_found
from pinfold.store import runs

router = management_router("log")


class Run(BaseModel):
    turns: int
    failed: int
    folds: int
    blocked: int = Field(description="Tool calls that a guard blocked.")
    rules: int = Field(description="The pins that are active in its conversations.")
    conversations: list[str] = Field(description="Oldest first.")


@router.get("/runs/{run}")
async def get_run(run: Annotated[str, Path(max_length=256)], gateway: TheGateway, caller: Admin) -> Run:
    """Counts the turns that named this run, in `X-Pinfold-Run` or by a base URL of `/runs/ID/v1`."""
    key = gateway.database.key("run", caller.tenant, run)
    counts = await gateway.database.read(lambda connection: runs.count(connection, caller.tenant, key))
    if not counts.turns:
        raise not_found("run")
    return Run(**counts._asdict())
