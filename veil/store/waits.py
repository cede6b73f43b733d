"""Which task waits for which, for all processes to see."""

from sqlalchemy import Connection, delete, select

from veil.core.tasks import Task
from veil.store.sql import upsert
from veil.store.tables import tasks, waits

_waiter, _awaited = tasks.alias("waiter"), tasks.alias("awaited")
_PAIRS = waits.join(_waiter, _waiter.c.task_id == waits.c.task_id).join(
    _awaited, _awaited.c.task_id == waits.c.awaited_id
)
_OWN_CHILD = _awaited.c.parent_id == _waiter.c.task_id


def begin(connection: Connection, task_id: str, awaited_id: str) -> None:
    row = {"task_id": task_id, "awaited_id": awaited_id}
    connection.execute(upsert(connection)(waits).values(row).on_conflict_do_nothing())


def end(connection: Connection, task_id: str, awaited_id: str) -> None:
    connection.execute(delete(waits).filter_by(task_id=task_id, awaited_id=awaited_id))


def is_circular(connection: Connection, waiter: Task, awaited: Task) -> bool:
    """Whether the awaited task's session waits, however indirectly, for the waiter's.

    Ask after `begin` is committed: of two tasks that deadlock at the same moment, at least one then sees it.
    """
    seen: set[str] = set()
    frontier = {awaited.session_id}
    while frontier and waiter.session_id not in frontier:
        seen |= frontier
        query = select(_awaited.c.session_id).select_from(_PAIRS)
        query = query.where(_waiter.c.status == "running", _waiter.c.session_id.in_(frontier))
        frontier = set(connection.scalars(query)) - seen
    return bool(frontier)


def below(connection: Connection, task_id: str) -> list[str]:
    """The children that a task waits for, then those that they wait for, and so on."""
    query = select(waits.c.awaited_id).select_from(_PAIRS).where(_OWN_CHILD, waits.c.task_id == task_id)
    children = connection.scalars(query).all()
    return [id for child in children for id in (child, *below(connection, child))]


def asker_of(connection: Connection, task_id: str) -> str:
    """The topmost task that has stopped to put this one's request to the user. It may be the task itself."""
    query = select(waits.c.task_id).select_from(_PAIRS).where(_OWN_CHILD, waits.c.awaited_id == task_id)
    parent = connection.scalar(query.where(_waiter.c.status == "waiting"))
    return task_id if parent is None else asker_of(connection, parent)
