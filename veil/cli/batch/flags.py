"""The flags of `veil task --batch`."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from veil.cli.options import positive
from veil.core.batches import CONCURRENCY, BatchOrder
from veil.core.errors import UsageError
from veil.core.messages import Image
from veil.core.tasks import TurnOptions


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
        files = ["-" if is_stream(p) else os.path.realpath(p or "") for p in (self.batch, self.output)]
        return BatchOrder(
            title=str(self.batch),
            key="\n".join(files),
            concurrency=self.concurrency or CONCURRENCY,
            max_steps=self.batch_max_steps,
            max_tokens=self.batch_max_tokens,
            max_usd=self.batch_max_usd,
            retry_failed=self.retry_failed,
            fresh=self.fresh,
            output=None if self.output is None or is_stream(self.output) else str(self.output.absolute()),
            agent=agent,
            options=options,
            images=tuple(images),
            worktree=worktree,
        )


def is_stream(path: Path | None) -> bool:
    return path is None or str(path) == "-" or str(path).startswith(("/dev/fd/", "/dev/std", "/dev/null"))
