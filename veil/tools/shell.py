"""bash: one command, a time limit, and the two ends of its output."""

import codecs
import errno
import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress

import anyio
from pydantic import Field

from veil.core.errors import SettingsError, ToolError
from veil.core.tools import Output, ToolContext
from veil.tools import sandbox
from veil.tools.function import Arguments, tool

END_BYTES = 15_000
"""How much is kept of the start of the output, and of its end."""

_UNATTENDED = {"PAGER": "cat", "GIT_PAGER": "cat", "GIT_EDITOR": "true", "GIT_TERMINAL_PROMPT": "0"}
_LINGER = 0.25
"""Seconds that helpers such as `> >(tee log)` get to finish after the shell has."""


class Command(Arguments):
    command: str = Field(min_length=1)
    timeout: float = Field(120, gt=0, le=3600, description="In seconds.")


class _Ends:
    """The start and the end of what arrives on a pipe, in constant memory."""

    def __init__(self, pipe: int) -> None:
        os.set_blocking(pipe, False)
        self._pipe, self._head, self._tail, self._size = pipe, b"", b"", 0
        self.closed = anyio.Event()

    async def follow(self) -> None:
        while not self.closed.is_set():
            await anyio.wait_readable(self._pipe)
            self.read()

    def read(self) -> None:
        """Take what the pipe holds now."""
        with suppress(BlockingIOError):
            for _ in range(16):  # as much as a pipe can hold, and then other tasks get their turn
                if not (chunk := os.read(self._pipe, 1 << 16)):
                    self.closed.set()
                    return
                room = END_BYTES - len(self._head)
                self._head += chunk[:room]
                self._tail = (self._tail + chunk[room:][-END_BYTES:])[-END_BYTES:]
                self._size += len(chunk)

    def text(self) -> str:
        missing = self._size - len(self._head) - len(self._tail)
        if not missing:
            return (self._head + self._tail).decode(errors="replace")
        # Neither cut may leave half a character.
        head = codecs.getincrementaldecoder("utf-8")("replace").decode(self._head)
        tail = self._tail.decode(errors="replace").lstrip("\ufffd")
        return f"{head}\n[{missing:,} bytes left out. To see them, send the output to a file.]\n{tail}"


@tool(Command, "shell", subject="command")
async def bash(arguments: Command, context: ToolContext) -> Output:
    """Run a command in a new bash shell in the working folder, and get its output and exit status.

    There is no terminal and no input. cd and variables do not carry over, and background processes end
    with the command, so start a server and use it in the same command. Long output is cut in the middle.
    """
    try:
        argv = ["bash", "-c", "--", arguments.command]
        if context.confinement:
            argv = sandbox.confine(argv, context.confinement, context)
        text, status, lingered = await _run(argv, arguments.timeout, context)
    except (OSError, ValueError, SettingsError) as error:
        if isinstance(error, OSError) and error.errno == errno.E2BIG:
            raise ToolError("The command is too long. Put it in a script with write_file.") from None
        raise ToolError(f"The command could not start: {error}") from None
    if status is None:
        note = f"[Stopped after {arguments.timeout:g} seconds. If it needs longer, raise timeout.]"
    elif status:
        note = f"[Exit status {status}]" if status > 0 else f"[Killed by signal {-status}]"
    else:
        note = "[Its background processes were ended.]" if lingered else ""
    return Output("\n".join(filter(None, [text.rstrip("\n"), note])) or "[No output]", is_error=status != 0)


async def _run(argv: Sequence[str], seconds: float, context: ToolContext) -> tuple[str, int | None, bool]:
    """The output, the exit status unless time ran out, and whether something outlived the shell."""
    # A pipe of our own, since asyncio would wait for whoever else holds one of its pipes.
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb"), os.fdopen(writer, "wb") as sink:
        ends, status = _Ends(reader), None
        async with context.children.spawn(
            argv,
            cwd=context.cwd,
            env={**context.environ, **_UNATTENDED},
            stdin=subprocess.DEVNULL,
            stdout=sink,
            stderr=sink,
            grace=2,
        ) as process:
            sink.close()
            async with anyio.create_task_group() as group:
                group.start_soon(ends.follow)
                with anyio.move_on_after(seconds):
                    status = await process.wait()
                with anyio.move_on_after(0 if status is None else _LINGER):
                    await ends.closed.wait()
                group.cancel_scope.cancel()
            lingered = not ends.closed.is_set()
        ends.read()
        return ends.text(), status, lingered
