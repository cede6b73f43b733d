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


def _is_ours(process: Path, leaders: Collection[int], mark: bytes) -> bool:
    try:
        state, _parent, _group, session = (process / "stat").read_bytes().rpartition(b")")[2].split()[:4]
        return state != b"Z" and (int(session) in leaders or mark in (process / "environ").read_bytes())
    except (OSError, ValueError):  # it has just ended, or is another user's
        return False


def _processes() -> Iterator[Path]:
    """Also those that start meanwhile, since a process can fork and end between being listed and read."""
    listed: set[Path] = set()
    for _ in range(20):
        if not (new := set(Path("/proc").glob("[0-9]*")) - listed):
            return
        listed |= new
        yield from new


def send(number: signal.Signals, leaders: Collection[int], mark: bytes) -> bool:
    """Signal these children and their descendants. Returns whether any was seen to be alive."""
    found = [int(path.name) for path in _processes() if _is_ours(path, leaders, mark)]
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
    for line in sys.stdin:  # it ends when Veil does
        match line.split():
            case ["starting", change]:
                starting += int(change)
            case ["started", pid]:
                leaders.add(int(pid))
            case ["gone", pid]:
                leaders.discard(int(pid))
    kill(leaders, mark.encode())
    # A child whose pid never came has only its mark, which cannot be read in the middle of an exec.
    for _ in range(5 if starting else 0):
        time.sleep(0.1)
        kill(leaders, mark.encode())
    sweep(Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
