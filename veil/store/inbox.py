"""Text that waits for a session's next step, whichever process runs it."""

import json
from collections.abc import Collection, Sequence

from sqlalchemy import Connection, bindparam, delete, insert, select

from veil.core.encoding import dumps, parse
from veil.core.messages import Image
from veil.store.sql import where
from veil.store.tables import inbox

_PEEK = select(inbox.c.session_id).where(inbox.c.session_id.in_(bindparam("ids", expanding=True)))
_TAKE = delete(inbox).returning(inbox.c.id, inbox.c.text)


def post(connection: Connection, session_id: str, text: str, images: Sequence[Image] = ()) -> None:
    entry = [text, *images] if images else text
    connection.execute(insert(inbox), {"session_id": session_id, "text": dumps(entry)})


def peek(connection: Connection, session_ids: Collection[str]) -> set[str]:
    """Those of these sessions that have something waiting."""
    return set(connection.scalars(_PEEK, {"ids": list(session_ids)}))


def take(connection: Connection, session_id: str) -> list[tuple[str, list[Image]]]:
    """Store the texts as messages in the same transaction, or they are lost."""
    taken = where(connection, _TAKE, session_id=session_id)
    entries = (json.loads(entry) for _, entry in sorted(map(tuple, taken)))
    lists = (entry if isinstance(entry, list) else [entry] for entry in entries)
    return [(text, [parse(Image, image) for image in images]) for text, *images in lists]
