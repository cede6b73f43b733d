"""Batches, and the place of each task in its batch."""

import json
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from sqlalchemy import Connection, Row, bindparam, delete, func, insert, select, update

from veil.core.batches import Batch, BatchOrder
from veil.core.encoding import dumps, loads
from veil.core.sessions import SessionInfo, new_id
from veil.core.tasks import Status, Task, TaskRequest
from veil.store import leases, tasks, usage
from veil.store.leases import Holder
from veil.store.sessions import as_row
from veil.store.sql import resolve, storable, upsert
from veil.store.tables import batch_items as items
from veil.store.tables import batches, sessions
from veil.store.tables import tasks as task_rows

_ITEMS = items.join(task_rows)
_UNFINISHED = "queued", "running", "interrupted"
_LISTED = (
    select(items.c.position, items.c.task_id, items.c.input, task_rows.c.status)
    .select_from(_ITEMS)
    .where(items.c.batch_id == bindparam("batch"), items.c.position >= bindparam("start"))
    .order_by(items.c.position)
    .limit(bindparam("limit"))
)
_RESETS_AT = select(batches.c.resets_at).where(batches.c.batch_id == bindparam("batch"))


@dataclass(frozen=True, slots=True)
class BatchEntry:
    """An item as one run of the batch lists it."""

    position: int
    input: Any
    session: SessionInfo
    task: Task
    request: TaskRequest


def begin_run(connection: Connection, key: str | None, order: BatchOrder) -> tuple[str, int]:
    """The id of the batch with this key, made if need be, and the number of this run of it."""
    now = {"title": storable(order.title), "concurrency": order.concurrency, "output": dumps(order.output)}
    new = upsert(connection)(batches).values(batch_id=new_id(), key=key, run=1, created_at=time.time(), **now)
    again = new.on_conflict_do_update(index_elements=["key"], set_=now | {"run": batches.c.run + 1})
    row = connection.execute(again.returning(batches.c.batch_id, batches.c.run)).one()
    return row.batch_id, row.run


def pause(connection: Connection, batch_id: str, reason: str) -> None:
    connection.execute(
        update(batches).filter_by(batch_id=batch_id, pause_reason=None).values(pause_reason=reason)
    )


def pause_at_limit(connection: Connection, batch_id: str, reason: str, resets_at: float) -> None:
    """From now on its tickets are thrown away, so its items count as queued by a new run."""
    changes = {"pause_reason": storable(reason), "resets_at": resets_at, "run": batches.c.run + 1}
    first = update(batches).filter_by(batch_id=batch_id, resets_at=None).values(changes)
    if run := connection.scalar(first.returning(batches.c.run)):
        connection.execute(update(items).filter_by(batch_id=batch_id).values(queued_in=run))


def at_limit(connection: Connection, batch_id: str) -> bool:
    return connection.scalar(_RESETS_AT, {"batch": batch_id}) is not None


def unpause(connection: Connection, batch_id: str) -> None:
    connection.execute(update(batches).filter_by(batch_id=batch_id).values(pause_reason=None, resets_at=None))


def output(connection: Connection, batch_id: str) -> str | None:
    stored = connection.scalar(select(batches.c.output).filter_by(batch_id=batch_id))
    path: str | None = stored and json.loads(stored)
    return path


def release_key(connection: Connection, key: str) -> str | None:
    """The batch that had it."""
    release = update(batches).filter_by(key=key).values(key=None).returning(batches.c.batch_id)
    batch_id: str | None = connection.scalar(release)
    return batch_id


def enter(
    connection: Connection, batch_id: str, run: int, entries: Sequence[BatchEntry], me: Holder, retry: bool
) -> None:
    """Store new items, and queue again those that are not finished, under this run's request."""
    known = {
        t.task_id: t for t in tasks.page(connection, me, limit=None, ids=[e.task.task_id for e in entries])
    }
    if new := [entry for entry in entries if entry.task.task_id not in known]:
        now = dict.fromkeys(("created_at", "updated_at"), time.time())
        infos = [replace(entry.session, title=entry.task.title) for entry in new]
        connection.execute(insert(sessions), [as_row(info) | now for info in infos])
        connection.execute(insert(task_rows), [tasks.as_row(entry.task, entry.request) for entry in new])
    listing = upsert(connection)(items)
    changes = {name: listing.excluded[name] for name in ("position", "input", "listed_in")}
    same = {"batch_id": batch_id, "listed_in": run, "queued_in": run}
    connection.execute(
        listing.on_conflict_do_update(index_elements=["task_id"], set_=changes),
        [
            same | {"task_id": e.task.task_id, "position": e.position, "input": dumps(e.input)}
            for e in entries
        ],
    )
    due = [(e, task) for e in entries if (task := known.get(e.task.task_id)) and _goes_on(task, retry)]
    if due:
        reorder = update(task_rows).where(task_rows.c.task_id == bindparam("id"))
        connection.execute(reorder, [{"id": task.task_id, "request": dumps(e.request)} for e, task in due])
    for _, task in due:
        if task.status != "queued" and tasks.move(connection, replace(task, status="queued"), task.status):
            connection.execute(update(items).filter_by(task_id=task.task_id).values(queued_in=run))


def _goes_on(task: Task, retry: bool) -> bool:
    if task.status == "limit" and task.error is not None and task.error.kind == "budget":
        return True
    again: tuple[Status, ...] = ("failed", "limit", "cancelled") if retry else ()
    return task.status in ("queued", "interrupted", *again)


def unlist(connection: Connection, batch_id: str, run: int) -> list[str]:
    """Take out the items that this run has not listed. Returns those of them that are not finished."""
    stale = items.c.batch_id == batch_id, items.c.listed_in != run
    query = select(items.c.task_id).select_from(_ITEMS).where(*stale, task_rows.c.status.in_(_UNFINISHED))
    unfinished = list(connection.scalars(query))
    connection.execute(delete(items).where(*stale))
    return unfinished


def unfinished(connection: Connection, batch_id: str, start: int, limit: int) -> list[tuple[int, str, int]]:
    """From position `start`: each one's position, its task, and the run that queued it."""
    query = (
        select(items.c.position, items.c.task_id, items.c.queued_in)
        .select_from(_ITEMS)
        .where(items.c.batch_id == batch_id, items.c.position >= start)
        .where((task_rows.c.status + "").in_(_UNFINISHED))  # or SQLite would scan by status, and then sort
        .order_by(items.c.position)
        .limit(limit)
    )
    return [(row.position, row.task_id, row.queued_in) for row in connection.execute(query)]


def listed(
    connection: Connection, batch_id: str, start: int, limit: int, me: Holder, *, finished: bool
) -> list[tuple[int, Any, Task]] | None:
    """From position `start`, and with `finished` only up to the first that is not. None after the last."""
    rows = connection.execute(_LISTED, {"batch": batch_id, "start": start, "limit": limit}).all()
    if not rows:
        return None
    if finished:
        rows = list(takewhile(lambda row: row.status not in _UNFINISHED, rows))
    return _with_tasks(connection, rows, me)


def with_status(
    connection: Connection, batch_id: str, status: Status, offset: int, limit: int, me: Holder
) -> list[tuple[int, Any, Task]]:
    """As `listed`. A task whose process has died is stored as running, and reads as interrupted."""
    stored = ("running", "interrupted") if status in ("running", "interrupted") else (status,)
    query = _LISTED.where((task_rows.c.status + "").in_(stored)).offset(offset)
    rows = connection.execute(query, {"batch": batch_id, "start": 0, "limit": limit}).all()
    return [item for item in _with_tasks(connection, rows, me) if item[2].status == status]


def _with_tasks(
    connection: Connection, rows: Sequence[Row[*tuple[Any, ...]]], me: Holder
) -> list[tuple[int, Any, Task]]:
    found = tasks.page(connection, me, limit=None, ids=[row.task_id for row in rows]) if rows else []
    by_id = {task.task_id: task for task in found}
    return [(row.position, json.loads(row.input), by_id[row.task_id]) for row in rows if row.task_id in by_id]


def get(connection: Connection, batch_id: str, me: Holder) -> Batch:
    """Raises `NotFound`."""
    batch_id = resolve(connection, batches.c.batch_id, batch_id)
    row = connection.execute(select(batches).filter_by(batch_id=batch_id)).one()
    return _build(connection, row, leases.living(connection, me))


def page(connection: Connection, me: Holder, limit: int | None, offset: int) -> list[Batch]:
    """The newest first."""
    rows = connection.execute(
        select(batches).order_by(batches.c.created_at.desc()).limit(limit).offset(offset)
    )
    alive = leases.living(connection, me)
    return [_build(connection, row, alive) for row in rows.all()]


def _build(connection: Connection, row: Row[*tuple[Any, ...]], alive: Collection[str]) -> Batch:
    own = items.c.batch_id == row.batch_id
    tally = (
        select(task_rows.c.status, func.count()).select_from(_ITEMS).where(own).group_by(task_rows.c.status)
    )
    counts: dict[Status, int] = {row[0]: row[1] for row in connection.execute(tally)}
    at_work = select(sessions.c.holder, sessions.c.provider, task_rows.c.state).select_from(
        _ITEMS.join(sessions)
    )
    claimed = connection.execute(at_work.where(own, task_rows.c.status == "running")).all()
    if orphans := min(sum(item.holder not in alive for item in claimed), counts.get("running", 0)):
        counts["running"] -= orphans
        counts["interrupted"] = counts.get("interrupted", 0) + orphans
    drawn = usage.drawn(connection, [row.batch_id])[row.batch_id]
    unfinished = any(count for status, count in counts.items() if status in _UNFINISHED)
    abandoned = orphans > 0 and not counts["running"]
    paused = unfinished and (row.pause_reason is not None or abandoned)
    wakings = [loads(Task, item.state).sleeping_until or 0 for item in claimed if item.holder in alive]
    return Batch(
        batch_id=row.batch_id,
        title=row.title,
        concurrency=row.concurrency,
        total=sum(counts.values()),
        done=sum(count for status, count in counts.items() if status not in _UNFINISHED),
        counts={status: count for status, count in counts.items() if count},
        steps=drawn.steps,
        tokens=drawn.tokens,
        cost_usd=drawn.cost_usd or None,
        estimated=drawn.estimated,
        providers=tuple(sorted({i.provider for i in claimed if i.provider and i.holder in alive})),
        created_at=row.created_at,
        paused=paused,
        pause_reason=row.pause_reason if paused else None,
        resets_at=row.resets_at if paused else None,
        sleeping_until=min(wakings, default=0) or None,
    )
