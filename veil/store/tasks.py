"""Queries on tasks. Every turn is one, also in chat."""

import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection, Row, bindparam, exists, insert, select, update

from veil.core.encoding import dumps, loads
from veil.core.errors import UsageError
from veil.core.tasks import Failure, Status, Task, TaskRequest
from veil.store import leases, usage
from veil.store.leases import Holder
from veil.store.sql import resolve, storable, where
from veil.store.tables import batch_items, sessions, tasks

_ROWS = select(
    tasks.c.task_id, tasks.c.status, tasks.c.state, sessions.c.holder, sessions.c.task_id.label("latest")
).join_from(tasks, sessions)
_BY_ID = _ROWS.where(tasks.c.task_id == bindparam("id"))
_REQUEST = select(tasks.c.request, tasks.c.started)
_STOPS = select(tasks.c.task_id, tasks.c.stop).where(tasks.c.stop.is_not(None))
_INSERT, _UPDATE, _UPDATE_SESSION = insert(tasks), update(tasks), update(sessions)
_CLAIM = _UPDATE.where((tasks.c.status == bindparam("was")) | (tasks.c.status == "running"))
_DIED = Failure("interrupted", "The process that ran it ended. `veil tasks resume` carries it on.")


def as_row(task: Task, request: TaskRequest) -> dict[str, Any]:
    columns = {name: getattr(task, name) for name in ("task_id", "session_id", "status", "mode", "parent_id")}
    row = {"started": False, "state": dumps(task), "request": dumps(request), "created_at": task.created_at}
    return columns | row


def create(connection: Connection, task: Task, request: TaskRequest, queue: str | None = None) -> None:
    """With `queue`, it is owed a ticket there."""
    connection.execute(_INSERT, as_row(task, request) | {"owed_queue": queue})


def requeue(connection: Connection, task: Task, request: TaskRequest, queue: str | None) -> bool:
    """Queue a stopped task under a new request. False if it has moved on."""
    if moved := move(connection, replace(task, status="queued", updated_at=time.time()), task.status):
        where(connection, _UPDATE, {"request": dumps(request), "owed_queue": queue}, task_id=task.task_id)
    return moved


def leave_answer(connection: Connection, task: Task, text: str, queue: str | None = None) -> bool:
    """Queue a waiting task, with the answer for its next run. False if it has moved on."""
    state = connection.scalar(select(tasks.c.state).filter_by(task_id=task.task_id))
    if state is None or loads(Task, state).pending != task.pending:
        return False
    unchanged = update(tasks).filter_by(task_id=task.task_id, status="waiting", state=state)
    values = {"status": "queued", "state": dumps(replace(task, status="queued")), "answer": dumps(text)}
    return connection.execute(unchanged.values(values | {"owed_queue": queue})).rowcount == 1


def owed_tickets(connection: Connection) -> list[tuple[str, str]]:
    """The queued tasks that may be on no queue, each with the one that it belongs on."""
    query = select(tasks.c.task_id, tasks.c.owed_queue).filter_by(status="queued")
    return [(id, queue) for id, queue in connection.execute(query.where(tasks.c.owed_queue.is_not(None)))]


def mark_ticketed(connection: Connection, task_id: str) -> None:
    where(connection, _UPDATE, {"owed_queue": None}, task_id=task_id)


def answer(connection: Connection, task_id: str) -> str | None:
    stored = connection.scalar(select(tasks.c.answer).filter_by(task_id=task_id))
    return None if stored is None else loads(str, stored)


def started_from(connection: Connection, session_id: str, limit: int) -> list[str]:
    """The newest of the tasks that this session's agent has started."""
    parents = select(tasks.c.task_id).filter_by(session_id=session_id)
    query = select(tasks.c.task_id).where(tasks.c.parent_id.in_(parents.correlate(None)))
    return list(connection.scalars(query.order_by(tasks.c.created_at.desc()).limit(limit)))


def queued_in(connection: Connection, session_id: str) -> str | None:
    """A session learns of a task only when that starts."""
    query = select(tasks.c.task_id).filter_by(session_id=session_id).where(tasks.c.status + "" == "queued")
    task_id: str | None = connection.scalar(query.order_by(tasks.c.created_at).limit(1))
    return task_id


def request(connection: Connection, task_id: str) -> tuple[TaskRequest, bool]:
    """What it was asked, and whether its prompt has been stored as a message."""
    row = where(connection, _REQUEST, task_id=task_id).one()
    return loads(TaskRequest, row.request), row.started


def claim(connection: Connection, task: Task, was: Status, request: TaskRequest) -> None:
    """Make it the running turn of its session, unless it was cancelled meanwhile. Needs the lease."""
    values: dict[str, Any] = {
        "status": task.status,
        "state": dumps(task),
        "request": dumps(request),
        "was": was,
    }
    values |= dict.fromkeys(("stop", "answer", "owed_queue"))
    if not where(connection, _CLAIM, values, task_id=task.task_id).rowcount:
        raise UsageError(f"Task {task.task_id} has just been changed by another process. Look at it again.")
    latest = {"task_id": task.task_id, "agent": task.agent}
    where(connection, _UPDATE_SESSION, latest, session_id=task.session_id)


def mark_started(connection: Connection, task: Task) -> None:
    where(connection, _UPDATE, {"started": True}, task_id=task.task_id)
    where(connection, _UPDATE_SESSION, {"title": storable(task.title)}, session_id=task.session_id, title="")


def save(connection: Connection, task: Task) -> None:
    """Needs the lease."""
    where(connection, _UPDATE, {"status": task.status, "state": dumps(task)}, task_id=task.task_id)


def note_answerer(connection: Connection, session_id: str, provider: str, model: str | None) -> None:
    where(connection, _UPDATE_SESSION, {"provider": provider, "model": model}, session_id=session_id)


def move(connection: Connection, task: Task, was: Status) -> bool:
    """Store a task that no process is running, if its status is still `was`."""
    before = [was, "running"] if was == "interrupted" else [was]
    unchanged = update(tasks).filter_by(task_id=task.task_id).where(tasks.c.status.in_(before))
    return connection.execute(unchanged.values(status=task.status, state=dumps(task))).rowcount == 1


def ask_to_stop(connection: Connection, task_id: str, status: Status) -> None:
    connection.execute(update(tasks).filter_by(task_id=task_id, status="running").values(stop=status))


def asked_to_stop(connection: Connection) -> dict[str, Status]:
    return {row.task_id: row.stop for row in where(connection, _STOPS, status="running")}


def get(connection: Connection, task_id: str, me: Holder) -> Task:
    """Raises `NotFound`."""
    rows = connection.execute(_BY_ID, {"id": storable(task_id)}).all()
    if not rows:
        return get(connection, resolve(connection, tasks.c.task_id, task_id), me)
    return _build(connection, rows, me)[0]


def page(
    connection: Connection,
    me: Holder,
    *,
    limit: int | None,
    offset: int = 0,
    session_id: str | None = None,
    parent_id: str | None = None,
    ids: Collection[str] | None = None,
    status: Status | None = None,
    top_level: bool = False,
) -> list[Task]:
    """The newest first. Turns of a chat are left out unless they are asked for by session, id or status."""
    query = _ROWS.order_by(tasks.c.created_at.desc()).limit(limit).offset(offset)
    if ids is not None:
        query = query.where(tasks.c.task_id.in_(ids))
    elif session_id is not None:
        query = query.where(tasks.c.session_id == session_id)
    elif status is None:
        query = query.where(tasks.c.mode != "chat")
    if status is not None:  # as stored, so "running" includes those whose process has died
        query = query.where(tasks.c.status == status)
    if parent_id is not None:
        query = query.where(tasks.c.parent_id == parent_id)
    if top_level:
        query = query.where(tasks.c.mode.in_(["chat", "task"]), tasks.c.parent_id.is_(None))
        query = query.where(~exists().where(batch_items.c.task_id == tasks.c.task_id))
    return _build(connection, connection.execute(query).all(), me)


def _build(connection: Connection, rows: Sequence[Row[*tuple[Any, ...]]], me: Holder) -> list[Task]:
    """A task that is stored as running but has no living holder reads as interrupted."""
    alive = leases.living(connection, me) if any(row.status == "running" for row in rows) else set()
    spent = usage.of_tasks(connection, [row.task_id for row in rows])
    built = []
    for row in rows:
        task = loads(Task, row.state)
        if row.task_id in spent:
            task = replace(task, steps=spent[row.task_id].steps, usage=spent[row.task_id].usage)
        if row.status == "running" and (row.latest != row.task_id or row.holder not in alive):
            # It may have ended in good order, and its process too, since the row was read.
            again = connection.execute(_BY_ID, {"id": row.task_id}).first()
            if again is not None and again != row:
                task = _build(connection, [again], me)[0]
            else:
                race = (replace(r, status="interrupted") if r.status == "running" else r for r in task.race)
                task = replace(task, status="interrupted", error=_DIED, sleeping_until=None, race=tuple(race))
        built.append(task)
    return built
