"""What every engine that drives a CLI needs: its environment, its output and a watchdog."""

import json
import math
import os
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager, suppress

import anyio
from anyio.abc import ByteReceiveStream

from veil.core.errors import EngineError
from veil.core.messages import JsonObject

MAX_LINE = 32 << 20

_ALLOWED = frozenset(
    {
        *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "TERM", "TMPDIR", "TZ", "LANG", "LANGUAGE"),
        *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"),
        *("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS"),
        "DBUS_SESSION_BUS_ADDRESS",  # the way to a login that is kept in the desktop's keyring
    }
)


def environment(extra: Mapping[str, str], *inherit: str) -> dict[str, str]:
    """The allowlisted variables, those named in `inherit`, and `extra`. A stray API key is not among them."""
    return {
        name: value
        for name, value in os.environ.items()
        if name.upper() in _ALLOWED or name in inherit or name.startswith(("LC_", "XDG_"))
    } | dict(extra)


async def lines(stream: ByteReceiveStream) -> AsyncIterator[bytes]:
    """The lines of a CLI's output, without their ends. Raises `EngineError` on one over `MAX_LINE`."""
    line = bytearray()
    async for chunk in stream:
        for index, piece in enumerate(chunk.split(b"\n")):
            if index:
                yield bytes(line)
                line.clear()
            line += piece
            if len(line) > MAX_LINE:
                raise EngineError("crashed", f"It printed a line of more than {MAX_LINE >> 20} MiB.")
    if line:
        yield bytes(line)


def decode(line: bytes) -> JsonObject | None:
    """None for a line that cannot be an event, such as the banner of a wrapper script."""
    if not line.startswith(b"{"):
        return None
    try:
        event: JsonObject = json.loads(line)
    except (ValueError, RecursionError):
        raise EngineError("crashed", f"It printed a broken event, not JSON: {line[:200]!r}") from None
    return event


class Tail:
    """The end of a CLI's stderr, for the message when it dies."""

    def __init__(self) -> None:
        self._bytes = b""

    async def follow(self, stream: ByteReceiveStream) -> None:
        with suppress(anyio.ClosedResourceError):
            async for chunk in stream:
                self._bytes = (self._bytes + chunk)[-2000:]

    def __str__(self) -> str:
        return self._bytes.decode(errors="replace").strip()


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
