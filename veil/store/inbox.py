"""Text that waits for a session's next step, whichever process runs it."""

import json
from collections.abc import Collection

from sqlalchemy import Connection, delete, insert, select

from veil.core.encoding import dumps
from veil.store.sql import where
from veil.store.tables import inbox

_TAKE = delete(inbox).returning(inbox.c.id, inbox.c.text)


def post(connection: Connection, session_id: str, text: str) -> None:
    connection.execute(insert(inbox), {"session_id": session_id, "text": dumps(text)})


def peek(connection: Connection, session_ids: Collection[str]) -> set[str]:
    """Those of these sessions that have something waiting."""
    return set(connection.scalars(select(inbox.c.session_id).where(inbox.c.session_id.in_(session_ids))))


def take(connection: Connection, session_id: str) -> list[str]:
    """Store the texts as messages in the same transaction, or they are lost."""
    taken = where(connection, _TAKE, session_id=session_id)
    return [json.loads(text) for _, text in sorted(map(tuple, taken))]
