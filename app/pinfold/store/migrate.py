"""Runs the Alembic migrations."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import Connection

from pinfold.store.database import Unavailable

_PACKAGE = Path(__file__).parent.parent
# A wheel has them inside the package, and a checkout at its top.
MIGRATIONS = next(path for path in (_PACKAGE / "migrations", _PACKAGE.parent.parent / "migrations") if path.is_dir())


def upgrade(connection: Connection) -> None:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    try:
        command.upgrade(config, "head")
    except CommandError as error:
        raise Unavailable(f"its schema is from a newer pinfold, so upgrade this one ({error})") from None
