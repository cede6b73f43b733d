"""The commands of one session: the one that runs now, those in the background, and their saved output."""

import errno
import itertools
import math
import os
import re
import subprocess
import sys
import termios
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import anyio
from anyio.abc import TaskGroup, TaskStatus

from veil.core.errors import NotFound, SettingsError, ToolError, ungrouped
from veil.core.tools import ToolContext
from veil.core.wording import one_line
from veil.tools import sandbox
from veil.tools.capture import Capture

MOST_RUNNING = 16
MOST_KEPT = 32
"""Processes that have ended, and files of saved output. The oldest go first."""

_UNATTENDED = {"PAGER": "cat", "GIT_PAGER": "cat", "GIT_EDITOR": "true", "GIT_TERMINAL_PROMPT": "0"}
_LINGER = 0.25
"""Seconds that helpers such as `> >(tee log)` get to finish after the shell has."""
_AMPERSAND = re.compile(r"(?<![&>|<])&(\s|$|\))(?!.*\b(wait|kill)\b)", re.DOTALL)


@dataclass(frozen=True, slots=True)
class ProcessInfo:
    """A background process, for front ends."""

    id: int
    command: str
    started_at: float
    running: bool
    exit_status: int | None
    """None while it runs, and if it was stopped. A signal's number is negative."""
    recent_output: str
    state: str
    """Such as "is running" or "exited with status 1"."""


class ShellProcess:
    """One `bash -c`, with all that it starts."""

    def __init__(self, command: str, output: Capture) -> None:
        self.command, self.output, self.started_at = command, output, time.time()
        self.status: int | None = None
        self.left_children = False
        self.greeting = ""
        """What the call that started it has shown, until the next call looks at it."""
        self.ended = anyio.Event()
        self.watchers = 0
        """Calls that will report its end themselves."""
        self._stopping, self._closed = anyio.CancelScope(), anyio.Event()
        self._descriptor = -1

    async def run(
        self,
        argv: Sequence[str],
        context: ToolContext,
        seconds: float = math.inf,
        *,
        terminal: bool = False,
        task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED,
    ) -> None:
        """Until it ends, is stopped or runs out of time."""
        # Descriptors of our own, since asyncio would wait for whoever else holds one of its pipes.
        self._descriptor, theirs = _terminal() if terminal else os.pipe()
        os.set_blocking(self._descriptor, False)
        try:
            with os.fdopen(theirs, "wb") as sink:
                async with context.children.spawn(
                    argv,
                    cwd=context.cwd,
                    env={**context.environ, **_UNATTENDED, **({"TERM": "dumb"} if terminal else {})},
                    stdin=sink if terminal else subprocess.DEVNULL,
                    stdout=sink,
                    stderr=sink,
                    grace=2,
                    on_orphans=lambda: setattr(self, "left_children", True),
                ) as process:
                    sink.close()
                    task_status.started()
                    async with anyio.create_task_group() as group:
                        group.start_soon(self._follow)
                        with self._stopping, anyio.move_on_after(seconds):
                            self.status = await process.wait()
                        with anyio.move_on_after(0 if self.status is None else _LINGER):
                            await self._closed.wait()
                        group.cancel_scope.cancel()
            self._read()
            self.output.feed(b"", last=True)
            if context.confinement and sys.platform == "linux":
                # It ends what is left in it before Veil can look, and may itself be found as it ends.
                self.left_children = not terminal and _AMPERSAND.search(self.command) is not None
        finally:
            anyio.notify_closing(self._descriptor)
            os.close(self._descriptor)
            self.ended.set()

    async def stop(self) -> None:
        self._stopping.cancel()
        await self.ended.wait()

    async def type(self, text: str) -> None:
        data = text.encode(errors="replace")
        with anyio.move_on_after(10), suppress(OSError, anyio.ClosedResourceError, anyio.BusyResourceError):
            while data and not self.ended.is_set():
                try:
                    data = data[os.write(self._descriptor, data) :]
                except BlockingIOError:
                    await anyio.wait_writable(self._descriptor)
        if data:
            state = "has ended" if self.ended.is_set() else "does not read its input"
            raise ToolError(f"The process {state}, so the last {len(data):,} bytes were not written.")

    @contextmanager
    def watched(self) -> Iterator[None]:
        self.watchers += 1
        try:
            yield
        finally:
            self.watchers -= 1

    @property
    def state(self) -> str:
        if not self.ended.is_set():
            return "is running"
        if self.status is None:
            return "was stopped"
        return (
            f"exited with status {self.status}"
            if self.status >= 0
            else f"was killed by signal {-self.status}"
        )

    async def _follow(self) -> None:
        while not self._closed.is_set():
            await anyio.wait_readable(self._descriptor)
            self._read()

    def _read(self) -> None:
        for _ in range(16):  # as much as a pipe can hold, and then other tasks get their turn
            try:
                chunk = os.read(self._descriptor, 1 << 16)
            except BlockingIOError:
                return
            except OSError:  # which is how Linux says that a terminal's other side is closed
                chunk = b""
            if not chunk:
                self._closed.set()
                return
            self.output.feed(chunk)


def _terminal() -> tuple[int, int]:
    """Programs write to a terminal a line at a time, and REPLs prompt on one. This one alters no text."""
    ours, theirs = os.openpty()
    modes = termios.tcgetattr(theirs)
    modes[1] &= ~termios.OPOST
    modes[3] &= ~(termios.ECHO | termios.ICANON)
    modes[6][termios.VMIN], modes[6][termios.VTIME] = 1, 0
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    termios.tcsetwinsize(theirs, (50, 200))
    return ours, theirs


class Processes:
    """Background processes and saved output need the block of `open`, and end with it."""

    def __init__(self) -> None:
        self.on_exit: Callable[[str], None] = lambda text: None
        """Gets a line for people when a background process ends while no call watches it."""
        self._group: TaskGroup | None = None
        self._background: dict[int, ShellProcess] = {}
        self._ids, self._file_numbers = itertools.count(1), itertools.count(1)
        self._loopback = sandbox.Loopback()
        self._scratch = ExitStack()
        self._folder: Path | None = None
        self._files: deque[Path] = deque()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        with self._scratch, ungrouped():
            async with anyio.create_task_group() as self._group:
                yield
                self._group.cancel_scope.cancel()

    def list(self) -> tuple[ProcessInfo, ...]:
        """The background processes, oldest first."""
        return tuple(
            ProcessInfo(
                id,
                each.command,
                each.started_at,
                not each.ended.is_set(),
                each.status,
                each.output.recent,
                each.state,
            )
            for id, each in self._background.items()
        )

    async def stop(self, id: int) -> None:
        """Returns once it has ended. The model is told. Raises `NotFound`."""
        await self.get(id).stop()

    def get(self, id: int) -> ShellProcess:
        if id not in self._background:
            raise NotFound(f"This session has no process {id}. Processes end when Veil closes the session.")
        return self._background[id]

    async def run(self, command: str, seconds: float, context: ToolContext) -> ShellProcess:
        """Run a command to its end."""
        process = self._new(command, context)
        with _starting(), ungrouped():
            argv = self._argv(command, context)
            async with reporting(process, context):
                await process.run(argv, context, seconds)
        return process

    async def start(self, command: str, context: ToolContext) -> int:
        """Start a command in the background, and give its id."""
        assert self._group is not None
        ended = [id for id, each in self._background.items() if each.ended.is_set()]
        if len(self._background) - len(ended) >= MOST_RUNNING:
            raise ToolError(f"{MOST_RUNNING} processes are running already. Stop one with process.")
        for id in ended[:-MOST_KEPT]:
            del self._background[id]
        process, id = self._new(command, context), next(self._ids)

        async def keep(argv: Sequence[str], task_status: TaskStatus[None]) -> None:
            await process.run(argv, context, terminal=True, task_status=task_status)
            if not process.watchers:
                self.on_exit(news := f"Background process {id} ({one_line(command)}) {process.state}.")
                # Without the output, which must not reach the model in the user's voice.
                context.notify(f"{news} process(id={id}) shows its last output.")

        with _starting(), process.watched():
            if context.confinement and not context.confinement.network:
                await self._loopback.open(self._group, context)
            # The trap keeps `server &` alive, which is how many would write it.
            await self._group.start(keep, self._argv(f"trap wait EXIT; {command}", context))
        self._background[id] = process
        return id

    def _argv(self, command: str, context: ToolContext) -> Sequence[str]:
        argv = ["bash", "-c", "--", command]
        if context.confinement is None:
            return argv
        return sandbox.confine(argv, context.confinement, context, self._loopback)

    def _new(self, command: str, context: ToolContext) -> ShellProcess:
        def new_file() -> Path | None:
            if self._group is None:
                return None
            self._folder = self._folder or self._scratch.enter_context(context.children.scratch())
            path = self._folder / f"output-{next(self._file_numbers)}.log"
            path.touch(0o600)
            self._files.append(path)
            if len(self._files) > MOST_KEPT:
                self._files.popleft().unlink(missing_ok=True)
            return path

        return ShellProcess(command, Capture(context.redact, new_file))


@asynccontextmanager
async def reporting(process: ShellProcess, context: ToolContext) -> AsyncIterator[None]:
    """Shows people the lines that arrive during the block, ten times a second."""

    async def report() -> None:
        while True:
            await anyio.sleep(0.1)
            if lines := process.output.report():
                context.progress(lines)

    async with anyio.create_task_group() as group:
        group.start_soon(report)
        yield
        group.cancel_scope.cancel()


@contextmanager
def _starting() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SettingsError) as error:
        if isinstance(error, OSError) and error.errno == errno.E2BIG:
            raise ToolError("The command is too long. Put it in a script with write_file.") from None
        raise ToolError(f"The command could not start: {error}") from None
