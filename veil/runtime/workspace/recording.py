"""A turn's snapshots: one before its first change, and one at its end. A turn that only reads has none."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import anyio

from veil.core.errors import UsageError, describe_bug
from veil.process.locks import exclusively, is_held
from veil.runtime.workspace.git import key_of
from veil.runtime.workspace.undo import UndoLog, prune

_SHARED = "Other sessions worked in this folder at the same time, so this may include their changes."


class Recording:
    """Of one run of a turn. If it cannot be made, the turn goes on, and `warn` is told why.

    While the turn `above` it runs in the same folder, its changes count as that turn's.
    """

    def __init__(
        self, log: UndoLog, task_id: str, warn: Callable[[str], None], above: "Recording | None" = None
    ) -> None:
        self.may_have_changed = False
        """Something has started that can write."""
        self._log, self._task_id, self._warn = log, task_id, warn
        self._above = above if above and above.folder == self.folder else None
        self._written = set[str]()
        self._tried = self._begun = self._finished = False
        self._beginning = anyio.Lock(fast_acquire=True)
        self._held = ExitStack()
        folder = log.folder
        self._mark = folder.repository.path / "running" / key_of(folder.path) / log.session_id
        """Locked while the turn may change files, and not empty once another has done so beside it."""

    @property
    def folder(self) -> Path:
        return self._log.folder.path

    @property
    def is_ready(self) -> bool:
        """A further change needs no snapshot first."""
        return self._tried

    def skip(self) -> None:
        """For a race and its racers, whose worktrees are recorded as a whole."""
        self._tried = True

    async def before_change(self, path: str | None = None) -> None:
        """`path` is the real one of the file that is about to be written, where that is known."""
        self.may_have_changed = True
        if self._above is not None and not self._above._finished:
            await self._above.before_change(path)
            return
        if path is not None:
            self._written.add(path)
        async with self._beginning:
            if not self._tried:
                try:
                    await self._log.begin(self._task_id)
                    self._begun = True
                    async with self._log.folder.repository.locked():
                        self._join()
                except UsageError as error:
                    self._warn(f"Undo is off. {error}")
                self._tried = True

    async def finish(self) -> None:
        """Cannot be cancelled. Later changes are not recorded."""
        self._finished = True
        with anyio.CancelScope(shield=True), self._held:
            async with self._beginning:
                begun, self._begun, self._tried = self._begun, False, True
                if not begun:
                    return
                shared = self._mark.exists() and self._mark.stat().st_size
                try:
                    await self._log.end(self._written, *([_SHARED] if shared else []))
                except Exception as error:  # noqa: BLE001 - the turn's end has yet to be stored
                    why = error if isinstance(error, UsageError) else describe_bug(error)
                    self._warn(f"This turn's changes to files could not be recorded. {why}")
                await prune(self._log.folder.repository.git.children, self._log.folder.home)

    def _join(self) -> None:
        self._mark.parent.mkdir(parents=True, exist_ok=True)
        self._mark.write_text("")
        for other in list(self._mark.parent.iterdir()):
            if is_held(other):
                other.write_text("shared")
                self._mark.write_text("shared")
            elif other != self._mark:
                other.unlink(missing_ok=True)
        self._held.enter_context(exclusively(self._mark))
        self._held.callback(self._mark.unlink, missing_ok=True)
