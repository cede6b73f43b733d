"""Looks after the folders that Codex's sandbox mounts while it applies a patch."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from veil.core.messages import ToolCall
from veil.process.children import Children

_PLACEHOLDERS = (".git", ".agents", ".aws", ".codex")
"""On Linux, Codex 0.169 makes these beside a file that it patches. A kill would leave them there."""


class Mounts:
    def __init__(self, children: Children) -> None:
        self._children = children
        self._placeholders = ExitStack()

    def prepare(self, calls: Sequence[ToolCall]) -> None:
        """For a patch that the gate has allowed."""
        for folder in {Path(call.arguments["path"]).parent for call in calls}:
            with suppress(OSError):  # the patch then fails, and says why
                folder.mkdir(parents=True, exist_ok=True)  # inside the sandbox, it could not be made
            for name in _PLACEHOLDERS:
                if not os.path.lexists(folder / name):
                    self._placeholders.enter_context(self._children.drafts(folder, f"{name}/"))

    def clear(self) -> None:
        """Once the patch, or Codex, has ended."""
        self._placeholders.close()
