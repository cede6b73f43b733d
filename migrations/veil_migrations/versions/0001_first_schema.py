"""The first schema."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_SQLITE_SEARCH = [
    "CREATE VIRTUAL TABLE message_search USING fts5"
    "(words, content='messages', content_rowid='id', columnsize=0)",
    "CREATE TRIGGER message_indexed AFTER INSERT ON messages BEGIN"
    " INSERT INTO message_search (rowid, words) VALUES (new.id, new.words); END",
    "CREATE TRIGGER message_unindexed AFTER DELETE ON messages BEGIN"
    " INSERT INTO message_search (message_search, rowid, words) VALUES ('delete', old.id, old.words); END",
]
_POSTGRESQL_SEARCH = [
    # PostgreSQL's parser would keep a path or a dotted name as one word, where SQLite's splits it.
    "CREATE FUNCTION message_words(text) RETURNS text LANGUAGE sql IMMUTABLE"
    " RETURN regexp_replace($1, '[[\\:punct\\:]]+', ' ', 'g')",
    "CREATE INDEX message_search ON messages USING gin (to_tsvector('simple', message_words(words)))",
]


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _optional(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind) for name in names]


def _serial() -> sa.Column[int]:
    return sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True)


def _session() -> sa.Column[str]:
    owner = sa.ForeignKey("sessions.session_id", ondelete="CASCADE")
    return sa.Column("session_id", sa.Text, owner, nullable=False)


def _task(name: str = "task_id") -> sa.Column[str]:
    return sa.Column(name, sa.Text, sa.ForeignKey("tasks.task_id", ondelete="CASCADE"), primary_key=True)


def _index(table: str, *columns: str) -> None:
    for column in columns:
        op.create_index(f"ix_{table}_{column}", table, [column])


def upgrade() -> None:
    _conversations()
    _work()
    _queues()
    for statement in _SQLITE_SEARCH if op.get_bind().dialect.name == "sqlite" else _POSTGRESQL_SEARCH:
        op.execute(statement)


def _conversations() -> None:
    op.create_table(
        "sessions",
        *_required(sa.Text, "session_id", "title", "agent", "mode", "cwd"),
        *_optional(sa.Text, "provider", "model", "parent_id", "origin", "task_id", "holder"),
        *_required(sa.Integer, "last_seq", "rewinds"),
        *_required(sa.Double, "created_at", "updated_at"),
        sa.PrimaryKeyConstraint("session_id"),
    )
    _index("sessions", "parent_id", "origin", "updated_at")
    op.create_index("ix_sessions_cwd", "sessions", ["cwd", "updated_at"])
    op.create_table(
        "messages",
        _serial(),
        _session(),
        *_required(sa.Integer, "seq"),
        *_required(sa.Boolean, "discarded"),
        *_required(sa.Text, "body", "words"),
    )
    op.create_index("ix_messages_position", "messages", ["session_id", "seq"], unique=True)
    op.create_table(
        "bindings",
        _session(),
        *_required(sa.Text, "provider", "external_session_id", "state"),
        *_required(sa.Integer, "seen_seq"),
        *_required(sa.Boolean, "clean"),
        sa.PrimaryKeyConstraint("session_id", "provider"),
    )
    op.create_table("journal", _serial(), _session(), *_required(sa.Text, "provider", "entries"))
    op.create_index("ix_journal_binding", "journal", ["session_id", "provider"])
    op.create_table("inbox", _serial(), _session(), *_required(sa.Text, "text"), sqlite_autoincrement=True)
    _index("inbox", "session_id")


def _work() -> None:
    op.create_table(
        "tasks",
        *_required(sa.Text, "task_id", "status", "mode"),
        _session(),
        *_optional(sa.Text, "parent_id", "stop", "answer"),
        *_required(sa.Boolean, "started"),
        *_required(sa.Double, "created_at"),
        *_required(sa.Text, "state", "request"),
        sa.PrimaryKeyConstraint("task_id"),
    )
    _index("tasks", "session_id", "status", "parent_id", "created_at")
    op.create_table(
        "usage",
        *_required(sa.Text, "task_id", "day", "provider", "model", "session_id", "agent"),
        *_required(sa.Boolean, "metered"),
        *_required(sa.Integer, "steps"),
        *_required(sa.BigInteger, "input_tokens", "output_tokens", "cached_tokens"),
        *_optional(sa.Double, "cost_usd"),
        sa.PrimaryKeyConstraint("task_id", "day", "provider", "model", "metered"),
    )
    _index("usage", "day", "session_id")
    op.create_table(
        "allowances",
        *_required(sa.Text, "id"),
        *_required(sa.Integer, "steps"),
        *_required(sa.BigInteger, "tokens"),
        *_required(sa.Double, "cost_usd"),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "cooldowns",
        *_required(sa.Text, "key", "provider", "kind", "message"),
        *_optional(sa.Text, "model"),
        *_required(sa.Double, "until"),
        sa.PrimaryKeyConstraint("key"),
    )
    op.create_table(
        "holders",
        *_required(sa.Text, "id", "machine", "folder"),
        *_required(sa.Double, "beat_at"),
        sa.PrimaryKeyConstraint("id"),
    )


def _queues() -> None:
    op.create_table("waits", _task(), _task("awaited_id"))
    _index("waits", "awaited_id")
    op.create_table(
        "batches",
        *_required(sa.Text, "batch_id", "title"),
        sa.Column("key", sa.Text, unique=True),
        *_required(sa.Integer, "concurrency", "run"),
        *_required(sa.Double, "created_at"),
        sa.PrimaryKeyConstraint("batch_id"),
    )
    op.create_table(
        "batch_items",
        _task(),
        *_required(sa.Text, "batch_id", "input"),
        *_required(sa.Integer, "position", "listed_in", "queued_in"),
    )
    op.create_index("ix_batch_items_position", "batch_items", ["batch_id", "position"])
    op.create_table("workers", sa.Column("id", sa.Text, primary_key=True), *_optional(sa.Text, "queue"))
