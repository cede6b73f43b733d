"""A task that runs in this process: its progress, its result and the exit status."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import anyio
import typer

from veil.cli import changes, describe
from veil.cli.options import Common, Json
from veil.cli.output import err, out, out_json
from veil.cli.progress import Progress
from veil.cli.running import EXIT_STATUS, Interrupted, run
from veil.core.asking import Approval
from veil.core.errors import UsageError, VeilError, ungrouped
from veil.core.events import Event, TurnEnded, TurnStarted
from veil.core.tasks import Task
from veil.core.wording import call_line, count, one_line

if TYPE_CHECKING:
    from veil.runtime.runtime import Runtime

_DENIALS_SHOWN = 5


@dataclass(frozen=True)
class Format:
    """The form of a task's result."""

    json: Json = False
    stream_json: Annotated[
        bool, typer.Option("--stream-json", help="Print each event as a line of JSON, the task last.")
    ] = False
    output_schema: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A JSON Schema that the answer must fit.")
    ] = None
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print no progress.")] = False

    def __post_init__(self) -> None:
        if self.json and self.stream_json:
            raise UsageError("Give --json or --stream-json, not both.")


class Watcher:
    """The listener of a foreground task. It prints the result as soon as there is one."""

    def __init__(self, format: Format) -> None:
        self.progress = Progress()
        self.scope: anyio.CancelScope | None = None
        self.task: Task | None = None
        self.ended = False
        self.fault: VeilError | None = None
        self.structured = format.output_schema is not None
        self._format = format
        self._silent = format.quiet or format.stream_json

    def __call__(self, event: Event) -> None:
        if self.ended:
            return
        if isinstance(event, TurnStarted | TurnEnded):
            self.task, self.ended = event.task, isinstance(event, TurnEnded)
        if not self._silent:
            self.progress(event)
        try:
            if self._format.stream_json and not out_json(event, indent=None):
                self._give_up()
            if isinstance(event, TurnEnded):
                self._result(event.task)
        except VeilError as error:
            self.fault = error
            self._give_up()

    async def follow(self, work: Awaitable[Task]) -> None:
        try:
            with ungrouped():
                async with anyio.create_task_group() as group:
                    self.scope = group.cancel_scope
                    if not self._silent:
                        group.start_soon(self.progress.tick)
                    self(TurnEnded(await work))  # for a task that had no need to run
                    group.cancel_scope.cancel()
        finally:
            self.progress.clear()

    def _give_up(self) -> None:
        """Nobody reads on, so no more tokens are spent."""
        if self.scope is not None and not self.ended:
            self.scope.cancel()

    def _result(self, task: Task) -> None:
        self.progress.clear()
        if self._format.json:
            out_json(task)
        elif not self._format.stream_json:
            print_answer(task, self.structured)
        explain_denials(task, self.progress.cwd)
        explain(task, self.progress.cwd)
        if not self._silent:
            spent = f"{count(task.steps, 'step')}, {describe.spent(task.usage)}"
            more = f" Go on with --session {task.session_id}" if task.status == "completed" else ""
            err(f"{spent}.{more}", "dim")


def run_task(
    common: Common, format: Format, start: Callable[["Runtime", Watcher], Awaitable[Task]]
) -> NoReturn:
    """`start` runs the turn, with the watcher as its listener."""
    watcher = Watcher(format)

    def tell(line: str) -> None:
        watcher.progress.line(line, "yellow")

    try:
        run(common, lambda runtime: watcher.follow(start(runtime, watcher)), tell=tell)
    except VeilError as error:
        if not watcher.ended:
            raise
        if not isinstance(error, Interrupted):  # the result is out, and stdout must hold only that
            err(f"veil: {error}", "red")
    if watcher.fault or watcher.task is None:
        raise watcher.fault or Interrupted()
    raise typer.Exit(EXIT_STATUS.get(watcher.task.status, 0))


def print_answer(task: Task, structured: bool = False) -> None:
    if _is_undecided(task):
        out("\n".join(changes.comparison(task.race)))
        return
    structured = structured and task.status == "completed"
    if isinstance(task.output, str) and not structured:
        out(task.output.rstrip("\n"))
    elif task.output is not None or structured:
        out_json(task.output)


def _is_undecided(task: Task) -> bool:
    """The result of a race that has no check is the comparison, until the user picks."""
    return bool(task.race) and task.status == "completed" and task.provider is None


def explain_denials(task: Task, cwd: str) -> None:
    denied = (*task.denied, *task.subagent_denied)
    for denial in denied[:_DENIALS_SHOWN]:
        err(f"{call_line(denial.call, cwd)}: {one_line(denial.reason, 400)}", "yellow")
    if len(denied) > _DENIALS_SHOWN:
        err(f"{len(denied) - _DENIALS_SHOWN} more were denied: see `veil tasks show {task.task_id}`.")


def explain(task: Task, cwd: str = "") -> None:
    """Say on stderr why the task stopped, and how it can go on."""
    if task.worktree:
        err(f"Its work is in {task.worktree}, on the branch {task.branch}.")
        err(f"See it, take it or drop it with: veil tasks diff|apply|discard {task.task_id}")
    if task.race and not _is_undecided(task):
        err("\n".join(changes.comparison(task.race)))
    if any(racer.files for racer in task.race) and task.provider is None:
        err(f"See or take a racer's changes with: veil tasks diff|pick {task.task_id} PROVIDER")
    if task.error is not None:
        err(task.error.message, "red" if task.status == "failed" else "yellow")
    elif task.status in ("interrupted", "cancelled"):
        err(f"The task was {task.status}.", "yellow")
    if isinstance(task.pending, Approval):
        err(f"It waits for approval of {call_line(task.pending.call, cwd)}.", "yellow")
    elif task.pending is not None:
        err(f"It asks: {task.pending.text}", "yellow")
    if task.status == "waiting":
        err(f"Answer with: veil tasks respond {task.task_id} TEXT")
    elif task.status in EXIT_STATUS:
        err(f"Resume with: veil tasks resume {task.task_id}")
