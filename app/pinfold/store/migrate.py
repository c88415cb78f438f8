"""Brings a database to the current schema."""

from pathlib import Path

from sqlalchemy import Connection, inspect

from pinfold.store.tables import REVISION, installation, metadata

_PACKAGE = Path(__file__).parent.parent
# A wheel has them inside the package, and a checkout at its top.
MIGRATIONS = next(path for path in (_PACKAGE / "migrations", _PACKAGE.parent.parent / "migrations") if path.is_dir())


class UnknownSchema(Exception):
    pass


def ensure_schema(connection: Connection) -> None:
    """Alembic costs a sixth of start-up to import, so it is left for a new database or an older one."""
    present = set(inspect(connection).get_table_names())
    versioned = "alembic_version" in present
    revision = connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar() if versioned else None
    if installation.name not in present and (revision or not present.isdisjoint(metadata.tables)):
        raise UnknownSchema("it holds another program's tables, so give pinfold a database of its own")
    if revision != REVISION:
        upgrade(connection)


def upgrade(connection: Connection, revision: str = "head") -> None:
    from alembic import command
    from alembic.config import Config
    from alembic.util import CommandError

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    try:
        command.upgrade(config, revision)
    except CommandError as error:
        raise UnknownSchema(f"its schema is from a newer pinfold, so upgrade this one ({error})") from None
