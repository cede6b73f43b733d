"""Writing and reading messages."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from sqlalchemy import Connection, bindparam, func, insert, select, update

from veil.core.encoding import dumps, parse
from veil.core.errors import LeaseLost
from veil.core.messages import Message
from veil.store import inbox
from veil.store.database import Write
from veil.store.search import folded, text_of
from veil.store.tables import messages, sessions

_INSERT = insert(messages)
_ADVANCE = (
    update(sessions)
    .where(sessions.c.session_id == bindparam("session"), sessions.c.holder == bindparam("lease"))
    .values(last_seq=sessions.c.last_seq + bindparam("count"), updated_at=bindparam("now"))
    .returning(sessions.c.last_seq)
)


def append(
    connection: Connection, session_id: str, holder: str, new: Sequence[Message], also: Sequence[Write] = ()
) -> list[Message]:
    """Number and store messages, then do `also`. Even with none, this checks the lease."""
    now = time.time()
    last = connection.scalar(
        _ADVANCE, {"session": session_id, "lease": holder, "count": len(new), "now": now}
    )
    if last is None:
        raise LeaseLost(f"Another process has taken session {session_id} over, so this one has stopped.")
    stored = [
        replace(message, seq=seq, created_at=now) for seq, message in enumerate(new, last - len(new) + 1)
    ]
    insert_all(connection, session_id, stored)
    for operation in also:
        operation(connection)
    return stored


def append_inbox(
    connection: Connection, session_id: str, holder: str, as_message: Callable[..., Message]
) -> list[Message]:
    """Move what waits in the session's inbox into its messages. `as_message` takes a text and its images."""
    taken = [as_message(text, *images) for text, images in inbox.take(connection, session_id)]
    return append(connection, session_id, holder, taken) if taken else []


def insert_all(connection: Connection, session_id: str, numbered: Sequence[Message]) -> None:
    rows = [
        {"session_id": session_id, "seq": m.seq, "task_id": m.task_id, "discarded": False}
        | {"body": dumps(m), "words": folded(text_of(m))}
        for m in numbered
    ]
    if rows:
        connection.execute(_INSERT, rows)


def read(
    connection: Connection,
    session_id: str,
    after: int = 0,
    limit: int | None = None,
    before: int | None = None,
    last: bool = False,
) -> list[Message]:
    """The oldest first. `limit` keeps the first ones or, with `last`, the last."""
    query = (
        select(messages.c.body, messages.c.task_id)
        .filter_by(session_id=session_id, discarded=False)
        .where(messages.c.seq > after)
        .order_by(messages.c.seq.desc() if last else messages.c.seq)
        .limit(limit)
    )
    rows = connection.execute(query if before is None else query.where(messages.c.seq < before)).all()
    # The task is not in the bodies that 0.1.0 wrote.
    return [parse(Message, json.loads(body) | {"task_id": task}) for body, task in rows[:: -1 if last else 1]]


def last_before(connection: Connection, session_id: str, task_id: str) -> int:
    """The number of the message that comes before a task's first, or will."""
    kept = select(func.max(messages.c.seq)).filter_by(session_id=session_id, discarded=False)
    first = connection.scalar(
        select(func.min(messages.c.seq)).filter_by(session_id=session_id, task_id=task_id)
    )
    return connection.scalar(kept if first is None else kept.where(messages.c.seq < first)) or 0
