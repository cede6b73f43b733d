"""Keeps a context open beyond the task that asked for it."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

import anyio
from anyio.abc import TaskGroup, TaskStatus

from veil.core.errors import sole, ungrouped

T = TypeVar("T")
Release = Callable[[], Awaitable[None]]


async def hold(group: TaskGroup, context: AbstractAsyncContextManager[T]) -> tuple[T, Release]:
    """Enter `context` in a task of its own, as task groups inside it demand. The function leaves it.

    What the context raises once it is entered comes out of that function, and never ends `group`.
    """
    wanted, left = anyio.Event(), anyio.Event()
    faults: list[Exception] = []

    async def holder(task_status: TaskStatus[T]) -> None:
        entered = False
        try:
            async with context as value:
                entered = True
                task_status.started(value)
                await wanted.wait()
        except Exception as error:
            if not entered:
                raise
            faults.append(error)
        finally:
            left.set()

    async def release() -> None:
        wanted.set()
        with anyio.CancelScope(shield=True):
            await left.wait()
        if faults:
            raise sole(faults.pop())

    with ungrouped():
        return await group.start(holder), release
