"""What every engine that drives a CLI needs: its environment, its output and a watchdog."""

import json
import math
import os
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager

import anyio
from anyio.abc import ByteReceiveStream

from veil.core.errors import EngineError
from veil.core.messages import JsonObject
from veil.process import proxies, stdio
from veil.process.stdio import Tail as Tail
from veil.settings.places import expand_user

_KEYRING = "DBUS_SESSION_BUS_ADDRESS"  # the way to a login that is kept in the desktop's keyring


def environment(extra: Mapping[str, str], *inherit: str) -> dict[str, str]:
    """The allowlisted variables, those named in `inherit`, and `extra` with `~` expanded as a shell would.

    Loopback skips any proxy, and so does a local address in a variable whose name ends in `_URL`.
    """
    env = stdio.allowlisted(os.environ, (_KEYRING, *inherit))
    for name, value in extra.items():
        parts = value.split(os.pathsep) if name.endswith("PATH") else [value]
        env[name] = os.pathsep.join(map(expand_user, parts))
    return proxies.for_child(env, *(value for name, value in env.items() if name.endswith("_URL")))


async def lines(stream: ByteReceiveStream) -> AsyncIterator[bytes]:
    """The lines of a CLI's output, without their ends. Raises `EngineError` on one that is too long."""
    try:
        async for line in stdio.lines(stream):
            yield line
    except stdio.LineTooLong as error:
        raise EngineError("crashed", f"It printed {error}.") from None


def decode(line: bytes) -> JsonObject | None:
    """None for a line that cannot be an event, such as the banner of a wrapper script."""
    if not line.startswith(b"{"):
        return None
    try:
        event: JsonObject = json.loads(line)
    except (ValueError, RecursionError):
        raise EngineError("crashed", f"It printed a broken event, not JSON: {line[:200]!r}") from None
    return event


class Watchdog:
    """Fails a run that shows no sign of life for `seconds`. Time spent on Veil's side does not count."""

    def __init__(self, seconds: float, setting: str = "idle_timeout") -> None:
        self._seconds, self._setting = seconds, setting
        self._pauses = 0
        self._scope = anyio.CancelScope()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Guard the block, once. Raises a `silent` `EngineError` from it."""
        self.feed()
        with self._scope:
            yield
        if self._scope.cancelled_caught:
            raise EngineError(
                "silent", f"No output for {self._seconds:g} s. If it is only slow, raise {self._setting}."
            )

    def feed(self) -> None:
        self._scope.deadline = math.inf if self._pauses else anyio.current_time() + self._seconds

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For while a tool runs or the user thinks."""
        self._pauses += 1
        self.feed()
        try:
            yield
        finally:
            self._pauses -= 1
            self.feed()
