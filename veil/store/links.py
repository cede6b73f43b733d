"""Which of the user's own CLI sessions belong to a Veil session, and how far each has been read.

A link is a binding under a key of its own, so no engine ever resumes, rolls back or deletes such a session.
"""

import json
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, Row, insert, select, update

from veil.core.encoding import dumps
from veil.core.engine import Binding
from veil.core.messages import JsonObject, Message
from veil.store import bindings as stored_bindings
from veil.store.sql import storable, where
from veil.store.tables import bindings, sessions

_PREFIX = "ui/"
"""No provider's name has a slash."""
_LINKS = select(bindings).where(bindings.c.provider.startswith(_PREFIX))


@dataclass(frozen=True, slots=True, kw_only=True)
class Link:
    session_id: str = ""
    """Empty until the CLI's session has a message to store."""
    provider: str
    type: str
    external_id: str
    cwd: str
    position: JsonObject = field(default_factory=dict)
    seen_seq: int = 0
    whole: bool = True
    """False once both sides have gone on, so that the CLI's session lacks messages before `seen_seq`."""
    limit: str = ""
    """The CLI's words for the usage limit that its session ends with."""
    limit_ends: float = 0


def _link(row: Row[*tuple[Any, ...]]) -> Link:
    return Link(
        session_id=row.session_id,
        provider=row.provider.removeprefix(_PREFIX),
        external_id=row.external_session_id,
        seen_seq=row.seen_seq,
        whole=row.clean,
        **json.loads(row.state),
    )


def of(connection: Connection, session_id: str) -> list[Link]:
    return [_link(row) for row in where(connection, _LINKS, session_id=session_id)]


def find(connection: Connection, external_id: str) -> Link | None:
    row = where(connection, _LINKS, external_session_id=storable(external_id)).first()
    return None if row is None else _link(row)


def is_engines(connection: Connection, external_id: str) -> bool:
    """Whether an engine made that session for its own use."""
    query = select(bindings.c.provider).filter_by(external_session_id=storable(external_id))
    return any(not key.startswith(_PREFIX) for key in connection.scalars(query))


def engines_of(connection: Connection, session_id: str) -> dict[str, Binding | None]:
    """The bindings that are no links, by provider."""
    keys = where(connection, select(bindings.c.provider), session_id=session_id).scalars().all()
    return {
        key: stored_bindings.get(connection, session_id, key) for key in keys if not key.startswith(_PREFIX)
    }


def save(connection: Connection, link: Link) -> None:
    """In place of the session's link to that provider. Needs the lease."""
    key = _PREFIX + link.provider
    stored_bindings.drop(connection, link.session_id, key)
    state = {name: getattr(link, name) for name in ("type", "cwd", "position", "limit", "limit_ends")}
    row = {"session_id": link.session_id, "provider": key, "external_session_id": link.external_id}
    connection.execute(
        insert(bindings), row | {"seen_seq": link.seen_seq, "state": dumps(state), "clean": link.whole}
    )


def note_answer(connection: Connection, session_id: str, answer: Message) -> None:
    """A CLI has answered last, so no task of Veil's is the session's latest turn."""
    values = {"provider": answer.provider, "model": answer.model, "task_id": None}
    connection.execute(update(sessions).filter_by(session_id=session_id).values(values))
