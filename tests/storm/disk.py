"""A disk that can be filled: a small tmpfs where that is allowed, else a limit on the size of files."""

import errno
import os
import resource
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress

_UNSHARE = ["unshare", "--map-root-user", "--mount"]
_MOUNT = ["mount", "-t", "tmpfs", "-o", "size=96m", "storm"]
INSIDE = "STORM_HAS_NAMESPACE"


class Tmpfs:
    name = "ENOSPC on a tmpfs"

    def __init__(self, folder):
        self._folder, self._ballast = folder, folder / "ballast"

    @contextmanager
    def mounted(self):
        subprocess.run([*_MOUNT, self._folder], check=True)
        try:
            yield
        finally:
            subprocess.run(["umount", "--lazy", self._folder], check=True)

    @contextmanager
    def full(self, pid, room):
        """For the length of the block, only `room` more bytes fit."""
        with self._ballast.open("wb", buffering=0) as ballast:
            try:
                while True:
                    ballast.write(bytes(1 << 20))
            except OSError as error:
                assert error.errno == errno.ENOSPC
            ballast.truncate(max(0, ballast.tell() - room))
        try:
            yield
        finally:
            self._ballast.unlink()


class SizeLimit:
    name = "a file-size limit"

    def __init__(self, folder):
        self._log = folder / "home" / ".veil" / "veil.db-wal"

    @contextmanager
    def mounted(self):
        yield

    @contextmanager
    def full(self, pid, room):
        """No file of that process can grow more than `room` bytes past the database's log."""
        size = room
        with suppress(FileNotFoundError):
            size += self._log.stat().st_size
        with suppress(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
        yield
        with suppress(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


def best():
    """Starts this program again in a mount namespace of its own, if it may have one."""
    if INSIDE in os.environ:
        return Tmpfs
    with tempfile.TemporaryDirectory() as folder, suppress(FileNotFoundError):
        allowed = subprocess.run([*_UNSHARE, *_MOUNT, folder], capture_output=True).returncode == 0
        if allowed:
            os.rmdir(folder)  # noqa: PTH106
            os.execvpe("unshare", [*_UNSHARE, *sys.orig_argv], os.environ | {INSIDE: "1"})
    return SizeLimit
