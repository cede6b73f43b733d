"""Messages know their task, sessions keep their choices, and queued tasks get their tickets."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import sqlalchemy as sa
from alembic import op

from veil.store.search import folded

revision = "0002"
down_revision = "0001"

_SESSIONS = sa.text("SELECT DISTINCT session_id FROM tasks WHERE started")
_TASKS = sa.text(
    "SELECT task_id, state, request FROM tasks WHERE session_id = :session AND started ORDER BY created_at"
)
# A turn begins with a user message, and only such a message or a note can stand between two turns.
_CANDIDATES = sa.text(
    "SELECT body FROM messages WHERE session_id = :session AND (body LIKE :user OR body LIKE :note)"
    " ORDER BY seq"
).bindparams(user='{"role":"user"%', note='{"role":"note"%')
_ASSIGN = sa.text(
    "UPDATE messages SET task_id = :task WHERE session_id = :session AND seq >= :start AND seq < :end"
)
# A second ticket does no harm. Batches and parents see to their own tasks.
_OWE_TICKETS = (
    "UPDATE tasks SET owed_queue = 'tasks' WHERE status = 'queued' AND parent_id IS NULL"
    " AND task_id NOT IN (SELECT task_id FROM batch_items)"
)
_WORDS = sa.text("SELECT id, words FROM messages WHERE id > :last ORDER BY id LIMIT 500")
_FOLD = sa.text("UPDATE messages SET words = :words WHERE id = :id")
# The triggers of 0001 keep it current.
_SQLITE_SEARCH = [
    "DROP TABLE message_search",
    "CREATE VIRTUAL TABLE message_search USING fts5(words, content='messages', content_rowid='id',"
    " columnsize=0, detail=none, tokenize='trigram case_sensitive 1')",
    # A search from the newest decodes a page for each trigram in each segment, so small ones are quicker.
    "INSERT INTO message_search (message_search, rank) VALUES ('pgsz', 1000)",
    "INSERT INTO message_search (message_search) VALUES ('rebuild')",
]
_BEYOND = 2**31 - 1


@dataclass(frozen=True)
class _OldTask:
    id: str
    prompt: str
    created_at: float
    ended_at: float
    completed: bool


def upgrade() -> None:
    op.add_column("sessions", sa.Column("choices", sa.Text, nullable=False, server_default="{}"))
    op.add_column("messages", sa.Column("task_id", sa.Text))
    op.add_column("tasks", sa.Column("owed_queue", sa.Text))
    op.add_column("usage", sa.Column("cache_write_tokens", sa.BigInteger, nullable=False, server_default="0"))
    op.add_column("usage", sa.Column("estimates", sa.Integer, nullable=False, server_default="0"))
    op.add_column("allowances", sa.Column("estimates", sa.Integer, nullable=False, server_default="0"))
    op.add_column("batches", sa.Column("output", sa.Text))
    op.add_column("batches", sa.Column("pause_reason", sa.Text))
    op.add_column("batches", sa.Column("resets_at", sa.Double))
    op.create_table(
        "quotas",
        sa.Column("account", sa.Text, primary_key=True),
        sa.Column("period", sa.Text, primary_key=True),
        sa.Column("provider", sa.Text, nullable=False),
        sa.Column("used_percent", sa.Double, nullable=False),
        sa.Column("resets_at", sa.Double),
        sa.Column("reported_at", sa.Double, nullable=False),
    )
    op.create_table(
        "extra_usage",
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("provider", sa.Text, nullable=False),
        sa.Column("until", sa.Double, nullable=False),
    )
    op.create_table(
        "windows",
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("tokens", sa.BigInteger, nullable=False),
        sa.Column("expected", sa.BigInteger),
        sa.Column("refused_at", sa.Double),
    )
    op.execute(_OWE_TICKETS)
    _index_parts_of_words(op.get_bind())
    connection = op.get_bind()
    for session_id in connection.scalars(_SESSIONS).all():
        key = {"session": session_id}
        tasks = [_old_task(*row) for row in connection.execute(_TASKS, key)]
        changes = list(_changes_of_task(tasks, connection.scalars(_CANDIDATES, key).all()))
        ends = [*(seq for seq, _ in changes[1:]), _BEYOND]
        for (start, task), end in zip(changes, ends, strict=False):
            connection.execute(_ASSIGN, key | {"task": task, "start": start, "end": end})


def _index_parts_of_words(connection: sa.Connection) -> None:
    sqlite = connection.dialect.name == "sqlite"
    if not sqlite:
        op.execute("DROP INDEX message_search")
        op.execute("DROP FUNCTION message_words")
    last = 0
    while rows := connection.execute(_WORDS, {"last": last}).all():
        connection.execute(_FOLD, [{"id": id, "words": folded(words)} for id, words in rows])
        last = rows[-1].id
    if sqlite:
        for statement in _SQLITE_SEARCH:
            op.execute(statement)
        return
    # Where the extension cannot be had, a search finds the same by reading every message.
    with suppress(sa.exc.DBAPIError), connection.begin_nested():
        op.execute("CREATE EXTENSION IF NOT EXISTS pg_trgm")
        op.execute("CREATE INDEX message_search ON messages USING gin (words gin_trgm_ops)")


def _old_task(id: str, state: str, request: str) -> _OldTask:
    task = json.loads(state)
    ended_at = float("inf") if task["status"] == "running" else task["updated_at"]  # it was killed
    prompt = json.loads(request)["prompt"]
    return _OldTask(id, prompt, task["created_at"], ended_at, task["status"] == "completed")


def _changes_of_task(tasks: list[_OldTask], bodies: Sequence[str]) -> Iterator[tuple[int, str | None]]:
    """The positions from which messages belong to another task, or to none.

    Only a session's latest task could be resumed, so each has one unbroken run of messages. That starts
    with its prompt, or with what hooks added in the same commit.
    """
    current: _OldTask | None = None
    commit, commit_start = None, 0
    for message in map(json.loads, bodies):
        moment = message["created_at"]
        if moment != commit:
            commit, commit_start = moment, message["seq"]
        if message["role"] == "note" or message["automatic"]:
            if current and moment > current.ended_at:
                current = None
                yield message["seq"], None
        elif not (current and current.completed and moment <= current.ended_at):
            text = "\n\n".join(part["text"] for part in message["parts"] if part["type"] == "text")
            if begun := next((t for t in tasks if t.prompt == text and t.created_at <= moment), None):
                tasks.remove(current := begun)
                yield commit_start, begun.id
