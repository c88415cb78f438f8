"""`pinfold key`. It works on the database itself, so that no key can ever be made over HTTP."""

import asyncio
import re
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from pinfold.api.manage.schemas import moment
from pinfold.cli.client import check_exists, refuse_in_a_run
from pinfold.cli.options import AsJson, Config, DatabaseUrl, fail, printable, setting_up
from pinfold.cli.reading import print_json
from pinfold.core.message import clean
from pinfold.gateway.admin_key import admin_key, key_file, stored_key
from pinfold.gateway.settings import DEFAULT_TENANT, TENANT_PATTERN, load_settings
from pinfold.store import keys
from pinfold.store.database import Database

command = typer.Typer(callback=refuse_in_a_run)


@contextmanager
def _opened(config: Path | None, url: str | None, *, create: bool = False) -> Iterator[Database]:
    """Opens the database and prints its name, since a key made in the wrong one leaves the gateway open."""
    with setting_up():
        written = load_settings(config, database=url).database
        if not create:
            check_exists(written)
        with closing(Database(written)) as database:
            print(printable(f"Database: {database.url}"), file=sys.stderr)
            yield database


@command.command()
def admin(config: Config = None) -> None:
    """Print the admin key, which manages the gateway and signs in to the inspector."""
    with setting_up():
        settings = load_settings(config)
    key = admin_key(settings)
    if not (settings.admin_key or stored_key()):
        fail(f"There is no admin key. Make {key_file().parent} writable, or set PINFOLD_ADMIN_KEY.")
    print(key)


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
    with _opened(config, database, create=True) as store:
        identity, key = asyncio.run(
            store.write(lambda connection: keys.create(connection, tenant, role, user and clean(user)))
        )
    if as_json:
        print_json({"id": identity, "key": key, "tenant": tenant, "role": role, "user": user})
    else:
        print(f"Made {role} key {identity} for tenant {tenant}. It is not stored, so copy it now:", file=sys.stderr)
        print(key)


@command.command("list")
def list_keys(database: DatabaseUrl = None, config: Config = None, as_json: AsJson = False) -> None:
    """List the keys' ids."""
    with _opened(config, database) as store:
        stored = asyncio.run(store.read(keys.every))
    rows: list[dict[str, Any]] = [
        {"id": row.id, "tenant": row.tenant, "role": row.role, "user": row.user and row.user.decode()}
        | {"created_at": moment(row.created_at).isoformat(timespec="seconds"), "revoked": row.revoked_at is not None}
        for row in stored
    ]
    lines = [
        f"{row['id']}  {row['created_at']}  {row['role']:6}  {row['tenant']}"
        + f"  user {row['user']}" * bool(row["user"])
        + "  revoked" * row["revoked"]
        for row in rows
    ]
    if as_json:
        print_json(rows)
    else:
        print(printable("\n".join(lines)) or "No keys: generating needs none.")


@command.command()
def revoke(
    key: Annotated[str, typer.Argument(help="Its id, or the key itself.")],
    database: DatabaseUrl = None,
    config: Config = None,
) -> None:
    """Revoke a key. It stops working at once, on every replica."""
    with _opened(config, database) as store:
        if not asyncio.run(store.write(lambda connection: keys.revoke(connection, clean(key)))):
            fail("There is no such active key. `pinfold key list` shows the ids.")
    print("Revoked.")
