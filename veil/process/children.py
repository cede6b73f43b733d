"""The one way that Veil starts a program."""

import glob
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import termios
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import anyio
from anyio.abc import Process

from veil.process import reaper
from veil.process.presence import Presence

GRACE = 5.0
"""Seconds between SIGTERM and SIGKILL."""

_Stream = int | IO[Any] | None


class Children:
    """The processes and scratch folders of one runtime. None survives it, not even its SIGKILL."""

    def __init__(self, presence: Presence) -> None:
        self._presence = presence
        self._variable = f"_VEIL_CHILD_{presence.id}"
        self._numbers = itertools.count()
        self._reaper: subprocess.Popen[bytes] | None = None

    @asynccontextmanager
    async def spawn(
        self,
        argv: Sequence[str],
        *,
        cwd: Path,
        env: Mapping[str, str],
        stdin: _Stream = subprocess.PIPE,
        stdout: _Stream = subprocess.PIPE,
        stderr: _Stream = subprocess.PIPE,
        grace: float = GRACE,
        forks: bool = True,
        on_orphans: Callable[[], None] = lambda: None,
    ) -> AsyncIterator[Process]:
        """Run a program, with no shell and no terminal, for the length of the block.

        Leaving the block ends it and all that it started: SIGTERM, then SIGKILL after `grace` seconds.
        For a program that never `forks`, that spares a search of all processes once it has ended.
        `on_orphans` is called if a descendant outlived the program. Raises `OSError` if it cannot start.
        """
        value = f"{next(self._numbers)};"
        mark = f"{self._variable}={value}".encode()
        with self._starting(), anyio.CancelScope(shield=True):
            process = await anyio.open_process(
                argv,
                cwd=cwd,
                env={**env, self._variable: value},
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
            self._tell(f"started {process.pid}")
        try:
            yield process
        finally:
            with anyio.CancelScope(shield=True):
                if not forks and process.returncode is not None:
                    await process.aclose()
                elif await _stop(process, mark, grace):
                    on_orphans()
            self._tell(f"gone {process.pid}")

    async def in_foreground(
        self, argv: Sequence[str], *, cwd: Path, env: Mapping[str, str], on_killed: Callable[[], None]
    ) -> int:
        """Run a program on this process's terminal, as a shell would. Raises `OSError` if it cannot start.

        It shares the process group, so keys and signals reach it as they would without Veil. What it leaves
        running when it exits by itself stays. Any other end takes that along, and mends the terminal.
        `on_killed` is called if a signal ended it before it could tidy up.
        """
        variable, value = f"_VEIL_FOREGROUND_{self._presence.id}", f"{next(self._numbers)};"
        mark, modes = f"{variable}={value}", termios.tcgetattr(0)
        self._tell("foreground")  # starts the reaper
        with anyio.CancelScope(shield=True):
            process = await anyio.open_process(
                argv, cwd=cwd, env={**env, variable: value}, stdin=None, stdout=None, stderr=None
            )
            self._tell(" ".join(map(str, ["foreground", process.pid, mark, os.ttyname(0), *modes[:4]])))
        try:
            while process.returncode is None:
                with anyio.move_on_after(0.2):
                    await process.wait()
                if _has_stopped(process.pid):
                    os.killpg(0, signal.SIGTSTP)  # the shell waits for Veil to stop too
            return process.returncode if process.returncode >= 0 else 128 - process.returncode
        finally:
            if process.returncode is None or process.returncode < 0:
                with anyio.CancelScope(shield=True):
                    await _dismiss(process, mark.encode())
                if process.returncode is None or process.returncode < 0:
                    reaper.reset_terminal(1)
                    on_killed()
            with suppress(termios.error):  # the terminal may be gone
                termios.tcsetattr(0, termios.TCSADRAIN, modes)
            self._tell("foreground")

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A private folder for the length of the block."""
        with tempfile.TemporaryDirectory(dir=self._presence.folder, ignore_cleanup_errors=True) as name:
            yield Path(name)

    @contextmanager
    def drafts(self, folder: Path, pattern: str) -> Iterator[None]:
        """Files in `folder` whose names fit `pattern` are temporary, and end with the block.

        A pattern that ends with a slash is for folders, which are removed only if they are empty.
        """
        everywhere = f"{glob.escape(str(folder))}/{pattern}"
        note = self._presence.folder / f"{next(self._numbers)}.drafts"
        with suppress(OSError):  # a full disk at home must not stop a write elsewhere
            note.symlink_to(everywhere)
        try:
            yield
        finally:
            reaper.discard(everywhere)
            note.unlink(missing_ok=True)

    def close(self) -> None:
        if self._reaper is not None:
            self._reaper.communicate()

    @contextmanager
    def _starting(self) -> Iterator[None]:
        self._tell("starting +1")
        try:
            yield
        finally:
            self._tell("starting -1")

    def _tell(self, news: str) -> None:
        if self._reaper is None:
            # It shares the presence lock, so nobody takes a session over while its tools still run.
            self._reaper = subprocess.Popen(
                [sys.executable, "-I", "-S", reaper.__file__, f"{self._variable}=", self._presence.folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                cwd="/",
                env={},
                pass_fds=[self._presence.descriptor],
                start_new_session=True,
            )
        if self._reaper.stdin is not None:
            with suppress(BrokenPipeError):
                self._reaper.stdin.write(f"{news}\n".encode())


async def exited(process: Process) -> int:
    """Its exit status. `Process.wait` would also wait for descendants that hold one of its pipes."""
    while process.returncode is None:
        await anyio.sleep(0.005)
    return process.returncode


def _has_stopped(pid: int) -> bool:
    with suppress(ChildProcessError, AttributeError):  # macOS has no `waitid` before Python 3.13
        return os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG) is not None
    return False


async def _dismiss(process: Process, mark: bytes) -> None:
    """It alone is asked first, so that it can save its session and run its last hooks."""
    with suppress(ProcessLookupError):
        process.terminate()
        with anyio.move_on_after(GRACE):
            await exited(process)
        process.kill()
    await anyio.to_thread.run_sync(reaper.kill, (), mark)


async def _stop(process: Process, mark: bytes, grace: float) -> bool:
    if process.returncode is None:
        await anyio.to_thread.run_sync(reaper.send, signal.SIGTERM, {process.pid}, mark)
        with anyio.move_on_after(grace):
            await exited(process)
    orphans = await anyio.to_thread.run_sync(reaper.kill, {process.pid}, mark)
    with anyio.move_on_after(1):
        await process.aclose()
    return orphans
