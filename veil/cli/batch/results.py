"""Writing a batch's results as they come, and its exit status."""

import fcntl
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import anyio

from veil.cli.batch.display import Display
from veil.cli.output import out_json
from veil.cli.running import Interrupted
from veil.core.batches import Batch
from veil.core.encoding import dumps
from veil.core.errors import UsageError, VeilError, ungrouped
from veil.core.messages import JsonObject

if TYPE_CHECKING:
    from veil.runtime.runtime import Runtime

_RESULT_START = b'{"task_id"'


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
        if regular and not _holds_only_results(path):
            raise UsageError(f"{path} holds something other than results. Remove it, or name another file.")
        yield put


def _holds_only_results(path: Path) -> bool:
    """Judged by its start, which a kill may have cut anywhere."""
    with suppress(OSError), path.open("rb") as file:
        return _RESULT_START.startswith(file.read(len(_RESULT_START)).strip())
    return False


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


def exit_status(batch: Batch) -> int:
    if batch.counts.keys() & {"failed", "cancelled"} and batch.resets_at is None:
        return 1
    return 0 if batch.counts.get("completed", 0) == batch.total else 3
