"""Writing, reading and searching messages."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from sqlalchemy import (
    Connection,
    Select,
    bindparam,
    column,
    func,
    insert,
    literal_column,
    select,
    table,
    update,
)

from veil.core.encoding import dumps, parse
from veil.core.errors import LeaseLost
from veil.core.messages import Image, Message, Reasoning, ToolCall
from veil.core.sessions import Match
from veil.store import inbox
from veil.store.database import Write
from veil.store.sql import storable
from veil.store.tables import messages, sessions

SEARCHED = 100_000
"""The characters of a message that a search covers."""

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
    connection: Connection, session_id: str, holder: str, as_message: Callable[[str], Message]
) -> list[Message]:
    """Move what waits in the session's inbox into its messages."""
    return append(connection, session_id, holder, list(map(as_message, inbox.take(connection, session_id))))


def insert_all(connection: Connection, session_id: str, numbered: Sequence[Message]) -> None:
    rows = [
        {"session_id": session_id, "seq": m.seq, "task_id": m.task_id, "discarded": False}
        | {"body": dumps(m), "words": _words(m)}
        for m in numbered
    ]
    if rows:
        connection.execute(_INSERT, rows)


def _words(message: Message) -> str:
    texts = (
        " ".join(map(str, part.arguments.values())) if isinstance(part, ToolCall) else part.text
        for part in message.parts
        if not isinstance(part, Image | Reasoning)
    )
    return storable("\n".join(texts)[:SEARCHED])


def read(connection: Connection, session_id: str, after: int = 0, limit: int | None = None) -> list[Message]:
    query = (
        select(messages.c.body, messages.c.task_id)
        .filter_by(session_id=session_id, discarded=False)
        .where(messages.c.seq > after)
        .order_by(messages.c.seq)
        .limit(limit)
    )
    # The task is not in the bodies that 0.1.0 wrote.
    return [parse(Message, json.loads(body) | {"task_id": task}) for body, task in connection.execute(query)]


def last_before(connection: Connection, session_id: str, task_id: str) -> int:
    """The number of the message that comes before a task's first, or will."""
    kept = select(func.max(messages.c.seq)).filter_by(session_id=session_id, discarded=False)
    first = connection.scalar(
        select(func.min(messages.c.seq)).filter_by(session_id=session_id, task_id=task_id)
    )
    return connection.scalar(kept if first is None else kept.where(messages.c.seq < first)) or 0


def search(connection: Connection, text: str, limit: int) -> list[Match]:
    """Sessions with a message that has all these words, newest first. No character is an operator."""
    words = storable(text).split()
    if not words:
        return []
    newest: dict[str, int] = {}
    with connection.execute(_matching(connection, words), execution_options={"yield_per": 200}) as rows:
        for id, session_id in rows:
            newest.setdefault(session_id, id)
            if len(newest) >= limit:
                break
    columns = sessions.c.session_id, sessions.c.title, messages.c.seq, messages.c.words, sessions.c.updated_at
    found = select(*columns).join_from(messages, sessions).where(messages.c.id.in_(newest.values()))
    return [
        Match(row.session_id, row.title, row.seq, _excerpt(row.words, words[0]), row.updated_at)
        for row in connection.execute(found.order_by(messages.c.id.desc()))
    ]


def _matching(connection: Connection, words: Sequence[str]) -> Select[int, str]:
    query = select(messages.c.id, messages.c.session_id).filter_by(discarded=False)
    if connection.dialect.name == "sqlite":
        index = table("message_search", column("rowid"), column("words"))
        phrases = " ".join('"{}"'.format(word.replace('"', '""')) for word in words)
        joined = query.join_from(index, messages, messages.c.id == index.c.rowid)
        return joined.where(index.c.words.match(phrases)).order_by(index.c.rowid.desc())
    wanted = func.message_words(" ".join(words))
    indexed = func.to_tsvector(literal_column("'simple'"), func.message_words(messages.c.words))
    condition = indexed.bool_op("@@")(func.plainto_tsquery(literal_column("'simple'"), wanted))
    return query.where(condition).order_by(messages.c.id.desc())


def _excerpt(text: str, word: str) -> str:
    start = max(0, text.lower().find(word.lower()) - 40)
    return "…" * (start > 0) + " ".join(text[start : start + 160].split())
