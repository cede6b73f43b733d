"""One writer per session. A lease is a holder's id in the session's row, and ends when the holder dies.

On one machine the kernel says at once who is dead, by the lock on each holder's folder. Over a network
a holder also counts as dead when its heartbeat stops. If it was only paused, its next write is refused.
"""

import socket
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import ColumnElement, Connection, Double, cast, delete, extract, func, literal, select, update

from veil.process.locks import is_held
from veil.process.presence import Presence
from veil.store.sql import storable, upsert, where
from veil.store.tables import holders, sessions

BEAT_SECONDS = 1.5
STALE_SECONDS = 8.0

_HOLDER, _UPDATE = select(sessions.c.holder), update(sessions)
_TAKE_FREE = _UPDATE.where(sessions.c.holder.is_(None))


@dataclass(frozen=True, slots=True)
class Holder:
    id: str
    machine: str
    folder: str

    @classmethod
    def of(cls, presence: Presence) -> "Holder":
        # Containers may share a host name and a path without sharing the folder.
        parent = presence.folder.parent.stat()
        machine = f"{socket.gethostname()}:{parent.st_dev}:{parent.st_ino}"
        return cls(presence.id, machine, storable(str(presence.folder)))


def _now(connection: Connection) -> ColumnElement[float]:
    """The database's clock, since those of machines differ. SQLite has no use for heartbeats."""
    if connection.dialect.name == "sqlite":
        return literal(0.0)
    return cast(extract("epoch", func.clock_timestamp()), Double)


def beat(connection: Connection, holder: Holder) -> None:
    now = {"beat_at": _now(connection)}
    new = upsert(connection)(holders).values(
        id=holder.id, machine=holder.machine, folder=holder.folder, **now
    )
    connection.execute(new.on_conflict_do_update(index_elements=["id"], set_=now))


def join(connection: Connection, holder: Holder) -> None:
    """Register a holder, and forget the dead."""
    known = set(connection.scalars(select(holders.c.id)))
    connection.execute(delete(holders).where(holders.c.id.in_(known - living(connection, holder))))
    beat(connection, holder)


def leave(connection: Connection, holder: Holder) -> None:
    connection.execute(delete(holders).filter_by(id=holder.id))


def living(connection: Connection, me: Holder) -> set[str]:
    local = connection.dialect.name == "sqlite"
    fresh = select(holders).where(holders.c.beat_at >= _now(connection) - STALE_SECONDS)
    return {
        row.id
        for row in connection.execute(fresh)
        if not (local or row.machine == me.machine) or is_held(Path(row.folder))
    }


def acquire(connection: Connection, session_id: str, me: Holder) -> bool:
    """False if another living process has the lease, or the session is gone."""
    holder, mine = where(connection, _HOLDER, session_id=session_id).scalar(), {"holder": me.id}
    if holder is None:
        return where(connection, _TAKE_FREE, mine, session_id=session_id).rowcount == 1
    if holder != me.id and holder in living(connection, me):
        return False
    return where(connection, _UPDATE, mine, session_id=session_id, holder=holder).rowcount == 1


def release(connection: Connection, session_id: str, me: Holder) -> None:
    where(connection, _UPDATE, {"holder": None}, session_id=session_id, holder=me.id)
