"""Which session of its own each CLI has for a Veil session, and how much of it that has seen."""

import json

from sqlalchemy import Connection, delete, insert, select, update

from veil.core.encoding import dumps
from veil.core.engine import Binding
from veil.core.events import Bound
from veil.core.messages import JsonObject
from veil.store.tables import bindings, journal, sessions


def get(connection: Connection, session_id: str, provider: str) -> Binding | None:
    row = connection.execute(select(bindings).filter_by(session_id=session_id, provider=provider)).first()
    if row is None:
        return None
    return Binding(row.external_session_id, row.seen_seq, json.loads(row.state), row.clean)


def mark(connection: Connection, session_id: str, provider: str, clean: bool) -> None:
    connection.execute(
        update(bindings).filter_by(session_id=session_id, provider=provider).values(clean=clean)
    )


def checkpoint(connection: Connection, session_id: str, provider: str, bound: Bound) -> int:
    """Bind at the last stored message, and return its position.

    The binding counts as unclean until the run is over, since a crash could come at any moment before.
    """
    seen_seq: int = connection.execute(
        select(sessions.c.last_seq).filter_by(session_id=session_id)
    ).scalar_one()
    key = {"session_id": session_id, "provider": provider}
    values = {"seen_seq": seen_seq, "state": dumps(bound.state), "clean": False}
    same = update(bindings).filter_by(**key, external_session_id=bound.external_id)
    if not connection.execute(same.values(values)).rowcount:
        drop(connection, session_id, provider)
        connection.execute(insert(bindings), key | values | {"external_session_id": bound.external_id})
    if bound.entries:
        connection.execute(insert(journal), key | {"entries": dumps(bound.entries)})
    return seen_seq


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
