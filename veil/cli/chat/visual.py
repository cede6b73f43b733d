"""A text in the user's own editor."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import anyio
from prompt_toolkit.application import in_terminal

from veil.core.errors import UsageError


async def edit(text: str) -> str:
    """The text as it was saved. The editor has the terminal meanwhile. Raises `UsageError`."""
    command = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
    try:
        # A folder, since many editors save by renaming, and leave backups.
        path = Path(tempfile.mkdtemp(prefix="veil-"), "message.md")
        path.write_bytes(text.encode(errors="surrogateescape"))
        async with in_terminal():
            # Through a shell, as git does it: the variable may hold options, as in `code --wait`.
            argv = ["/bin/sh", "-c", f'exec env {command} "$@"', "editor", str(path)]
            done = await anyio.run_process(argv, stdin=None, stdout=None, stderr=None, check=False)
        data = path.read_bytes()
        saved = data.decode(json.detect_encoding(data)).replace("\r\n", "\n").rstrip("\n")
    except OSError as error:
        raise UsageError(f"The text cannot be edited: {error}") from None
    except UnicodeError:
        raise UsageError(f"The editor did not save UTF-8. Your text is in {path}.") from None
    if done.returncode and saved != text.rstrip("\n"):
        raise UsageError(f"{command} ended with status {done.returncode}. What it saved is in {path}.")
    shutil.rmtree(path.parent, ignore_errors=True)
    if done.returncode:
        raise UsageError(f"{command} ended with status {done.returncode}. $EDITOR chooses another editor.")
    return saved
