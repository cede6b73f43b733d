"""`veil task --batch`: its flags, its progress and its output."""

import fcntl
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import anyio
import typer

from veil.cli import describe
from veil.cli.options import Common, positive
from veil.cli.output import err, is_terminal, one_line, out, out_json, paint, write
from veil.cli.running import Interrupted, run
from veil.core.batches import CONCURRENCY, Batch, BatchOrder
from veil.core.encoding import dumps
from veil.core.errors import UsageError, VeilError, ungrouped
from veil.core.messages import Image, JsonObject
from veil.core.tasks import TurnOptions

if TYPE_CHECKING:
    from veil.runtime.batch.reading import BatchFile
    from veil.runtime.runtime import Runtime

_BAR = 20
_LOG_SECONDS = 10
"""Between lines of progress where there is no terminal."""
_FAILURES_SHOWN = 5


@dataclass(frozen=True)
class BatchFlags:
    batch: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Run a task for each row: JSON Lines, CSV or text.")
    ] = None
    template: Annotated[
        str | None, typer.Option(metavar="TEXT", help='A batch\'s prompt, such as "Fix {path}".')
    ] = None
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a batch's results here, not to stdout.")
    ] = None
    concurrency: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Run this many items at once. [default: 4]")
    ] = None
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Go on with a batch's failed items too.")
    ] = False
    fresh: Annotated[bool, typer.Option("--fresh", help="Start a batch anew, paying for every item.")] = False
    batch_max_steps: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=10**15, help="Model calls for the whole batch.")
    ] = None
    batch_max_tokens: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=10**15, help="Tokens for the whole batch.")
    ] = None
    batch_max_usd: Annotated[
        float | None, typer.Option(metavar="X", callback=positive, help="Dollars for the whole batch.")
    ] = None

    def __post_init__(self) -> None:
        given = [name for name, value in vars(self).items() if value not in (None, False)]
        if self.batch is None and given:
            raise UsageError(f"--{given[0].replace('_', '-')} is for a batch. Give --batch FILE too.")
        with suppress(OSError):
            if self.batch and self.output and self.output.samefile(self.batch):
                raise UsageError("--output would overwrite the batch's own file. Name another.")

    def order(
        self, agent: str | None, options: TurnOptions, images: Sequence[Image], worktree: bool
    ) -> BatchOrder:
        files = ["-" if _is_stream(p) else os.path.realpath(p or "") for p in (self.batch, self.output)]
        return BatchOrder(
            title=str(self.batch),
            key="\n".join(files),
            concurrency=self.concurrency or CONCURRENCY,
            max_steps=self.batch_max_steps,
            max_tokens=self.batch_max_tokens,
            max_usd=self.batch_max_usd,
            retry_failed=self.retry_failed,
            fresh=self.fresh,
            agent=agent,
            options=options,
            images=tuple(images),
            worktree=worktree,
        )


def _is_stream(path: Path | None) -> bool:
    return path is None or str(path) == "-" or str(path).startswith(("/dev/fd/", "/dev/std", "/dev/null"))


class Display:
    """Progress on stderr: a bar in a terminal, and elsewhere a line now and then."""

    def __init__(self, first: Batch, quiet: bool) -> None:
        self._first, self._began, self._quiet = first, time.monotonic(), quiet
        self._live, self._shown, self._failures = is_terminal(sys.stderr), False, 0

    async def keep_up(self, runtime: "Runtime") -> None:
        """Run until cancelled."""
        while not self._quiet:
            # Counting takes longer in a longer batch.
            await anyio.sleep(max(0.25, self._first.total / 10_000) if self._live else _LOG_SECONDS)
            batch = await runtime.batches.get(self._first.batch_id)
            if not self._live:
                err(self._status(batch), "dim")
                continue
            filled = _BAR * batch.done // max(batch.total, 1)
            with suppress(OSError):  # the terminal has closed
                width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
                line = one_line(f"{'█' * filled}{'░' * (_BAR - filled)} {self._status(batch)}", width - 1)
                self._shown = write(sys.stderr, "\r\x1b[K" + paint(line, None, sys.stderr))

    def result(self, number: int, line: JsonObject) -> None:
        self.clear()
        if line["status"] != "completed" and (failures := self._failures + 1) <= _FAILURES_SHOWN:
            self._failures = failures
            cause = line["error"].message if line["error"] else f"It is {line['status']}."
            err(f"Item {number}: {one_line(cause, 300)}", "yellow")

    def clear(self) -> None:
        if self._shown:
            self._shown = not write(sys.stderr, "\r\x1b[K")

    def _status(self, batch: Batch) -> str:
        parts = [summary(batch)]
        if (done := batch.done - self._first.done) > 0:
            left = (time.monotonic() - self._began) / done * (batch.total - batch.done)
            parts.append(f"{describe.duration(left)} left")
        return ", ".join([*parts, *([f"on {' + '.join(batch.providers)}"] if batch.providers else [])])


def summary(batch: Batch) -> str:
    others = {
        "failed": "failed",
        "limit": "stopped by a limit",
        "cancelled": "cancelled",
        "waiting": "waiting",
    }
    counts = [f"{count:,} {others[status]}" for status, count in batch.counts.items() if status in others]
    spend = f"{batch.tokens:,} tokens" if batch.cost_usd is None else describe.dollars(batch.cost_usd)
    return ", ".join([f"{batch.done:,}/{batch.total:,} done", *counts, spend])


def exit_status(batch: Batch) -> int:
    if batch.counts.keys() & {"failed", "cancelled"}:
        return 1
    return 0 if batch.counts.get("completed", 0) == batch.total else 3


@contextmanager
def results_to(path: Path | None) -> Iterator[Callable[[JsonObject], bool]]:
    """A function that writes a line, and says whether anyone still reads.

    The store has every result, so each run writes the file anew, once it has a first line for it.
    """
    if path is None or str(path) == "-":
        yield lambda line: out_json(line, indent=None)
        return
    try:
        file = path.open("ab", buffering=0)
    except OSError as error:
        raise UsageError(f"{path}: cannot be written: {error.strerror}.") from None
    regular, size = stat.S_ISREG(os.fstat(file.fileno()).st_mode), 0

    def put(line: JsonObject) -> bool:
        nonlocal size
        rest = data = f"{dumps(line)}\n".encode()
        try:
            if regular and not size:
                file.truncate(0)
            while rest:
                rest = rest[file.write(rest) :]
        except OSError as error:
            with suppress(OSError):
                file.truncate(size)
            raise VeilError(f"{path}: cannot be written: {error.strerror}. No result is lost.") from None
        size += len(data)
        return True

    with file:
        try:
            if regular:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"Another run is writing {path}. Wait for it, or stop it.") from None
        yield put


async def report(runtime: "Runtime", batch: Batch, put: Callable[[JsonObject], bool], quiet: bool) -> None:
    """Write each result once it and all before it are there."""
    display, number = Display(batch, quiet), 0
    try:
        with ungrouped():
            async with anyio.create_task_group() as group:
                group.start_soon(display.keep_up, runtime)
                async for line in runtime.batches.results(batch.batch_id):
                    display.result(number := number + 1, line)
                    if not put(line):
                        raise Interrupted
                group.cancel_scope.cancel()
    finally:
        display.clear()


def run_batch(
    common: Common, flags: BatchFlags, order: BatchOrder, *, background: bool, json: bool, quiet: bool
) -> NoReturn:
    started: list[Batch] = []

    async def work(runtime: "Runtime") -> Batch:
        with ExitStack() as stack:
            copy = stack.enter_context(runtime.host.children.scratch()) / "batch"
            items = await anyio.to_thread.run_sync(_read, flags, copy, abandon_on_cancel=True)
            put = stack.enter_context(results_to(flags.output))
            started.append(batch := await runtime.batches.start(order, items))
            if batch.done:
                before = f"{batch.done:,} of {describe.count(batch.total, 'item')} finished in an earlier run"
                err(f"{before}. --fresh would run them again.", "dim")
            if not background:
                async with runtime.batches.running(batch.batch_id):
                    await report(runtime, batch, put, quiet)
                return await runtime.batches.get(batch.batch_id)
        await runtime.batches.hand_over(batch.batch_id)
        if not _is_stream(flags.output):
            runtime.queue.detach("batches", "results", batch.batch_id, "--quiet", f"--output={flags.output}")
        return batch

    try:
        batch = run(common, work)
    except Interrupted:
        if started:
            err("The batch is paused. The same command goes on with it.", "yellow")
        raise typer.Exit(130) from None
    if json and (background or not _is_stream(flags.output)):
        out_json(batch)
    elif background:
        out(batch.batch_id)
    if background:
        err(f"See how it goes with: veil batches show {batch.batch_id}", "dim")
        raise typer.Exit
    if status := exit_status(batch):
        err(f"{summary(batch)}. To go on with the rest, add --retry-failed or raise the limit.", "yellow")
    elif not quiet:
        err(f"{summary(batch)}.", "dim")
    raise typer.Exit(status)


def _read(flags: BatchFlags, copy: Path) -> "BatchFile":
    """From a copy, since the file is read more than once, and may be a pipe or change meanwhile."""
    from veil.runtime.batch.reading import MAX_BYTES, BatchFile

    piped = str(flags.batch) == "-"
    name = "stdin" if piped else str(flags.batch)
    try:
        with open(0 if piped else name, "rb", closefd=not piped) as source, copy.open("wb") as target:
            too_large = os.fstat(source.fileno()).st_size > MAX_BYTES
            while not too_large and (data := source.read(1 << 16)):
                target.write(data)
                too_large = target.tell() > MAX_BYTES
    except OSError as error:
        raise UsageError(f"{name}: cannot be read: {error.strerror}.") from None
    if too_large:
        raise UsageError(f"{name}: is larger than {MAX_BYTES >> 20} MiB. Split it.")
    items = BatchFile(copy, flags.template, name)
    for warning in items.warnings:
        err(warning, "yellow")
    return items
