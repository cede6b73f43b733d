"""`serialize`: one run of a command at a time, over all the Veil processes of one home."""

import fcntl
import hashlib
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import IO

import anyio

from veil.core.errors import EngineError
from veil.settings.places import find_home

_held: ContextVar[tuple[IO[bytes], ...]] = ContextVar("held", default=())


@asynccontextmanager
async def alone(command: str) -> AsyncIterator[None]:
    """Wait for the command to be free. The lock ends with the process, however that ends.

    A run that the holder itself has started, for a subagent or a summary, does not wait: it would for ever.
    """
    path = find_home() / "locks" / hashlib.sha256(os.fsencode(command)).hexdigest()[:32]
    if any(lock.name == str(path) and not lock.closed for lock in _held.get()):
        yield
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("ab")
    except OSError as error:
        raise EngineError("unavailable", f"Cannot lock {path}: {error.strerror}.") from None
    with file:
        while not _lock(file):
            await anyio.sleep(0.03)
        outer = _held.set((*_held.get(), file))
        try:
            yield
        finally:
            _held.reset(outer)


def _lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
