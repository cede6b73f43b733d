"""`veil task --batch`: from the file to the exit status."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import anyio
import typer

from veil.cli.batch.display import explain_pause, summary
from veil.cli.batch.flags import BatchFlags, is_stream
from veil.cli.batch.results import exit_status, report, results_to
from veil.cli.options import Common
from veil.cli.output import err, out, out_json
from veil.cli.running import Interrupted, run
from veil.core.batches import Batch, BatchOrder
from veil.core.errors import UsageError
from veil.core.wording import count

if TYPE_CHECKING:
    from veil.runtime.batch.reading import BatchFile
    from veil.runtime.runtime import Runtime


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
                before = f"{batch.done:,} of {count(batch.total, 'item')} finished in an earlier run"
                err(f"{before}. --fresh would run them again.", "dim")
            if not background:
                async with runtime.batches.running(batch.batch_id):
                    await report(runtime, batch, put, quiet)
                return await runtime.batches.get(batch.batch_id)
        await runtime.batches.hand_over(batch.batch_id)
        return batch

    try:
        batch = run(common, work)
    except Interrupted:
        if started:
            err("The batch is paused. The same command goes on with it.", "yellow")
        raise typer.Exit(130) from None
    if json and (background or not is_stream(flags.output)):
        out_json(batch)
    elif background:
        out(batch.batch_id)
    if background:
        err(f"See how it goes with: veil batches show {batch.batch_id}", "dim")
        raise typer.Exit
    status = exit_status(batch)
    if batch.resets_at is not None:
        explain_pause(batch, "The same command goes on with it, and --wait sleeps until then.")
    elif status:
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
