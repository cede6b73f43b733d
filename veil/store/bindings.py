"""Which session of its own each CLI has for a Veil session, and how much of it that has seen."""

import json

from sqlalchemy import Connection, delete, insert, select, update

from veil.core.encoding import dumps
from veil.core.engine import Binding
from veil.core.events import Bound
from veil.core.messages import JsonObject
from veil.store.sql import where
from veil.store.tables import bindings, journal, sessions

_SELECT, _UPDATE, _WRITE_JOURNAL = select(bindings), update(bindings), insert(journal)
_LAST_SEQ = select(sessions.c.last_seq)


def get(connection: Connection, session_id: str, provider: str) -> Binding | None:
    row = where(connection, _SELECT, session_id=session_id, provider=provider).first()
    if row is None:
        return None
    return Binding(row.external_session_id, row.seen_seq, json.loads(row.state), row.clean)


def mark(connection: Connection, session_id: str, provider: str, clean: bool) -> None:
    where(connection, _UPDATE, {"clean": clean}, session_id=session_id, provider=provider)


def checkpoint(connection: Connection, session_id: str, provider: str, bound: Bound) -> None:
    """Bind at the last stored message.

    The binding counts as unclean until the run is over, since a crash could come at any moment before.
    """
    seen_seq: int = where(connection, _LAST_SEQ, session_id=session_id).scalar_one()
    key = {"session_id": session_id, "provider": provider}
    values = {"seen_seq": seen_seq, "state": dumps(bound.state), "clean": False}
    if not where(connection, _UPDATE, values, **key, external_session_id=bound.external_id).rowcount:
        drop(connection, session_id, provider)
        connection.execute(insert(bindings), key | values | {"external_session_id": bound.external_id})
    if bound.entries:
        connection.execute(_WRITE_JOURNAL, key | {"entries": dumps(bound.entries)})


def entries(connection: Connection, session_id: str, provider: str) -> list[JsonObject]:
    query = (
        select(journal.c.entries).filter_by(session_id=session_id, provider=provider).order_by(journal.c.id)
    )
    return [entry for batch in connection.scalars(query) for entry in json.loads(batch)]


def drop(connection: Connection, session_id: str, provider: str) -> None:
    for table in bindings, journal:
        connection.execute(delete(table).filter_by(session_id=session_id, provider=provider))


def drop_after(connection: Connection, session_id: str, seq: int) -> None:
    """Those that have seen past `seq`."""
    query = select(bindings.c.provider).filter_by(session_id=session_id).where(bindings.c.seen_seq > seq)
    for provider in connection.scalars(query).all():
        drop(connection, session_id, provider)
