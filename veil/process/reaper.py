"""Ends Veil's child processes. Run as a script, it does so when Veil dies, however that happens.

Each child leads its own session and carries a mark in its environment, which its descendants inherit.
On Linux, either is enough to be found. Elsewhere only the child's process group is reached.

This file runs without site-packages, so that it starts in milliseconds. It imports nothing of Veil's.
"""

import glob
import os
import shutil
import signal
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

_PLAIN_TERMINAL = (
    b"\x1b[?2026l\x1b[<9u\x1b7\x1b[?1049l\x1b7\x1b[r\x1b8"  # held output, the other screen, a scroll region
    b"\x1b[<9u\x1b[>4m"  # reports of keys, which each screen has for itself
    b"\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?1004l\x1b[?2004l\x1b[?2031l"  # and of all else
    b"\x1b[m\x1b[?25h"
)


def _read(pid: str, name: str) -> bytes:
    """Without `pathlib` or a buffer, which would take most of the time of a search."""
    with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
        return file.read()


def _is_ours(pid: str, leaders: Collection[int], mark: bytes) -> bool:
    try:
        state, _parent, _group, session = _read(pid, "stat").rpartition(b")")[2].split()[:4]
        return state != b"Z" and (int(session) in leaders or mark in _read(pid, "environ"))
    except (OSError, ValueError):  # it has just ended, or is another user's
        return False


def _processes() -> Iterator[str]:
    """Also those that start meanwhile, since a process can fork and end between being listed and read."""
    listed: set[str] = set()
    for _ in range(20):
        if not (new := set(glob.glob("[0-9]*", root_dir="/proc")) - listed):  # noqa: PTH207
            return
        listed |= new
        yield from new


def send(number: signal.Signals, leaders: Collection[int], mark: bytes) -> bool:
    """Signal these children and their descendants. Returns whether any was seen to be alive."""
    found = [int(pid) for pid in _processes() if _is_ours(pid, leaders, mark)]
    for target in found if sys.platform == "linux" else [-leader for leader in leaders]:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(target, number)
    return bool(found)


def kill(leaders: Collection[int], mark: bytes) -> bool:
    """SIGKILL in rounds, since a process can fork between being found and being hit. Whether any was."""
    for rounds in range(200):
        if not send(signal.SIGKILL, leaders, mark):
            return rounds > 0
        time.sleep(0.005)
    return True


def reset_terminal(descriptor: int) -> None:
    """Switch off what a program that was killed may have left on, without moving the cursor."""
    with suppress(OSError):
        os.write(descriptor, _PLAIN_TERMINAL)


def _mend_terminal(path: str, *modes: str) -> None:
    """The shell may have the terminal back by now, so its modes are changed only if they are still raw."""
    import termios

    with suppress(OSError, termios.error):
        descriptor = os.open(path, os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK)
        reset_terminal(descriptor)
        now = termios.tcgetattr(descriptor)
        if not now[3] & termios.ISIG:
            termios.tcsetattr(descriptor, termios.TCSANOW, [*map(int, modes), *now[4:]])


def discard(pattern: str) -> None:
    for path in glob.iglob(pattern, include_hidden=True):  # noqa: PTH207 - the pattern is absolute
        with suppress(OSError):
            (os.rmdir if pattern.endswith("/") else os.unlink)(path)


def sweep(folder: Path) -> None:
    """Remove a dead process's folder, and the drafts whose patterns it had noted there as symlinks."""
    with suppress(OSError):
        for note in folder.glob("*.drafts"):
            discard(os.readlink(note))  # noqa: PTH115 - it is no path
    shutil.rmtree(folder, ignore_errors=True)


def main(mark: str, folder: str) -> None:
    leaders: set[int] = set()
    starting = 0
    foreground: list[str] = []
    for line in sys.stdin:  # it ends when Veil does
        match line.split():
            case ["starting", change]:
                starting += int(change)
            case ["started", pid]:
                leaders.add(int(pid))
            case ["gone", pid]:
                leaders.discard(int(pid))
            case ["foreground", *foreground]:
                pass
    if foreground:
        pid, its_mark, *terminal = foreground
        with suppress(ProcessLookupError, PermissionError):
            os.kill(int(pid), signal.SIGKILL)
        kill((), its_mark.encode())
        if terminal:
            _mend_terminal(*terminal)
    kill(leaders, mark.encode())
    # A child whose pid never came has only its mark, which cannot be read in the middle of an exec.
    for _ in range(5 if starting else 0):
        time.sleep(0.1)
        kill(leaders, mark.encode())
    sweep(Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
