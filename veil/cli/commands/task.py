"""`veil task`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from veil.cli.flags import Choices, Conversation
from veil.cli.foreground import Format, Watcher, run_task
from veil.cli.inputs import read_images, read_prompt, read_schema
from veil.cli.options import Common, grouped, new_app
from veil.core.tasks import Task

if TYPE_CHECKING:
    from veil.runtime.runtime import Runtime

app = new_app()


@app.command()
@grouped
def task(
    *,
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="What to do, or - to read it from stdin.")
    ] = None,
    conversation: Conversation,
    choices: Choices,
    image: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Attach an image. Can be repeated.")
    ] = None,
    format: Format,
    common: Common,
) -> None:
    """Have an agent do one job. The answer goes to stdout, and progress to stderr.

    Nobody is asked: a call that needs approval is denied. Exit status: 0 completed, 1 failed,
    2 bad usage or settings, 3 stopped by a limit, 130 interrupted.
    """
    images = read_images(image or ())
    options = choices.options(read_schema(format.output_schema))
    text = read_prompt(prompt)

    async def start(runtime: "Runtime", watcher: Watcher) -> Task:
        session_id = await conversation.session_id(runtime)
        async with runtime.session(session_id, conversation.agent, "task") as session:
            watcher.progress.cwd = session.place.cwd
            session.subscribe(watcher)
            return await session.run(text, options, images=images)

    run_task(common, format, start)
