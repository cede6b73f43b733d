"""Waiting a while for a task, and telling the caller what happens meanwhile."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing, suppress
from itertools import count

import anyio

from veil.core.errors import VeilError, ungrouped
from veil.core.events import Recorded
from veil.core.messages import Message, Notice, ToolCall
from veil.core.tasks import Task
from veil.core.wording import call_line, one_line
from veil.mcp_server.jobs import Jobs

Report = Callable[[float, None, str], Awaitable[None]]
"""Takes a number that grows, no total, and a line."""

_HEARTBEAT = 10
"""Seconds. Some clients put off their timeout at each report."""


async def wait(jobs: Jobs, task: Task, after: int, deadline: float, report: Report) -> Task:
    """The task when it stops, or as it is at the deadline. Messages past number `after` are reported."""
    numbers, runtime = count(1), jobs.runtime

    async def narrate() -> None:
        with suppress(VeilError):  # the wait meets the same fault, and reports it
            async with aclosing(runtime.events.follow(task.session_id, after)) as feed:
                async for news in feed:
                    for line in lines(news.message, runtime.place.cwd) if isinstance(news, Recorded) else ():
                        await report(next(numbers), None, line)

    async def beat() -> None:
        while True:
            await report(next(numbers), None, f"Waiting for task {task.task_id}")
            await anyio.sleep(_HEARTBEAT)

    with ungrouped():
        async with anyio.create_task_group() as group:
            group.cancel_scope.deadline = deadline
            group.start_soon(beat)
            group.start_soon(narrate)
            await runtime.tasks.wait(task.task_id)
            group.cancel_scope.cancel()
    return await runtime.tasks.get(task.task_id)


def lines(message: Message, cwd: str) -> Iterator[str]:
    """What a message tells of the work: the agent's remarks and calls, and changes of provider."""
    if message.calls and message.text.strip():
        yield one_line(message.text, 200)
    for part in message.parts:
        if isinstance(part, ToolCall):
            yield call_line(part, cwd)
        elif isinstance(part, Notice):
            yield one_line(part.text, 300)
