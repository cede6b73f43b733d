"""One connection behind one thread. A query is a plain function of that connection."""

import asyncio
import sqlite3
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import anyio
from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError

from veil.core.errors import SettingsError, StoreError
from veil.settings.places import expand_user
from veil.store.upgrade import upgrade

P = ParamSpec("P")
T = TypeVar("T")

BUSY_SECONDS = 15
"""How long a write waits for another process's lock."""
_BUSY_AGAIN_SECONDS = 1
"""The same, just after that wait has run out. A turn that fails still tries several writes on its way out."""


def locate(database_url: str | None, home: Path) -> URL:
    if database_url is None:
        return URL.create("sqlite", database=str(home / "veil.db"))
    try:
        url = make_url(database_url)
    except (ArgumentError, ValueError):
        url = URL.create("unknown")
    if url.get_backend_name() in ("postgresql", "postgres"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
        return URL.create("sqlite", database=str(home / expand_user(url.database or "")))
    raise SettingsError("database_url must look like postgresql://user@host/name or sqlite:////path/veil.db.")


def make_engine(url: URL, **pooling: Any) -> Engine:
    if url.get_backend_name() == "sqlite":
        path = Path(url.database or "")
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not path.exists():  # closing any descriptor of the file would drop this process's locks on it
            path.touch(mode=0o600)
        engine = create_engine(url, connect_args={"timeout": BUSY_SECONDS}, **pooling)
        setup = ["PRAGMA foreign_keys = ON", "PRAGMA synchronous = NORMAL"]
    else:
        try:
            engine = create_engine(url, connect_args={"connect_timeout": 10}, **pooling)
        except ImportError:
            raise SettingsError("PostgreSQL needs its driver: pip install 'veil[postgres]'.") from None
        # A worker that is paused in a transaction must not keep its row locks.
        setup = ["SET idle_in_transaction_session_timeout = '5s'"]

    @event.listens_for(engine, "connect")
    def prepare(connection: Any, _record: Any) -> None:
        for statement in setup:
            connection.execute(statement)
        connection.commit()

    return engine


class Database:
    def __init__(self, url: URL) -> None:
        self.url = url
        self._thread = ThreadPoolExecutor(1, "veil-store")
        self._connection: Connection | None = None
        self._gave_up_at: float | None = None
        """When a whole wait for SQLite's lock last ran out, if that was a moment ago."""

    @property
    def networked(self) -> bool:
        """Whether processes on other machines may be using it."""
        return self.url.get_backend_name() != "sqlite"

    async def run(
        self, query: Callable[Concatenate[Connection, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run a query as one transaction. A cancellation waits for it. Raises `StoreError`."""
        with anyio.CancelScope(shield=True):
            result: T = await asyncio.get_running_loop().run_in_executor(
                self._thread, self._transact, lambda connection: query(connection, *args, **kwargs)
            )
        return result

    def _transact(self, query: Callable[[Connection], T]) -> T:
        if self._gave_up_at is not None and time.monotonic() > self._gave_up_at + BUSY_SECONDS:
            self._gave_up_at = None
            self._disconnect()
        try:
            connection = self._connection or self._connect()
            with connection.begin():
                return query(connection)
        except (DBAPIError, OSError) as error:
            self._disconnect()
            original = getattr(error, "orig", error)
            if getattr(original, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                self._gave_up_at = self._gave_up_at or time.monotonic()
            cause = str(original).strip().partition("\n")[0]
            where = self.url.set(query={}) if self.networked else self.url.database
            raise StoreError(
                f"The database {where} cannot be used: {cause}. "
                "What was stored is kept; try again once that is put right."
            ) from error

    def _connect(self) -> Connection:
        connection = make_engine(self.url, poolclass=NullPool).connect()
        try:
            if self._gave_up_at is not None:
                with connection.begin():
                    connection.exec_driver_sql(f"PRAGMA busy_timeout = {_BUSY_AGAIN_SECONDS * 1000}")
            upgrade(connection)
        except BaseException:
            connection.close()
            raise
        self._connection = connection
        return connection

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.invalidate()

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            await asyncio.get_running_loop().run_in_executor(self._thread, self._disconnect)
        self._thread.shutdown()


@asynccontextmanager
async def open_database(url: URL) -> AsyncIterator[Database]:
    """It connects, and upgrades the schema, at the first query."""
    database = Database(url)
    try:
        yield database
    finally:
        await database.close()
