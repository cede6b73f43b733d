"""`serialize`: one run of a command at a time, over all the Veil processes of one home."""

import hashlib
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from pathlib import Path

from veil.core.errors import EngineError
from veil.process.locks import in_turn
from veil.settings.places import find_home

_held: ContextVar[tuple[set[Path], ...]] = ContextVar("held", default=())
"""Each set is emptied when its lock ends, since a task that inherited it may live on."""


@asynccontextmanager
async def alone(command: str) -> AsyncIterator[None]:
    """Wait for the command to be free. The lock ends with the process, however that ends.

    A run that the holder itself has started, for a subagent or a summary, does not wait: it would for ever.
    """
    path = find_home() / "locks" / hashlib.sha256(os.fsencode(command)).hexdigest()[:32]
    if any(path in lock for lock in _held.get()):
        yield
        return
    async with AsyncExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            await stack.enter_async_context(in_turn(path))
        except OSError as error:
            raise EngineError("unavailable", f"Cannot lock {path}: {error.strerror}.") from None
        lock = {path}
        stack.callback(lock.clear)
        stack.callback(_held.reset, _held.set((*_held.get(), lock)))
        yield
