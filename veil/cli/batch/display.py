"""A batch's progress, on stderr."""

import sys
import time
from typing import TYPE_CHECKING

import anyio

from veil.cli import describe
from veil.cli.live import LiveLine
from veil.cli.output import err, is_terminal
from veil.core.batches import Batch
from veil.core.errors import StoreError
from veil.core.messages import JsonObject
from veil.core.wording import one_line

if TYPE_CHECKING:
    from veil.runtime.runtime import Runtime

_BAR = 20
_LOG_SECONDS = 10
"""Between lines of progress where there is no terminal."""
_FAILURES_SHOWN = 5


class Display:
    """Progress on stderr: a bar in a terminal, and elsewhere a line now and then."""

    def __init__(self, first: Batch, quiet: bool) -> None:
        self._first, self._began, self._quiet = first, time.monotonic(), quiet
        self._live, self._bar, self._failures = is_terminal(sys.stderr), LiveLine(sys.stderr), 0

    async def keep_up(self, runtime: "Runtime") -> None:
        """Run until cancelled."""
        while not self._quiet:
            # Counting takes longer in a longer batch.
            await anyio.sleep(max(0.25, self._first.total / 10_000) if self._live else _LOG_SECONDS)
            try:
                batch = await runtime.batches.get(self._first.batch_id)
            except StoreError:
                self.clear()
                err("The batch waits for its database.", "yellow")
                continue
            if not self._live:
                err(self._status(batch), "dim")
                continue
            filled = _BAR * batch.done // max(batch.total, 1)
            self._bar.show(f"{'█' * filled}{'░' * (_BAR - filled)} {self._status(batch)}")

    def result(self, number: int, line: JsonObject) -> None:
        self.clear()
        if line["status"] != "completed" and (failures := self._failures + 1) <= _FAILURES_SHOWN:
            self._failures = failures
            cause = line["error"].message if line["error"] else f"It is {line['status']}."
            err(f"Item {number}: {one_line(cause, 300)}", "yellow")

    def clear(self) -> None:
        self._bar.clear()

    def _status(self, batch: Batch) -> str:
        parts = [summary(batch)]
        if (done := batch.done - self._first.done) > 0 and not batch.sleeping_until:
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
    counts = [f"{number:,} {others[status]}" for status, number in batch.counts.items() if status in others]
    spend = (
        f"{batch.tokens:,} tokens"
        if batch.cost_usd is None
        else describe.dollars(batch.cost_usd, batch.estimated)
    )
    parts = [f"{batch.done:,}/{batch.total:,} done", *counts, spend]
    if batch.paused:
        parts.append("paused")
    elif batch.sleeping_until:
        parts.append(f"sleeping until {describe.moment(batch.sleeping_until)}")
    return ", ".join(parts)


def explain_pause(batch: Batch, advice: str) -> None:
    if batch.pause_reason and batch.resets_at:
        err(batch.pause_reason, "yellow")
        due = f"A provider is due again {describe.moment(batch.resets_at)}."
        err(f"{summary(batch)}. {due} {advice}", "yellow")
