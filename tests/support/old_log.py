"""Loads an SQLite dump that a release wrote into an empty database of either kind, with that release's schema."""

import sqlite3
from contextlib import closing

from sqlalchemy import MetaData, create_engine, insert, select

from pinfold.store.database import parse_url, upgrade


def restore(dump, url):
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(parse_url(url).database)) as connection:
            connection.executescript(dump.read_text())
        return
    source, target, schema = create_engine("sqlite://"), create_engine(parse_url(url)), MetaData()
    with source.begin() as old, target.begin() as new:
        old.connection.driver_connection.executescript(dump.read_text())
        upgrade(new, old.exec_driver_sql("SELECT version_num FROM alembic_version").scalar_one())
        schema.reflect(old, only=lambda name, _: name != "alembic_version")
        for table in schema.sorted_tables:
            if rows := old.execute(select(table)).mappings().all():
                new.execute(insert(table), rows)
        for name in ("events", "vaults"):
            new.exec_driver_sql(f"SELECT setval('{name}_id_seq', max(id)) FROM {name}")
    source.dispose()
    target.dispose()
