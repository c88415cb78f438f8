"""Brings a database to the current schema."""

from pathlib import Path

from sqlalchemy import Connection, inspect

from pinfold.store.tables import APPEND_ONLY, REVISION, installation, metadata

_PACKAGE = Path(__file__).parent.parent
# A wheel has them inside the package, and a checkout at its top.
MIGRATIONS = next(path for path in (_PACKAGE / "migrations", _PACKAGE.parent.parent / "migrations") if path.is_dir())


class UnknownSchema(Exception):
    pass


def ensure_schema(connection: Connection) -> None:
    """Alembic costs a sixth of start-up to import, so it is left for a database that has migrations to run."""
    present = set(inspect(connection).get_table_names())
    versioned = "alembic_version" in present
    revision = connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar() if versioned else None
    if installation.name not in present and (revision or not present.isdisjoint(metadata.tables)):
        raise UnknownSchema("it holds another program's tables, so give pinfold a database of its own")
    if not versioned:
        _create(connection)
    elif revision != REVISION:
        upgrade(connection)


def _create(connection: Connection) -> None:
    """The same as running every migration, which a test checks."""
    metadata.create_all(connection, checkfirst=False)
    stamp = (
        "CREATE TABLE alembic_version (version_num VARCHAR(32) NOT NULL PRIMARY KEY)",
        f"INSERT INTO alembic_version VALUES ('{REVISION}')",
    )
    for statement in (*APPEND_ONLY[connection.dialect.name], *stamp):
        connection.exec_driver_sql(statement)


def upgrade(connection: Connection) -> None:
    from alembic import command
    from alembic.config import Config
    from alembic.util import CommandError

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    try:
        command.upgrade(config, "head")
    except CommandError as error:
        raise UnknownSchema(f"its schema is from a newer pinfold, so upgrade this one ({error})") from None
