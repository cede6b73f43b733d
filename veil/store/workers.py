"""Which processes serve which queues."""

from sqlalchemy import Connection, delete, or_, select

from veil.store import leases
from veil.store.leases import Holder
from veil.store.sql import upsert
from veil.store.tables import workers


def enlist(connection: Connection, me: Holder, queue: str | None) -> None:
    """None is every queue."""
    connection.execute(upsert(connection)(workers).values(id=me.id, queue=queue).on_conflict_do_nothing())


def retire(connection: Connection, me: Holder) -> None:
    """Together with those that died before they could."""
    known = set(connection.scalars(select(workers.c.id)))
    gone = (known - leases.living(connection, me)) | {me.id}
    connection.execute(delete(workers).where(workers.c.id.in_(gone)))


def serving(connection: Connection, me: Holder, queue: str | None) -> set[str]:
    """The living ones that take tasks from this queue. With None, those that serve every queue."""
    query = select(workers.c.id).where(or_(workers.c.queue.is_(None), workers.c.queue == queue))
    return set(connection.scalars(query)) & leases.living(connection, me)
