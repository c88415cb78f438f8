"""`pinfold key`. It works on the database itself, so that no key can ever be made over HTTP."""

import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from sqlalchemy import Connection

from pinfold.api.schemas import moment
from pinfold.cli.options import AsJson, Config, DatabaseUrl, fail, printable, setting_up
from pinfold.core.message import clean
from pinfold.gateway.settings import DEFAULT_TENANT, TENANT_PATTERN, load_settings
from pinfold.store import keys
from pinfold.store.database import Database

T = TypeVar("T")

command = typer.Typer()


def _in_database(config: Path | None, url: str | None, job: Callable[[Connection], T]) -> T:
    with setting_up():
        database = Database(load_settings(config, database=url).database)
        try:
            return database.write_now(job)
        finally:
            database.close()


@command.command()
def create(
    tenant: Annotated[str, typer.Option(help="What was logged before any key belongs to `default`.")] = DEFAULT_TENANT,
    role: Annotated[keys.Role, typer.Option(help="A client key only generates; an admin key also manages.")] = "client",
    user: Annotated[str | None, typer.Option(help="Bind a client key to this user.")] = None,
    database: DatabaseUrl = None,
    config: Config = None,
    as_json: AsJson = False,
) -> None:
    """Make a key and print it, once. From the first key on, every request needs one."""
    if not re.fullmatch(TENANT_PATTERN, tenant):
        fail("A tenant's name is up to 64 letters, digits, dots, dashes and underscores.")
    if user and role == "admin":
        fail("An admin key reads the whole tenant's log, so it cannot be bound to a user.")
    identity, key = _in_database(config, database, lambda c: keys.create(c, tenant, role, user and clean(user)))
    if as_json:
        print(json.dumps({"id": identity, "key": key, "tenant": tenant, "role": role, "user": user}, indent=2))
    else:
        print(f"Made {role} key {identity} for tenant {tenant}. It is not stored, so copy it now:", file=sys.stderr)
        print(key)


@command.command("list")
def list_keys(database: DatabaseUrl = None, config: Config = None, as_json: AsJson = False) -> None:
    """List the keys' ids."""
    rows: list[dict[str, Any]] = [
        {"id": row.id, "tenant": row.tenant, "role": row.role, "user": row.user and row.user.decode()}
        | {"created_at": moment(row.created_at).isoformat(timespec="seconds"), "revoked": row.revoked_at is not None}
        for row in _in_database(config, database, keys.every)
    ]
    lines = [
        f"{row['id']}  {row['created_at']}  {row['role']:6}  {row['tenant']}"
        + f"  user {row['user']}" * bool(row["user"])
        + "  revoked" * row["revoked"]
        for row in rows
    ]
    print(json.dumps(rows, indent=2) if as_json else printable("\n".join(lines)) or "No keys: the gateway is open.")


@command.command()
def revoke(key_id: str, database: DatabaseUrl = None, config: Config = None) -> None:
    """Revoke a key by its id. It stops working at once, on every replica."""
    if not _in_database(config, database, lambda connection: keys.revoke(connection, clean(key_id))):
        fail("No active key has this id. `pinfold key list` shows the ids.")
    print("Revoked.")
