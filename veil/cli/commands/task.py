"""`veil task`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from veil.cli.background import Background, queue_task
from veil.cli.batch.flags import BatchFlags
from veil.cli.batch.start import run_batch
from veil.cli.flags import Judging, SessionFlags, TurnFlags
from veil.cli.foreground import Format, Watcher, run_task
from veil.cli.inputs import minding_stdin, read_images, read_prompt, read_schema, with_stdin
from veil.cli.options import Common, grouped, new_app
from veil.core.errors import UsageError
from veil.core.tasks import Task

if TYPE_CHECKING:
    from veil.runtime.runtime import Runtime
    from veil.runtime.session import Session
    from veil.runtime.supervisor import TurnHandle

app = new_app()

_SUBCOMMANDS_OF_TASKS = "list", "show", "follow", "resume", "cancel", "respond"
"""`veil task list` is one letter from a report, and would set an agent to work."""


@app.command()
@grouped
def task(
    *,
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="What to do, or - to read it from stdin.")
    ] = None,
    stdin: Annotated[bool, typer.Option("--stdin", help="Add what is on stdin to the prompt.")] = False,
    conversation: SessionFlags,
    choices: TurnFlags,
    judging: Judging,
    image: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Attach an image. Can be repeated.")
    ] = None,
    format: Format,
    background: Background = False,
    worktree: Annotated[
        bool, typer.Option("--worktree", help="Work in a git worktree and branch of its own.")
    ] = False,
    batch: BatchFlags,
    common: Common,
) -> None:
    """Have an agent do one job. The answer goes to stdout, and progress to stderr.

    Nobody is asked: a call that needs approval is denied. Exit status: 0 completed, 1 failed,
    2 bad usage or settings, 3 stopped by a limit, 130 interrupted.
    """
    if prompt in _SUBCOMMANDS_OF_TASKS:
        raise UsageError(f"Did you mean `veil tasks {prompt}`? To send that word as a prompt, pipe it in.")
    images = read_images(image or (), fit=batch.batch is None)
    options = judging.added_to(choices.options(read_schema(format.output_schema)))
    resumes = conversation.session or conversation.latest
    if resumes and (worktree or batch.batch):
        raise UsageError("With --batch or --worktree each task has a new session. Leave --session out.")
    if batch.batch is not None:
        if prompt is not None or stdin:
            raise UsageError("A batch takes its prompts from its file. Give the text as --template.")
        order = batch.order(conversation.agent, options, images, worktree)
        run_batch(common, batch, order, background=background, json=format.json, quiet=format.quiet)
    text = with_stdin(prompt) if stdin else read_prompt(prompt)

    async def submit(runtime: "Runtime") -> Task:
        session_id = await conversation.session_id(runtime)
        return await runtime.queue.submit(
            text, options, agent=conversation.agent, session_id=session_id, images=images, worktree=worktree
        )

    async def start(runtime: "Runtime", watcher: Watcher) -> Task:
        session_id = await conversation.session_id(runtime)
        place = await runtime.pool.new_worktree() if worktree else None

        def in_session(session: "Session") -> "TurnHandle":
            watcher.progress.cwd = session.place.cwd
            return session.start(text, options, images=images, listener=watcher)

        turn = await runtime.pool.one_turn(in_session, session_id, conversation.agent, "task", place)
        return await turn.result()

    with minding_stdin():
        if background:
            queue_task(common, format, submit)
        run_task(common, format, start)
