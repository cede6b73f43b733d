"""Queries on whole sessions."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from sqlalchemy import Connection, Row, delete, insert, select, update

from veil.core.encoding import dumps, loads
from veil.core.messages import Message
from veil.core.sessions import Branch, SessionInfo, SessionRecord
from veil.core.tasks import Choices, PermissionMode, Task, TaskRequest
from veil.core.usage import Spend
from veil.store import bindings, messages, tables, tasks, usage
from veil.store.sql import resolve, storable, where
from veil.store.tables import sessions

_INFO = select(*(sessions.c[field.name] for field in fields(SessionInfo)))
_CHOICES = select(sessions.c.choices)


def as_row(info: SessionInfo) -> dict[str, Any]:
    row = {field.name: getattr(info, field.name) for field in fields(info)}
    return row | {"title": storable(info.title), "cwd": storable(info.cwd), "choices": dumps(info.choices)}


def _info(row: Row[*tuple[Any, ...]]) -> SessionInfo:
    values: dict[str, Any] = row._asdict() | {"choices": loads(Choices, row.choices)}
    return SessionInfo(**values)


def create(connection: Connection, info: SessionInfo, history: Sequence[Message] = ()) -> SessionInfo:
    """`history` must be numbered already."""
    now = time.time()
    last_seq = history[-1].seq if history else 0
    info = replace(info, title=storable(info.title), last_seq=last_seq, created_at=now, updated_at=now)
    connection.execute(insert(sessions), as_row(info))
    messages.insert_all(connection, info.session_id, history)
    return info


def add_task(
    connection: Connection, info: SessionInfo, task: Task, request: TaskRequest, queue: str | None = None
) -> None:
    """Store a task, and its session if that is new. With `queue`, it is owed a ticket there."""
    if not info.created_at:
        create(connection, replace(info, title=task.title))
    tasks.create(connection, task, request, queue)


def get(connection: Connection, session_id: str) -> SessionInfo:
    """Raises `NotFound`."""
    row = where(connection, _INFO, session_id=storable(session_id)).first()
    if row is None:
        return get(connection, resolve(connection, sessions.c.session_id, session_id))
    return _info(row)


def changes(connection: Connection, known: SessionInfo, seq: int) -> tuple[SessionInfo, list[Message]]:
    """The session now, with its messages after `seq`, or with all of them if it has been rewound since."""
    info = get(connection, known.session_id)
    after = seq if info.rewinds == known.rewinds else 0
    return info, messages.read(connection, info.session_id, after) if info.last_seq > after else []


def record(connection: Connection, session_id: str) -> SessionRecord:
    info = get(connection, session_id)
    id = info.session_id
    binding = bindings.get(connection, id, info.provider) if info.provider else None
    return SessionRecord(
        **{field.name: getattr(info, field.name) for field in fields(info)},
        external_session_id=binding.external_id if binding else None,
        spend=usage.of_sessions(connection, [id]).get(id, Spend()),
        messages=tuple(messages.read(connection, id)),
    )


def tree(connection: Connection, info: SessionInfo) -> Branch:
    id = info.session_id
    children = sorted(page(connection, limit=None, parent_id=id), key=lambda child: child.created_at)
    spend = usage.of_sessions(connection, [id]).get(id, Spend())
    return Branch(info, spend, tuple(tree(connection, child) for child in children))


def choose(connection: Connection, session_id: str, changes: Mapping[str, Any]) -> Choices:
    """Change some of its choices. This needs no lease, so it can be done while a turn runs."""
    row = update(sessions).filter_by(session_id=session_id)
    stored = connection.scalar(
        row.values(choices=sessions.c.choices).returning(sessions.c.choices)
    )  # locks it
    choices = replace(loads(Choices, stored or "{}"), **changes)
    connection.execute(row.values(choices=dumps(choices)))
    return choices


def chosen_modes(connection: Connection, ids: Sequence[str]) -> dict[str, PermissionMode | None]:
    found = {id: where(connection, _CHOICES, session_id=id).scalar() for id in ids}
    return {id: json.loads(text).get("permission_mode") for id, text in found.items() if text}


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
    return [_info(row) for row in connection.execute(query)]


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
