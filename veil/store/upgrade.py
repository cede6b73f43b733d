"""Bringing a database up to this version's schema, while other processes try the same."""

from contextlib import ExitStack
from pathlib import Path

from sqlalchemy import Connection, text
from sqlalchemy.exc import DBAPIError

from veil.core.errors import StoreError
from veil.process.locks import exclusively

HEAD = "0002"
"""The newest migration. Knowing it here saves importing Alembic at every start."""

_ADVISORY_LOCK = 0x7665696C


def upgrade(connection: Connection) -> None:
    if _revision(connection) == HEAD:
        return
    from alembic import command
    from alembic.config import Config
    from alembic.util import CommandError

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "veil_migrations:.")
    with ExitStack() as stack:
        if connection.dialect.name == "sqlite":
            # Switching to WAL does not wait for other connections, so SQLite's own lock is not enough.
            stack.enter_context(exclusively(Path(connection.engine.url.database or "").parent))
            stack.enter_context(connection.begin())
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            connection.exec_driver_sql("BEGIN IMMEDIATE")  # the driver begins nothing for DDL
        else:
            stack.enter_context(connection.begin())
            connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK})")
        try:
            command.upgrade(config, "head")
        except CommandError:
            raise StoreError("A newer Veil has upgraded this database. Upgrade Veil to use it.") from None


def _revision(connection: Connection) -> str | None:
    try:
        with connection.begin():
            revision: str | None = connection.scalar(text("SELECT version_num FROM alembic_version"))
            return revision
    except DBAPIError:  # there is no such table yet; any other fault shows again in the upgrade
        return None
