"""Pinning an executable or a package tree by its hash."""

import hashlib
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from veil.core.errors import EngineError
from veil.settings.cli_provider import Artifact
from veil.settings.places import absolute


def verify(artifact: Artifact, program: Path, args: Sequence[str], cwd: Path) -> None:
    """Raises `EngineError` unless what is about to run is what was pinned. It blocks."""
    pinned = absolute(artifact.path or program, cwd)
    # The first argument counts too, for a script that an interpreter runs.
    entries = [program, *(Path(arg) for arg in args[:1] if Path(arg).is_absolute())]
    if not any(Path(os.path.realpath(entry)).is_relative_to(pinned) for entry in entries):
        raise _refusal(f"{program} leads outside {pinned}")
    if (found := digest(pinned)) != artifact.sha256:
        raise _refusal(f"{pinned} has the hash {found}, not {artifact.sha256}")


def digest(path: Path) -> str:
    """A file's SHA-256. For a folder, that of all its names, contents, execute bits and links.

    Raises `EngineError` on a link that leads outside, a special file, or anything that cannot be read.
    """
    root = Path(os.path.realpath(path))
    try:
        if not root.is_dir():
            return _content(root)
        listing = hashlib.sha256()
        for entry in _walk(root):
            listing.update(os.fsencode(f"{entry.relative_to(root)}\0{_describe(entry, root)}\0"))
        return listing.hexdigest()
    except OSError as error:
        raise _refusal(f"{error.filename} cannot be read ({error.strerror})") from None


def _walk(root: Path) -> Iterator[Path]:
    pending = [root]
    while pending:
        for entry in sorted(pending.pop().iterdir()):
            yield entry
            if stat.S_ISDIR(entry.lstat().st_mode):
                pending.append(entry)


def _describe(entry: Path, root: Path) -> str:
    mode = entry.lstat().st_mode
    if stat.S_ISLNK(mode):
        if not Path(os.path.realpath(entry)).is_relative_to(root):
            raise _refusal(f"the link {entry} leads outside {root}")
        return f"link {entry.readlink()}"
    if stat.S_ISDIR(mode):
        return "folder"
    return f"{'program' if mode & stat.S_IXUSR else 'file'} {_content(entry)}"


def _content(path: Path) -> str:
    if not stat.S_ISREG(path.stat().st_mode):
        raise _refusal(f"{path} is no regular file")
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _refusal(reason: str) -> EngineError:
    return EngineError("unsupported", f"The runtime_artifact is not verified: {reason}.")
