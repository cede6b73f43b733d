"""How the file tools reach the disk: regular files only, whole writes, and errors in words for the model."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from veil.core.errors import ToolError
from veil.core.tools import ToolContext
from veil.tools.edits import difference

FILE_BYTES = 32 << 20
"""The most that is read at once, to edit a file or to show a notebook."""


def locate(path: str, context: ToolContext) -> Path:
    """An absolute path, with symlinks left as they are."""
    return context.cwd / Path(path).expanduser()


def shown(path: Path, context: ToolContext) -> str:
    """The path as short as the model can use it again."""
    return readable(str(path.relative_to(context.cwd) if path.is_relative_to(context.cwd) else path))


def is_hidden(path: Path, context: ToolContext) -> bool:
    """Whether the policy hides it, under its own name or under the name of what it links to."""
    target = Path(os.path.realpath(path))
    return context.hidden(target) or (target != path and context.hidden(path))


def readable(text: str) -> str:
    """Text with the bytes that `surrogateescape` carried shown as replacement characters."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


@contextmanager
def explained(path: str, context: ToolContext | None = None) -> Iterator[None]:
    """Turn what the system says about a path into a `ToolError`. With a context, it names a near miss."""
    try:
        yield
    except FileNotFoundError:
        advice = (context and _nearest(path, context)) or "Find the right path with glob or list_dir."
        raise ToolError(f"{path} does not exist. {advice}") from None
    except OSError as error:
        raise ToolError(f"{path}: {error.strerror or error}.") from None
    except (ValueError, RuntimeError) as error:  # a NUL, half a character, or ~ for an unknown user
        raise ToolError(f"{path!r}: {error}.") from None


def _nearest(path: str, context: ToolContext) -> str | None:
    """What the first name in the path that is missing may have been meant for, inside the project."""
    wanted = locate(path, context)
    with suppress(OSError):
        folder = next(parent for parent in wanted.parents if parent.is_dir())
        if not folder.resolve().is_relative_to(context.root.resolve()):
            return None
        name, *rest = wanted.relative_to(folder).parts
        entries = {entry.name.casefold(): entry for entry in islice(folder.iterdir(), 2000)}
        for near in get_close_matches(name.casefold(), entries, cutoff=0.75):
            found = entries[near].joinpath(*rest)
            if found.exists() and not is_hidden(found, context):
                how = difference(name, entries[near].name)
                return f"Did you mean {shown(found, context)}?" + (f" {how}" if how else "")
    return None


def open_regular(path: Path) -> tuple[BinaryIO, int]:
    """The open file and its size. Opening anything else could block, or set a device going."""
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        raise OSError("this is a folder; list_dir shows what is in it")
    if not stat.S_ISREG(status.st_mode):
        raise OSError("this is a pipe, socket or device, not a regular file")
    return path.open("rb"), status.st_size


def replace(path: Path, data: bytes, context: ToolContext) -> None:
    """Give the file this content in one step. Its mode, its owner and symlinks to it stay as they are."""
    target = Path(os.path.realpath(path))
    try:
        before = target.stat()
    except FileNotFoundError:
        before = None
        target.parent.mkdir(parents=True, exist_ok=True)
    if before and not os.access(target, os.W_OK):  # a rename would not ask
        raise OSError("the file is read-only")
    draft = target.with_name(f".veil-{secrets.token_hex(6)}.tmp")
    with context.children.drafts(draft.parent, draft.name):
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if before else 0o666)
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            if before:
                with suppress(PermissionError):
                    os.fchown(descriptor, before.st_uid, before.st_gid)
                os.fchmod(descriptor, stat.S_IMODE(before.st_mode))
            os.fsync(descriptor)
        draft.replace(target)
