"""DBOS's queues, from outside: putting tasks on them and looking at them. It runs nothing.

A workflow carries a task's id and no more, and it is harmless to have two for one task. Every method
blocks, and raises `StoreError`.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer, EnqueueOptions
from dbos import error as dbos_errors
from sqlalchemy import URL, QueuePool
from sqlalchemy.exc import SQLAlchemyError

from veil.core.errors import StoreError
from veil.process.locks import exclusively
from veil.store.database import make_engine

APPLICATION = "veil"
VERSION = "1"
"""Fixed, since DBOS gives a workflow only to the version that queued it."""
TASK = "task"
"""The name of the workflow that runs one."""

POLL_SECONDS = 0.25
_KEPT = timedelta(days=1)
_PAGE = 500
_THREADS = 8
"""About how many use the database at once."""
_ACTIVE = ["ENQUEUED", "PENDING"]


class _Redacting(logging.Handler):
    """Makes DBOS's log a part of Veil's debug log. Without a handler, DBOS adds one for the terminal."""

    def __init__(self, redact: Callable[[str], str]) -> None:
        super().__init__()
        self._redact = redact

    def emit(self, record: logging.LogRecord) -> None:
        if (log := logging.getLogger("veil.queue")).isEnabledFor(logging.DEBUG):
            log.debug("%s", self._redact(self.format(record)))


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (SQLAlchemyError, dbos_errors.DBOSException, OSError) as error:
        cause = str(getattr(error, "orig", error)).strip().partition("\n")[0]
        raise StoreError(f"The task queue cannot be used: {cause}. What was stored is kept.") from error


class Dispatch:
    def __init__(self, store: URL, redact: Callable[[str], str]) -> None:
        log = logging.getLogger("dbos")
        log.handlers, log.propagate = [_Redacting(redact)], False
        local = store.get_backend_name() == "sqlite"
        # A file of its own, so that the queue's writes never hold up a conversation's.
        path = Path(f"{store.database}.queue")
        url = store.set(database=str(path)) if local else store
        with explained():
            self.engine = make_engine(url, poolclass=QueuePool, pool_size=_THREADS, pool_pre_ping=not local)
            if local:
                with exclusively(path.parent), self.engine.connect() as connection:
                    connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            DBOS.migrate(f"sqlite:///{path}" if local else url.render_as_string(hide_password=False))
            self._client = DBOSClient(
                system_database_engine=self.engine,
                serializer=DBOSPortableJSONSerializer(),
                application_name=APPLICATION,
                retry_connection_errors=False,
            )

    def close(self) -> None:
        self._client.destroy()
        self.engine.dispose()

    def put(self, queue: str, tickets: Iterable[tuple[str, str]]) -> None:
        """Each is a task's id, and a name for this time of queueing it. A pair that is known is ignored."""
        with explained(), self.engine.begin() as connection:
            for task_id, occasion in tickets:
                options: EnqueueOptions = {
                    "workflow_name": TASK,
                    "queue_name": queue,
                    "workflow_id": f"{task_id}.{occasion}",
                    "app_version": VERSION,
                }
                self._client.enqueue_in_transaction(connection, options, task_id, queue)

    def give_ticket(self, queue: str, task_id: str, occasion: str, each: int) -> None:
        """Put one task on a queue, and open that if it is shut."""
        self.put(queue, [(task_id, occasion)])
        self.open(queue, each=each, keep=True)

    def open(self, queue: str, *, each: int | None, total: int | None = None, keep: bool = False) -> None:
        """Let workers take from a queue: `each` tasks at once, and `total` together.

        With `keep`, a queue that is open keeps its limits. Open it after `put`: see `shut_if_empty`.
        """
        with explained():
            self._client.register_queue(
                queue,
                worker_concurrency=each,
                global_concurrency=total,
                polling_interval_sec=POLL_SECONDS,
                on_conflict="never_update" if keep else "always_update",
            )

    def shut(self, queue: str) -> None:
        """What is on it stays there, for when it is opened again."""
        with explained():
            self._client.delete_queue(queue)

    def shut_if_empty(self, queue: str, each: int | None, total: int | None) -> None:
        """An open queue costs each worker a thread."""
        if self.is_empty(queue):
            self.shut(queue)
            if not self.is_empty(queue):
                self.open(queue, each=each, total=total, keep=True)

    def share(self, queue: str, each: int) -> None:
        with explained():
            if found := self._client.retrieve_queue(queue):
                found.set_worker_concurrency(each)

    def limits(self) -> dict[str, tuple[int | None, int | None]]:
        """Of each open queue, its `each` and its `total`."""
        with explained():
            queues = self._client.list_queues()
            return {queue.name: (queue.worker_concurrency, queue.global_concurrency) for queue in queues}

    def is_empty(self, queue: str) -> bool:
        with explained():
            return not self._client.list_queued_workflows(
                queue_name=queue, status=_ACTIVE, limit=1, load_input=False, load_output=False
            )

    def executors(self) -> set[str]:
        """Those that have taken a workflow and not finished it."""
        with explained():
            taken = self._client.list_workflows(status="PENDING", load_input=False, load_output=False)
        return {workflow.executor_id for workflow in taken if workflow.executor_id}

    def forget_old(self) -> None:
        """Some of the workflows that ended long ago. Their tasks are in the store."""
        before = (datetime.now(UTC) - _KEPT).isoformat()
        with explained():
            old = self._client.list_workflows(
                status=["SUCCESS", "ERROR"], end_time=before, limit=_PAGE, load_input=False, load_output=False
            )
            if old:
                self._client.delete_workflows([workflow.workflow_id for workflow in old])

    def clear(self, queue: str) -> None:
        """Drop what waits on a queue."""
        with explained():
            while waiting := self._client.list_queued_workflows(
                queue_name=queue, status="ENQUEUED", limit=_PAGE, load_input=False, load_output=False
            ):
                self._client.delete_workflows([workflow.workflow_id for workflow in waiting])
