"""`veil batches`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from veil.cli import describe
from veil.cli.batch.display import explain_pause, summary
from veil.cli.batch.results import exit_status, report, results_to
from veil.cli.options import Common, Json, PageFlags, grouped, new_app
from veil.cli.output import err, out, out_json, out_table
from veil.cli.running import run
from veil.core.batches import Batch
from veil.core.wording import one_line

if TYPE_CHECKING:
    from veil.runtime.runtime import Runtime

app = new_app(invoke_without_command=True)

BatchId = Annotated[str, typer.Argument(metavar="ID", help="A batch's id, or four or more of its start.")]


@app.callback()
@grouped
def _batches(*, context: typer.Context, json: Json = False, common: Common) -> None:
    if context.invoked_subcommand is None:
        _list(common, PageFlags(), json)


@app.command("list")
@grouped
def list_batches(*, page: PageFlags, json: Json = False, common: Common) -> None:
    """List the batches, newest first."""
    _list(common, page, json)


def _list(common: Common, page: PageFlags, json: bool) -> None:
    batches = run(common, lambda runtime: runtime.batches.list(page.limit, page.offset))
    if json:
        out_json(batches)
        return
    out_table(
        ("batch", "started", "progress", "file"),
        ((b.batch_id, describe.moment(b.created_at), summary(b), b.title) for b in batches),
        empty="There are no batches. Start one with `veil task --batch FILE`.",
    )


@app.command()
@grouped
def show(*, id: BatchId, json: Json = False, common: Common) -> None:
    """Show a batch's progress."""
    _print(run(common, lambda runtime: runtime.batches.get(id)), json)


@app.command()
@grouped
def results(
    *,
    id: BatchId,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write here, not to stdout.")] = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print no progress.")] = False,
    json: Json = False,
    common: Common,
) -> None:
    """Print the results as JSON Lines in input order, waiting for those that workers have yet to finish."""

    async def follow(runtime: "Runtime") -> Batch:
        batch = await runtime.batches.get(id)
        with results_to(output) as put:
            await report(runtime, batch, put, quiet)
        return await runtime.batches.get(id)

    batch = run(common, follow)
    explain_pause(batch, f"Go on with: veil batches resume {batch.batch_id}")
    raise typer.Exit(exit_status(batch))


@app.command()
@grouped
def resume(*, id: BatchId, json: Json = False, common: Common) -> None:
    """Go on with a paused batch in the background."""

    async def hand_over(runtime: "Runtime") -> Batch:
        await runtime.batches.hand_over(id)
        return await runtime.batches.get(id)

    batch = run(common, hand_over)
    _print(batch, json)
    if batch.done < batch.total and not batch.paused:
        err(f"It goes on in the background. Wait for it with: veil batches results {batch.batch_id}", "dim")


@app.command()
@grouped
def cancel(*, id: BatchId, json: Json = False, common: Common) -> None:
    """Cancel the items that are not finished."""
    _print(run(common, lambda runtime: runtime.batches.cancel(id)), json)


def _print(batch: Batch, json: bool) -> None:
    if json:
        out_json(batch)
        return
    running = f", {batch.counts['running']:,} running" if "running" in batch.counts else ""
    where = f" on {' + '.join(batch.providers)}" if batch.providers else ""
    out(f"Batch {batch.batch_id} of {one_line(batch.title)}: {summary(batch)}{running}{where}.")
    if batch.paused:
        due = f", from {describe.moment(batch.resets_at)}" if batch.resets_at else ""
        err(batch.pause_reason or "Its process has ended.")
        err(f"Go on{due}: veil batches resume {batch.batch_id}")
