"""The schema. A change here needs a migration, and a test compares the two.

Times are seconds since the epoch. JSON is kept as ASCII text, so that every database returns it unchanged.
"""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
)

metadata = MetaData()
_Serial = BigInteger().with_variant(Integer(), "sqlite")


def _session(**options: Any) -> Column[str]:
    return Column("session_id", Text, ForeignKey("sessions.session_id", ondelete="CASCADE"), **options)


def _task(name: str = "task_id", **options: Any) -> Column[str]:
    return Column(name, Text, ForeignKey("tasks.task_id", ondelete="CASCADE"), primary_key=True, **options)


sessions = Table(
    "sessions",
    metadata,
    Column("session_id", Text, primary_key=True),
    Column("title", Text, nullable=False),
    Column("agent", Text, nullable=False),
    Column("mode", Text, nullable=False),
    Column("cwd", Text, nullable=False),
    Column("provider", Text),
    Column("model", Text),
    Column("parent_id", Text, index=True),
    Column("origin", Text, index=True),
    Column("task_id", Text),
    Column("last_seq", Integer, nullable=False),
    Column("rewinds", Integer, nullable=False),
    Column("holder", Text),  # the lease
    Column("created_at", Double, nullable=False),
    Column("updated_at", Double, nullable=False, index=True),
    Column("choices", Text, nullable=False, server_default="{}"),
    Index("ix_sessions_cwd", "cwd", "updated_at"),
)

messages = Table(
    "messages",
    metadata,
    Column("id", _Serial, primary_key=True),
    _session(nullable=False),
    Column("seq", Integer, nullable=False),
    Column("discarded", Boolean, nullable=False),  # by a rewind
    Column("body", Text, nullable=False),
    Column("words", Text, nullable=False),  # its text as a search sees it
    Column("task_id", Text),  # no foreign key: a fork's messages keep the tasks of its origin
    Index("ix_messages_position", "session_id", "seq", unique=True),
)

bindings = Table(
    "bindings",
    metadata,
    _session(primary_key=True),
    Column("provider", Text, primary_key=True),
    Column("external_session_id", Text, nullable=False),
    Column("seen_seq", Integer, nullable=False),
    Column("state", Text, nullable=False),
    Column("clean", Boolean, nullable=False),
)

journal = Table(
    "journal",
    metadata,
    Column("id", _Serial, primary_key=True),
    _session(nullable=False),
    Column("provider", Text, nullable=False),
    Column("entries", Text, nullable=False),
    Index("ix_journal_binding", "session_id", "provider"),
)

inbox = Table(  # text for a session that another process may be running
    "inbox",
    metadata,
    Column("id", _Serial, primary_key=True),
    _session(nullable=False, index=True),
    Column("text", Text, nullable=False),
    sqlite_autoincrement=True,
)

tasks = Table(
    "tasks",
    metadata,
    Column("task_id", Text, primary_key=True),
    _session(nullable=False, index=True),
    Column("status", Text, nullable=False, index=True),
    Column("mode", Text, nullable=False),
    Column("parent_id", Text, index=True),
    Column("started", Boolean, nullable=False),  # its prompt is among the messages
    Column("stop", Text),  # the status that another process wants it to end with
    Column("answer", Text),  # to what it waited for, until it runs again
    Column("state", Text, nullable=False),
    Column("request", Text, nullable=False),
    Column("created_at", Double, nullable=False, index=True),
    Column("owed_queue", Text),  # where it is to get a ticket, until it has one
)

waits = Table("waits", metadata, _task(), _task("awaited_id", index=True))

batches = Table(
    "batches",
    metadata,
    Column("batch_id", Text, primary_key=True),
    Column("key", Text, unique=True),  # by which the same command finds it again
    Column("title", Text, nullable=False),
    Column("concurrency", Integer, nullable=False),
    Column("run", Integer, nullable=False),  # how often it has been started, or paused at a limit
    Column("output", Text),  # JSON
    Column("pause_reason", Text),
    Column("resets_at", Double),
    Column("created_at", Double, nullable=False),
)

batch_items = Table(
    "batch_items",
    metadata,
    _task(),
    Column("batch_id", Text, nullable=False),
    Column("position", Integer, nullable=False),
    Column("input", Text, nullable=False),
    Column("listed_in", Integer, nullable=False),  # the last run that had it
    Column("queued_in", Integer, nullable=False),  # the last run that queued it
    Index("ix_batch_items_position", "batch_id", "position"),
)

workers = Table(  # the holders that serve a queue, or all of them
    "workers", metadata, Column("id", Text, primary_key=True), Column("queue", Text)
)

usage = Table(  # it outlives its session: deleting one gives no money back
    "usage",
    metadata,
    Column("task_id", Text, primary_key=True),
    Column("day", Text, primary_key=True, index=True),
    Column("provider", Text, primary_key=True),
    Column("model", Text, primary_key=True),
    Column("metered", Boolean, primary_key=True),
    Column("session_id", Text, nullable=False, index=True),
    Column("agent", Text, nullable=False),
    Column("steps", Integer, nullable=False),
    Column("input_tokens", BigInteger, nullable=False),
    Column("output_tokens", BigInteger, nullable=False),
    Column("cached_tokens", BigInteger, nullable=False),
    Column("cost_usd", Double),
    Column("cache_write_tokens", BigInteger, nullable=False, server_default="0"),
    Column("estimates", Integer, nullable=False, server_default="0"),  # the steps whose cost is one
)

allowances = Table(  # what has been drawn on each
    "allowances",
    metadata,
    Column("id", Text, primary_key=True),
    Column("steps", Integer, nullable=False),
    Column("tokens", BigInteger, nullable=False),
    Column("cost_usd", Double, nullable=False),
    Column("estimates", Integer, nullable=False, server_default="0"),
)

cooldowns = Table(
    "cooldowns",
    metadata,
    Column("key", Text, primary_key=True),
    Column("provider", Text, nullable=False),
    Column("model", Text),
    Column("kind", Text, nullable=False),
    Column("message", Text, nullable=False),
    Column("until", Double, nullable=False),
)

quotas = Table(
    "quotas",
    metadata,
    Column("account", Text, primary_key=True),
    Column("period", Text, primary_key=True),
    Column("provider", Text, nullable=False),
    Column("used_percent", Double, nullable=False),
    Column("resets_at", Double),
    Column("reported_at", Double, nullable=False),
)

extra_usage = Table(  # the models whose requests are paid, since their plan is used up
    "extra_usage",
    metadata,
    Column("key", Text, primary_key=True),
    Column("provider", Text, nullable=False),
    Column("until", Double, nullable=False),
)

windows = Table(  # the context windows that providers have shown
    "windows",
    metadata,
    Column("key", Text, primary_key=True),
    Column("tokens", BigInteger, nullable=False),
    Column("expected", BigInteger),
    Column("refused_at", Double),
)

holders = Table(  # the processes that may hold leases
    "holders",
    metadata,
    Column("id", Text, primary_key=True),
    Column("machine", Text, nullable=False),
    Column("folder", Text, nullable=False),
    Column("beat_at", Double, nullable=False),
)
