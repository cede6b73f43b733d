"""A task that a worker runs: handing it over, and watching it."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from veil.cli.foreground import Format, explain, print_answer
from veil.cli.options import Common
from veil.cli.output import err, out, out_json
from veil.cli.progress import Progress
from veil.cli.running import EXIT_STATUS, run
from veil.core.events import Recorded, ToolFinished
from veil.core.messages import ToolCall
from veil.core.tasks import Task

if TYPE_CHECKING:
    from veil.runtime.runtime import Runtime

Background = Annotated[bool, typer.Option("--background", help="Leave it to a worker, and print its id.")]


def queue_task(common: Common, format: Format, queue: Callable[["Runtime"], Awaitable[Task]]) -> NoReturn:
    task = run(common, queue)
    if format.json or format.stream_json:
        out_json(task, indent=2 if format.json else None)
    else:
        out(task.task_id)
    if not format.quiet:
        err(f"Follow it with: veil tasks follow {task.task_id}", "dim")
    raise typer.Exit


def follow_task(common: Common, task_id: str, json: bool) -> NoReturn:
    async def follow(runtime: "Runtime") -> tuple[Task, str]:
        task, calls = await runtime.tasks.get(task_id), dict[str, ToolCall]()
        progress = Progress((await runtime.tasks.request(task_id)).place.cwd)
        async with aclosing(runtime.events.follow(task.session_id, task_id=task.task_id)) as feed:
            async for news in feed:
                if isinstance(news, Recorded):
                    progress(news)
                    calls |= {call.id: call for call in news.message.calls}
                    for result in news.message.results:
                        if call := calls.pop(result.call_id, None):
                            progress(ToolFinished(call, result))
        return await runtime.tasks.get(task_id), progress.cwd

    task, cwd = run(common, follow)
    if json:
        out_json(task)
    else:
        print_answer(task)
    explain(task, cwd)
    raise typer.Exit(EXIT_STATUS.get(task.status, 0))
