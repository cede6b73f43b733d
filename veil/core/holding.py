"""Keeps a context open beyond the task that asked for it."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

import anyio
from anyio.abc import TaskGroup, TaskStatus

from veil.core.errors import ungrouped

T = TypeVar("T")
Release = Callable[[], Awaitable[None]]


async def hold(group: TaskGroup, context: AbstractAsyncContextManager[T]) -> tuple[T, Release]:
    """Enter `context` in a task of its own, as task groups inside it demand. The function leaves it."""
    wanted, left = anyio.Event(), anyio.Event()

    async def holder(task_status: TaskStatus[T]) -> None:
        try:
            async with context as value:
                task_status.started(value)
                await wanted.wait()
        finally:
            left.set()

    async def release() -> None:
        wanted.set()
        with anyio.CancelScope(shield=True):
            await left.wait()

    with ungrouped():
        return await group.start(holder), release
