"""Queries on whole sessions."""

import time
from collections.abc import Sequence
from dataclasses import asdict, fields, replace

from sqlalchemy import Connection, delete, insert, select, update

from veil.core.messages import Message
from veil.core.sessions import SessionInfo
from veil.core.tasks import Order, Task
from veil.store import bindings, messages, tables, tasks
from veil.store.sql import resolve, storable, where
from veil.store.tables import sessions

_INFO = select(*(sessions.c[field.name] for field in fields(SessionInfo)))


def create(connection: Connection, info: SessionInfo, history: Sequence[Message] = ()) -> SessionInfo:
    """`history` must be numbered already."""
    now = time.time()
    last_seq = history[-1].seq if history else 0
    info = replace(info, title=storable(info.title), last_seq=last_seq, created_at=now, updated_at=now)
    connection.execute(insert(sessions), asdict(info) | {"cwd": storable(info.cwd)})
    messages.insert_all(connection, info.session_id, history)
    return info


def add_task(connection: Connection, info: SessionInfo, task: Task, order: Order) -> None:
    """Store a task, and its session if that is new."""
    if not info.created_at:
        create(connection, replace(info, title=task.title))
    tasks.create(connection, task, order)


def get(connection: Connection, session_id: str) -> SessionInfo:
    """Raises `NotFound`."""
    row = where(connection, _INFO, session_id=storable(session_id)).first()
    if row is None:
        return get(connection, resolve(connection, sessions.c.session_id, session_id))
    return SessionInfo(**row._mapping)


def page(
    connection: Connection,
    *,
    limit: int | None,
    offset: int = 0,
    cwd: str | None = None,
    parent_id: str | None = None,
    origin: str | None = None,
    top_level: bool = False,
) -> list[SessionInfo]:
    """The most recently used first."""
    query = _INFO.order_by(sessions.c.updated_at.desc()).limit(limit).offset(offset)
    for name, value in {"cwd": cwd, "parent_id": parent_id, "origin": origin}.items():
        if value is not None:
            query = query.where(sessions.c[name] == storable(value))
    if top_level:
        query = query.where(sessions.c.mode.in_(["chat", "task"]), sessions.c.parent_id.is_(None))
        query = query.where(sessions.c.origin.is_(None) | ~sessions.c.origin.startswith("batch:"))
    return [SessionInfo(**row._mapping) for row in connection.execute(query)]


def rename(connection: Connection, session_id: str, title: str) -> None:
    connection.execute(update(sessions).filter_by(session_id=session_id).values(title=storable(title)))


def rewind(connection: Connection, session_id: str, seq: int) -> None:
    """Take the messages after `seq` out of the conversation. Their rows stay. Needs the lease."""
    kept = [m for m in messages.read(connection, session_id) if m.seq <= seq and m.role == "assistant"]
    connection.execute(
        update(sessions)
        .filter_by(session_id=session_id)
        .values(
            rewinds=sessions.c.rewinds + 1,
            task_id=None,
            provider=kept[-1].provider if kept else None,
            model=kept[-1].model if kept else None,
            updated_at=time.time(),
        )
    )
    later = update(tables.messages).filter_by(session_id=session_id).where(tables.messages.c.seq > seq)
    connection.execute(later.values(discarded=True))
    bindings.drop_after(connection, session_id, seq)


def remove(connection: Connection, session_id: str) -> None:
    """With its messages and tasks. Needs the lease."""
    connection.execute(delete(sessions).filter_by(session_id=session_id))
