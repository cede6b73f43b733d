"""Locks on files and folders, over all processes. The kernel drops one when its holder dies."""

import fcntl
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager
from pathlib import Path

import anyio


@contextmanager
def _locked(path: Path, how: int) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield descriptor
    finally:
        os.close(descriptor)


def exclusively(path: Path) -> AbstractContextManager[int]:
    """Wait until no other process holds the path, and hold it for the block."""
    return _locked(path, fcntl.LOCK_EX)


@asynccontextmanager
async def in_turn(path: Path) -> AsyncIterator[None]:
    """`exclusively`, with a wait that lets other tasks run and can be cancelled."""
    with ExitStack() as held:
        while True:
            try:
                held.enter_context(_locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB))
                break
            except BlockingIOError:
                await anyio.sleep(0.02)
        yield


def is_held(path: Path) -> bool:
    try:
        with _locked(path, fcntl.LOCK_SH | fcntl.LOCK_NB):
            return False
    except BlockingIOError:
        return True
    except (FileNotFoundError, NotADirectoryError):
        return False
