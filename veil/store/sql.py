"""The little that every query module needs."""

from collections.abc import Callable

from sqlalchemy import Column, Connection, Table, select
from sqlalchemy.dialects import sqlite

from veil.core.errors import NotFound


def upsert(connection: Connection) -> Callable[[Table], sqlite.Insert]:
    """The dialect's `insert`. Both spell `on_conflict_do_update` alike."""
    if connection.dialect.name == "sqlite":
        return sqlite.insert
    from sqlalchemy.dialects import postgresql

    return postgresql.insert  # type: ignore[return-value]


def storable(text: str) -> str:
    """Text for a plain column: PostgreSQL takes no NUL, and no driver a lone surrogate."""
    return text.replace("\0", " ").encode(errors="replace").decode()


def resolve(connection: Connection, column: Column[str], typed: str) -> str:
    """The id that the user means, who may have typed only its start. Raises `NotFound`."""
    start = storable(typed).strip().lower()
    near = column.between(start, start + "z" * 32) if len(start) >= 4 else column == start
    nearest = connection.scalars(select(column).where(near).order_by(column).limit(2))
    found = [id for id in nearest if id.startswith(start)]
    noun = column.table.name.removesuffix("s")
    if not found:
        raise NotFound(f"There is no {noun} {typed!r}. `veil {noun}s list` shows them.")
    if len(found) > 1 and found[0] != start:
        raise NotFound(f"More than one {noun} starts with {typed!r}. Give more of the id.")
    return found[0]
