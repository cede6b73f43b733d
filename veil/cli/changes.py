"""The commands that show and move changes to files, and the words for what they did."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from veil.cli import describe
from veil.cli.options import Common, Json, SessionId, grouped
from veil.cli.output import Style, err, out, out_json
from veil.cli.running import run
from veil.core.changes import Changes, some
from veil.core.tasks import Racer
from veil.core.wording import count, one_line

if TYPE_CHECKING:
    from veil.runtime.runtime import Runtime

TaskId = Annotated[str, typer.Argument(metavar="ID", help="A task's id, or four or more of its start.")]
Force = Annotated[bool, typer.Option("--force", help="Overwrite later changes that conflict.")]
Stat = Annotated[bool, typer.Option("--stat", help="Only list the files.")]

NO_CHANGES = "There are no changes to files."
_LISTED = 50
_STYLES: dict[str, Style] = {"+": "green", "-": "red", "@": "cyan", "d": "bold"}


def listing(changes: Changes, most: int | None = _LISTED) -> list[str]:
    files = changes.files
    lines = [f"  {file.status:<9}{file.path}  +{file.added} -{file.removed}" for file in files[:most]]
    return lines + [f"  and {len(files) - len(lines):,} more"] * (len(files) > len(lines))


def written(verb: str, changes: Changes) -> str:
    """What an undo or the like has just done."""
    if not changes.files:
        return "No file was changed."
    return "\n".join([f"{verb} {count(len(changes.files), 'file')}:", *listing(changes)])


def comparison(racers: Sequence[Racer]) -> list[str]:
    width, lines = max(len(racer.name) for racer in racers), []
    for racer in racers:
        state: str = "passed" if racer.verified else racer.status
        if racer.error:
            state = "failed the check" if racer.error.kind == "verify" else f"{state} ({racer.error.kind})"
        facts = [
            state + ", chosen" * racer.chosen,
            f"{count(racer.files, 'file')} +{racer.added} -{racer.removed}",
            describe.duration(racer.seconds),
            describe.spent(racer.usage),
            *([f"CHANGED TESTS: {some(racer.changed_tests, 5)}"] if racer.changed_tests else []),
        ]
        lines.append(f"{one_line(racer.name):<{width}}  {'; '.join(facts)}")
    return lines


def print_written(verb: str, changes: Changes, json: bool) -> None:
    if json:
        out_json(changes)
    else:
        out(written(verb, changes))
    _warn(changes)


def _print_diff(changes: Changes, stat: bool, json: bool) -> None:
    if json:
        out_json(changes)
    elif not changes.files:
        err(NO_CHANGES)
    elif stat:
        out("\n".join(listing(changes, None)))
    else:
        for line in changes.diff.removesuffix("\n").split("\n"):
            out(line, _STYLES.get(line[:1]))
    _warn(changes)


def _warn(changes: Changes) -> None:
    for warning in changes.warnings:
        err(warning, "yellow")


@grouped
def diff(
    *,
    id: SessionId,
    whole: Annotated[bool, typer.Option("--all", help="Of all its turns together.")] = False,
    stat: Stat = False,
    json: Json = False,
    common: Common,
) -> None:
    """Show the last turn's changes to files."""
    _print_diff(run(common, lambda runtime: runtime.files.diff(id, whole=whole)), stat, json)


@grouped
def undo(*, id: SessionId, force: Force = False, json: Json = False, common: Common) -> None:
    """Take back the last turn's changes to files."""
    print_written("The undo changed", run(common, lambda runtime: runtime.files.undo(id, force=force)), json)


@grouped
def redo(*, id: SessionId, force: Force = False, json: Json = False, common: Common) -> None:
    """Take back the last undo."""
    print_written("The redo changed", run(common, lambda runtime: runtime.files.redo(id, force=force)), json)


@grouped
def task_diff(
    *,
    id: TaskId,
    provider: Annotated[str | None, typer.Argument(metavar="[PROVIDER]", help="One of its racers.")] = None,
    stat: Stat = False,
    json: Json = False,
    common: Common,
) -> None:
    """Show what a task, its worktree or a racer changed."""

    async def read(runtime: "Runtime") -> Changes:
        task = await runtime.tasks.get(id)
        if provider is None and task.race and not any(racer.chosen for racer in task.race):
            names = "|".join(racer.name for racer in task.race)
            err(f"No racer is picked yet. See one's changes with: veil tasks diff {id} {names}", "yellow")
        return await runtime.files.task_diff(id, provider)

    _print_diff(run(common, read), stat, json)


@grouped
def pick(
    *,
    id: TaskId,
    provider: Annotated[str, typer.Argument(metavar="PROVIDER", help="One of its racers.")],
    force: Force = False,
    json: Json = False,
    common: Common,
) -> None:
    """Take one racer's changes. The session goes on from it."""
    changes = run(common, lambda runtime: runtime.races.pick(id, provider, force=force))
    print_written("The pick changed", changes, json)


@grouped
def apply(*, id: TaskId, force: Force = False, json: Json = False, common: Common) -> None:
    """Bring a worktree's changes into the project, and remove it."""
    print_written("Applied to", run(common, lambda runtime: runtime.files.apply(id, force=force)), json)


@grouped
def discard(*, id: TaskId, json: Json = False, common: Common) -> None:
    """Delete a task's worktree and branch, with their changes."""
    task = run(common, lambda runtime: runtime.files.discard(id))
    if json:
        out_json(task)
    else:
        out(f"Removed the worktree and the branch of task {task.task_id}.")
