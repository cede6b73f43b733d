"""Text that waits for a session's next step, whichever process runs it."""

import json
from collections.abc import Collection

from sqlalchemy import Connection, delete, insert, select

from veil.core.encoding import dumps
from veil.store.tables import inbox


def post(connection: Connection, session_id: str, text: str) -> None:
    connection.execute(insert(inbox), {"session_id": session_id, "text": dumps(text)})


def peek(connection: Connection, session_ids: Collection[str]) -> set[str]:
    """Those of these sessions that have something waiting."""
    return set(connection.scalars(select(inbox.c.session_id).where(inbox.c.session_id.in_(session_ids))))


def take(connection: Connection, session_id: str) -> list[str]:
    """Store the texts as messages in the same transaction, or they are lost."""
    taken = delete(inbox).filter_by(session_id=session_id).returning(inbox.c.id, inbox.c.text)
    return [json.loads(text) for _, text in sorted(map(tuple, connection.execute(taken)))]
