"""Running a command's coroutine with an open runtime, until it ends or a signal ends it."""

import gc
import os
import signal
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from veil.cli.options import Common
from veil.cli.output import err
from veil.core.errors import UsageError, VeilError

if TYPE_CHECKING:
    from veil.runtime.runtime import Runtime

T = TypeVar("T")

EXIT_STATUS = {"failed": 1, "limit": 3, "waiting": 3, "interrupted": 130, "cancelled": 130}
"""By a task's status. Any other is 0."""


class Interrupted(VeilError):
    def __init__(self) -> None:
        super().__init__("Interrupted.")


@contextmanager
def importing() -> Iterator[None]:
    """Modules live as long as the process, so the collector need not look at them, now or later."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(200_000)  # more than an engine's import makes, which comes later still
        gc.enable()


def stop_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *(() if under_nohup else (signal.SIGHUP,))]


def working_folder() -> Path:
    try:
        return Path.cwd()
    except OSError:
        raise UsageError("The working folder no longer exists. Change to one that does.") from None


def run(
    common: Common,
    work: Callable[["Runtime"], Awaitable[T]],
    *,
    tell: Callable[[str], None] = lambda line: err(line, "yellow"),
) -> T:
    """Let a `VeilError` out of the command: `main` reports it, with the right exit status.

    SIGINT, SIGTERM and SIGHUP cancel the work. This then raises `Interrupted`, once all is closed.
    A second SIGINT ends the process at once.
    """
    with importing():
        import asyncio

        import anyio

        from veil.app import open_runtime

    async def guarded() -> list[T]:
        scope, results = anyio.CancelScope(), []

        def stop() -> None:
            scope.cancel()
            # Not through the loop, which may be the very thing that is stuck.
            signal.signal(signal.SIGINT, lambda *_: os._exit(130))

        for number in stop_signals():
            asyncio.get_running_loop().add_signal_handler(number, stop)
        async with open_runtime(working_folder(), common.settings, common.trust, tell=tell) as runtime:
            with scope:
                results.append(await work(runtime))
        return results

    if results := anyio.run(guarded):
        return results[0]
    raise Interrupted
