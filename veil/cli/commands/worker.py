"""`veil worker`."""

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import anyio
import typer

from veil.cli.options import Common, grouped, new_app
from veil.cli.output import err
from veil.cli.running import Interrupted, run
from veil.core.events import Event, TurnEnded, TurnStarted
from veil.core.wording import one_line

if TYPE_CHECKING:
    from veil.runtime.runtime import Runtime

app = new_app()


@app.command()
@grouped
def worker(
    *,
    concurrency: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, max=1000, help="Background tasks at once, on each worker. [default: 8]"
        ),
    ] = None,
    queue: Annotated[str | None, typer.Option(hidden=True)] = None,
    common: Common,
) -> None:
    """Run background tasks, batches and this project's daemons, until it is stopped.

    Tasks that it leaves unfinished go on at the next worker.
    """

    async def serve(runtime: "Runtime") -> None:
        runtime.events.subscribe(lambda published: _log(published.event))
        async with runtime.queue.serving(concurrency=concurrency) as serving:
            for agent in serving.schedules.daemons:
                err(f"{agent.name} runs at {agent.schedule} ({agent.timezone or 'UTC'}).")
            err("The worker is ready. Ctrl-C stops it.")
            await anyio.sleep_forever()

    async def drain(runtime: "Runtime", name: str) -> None:
        """As the worker that Veil starts for a queue that has none."""
        if not await runtime.queue.is_served(name):
            async with runtime.queue.serving(name) as serving:
                await serving.until_idle(name)

    with suppress(Interrupted):
        run(common, lambda runtime: serve(runtime) if queue is None else drain(runtime, queue))


def _log(event: Event) -> None:
    if not isinstance(event, TurnStarted | TurnEnded):
        return
    task = event.task
    text = task.error.message if task.error else task.title
    err(f"{task.task_id} {task.status}: {one_line(text, 200)}", "red" if task.status == "failed" else None)
