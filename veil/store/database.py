"""One connection, and one transaction at a time. A query is a plain function of that connection."""

import asyncio
import sqlite3
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import anyio
from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError

from veil.core.errors import CommitInDoubt, SettingsError, StoreError
from veil.settings.places import expand_user
from veil.store.upgrade import upgrade

P = ParamSpec("P")
T = TypeVar("T")

BUSY_SECONDS = 15
"""How long a write waits for another process's lock, and any query for a server that restarts."""
_BUSY_AGAIN_SECONDS = 1
"""The same, just after that wait has run out. A turn that fails still tries several writes on its way out."""
_RECONNECT_SECONDS = 0.2

Write = Callable[[Connection], object]
"""An operation of the store with its arguments, to be done in another's transaction."""


def write(
    operation: Callable[Concatenate[Connection, P], object], *args: P.args, **kwargs: P.kwargs
) -> Write:
    return lambda connection: operation(connection, *args, **kwargs)


class _Locked(StoreError):
    """Another connection holds SQLite's write lock."""


class _Disconnected(StoreError):
    """The server has gone, and nothing of the transaction was stored."""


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
        options = {"timeout": BUSY_SECONDS, "check_same_thread": False}
        engine = create_engine(url, connect_args=options, **pooling)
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
    """Queries run in the order in which they were asked for. A cancellation waits for its query."""

    def __init__(self, url: URL) -> None:
        self.url = url
        self._order = anyio.Lock(fast_acquire=True)
        self._thread = ThreadPoolExecutor(1, "veil-store")
        self._job: Future[Any] | None = None
        """The thread's last. It outlives its caller's place in the order if asyncio itself cancels that."""
        self._connection: Connection | None = None
        self._patience: float | None = None
        """How long that connection now waits for SQLite's lock."""
        self._gave_up_at: float | None = None
        """When a whole wait for the lock last ran out, if that was a moment ago."""
        self._reached = False
        """A server that has never answered is not waited for."""
        self._wrote = False
        """Whether the last transaction on a server did more than read."""

    @property
    def networked(self) -> bool:
        """Whether processes on other machines may be using it."""
        return self.url.get_backend_name() != "sqlite"

    def file_identity(self) -> int | None:
        """It changes when SQLite's file is removed or replaced."""
        with suppress(OSError):
            return None if self.networked else Path(self.url.database or "").stat().st_ino
        return None

    async def run(
        self, query: Callable[Concatenate[Connection, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run a query as one transaction, on the database's thread. Raises `StoreError`.

        It starts over if the connection to a server breaks, unless that leaves a write in doubt.
        """
        with anyio.CancelScope(shield=True):
            async with self._order:
                result = await self._on_thread(lambda db: query(db, *args, **kwargs))
        return result

    async def quick(
        self, query: Callable[Concatenate[Connection, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """As `run`, for a query on a few rows that does nothing outside the database before its first write.

        SQLite answers such a query in less time than the trip to a thread takes, so it is tried right here.
        If it would have to wait, for a lock or a connection, it starts over on the thread.
        """

        def bound(connection: Connection) -> T:
            return query(connection, *args, **kwargs)

        if not self._order.locked() and self._can_answer_here():  # nothing is awaited, so none gets between
            with suppress(_Locked):
                return self._transact(bound, patience=0)
        with anyio.CancelScope(shield=True):
            async with self._order:
                if self._can_answer_here():
                    with suppress(_Locked):
                        return self._transact(bound, patience=0)
                result = await self._on_thread(bound)
        return result

    def _can_answer_here(self) -> bool:
        return bool(self._connection and not self.networked and self._job and self._job.done())

    async def _on_thread(self, query: Callable[[Connection], T]) -> T:
        if self._gave_up_at is not None and time.monotonic() > self._gave_up_at + BUSY_SECONDS:
            self._gave_up_at = None
        patience = BUSY_SECONDS if self._gave_up_at is None else _BUSY_AGAIN_SECONDS
        self._job = job = self._thread.submit(self._persist, query, patience)
        try:
            return await asyncio.wrap_future(job)
        except (_Locked, _Disconnected):
            self._gave_up_at = self._gave_up_at or time.monotonic()
            raise

    def _persist(self, query: Callable[[Connection], T], patience: float) -> T:
        deadline = time.monotonic() + patience
        while True:
            had_connection = self._connection is not None
            try:
                return self._transact(query, patience)
            except _Disconnected:
                if had_connection:  # this process may have been stopped for longer than its patience
                    deadline = max(deadline, time.monotonic() + _BUSY_AGAIN_SECONDS)
                elif not self._reached or time.monotonic() > deadline:
                    raise
            time.sleep(0 if had_connection else _RECONNECT_SECONDS)

    def _transact(self, query: Callable[[Connection], T], patience: float) -> T:
        committing = self._wrote = False
        try:
            connection = self._connection or self._connect(patience)
            self._set_patience(connection, patience)
            with connection.begin():
                result = query(connection)
                committing = True
        except (DBAPIError, OSError) as error:
            original = getattr(error, "orig", error)
            locked = getattr(original, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
            kind: type[StoreError] = _Locked if locked else StoreError
            if self.networked and (self._connection is None or self._connection.invalidated):
                kind = CommitInDoubt if committing and self._wrote else _Disconnected
            if patience or not locked:
                self._disconnect()
            cause = str(original).strip().partition("\n")[0]
            where = self.url.set(query={}) if self.networked else self.url.database
            raise kind(
                f"The database {where} cannot be used: {cause}. "
                "What was stored is kept; try again once that is put right."
            ) from error
        return result

    def _connect(self, patience: float) -> Connection:
        connection = make_engine(self.url, poolclass=NullPool).connect()
        self._patience = None
        try:
            self._set_patience(connection, patience)
            upgrade(connection)
        except BaseException:
            connection.close()
            raise
        if self.networked:
            event.listen(connection, "before_cursor_execute", self._note_statement)
        self._connection, self._reached = connection, True
        return connection

    def _note_statement(self, _connection: Connection, _cursor: object, statement: str, *_: object) -> None:
        self._wrote |= not statement.startswith("SELECT")

    def _set_patience(self, connection: Connection, seconds: float) -> None:
        if seconds != self._patience and not self.networked:
            with connection.begin():
                connection.exec_driver_sql(f"PRAGMA busy_timeout = {seconds * 1000:.0f}")
            self._patience = seconds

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
