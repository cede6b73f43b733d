"""The context windows that providers have shown, for all sessions and processes."""

from dataclasses import asdict, dataclass

from sqlalchemy import Connection, select

from veil.store.sql import upsert, where
from veil.store.tables import windows

_SELECT = select(windows)


@dataclass(frozen=True, slots=True)
class LearnedWindow:
    key: str
    tokens: int
    expected: int | None
    """What the settings or the engine said then. Once that changes, so has the server."""
    refused_at: float | None
    """None if the engine reported it, and no refusal."""


def get(connection: Connection, key: str) -> LearnedWindow | None:
    row = where(connection, _SELECT, key=key).first()
    return None if row is None else LearnedWindow(**row._mapping)


def save(connection: Connection, window: LearnedWindow) -> None:
    new = upsert(connection)(windows).values(row := asdict(window))
    connection.execute(new.on_conflict_do_update(index_elements=["key"], set_=row))
