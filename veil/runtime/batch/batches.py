"""Starting, running and reading batches. An item is a task like any other."""

from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import fields, replace
from itertools import islice
from typing import Any

import anyio
from anyio.to_thread import run_sync

from veil.core.batches import Batch, BatchOrder, Item
from veil.core.encoding import dumps
from veil.core.errors import StoreError, UsageError, ungrouped
from veil.core.images import SENT_SIDE, scaled
from veil.core.messages import JsonObject
from veil.core.sessions import SessionInfo, derived_id, new_id
from veil.core.tasks import Allowance, Status, Task, TaskRequest
from veil.runtime.host import Host
from veil.runtime.pool import SessionPool
from veil.runtime.queue import names
from veil.runtime.queue.queue import Queue
from veil.runtime.stored.tasks import StoredTasks, new_task
from veil.runtime.turn.harness import check_options
from veil.settings.loading import Configuration
from veil.store import batches
from veil.store.batches import BatchEntry

MAX_CONCURRENCY = 1000
_CHUNK = 200
_POLL_SECONDS = 0.1
_CHECK_SECONDS = 3
_OUTAGE_SECONDS = 600
"""How long results are waited for while a database server is down."""


class Batches:
    """Each `batch_id` may be the start of an id. An unknown one raises `NotFound`."""

    def __init__(self, host: Host, pool: SessionPool, tasks: StoredTasks, queue: Queue) -> None:
        self._database, self._me = host.database, host.holder
        self._pool, self._tasks, self._queue = pool, tasks, queue

    async def start(self, order: BatchOrder, items: Iterable[Item]) -> Batch:
        """Store a batch, or bring a stored one up to date. `running` or `hand_over` then runs it.

        An item is known by its prompt, so one that has finished stays finished wherever it has moved to.
        """
        if not 1 <= order.concurrency <= MAX_CONCURRENCY:
            raise UsageError(f"Give a concurrency from 1 to {MAX_CONCURRENCY:,}.")
        info, place, config = await self._pool.locate(None, order.agent, "task")
        await run_sync(check_options, config, info, order.options)
        commit = await self._pool.worktrees.head(config) if order.worktree else None
        judging = filter(None, [order.options.verify, order.options.race])
        shape = dumps([order.worktree, order.options.output_schema, order.images, *judging])
        key = order.key and derived_id(order.key, place.cwd, info.agent, shape)
        if key and order.fresh and (old := await self._database.run(batches.release_key, key)):
            await self.cancel(old)
        batch_id, run = await self._database.run(batches.begin_run, key, order)
        budget = Allowance(batch_id, order.max_steps, order.max_tokens, order.max_usd)
        common = TaskRequest(
            prompt="",
            images=tuple([await run_sync(scaled, image, SENT_SIDE) for image in order.images]),
            options=order.options.redacted(config.redactor()),
            place=place,
            allowances=(budget,),
        )
        entries = self._entries(batch_id, config, info, common, commit, items)
        while chunk := list(islice(entries, 1 if order.images else _CHUNK)):
            await self._database.run(batches.enter, batch_id, run, chunk, self._me, order.retry_failed)
            await anyio.lowlevel.checkpoint()
        await self._stop(await self._database.run(batches.unlist, batch_id, run))
        return await self.get(batch_id)

    @asynccontextmanager
    async def running(self, batch_id: str) -> AsyncIterator[None]:
        """Work on the batch in this process, beside any workers. Leaving the block pauses it."""
        batch, queue = await self.get(batch_id), self._queue
        if batch.done == batch.total:
            yield
            return
        dispatch, name = await queue.dispatch(), names.of_batch(batch.batch_id)
        await self._database.run(batches.unpause, batch.batch_id)
        try:
            with ungrouped():
                rest = await self._enqueue(batch, 0)
                async with self._served(name), anyio.create_task_group() as group:
                    group.start_soon(self._keep_going, batch, rest)
                    yield
                    group.cancel_scope.cancel()
        finally:
            with anyio.CancelScope(shield=True), suppress(StoreError):
                await run_sync(dispatch.shut, name)
                if await self._database.run(batches.unfinished, batch.batch_id, 0, 1):
                    await self._database.run(batches.pause, batch.batch_id, "It was interrupted.")

    async def hand_over(self, batch_id: str) -> None:
        """Leave the batch to the workers, starting one if none serves it."""
        batch = await self.get(batch_id)
        await self._database.run(batches.unpause, batch.batch_id)
        if (rest := await self._enqueue(batch, 0)) is not None:
            await self._enqueue_all(batch, rest)
            await self._queue.staff(names.of_batch(batch.batch_id))
        await self.write_output(batch.batch_id)

    async def write_output(self, batch_id: str) -> None:
        """If the batch has an output file, start a process that fills it as the results come."""
        if path := await self._database.run(batches.output, batch_id):
            self._queue.detach("batches", "results", batch_id, "--quiet", f"--output={path}")

    async def get(self, batch_id: str) -> Batch:
        return await self._database.run(batches.get, batch_id, self._me)

    async def list(self, limit: int | None = 50, offset: int = 0) -> Sequence[Batch]:
        """The newest first."""
        return await self._database.run(batches.page, self._me, limit, offset)

    async def results(self, batch_id: str, *, wait: bool = True) -> AsyncIterator[JsonObject]:
        """Each item's task with its `input`, in order.

        It ends before the first unfinished one if it may not `wait`, or once a limit has paused the batch.
        """
        batch_id, start = (await self.get(batch_id)).batch_id, 0
        answered_at = anyio.current_time()
        while True:
            try:
                ready = await self._database.run(batches.listed, batch_id, start, 50, self._me, finished=True)
                if ready is None or not (ready or wait):
                    return
                if not ready and await self._database.quick(batches.at_limit, batch_id):
                    wait = "running" in (await self.get(batch_id)).counts
                answered_at = anyio.current_time()
            except StoreError:
                if (
                    not (wait and self._database.networked)
                    or anyio.current_time() > answered_at + _OUTAGE_SECONDS
                ):
                    raise
                ready = []
            for position, input, task in ready:
                start = position + 1
                yield _line(task, input)
            await anyio.sleep(0 if ready else _POLL_SECONDS)

    async def items(
        self, batch_id: str, limit: int, offset: int = 0, status: Status | None = None
    ) -> Sequence[JsonObject]:
        """A page of `results`, with the unfinished items too, and each one's `row`, from 1."""
        id, run = (await self.get(batch_id)).batch_id, self._database.run
        found = (
            await run(batches.with_status, id, status, offset, limit, self._me)
            if status
            else await run(batches.listed, id, offset, limit, self._me, finished=False)
        )
        return [_line(task, input) | {"row": position + 1} for position, input, task in found or ()]

    async def cancel(self, batch_id: str) -> Batch:
        """Cancel every item that is not finished."""
        batch = await self.get(batch_id)
        if batch.done < batch.total:
            dispatch, name = await self._queue.dispatch(), names.of_batch(batch.batch_id)
            await run_sync(dispatch.shut, name)
            await run_sync(dispatch.clear, name)
            start = 0
            while found := await self._database.run(batches.unfinished, batch.batch_id, start, _CHUNK):
                await self._stop([task_id for _, task_id, _ in found])
                start = found[-1][0] + 1
        return await self.get(batch.batch_id)

    def _entries(
        self,
        batch_id: str,
        config: Configuration,
        session: SessionInfo,
        common: TaskRequest,
        commit: str | None,
        items: Iterable[Item],
    ) -> Iterator[BatchEntry]:
        redact, seen = config.redactor(), Counter[str]()
        for position, item in enumerate(items):
            kind = derived_id(batch_id, item.prompt)
            seen[kind] += 1
            task_id, place = derived_id(kind, seen[kind]), common.place
            if commit is not None:
                place = self._pool.worktrees.place(config, place, task_id, commit)
            info = replace(session, session_id=derived_id(task_id), cwd=place.cwd, origin=f"batch:{batch_id}")
            request = replace(common, prompt=redact(item.prompt), place=place)
            yield BatchEntry(
                position, redact.within(item.input), info, new_task(info, request, task_id), request
            )

    @asynccontextmanager
    async def _served(self, name: str) -> AsyncIterator[None]:
        queue = self._queue
        if queue.worker is not None and queue.worker.queue is None:
            yield
        else:
            async with queue.serving(name):
                yield

    async def _enqueue(self, batch: Batch, start: int, occasion: str = "") -> int | None:
        """Put the next unfinished items on the batch's queue. Returns where to go on, or None at the end."""
        found = await self._database.run(batches.unfinished, batch.batch_id, start, _CHUNK)
        if not found:
            return None
        dispatch, name = await self._queue.dispatch(), names.of_batch(batch.batch_id)

        def put() -> None:
            dispatch.put(name, [(task_id, occasion or str(run)) for _, task_id, run in found])
            dispatch.open(name, each=batch.concurrency, total=batch.concurrency, keep=start > 0)

        await run_sync(put)
        return found[-1][0] + 1

    async def _enqueue_all(self, batch: Batch, start: int | None, occasion: str = "") -> None:
        while start is not None:
            start = await self._enqueue(batch, start, occasion)

    async def _keep_going(self, batch: Batch, start: int | None) -> None:
        """Another process may pause the same batch, or take an item over and leave it unfinished."""
        with suppress(StoreError):  # the rest is queued once the queue is empty
            await self._enqueue_all(batch, start)
        dispatch, name = await self._queue.dispatch(), names.of_batch(batch.batch_id)
        while True:
            await anyio.sleep(_CHECK_SECONDS)
            with suppress(StoreError):
                if await self._database.run(batches.at_limit, batch.batch_id):
                    continue
                if await run_sync(dispatch.is_empty, name):
                    await self._enqueue_all(batch, 0, new_id())
                elif name not in await run_sync(dispatch.limits):
                    await self._database.run(batches.unpause, batch.batch_id)
                    await self._enqueue(batch, 0)

    async def _stop(self, task_ids: Sequence[str]) -> None:
        for task_id in task_ids:
            with suppress(UsageError):  # it has just finished
                await self._tasks.stop(task_id)


def _line(task: Task, input: Any) -> JsonObject:
    return {field.name: getattr(task, field.name) for field in fields(task)} | {"input": input}
