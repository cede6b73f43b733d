"""A native `apply_patch` as calls of Veil's own file tools, which is how it is gated and stored."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from veil.core.diffs import Hunk, hunks, split_lines, unified
from veil.core.messages import JsonObject, ToolCall
from veil.process.children import Children
from veil.settings.places import expand_user

_READS = re.compile(r"\*\*\* (?:Update|Delete) File:(.*)")
PLACEHOLDERS = (".git", ".agents", ".aws", ".codex")
"""On Linux, Codex 0.169 makes these beside a file that it patches. A kill would leave them there."""


@dataclass(frozen=True, slots=True)
class PatchChange:
    """One call's share of a patch."""

    call: ToolCall
    outcome: str
    """Its result, if the patch is applied."""
    diff: str


class SandboxMounts:
    """Looks after the folders that Codex's sandbox mounts while it applies a patch."""

    def __init__(self, children: Children) -> None:
        self._children = children
        self._placeholders = ExitStack()

    def prepare(self, calls: Sequence[ToolCall]) -> None:
        """For a patch that the gate has allowed."""
        for folder in {Path(call.arguments["path"]).parent for call in calls}:
            with suppress(OSError):  # the patch then fails, and says why
                folder.mkdir(parents=True, exist_ok=True)  # inside the sandbox, it could not be made
            for name in PLACEHOLDERS:
                if not os.path.lexists(folder / name):
                    self._placeholders.enter_context(self._children.drafts(folder, f"{name}/"))

    def clear(self) -> None:
        """Once the patch, or Codex, has ended."""
        self._placeholders.close()


def files_read(patch: str, cwd: Path) -> list[Path]:
    """Each way in which Codex may understand the paths that it reads to check a patch."""
    names = [name.strip() for name in _READS.findall(patch)]
    paths = [cwd / spelling for name in names for spelling in (name, expand_user(name))]
    return list(dict.fromkeys([*paths, *(Path(os.path.normpath(path)) for path in paths)]))


def changes(item_id: str, files: Sequence[Any]) -> list[PatchChange]:
    """The changes of a `fileChange` item, naming every path that it touches.

    Raises `ValueError` if any part is not understood, or `OSError` if a file to be moved cannot be read.
    """
    found = [change for file in files for change in _file_changes(file)]
    if not found:
        raise ValueError("it changes nothing")
    return [
        PatchChange(ToolCall(f"{item_id}_{index}" if index else item_id, name, arguments), outcome, diff)
        for index, (name, arguments, outcome, diff) in enumerate(found)
    ]


def past_changes(item_id: str, files: Sequence[JsonObject]) -> list[PatchChange]:
    """The same for a patch in an imported session. A moved file cannot be read now, so a move is an `mv`."""
    found = changes(item_id, [file | {"kind": {"type": file["kind"]["type"]}} for file in files])
    for file in files:
        if target := file["kind"].get("move_path"):
            command = shlex.join(["mv", file["path"], target])
            found.append(
                PatchChange(ToolCall(f"{item_id}_{len(found)}", "bash", {"command": command}), "", "")
            )
    return found


def _file_changes(file: Any) -> Iterator[tuple[str, JsonObject, str, str]]:
    match file:
        case {"path": str(path), "kind": {"type": "add"}, "diff": str(content)}:
            yield _write(path, content)
        case {"path": str(path), "kind": {"type": "delete"}, "diff": str(content)}:
            yield _delete(path, content)
        case {"path": str(path), "kind": {"type": "update", "move_path": str(target)}, "diff": str(diff)}:
            content = Path(path).read_bytes().decode()
            yield _write(target, _apply(content, diff))
            yield _delete(path, content)
        case {"path": str(path), "kind": {"type": "update"}, "diff": str(diff)}:
            # A patch that changes no line still rewrites the file, so it too needs a call.
            for _, old, new, hunk in hunks(diff) or [Hunk(1, "", "", "")]:
                shown = f"--- {path}\n+++ {path}\n{hunk}"
                if new and not old:  # only an empty file gives a hunk no context
                    yield _write(path, new)
                else:
                    arguments = {"path": path, "old_string": old, "new_string": new}
                    yield "edit_file", arguments, f"Edited {path}.", shown
        case _:
            raise ValueError("it holds a change of an unknown kind")


def _write(path: str, content: str) -> tuple[str, JsonObject, str, str]:
    return "write_file", {"path": path, "content": content}, f"Wrote {path}.", unified(path, None, content)


def _delete(path: str, content: str) -> tuple[str, JsonObject, str, str]:
    return "delete_file", {"path": path}, f"Deleted {path}.", unified(path, content, None)


def _apply(content: str, diff: str) -> str:
    lines = split_lines(content)
    for start, old, new, _ in reversed(hunks(diff)):
        first = max(start - 1, 0)
        lines[first : first + len(split_lines(old))] = [new]
    return "".join(lines)
