"""A command for another program's hooks, which puts their question to this process over a Unix socket."""

import json
import os
import select
import shlex
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import UNIXSocketStream

from veil.process.children import Children

TIMEOUT = 2_000_000
"""Seconds for a hook's timeout, after which a CLI would go on without an answer. The hook gives up first."""
NO_ANSWER = "Veil could not check this call against its rules, so it did not run."

Answer = dict[str, Any] | str
"""What the hook prints, or the reason with which it blocks by exit status 2."""

_GONE = OSError, anyio.EndOfStream, anyio.BrokenResourceError
_LONGEST_FOLDER = 90
"""Bytes. The whole path of a socket may have 104 on macOS."""

# It has no backslash, which not every shell keeps in quotes.
_CLIENT = (
    "import os,sys,_signal,_socket as k;_signal.alarm(int(sys.argv[2]));shell=os.getppid();"
    "s=k.socket(k.AF_UNIX);s.connect(sys.argv[1]);"
    "s.sendmsg([bytes(1)],[(k.SOL_SOCKET,k.SCM_RIGHTS,(1).to_bytes(4,sys.byteorder))]);"
    "s.sendall(sys.stdin.buffer.read()+bytes(1));"
    "a=bytes().join(iter(lambda:s.recv(65536),bytes()));"
    "out=open(a[-1],'wb');out.write(a[:-1]);out.flush();"
    "shell==os.getppid() and s.send(bytes(1));os._exit(10+a[-1])"
)
"""It hands over its stdout and its input. The answer's last byte is the descriptor to write it to."""


@contextmanager
def socket_folder(children: Children) -> Iterator[Path]:
    """A private folder whose path is short enough for sockets."""
    with children.scratch() as folder:
        if len(bytes(folder)) <= _LONGEST_FOLDER:
            yield folder
            return
    with tempfile.TemporaryDirectory(prefix="veil-", dir="/tmp") as name:
        folder = Path(name)
        with children.drafts(folder.parent, f"{folder.name}/"), children.drafts(folder, "*.sock"):
            yield folder


class HookSocket:
    def __init__(self, folder: Path, patience: int = TIMEOUT - 60) -> None:
        self._path = folder / "hook.sock"
        self._ask = shlex.join([sys.executable, "-I", "-S", "-c", _CLIENT, str(self._path), str(patience)])
        self.lost = anyio.Event()
        """Set when a hook has ended before it passed its answer on, and its caller still waits."""

    @property
    def guarding(self) -> str:
        """A shell command that blocks a call unless it gets a whole answer."""
        cases = f"11) exit 0;; 12) exit 2;; esac; echo {shlex.quote(NO_ANSWER)} >&2; exit 2"
        return "exec " + shlex.join(["/bin/sh", "-c", f"{self._ask}; case $? in {cases}"])

    @property
    def telling(self) -> str:
        """One that never fails."""
        return f"{self._ask} 2>/dev/null; true"

    @asynccontextmanager
    async def serving(self, answer: Callable[[Any], Awaitable[Answer]]) -> AsyncIterator[None]:
        """`answer` gets the hook's input. If it raises, the hook blocks.

        A program waits for the end of its hook's output. So while this holds that open, the death of a hook
        lets no call through: end the program inside the block, once the hook is `lost`.
        """

        async def serve(stream: Any) -> None:
            async with stream:
                with suppress(RuntimeError, *_GONE):
                    _, (output,) = await stream.receive_fds(1, 1)
                    try:
                        if not await _exchange(stream, answer) and await _is_read(output):
                            self.lost.set()
                            await anyio.sleep_forever()
                    finally:
                        os.close(output)

        async with (
            await anyio.create_unix_listener(self._path) as listener,
            anyio.create_task_group() as group,
        ):
            group.start_soon(listener.serve, serve)
            yield
            group.cancel_scope.cancel()


async def _exchange(stream: UNIXSocketStream, answer: Callable[[Any], Awaitable[Answer]]) -> bool:
    """False if the call must not go on, and the hook has not confirmed that it has said so."""
    said: Answer = NO_ANSWER
    confirmed = False

    async def reply(question: bytearray) -> None:
        nonlocal said
        with suppress(Exception):
            said = await answer(json.loads(question))
        text = f"{said}\2" if isinstance(said, str) else f"{json.dumps(said)}\1"
        with suppress(*_GONE):
            await stream.send(text.encode(errors="replace"))
            await stream.send_eof()

    async with anyio.create_task_group() as group:
        with suppress(*_GONE):
            question = bytearray()
            while not question.endswith(b"\0"):
                question += await stream.receive()
            group.start_soon(reply, question[:-1])
            confirmed = bool(await stream.receive())
        group.cancel_scope.cancel()
    return confirmed or said == {}


async def _is_read(output: int) -> bool:
    """A program that ends its hook itself, since the user has interrupted it, lets go of the pipe too."""
    await anyio.sleep(0.5)
    (poll := select.poll()).register(output, select.POLLHUP | select.POLLERR)
    return not poll.poll(0)
