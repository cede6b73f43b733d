"""This process's stdin and stdout as a channel for lines of JSON-RPC, which nothing else can touch."""

import json
import os
import sys
from collections.abc import AsyncIterator
from contextlib import suppress

import anyio

MESSAGE_BYTES = 64 << 20


class Wire:
    """From now on, whatever else prints goes to stderr, and whatever else reads stdin finds it empty.

    Threads do the work, so any kind of file will do. They are left behind on a cancel, since a signal
    must end the process also while the other side is silent or is not reading.
    """

    def __init__(self) -> None:
        # Never closed: a thread that was left behind may still be using them.
        self._input = os.fdopen(os.dup(0), "rb", closefd=False)
        self._output = os.fdopen(os.dup(1), "wb", closefd=False)
        with open(os.devnull) as nothing:  # noqa: PTH123
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        self._reader, self._writer = anyio.CapacityLimiter(1), anyio.CapacityLimiter(1)

    async def __aiter__(self) -> AsyncIterator[str]:
        while (line := await self.read()) is not None:
            yield line

    async def read(self) -> str | None:
        """The next line that is not blank, or None at the end. One that is too long is refused here."""
        while line := await self._piece():
            if len(line) > MESSAGE_BYTES:
                await self.refuse(-32600, f"The message has more than {MESSAGE_BYTES >> 20} MiB. Send less.")
                while line and not line.endswith(b"\n"):
                    line = await self._piece()
            elif line.strip():
                return line.decode("utf-8-sig", errors="replace")
        return None

    async def write(self, text: str) -> None:
        """Whole lines, in the order of the calls. They are dropped if the other side has gone."""

        def write() -> None:
            with suppress(OSError):
                self._output.write(text.encode(errors="replace"))
                self._output.flush()

        await anyio.to_thread.run_sync(write, abandon_on_cancel=True, limiter=self._writer)

    async def flush(self) -> None:
        """`write` has done it. This is for callers that take the wire for a file."""

    async def refuse(self, code: int, message: str) -> None:
        """Answer a line whose id is not known."""
        error = {"code": code, "message": message}
        await self.write(json.dumps({"jsonrpc": "2.0", "id": None, "error": error}) + "\n")

    async def _piece(self) -> bytes:
        try:
            return await anyio.to_thread.run_sync(
                self._input.readline, MESSAGE_BYTES + 1, abandon_on_cancel=True, limiter=self._reader
            )
        except OSError:  # a socket that was reset, or a terminal that has closed
            return b""
