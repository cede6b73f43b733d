"""The little that every query module needs."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from sqlalchemy import Column, Connection, CursorResult, Delete, Select, Table, Update, bindparam, select
from sqlalchemy.dialects import sqlite

from veil.core.errors import NotFound

Statement = Select[*tuple[Any, ...]] | Update | Delete

_WITH_IDS = {"session": "sessions", "task": "tasks", "batch": "batches"}
"""The tables whose ids users type. They all look alike."""


def where(
    connection: Connection, statement: Statement, values: Mapping[str, object] = {}, /, **equal: object
) -> CursorResult[*tuple[Any, ...]]:
    """Run a statement on the rows whose columns have the values in `equal`. An update sets `values`.

    This is for what every turn does: building a statement takes several times as long as running it, so
    each is built once. `statement` must therefore be a constant, and nothing in `equal` can be None.
    """
    bound = {f"is_{name}": value for name, value in equal.items()}
    return connection.execute(_filtered(statement, *equal), {**values, **bound})


@cache
def _filtered(statement: Statement, *names: str) -> Statement:
    return statement.filter_by(**{name: bindparam(f"is_{name}") for name in names})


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
    found, noun = _starting(connection, column, start), column.name.removesuffix("_id")
    if not found:
        hint = f"`veil {column.table.name} list` shows them."
        for other, table in _WITH_IDS.items():
            if _starting(connection, column.table.metadata.tables[table].c[f"{other}_id"], start):
                hint = f"That is the id of a {other}: see `veil {table} show {start}`."
        raise NotFound(f"There is no {noun} {typed!r}. {hint}")
    if len(found) > 1 and found[0] != start:
        raise NotFound(f"More than one {noun} starts with {typed!r}. Give more of the id.")
    return found[0]


def _starting(connection: Connection, column: Column[str], start: str) -> list[str]:
    near = column.between(start, start + "z" * 32) if len(start) >= 4 else column == start
    nearest = connection.scalars(select(column).where(near).order_by(column).limit(2))
    return [id for id in nearest if id.startswith(start)]
