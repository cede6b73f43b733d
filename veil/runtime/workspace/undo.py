"""What a session has changed on disk, turn by turn, and taking it back."""

import json
import shutil
import time
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import takewhile
from pathlib import Path
from typing import Any

import anyio

from veil.core.changes import Changes, some
from veil.core.encoding import DAMAGED
from veil.core.errors import UsageError
from veil.gate.paths import below
from veil.process.children import Children
from veil.runtime.workspace import patches
from veil.runtime.workspace.git import GitError, Repository, key_of, write_atomically
from veil.runtime.workspace.snapshots import MAX_FILE, Folder, Patch, Snapshot, Version
from veil.settings.places import SNAPSHOTS

MAX_DAYS = 30
MAX_STORED = 2_000_000_000
"""Bytes of snapshots, over all projects."""
MAX_ENTRIES = 200
"""Turns of one session that can be undone."""
_DAY = 86_400
_CRASHED = "Veil did not see this turn end, so this includes all that was changed until it next looked."
_OLDER = (
    "Deleted, though older than the turn: {}. If it had moved the only copy here, a redo brings that back."
)


@dataclass(frozen=True, slots=True)
class UndoEntry:
    """What one run of a turn did, or one undo or redo of it."""

    task_id: str
    patch: Patch
    warnings: Sequence[str] = ()
    kept: str = ""
    """The tree that keeps its blobs."""
    partial: bool = False
    """Veil was writing it, and may not have finished."""
    older: str = ""
    """Names the added files that the turn may have moved in from a place that has no snapshot."""


@dataclass(slots=True)
class _Journal:
    done: list[UndoEntry] = field(default_factory=list)
    undone: list[UndoEntry] = field(default_factory=list)
    """Each is what an undo wrote, so a redo is the same step in the other direction."""
    offers: dict[str, UndoEntry] = field(default_factory=dict)
    """What racers changed in their worktrees, by their tasks."""
    running: tuple[str, Snapshot] | None = None
    """The task that is changing files, and how it found them."""

    def trees(self) -> set[str]:
        entries = *self.done, *self.undone, *self.offers.values()
        return {entry.kept for entry in entries} | ({self.running[1].tree} if self.running else set())

    def dump(self) -> str:
        return json.dumps(
            self, default=lambda value: {name: getattr(value, name) for name in value.__slots__}
        )

    @staticmethod
    def parse(text: str) -> "_Journal":
        def entry(data: dict[str, Any]) -> UndoEntry:
            files, folders = data["patch"]["files"], data["patch"]["folders"]
            patch = Patch(
                {path: (old and Version(*old), new and Version(*new)) for path, (old, new) in files.items()},
                {path: (old, new) for path, (old, new) in folders.items()},
            )
            return replace(UndoEntry(**data), patch=patch)

        data = json.loads(text)
        return _Journal(
            list(map(entry, data["done"])),
            list(map(entry, data["undone"])),
            {task_id: entry(offer) for task_id, offer in data["offers"].items()},
            data["running"] and (data["running"][0], Snapshot(**data["running"][1])),
        )


class UndoLog:
    """Of one session in one folder. Every method may raise `GitError` or `TooLarge`.

    Only the holder of the session's lease may call those that change it.
    """

    def __init__(
        self,
        folder: Folder,
        session_id: str,
        hidden: Callable[[Path], bool] = lambda _: False,
        redact: Callable[[str], str] = str,
    ) -> None:
        self.folder, self.session_id, self._repository = folder, session_id, folder.repository
        self._name = f"sessions/{session_id}/{key_of(folder.path)}"
        self._file = self._repository.path / f"{self._name}.json"
        self._hidden, self._redact = hidden, redact

    @property
    def changed_at(self) -> float:
        """Zero if the session has changed nothing in this folder."""
        return self._file.stat().st_mtime if self._file.exists() else 0

    def beside(self, session_id: str) -> "UndoLog":
        """Another log of the same folder, with the same rules for its diffs."""
        return UndoLog(self.folder, session_id, self._hidden, self._redact)

    async def begin(self, task_id: str) -> None:
        """Call this before a turn first changes a file."""
        async with self._journal() as journal:
            journal.running = task_id, await self.folder.snapshot()
            await self._save(journal)

    async def end(self, written: Collection[str] = (), *warnings: str) -> None:
        """Record what has changed since `begin`. `written` are the real paths that file tools were given."""
        async with self._journal(settle=False) as journal:
            await self._settle(journal, written, *warnings)

    async def diff(self, *task_ids: str, whole: bool = False) -> Changes:
        """That of these tasks, of the `whole` session, or else of the last turn that changed files."""
        if not self._file.exists():
            return Changes()
        async with self._journal(settle=False) as journal:
            entries = journal.done
            if journal.running and (live := await self._so_far(*journal.running)):
                entries = [*entries, live]
            if task_ids:
                entries = [e for e in (*entries, *journal.offers.values()) if e.task_id in task_ids]
            return await self._describe(entries if whole or task_ids else _last_turn(entries))

    async def undo(self, task_ids: Collection[str] | None = None, *, force: bool = False) -> Changes:
        """Take back these tasks, or the last turn that changed files. Returns what it wrote.

        Raises `Conflict` with nothing written, or `UsageError` if there is no last turn.
        """
        async with self._journal() as journal:
            if task_ids is None:
                return await self._move(journal, journal.done, journal.undone, "undo", force)
            chosen = [entry for entry in journal.done if entry.task_id in task_ids]
            return (
                await self._revert(journal, chosen, journal.done, journal.undone, force)
                if chosen
                else Changes()
            )

    async def redo(self, *, force: bool = False) -> Changes:
        async with self._journal() as journal:
            return await self._move(journal, journal.undone, journal.done, "redo", force)

    async def pending(self) -> UndoEntry | None:
        """What has changed since `begin`. None if nothing has begun."""
        async with self._journal(settle=False) as journal:
            if journal.running is None:
                return None
            return await self._so_far(*journal.running) or UndoEntry(journal.running[0], Patch())

    async def delete(self) -> None:
        """For a folder that is gone. The next pruning deletes the objects."""
        async with self._repository.locked():
            _release(self._repository, self.session_id)
            self.folder.forget()

    async def offer(self, task_id: str, patch: Patch, warnings: Sequence[str]) -> None:
        """Keep what a task changed in another folder, for `take`."""
        async with self._journal(settle=False) as journal:
            journal.offers[task_id] = await self._keep(UndoEntry(task_id, patch, warnings))
            await self._save(journal)

    async def lend(self, offer: str, folder: Folder) -> None:
        """Write an offer, if there is one, to a copy of this folder. Raises `Conflict`."""
        async with self._journal(settle=False) as journal:
            if entry := journal.offers.get(offer):
                await patches.write(folder, await patches.fit(folder, [entry.patch]))

    async def take(self, offer: str, task_id: str, *, force: bool = False) -> Changes:
        """Write an offer to this folder, as one step of `task_id` that replaces its earlier ones."""
        async with self._journal() as journal:
            if (entry := journal.offers.get(offer)) is None:
                raise UsageError(f"The changes of task {offer} are no longer kept.")
            earlier = [each for each in journal.done if each.task_id == task_id]
            for each in earlier:
                patches.remove_drafts(self.folder, each.patch)
            steps = [*(each.patch.reversed() for each in reversed(earlier)), entry.patch]
            patch = await patches.fit(self.folder, steps, force=force)
            return await self._write(journal, UndoEntry(task_id, patch, entry.warnings), journal.done)

    async def _move(
        self, journal: _Journal, source: list[UndoEntry], target: list[UndoEntry], verb: str, force: bool
    ) -> Changes:
        if target and (broken := target[-1]).partial:  # the same command again, after a kill
            patches.remove_drafts(self.folder, broken.patch)
            rest = await patches.fit(self.folder, [broken.patch], force=force)
            target.pop()
            whole = Patch(broken.patch.files | rest.files, broken.patch.folders)
            return await self._write(journal, replace(broken, patch=whole), target, rest)
        if not source:
            raise UsageError(f"This session has no changes to files to {verb}.")
        chosen = _last_turn(source) if source is journal.done else source[-1:]
        return await self._revert(journal, chosen, source, target, force)

    async def _revert(
        self,
        journal: _Journal,
        chosen: list[UndoEntry],
        source: list[UndoEntry],
        target: list[UndoEntry],
        force: bool,
    ) -> Changes:
        unwritten = Patch()
        for entry in chosen:
            if entry.partial:
                patches.remove_drafts(self.folder, entry.patch)
                unwritten = entry.patch.reversed()
        patch = await patches.fit(self.folder, [e.patch.reversed() for e in reversed(chosen)], force=force)
        source[:] = [entry for entry in source if entry not in chosen]
        whole = Patch(unwritten.files | patch.files, patch.folders)
        changes = await self._write(
            journal, UndoEntry(chosen[-1].task_id, whole, _warnings(chosen)), target, patch
        )
        more = (self._redact(_OLDER.format(entry.older)) for entry in chosen if entry.older)
        return replace(changes, warnings=(*changes.warnings, *more))

    async def _write(
        self, journal: _Journal, entry: UndoEntry, stack: list[UndoEntry], rest: Patch | None = None
    ) -> Changes:
        """The entry is stored first, so that after a kill it can be finished or taken back."""
        stack.append(entry := await self._keep(replace(entry, partial=True)))
        await self._save(journal)
        try:
            await patches.write(self.folder, entry.patch if rest is None else rest)
        except OSError as error:
            raise UsageError(
                f"{error.filename2 or error.filename} cannot be written: {error.strerror}. Only some files "
                "were changed. Mend that and try again, or go back with the opposite of undo or redo."
            ) from None
        stack[-1] = replace(entry, partial=False)
        await self._save(journal)
        return await self._describe([entry])

    async def _settle(self, journal: _Journal, written: Collection[str] = (), *more: str) -> None:
        if journal.running is not None:
            if entry := await self._so_far(*journal.running, written):
                journal.done.append(await self._keep(replace(entry, warnings=[*entry.warnings, *more])))
            journal.running = None
            await self._save(journal)

    async def _so_far(
        self, task_id: str, before: Snapshot, written: Collection[str] = ()
    ) -> UndoEntry | None:
        after = await self.folder.snapshot()
        patch, uncovered = await self.folder.changes(before, after)
        inside = {path: below(path, str(self.folder.path)) for path in written}
        uncovered += [n for n in inside.values() if n and n not in uncovered and after.in_unsaved_folder(n)]
        warnings = []
        if uncovered:
            warnings.append(f"Not covered, as ignored or over {MAX_FILE // 1_000_000} MB: {some(uncovered)}.")
        if outside := sorted(path for path, name in inside.items() if name is None):
            warnings.append(f"Not covered, as outside the project: {some(outside)}.")
        if before.head != after.head:
            moved = f"from {before.head[:10] or 'nothing'} to {after.head[:10] or 'nothing'}"
            warnings.append(f"Commits and branches are not covered: HEAD moved {moved}.")
        older = await anyio.to_thread.run_sync(self.folder.older_than, before, patch)
        return UndoEntry(task_id, patch, warnings, older=some(older)) if patch or warnings else None

    async def _keep(self, entry: UndoEntry) -> UndoEntry:
        blobs = {v.blob: v.blob for pair in entry.patch.files.values() for v in pair if v}
        return replace(entry, kept=await self._repository.flat_tree(blobs))

    async def _describe(self, entries: Sequence[UndoEntry]) -> Changes:
        if not entries:
            return Changes()
        patch = reduce(Patch.then, (entry.patch for entry in entries))
        return Changes(
            task_id=entries[0].task_id if len({entry.task_id for entry in entries}) == 1 else None,
            files=await patches.describe(self.folder, patch, self._hidden, self._redact),
            warnings=tuple(map(self._redact, _warnings(entries))),
        )

    @asynccontextmanager
    async def _journal(self, *, settle: bool = True) -> AsyncIterator[_Journal]:
        async with self._repository.locked():
            journal = await anyio.to_thread.run_sync(self._load)
            if settle:
                await self._settle(journal, (), _CRASHED)
            yield journal

    def _load(self) -> _Journal:
        try:
            return _Journal.parse(self._file.read_text())
        except FileNotFoundError:
            return _Journal()
        except DAMAGED:
            raise GitError(f"{self._file} is damaged. Delete it.") from None

    async def _save(self, journal: _Journal) -> None:
        def save() -> None:
            del journal.done[:-MAX_ENTRIES], journal.undone[:-MAX_ENTRIES]
            trees, refs = journal.trees(), self._repository.path / "refs" / self._name
            kept = {ref.name for ref in refs.glob("*")}
            for tree in trees - kept:
                self._repository.keep(f"{self._name}/{tree}", tree)
            write_atomically(self._file, journal.dump())
            for tree in kept - trees:
                self._repository.release(f"{self._name}/{tree}")

        await anyio.to_thread.run_sync(save)


def _last_turn(entries: list[UndoEntry]) -> list[UndoEntry]:
    """A turn that was resumed has an entry for each run."""
    return list(takewhile(lambda entry: entry.task_id == entries[-1].task_id, reversed(entries)))[::-1]


def _warnings(entries: Sequence[UndoEntry]) -> list[str]:
    return list(dict.fromkeys(warning for entry in entries for warning in entry.warnings))


async def forget(children: Children, home: Path, session_ids: Collection[str]) -> None:
    """Delete the snapshots of these sessions, with every file that only they hold."""
    found: dict[Path, list[str]] = {}
    for session_id in session_ids:
        for journals in (home / SNAPSHOTS).glob(f"*/sessions/{session_id}"):
            found.setdefault(journals.parents[1], []).append(session_id)
    for path, ids in found.items():
        await _drop(Repository(children, path), ids)


async def prune(children: Children, home: Path) -> None:
    """Once a day, drop the sessions that are too old, and then the oldest until the rest are small enough."""
    store = home / SNAPSHOTS
    stamp = store / "pruned"
    with suppress(OSError, GitError):  # The next day tries again.
        due = stamp.exists() and time.time() - stamp.stat().st_mtime > _DAY
        if due or not stamp.exists():
            stamp.touch()
        if not due:
            return
        sessions = sorted(store.glob("*/sessions/*"), key=lambda path: path.stat().st_mtime)
        old = [path for path in sessions if time.time() - path.stat().st_mtime > MAX_DAYS * _DAY]
        await forget(children, home, [path.name for path in old])
        sessions = sessions[len(old) :]
        for path in {path.parent for path in store.glob("*/HEAD")}:
            await _collect_if_loose(Repository(children, path))
        while sessions and await anyio.to_thread.run_sync(_size, store) > MAX_STORED:
            count = len(sessions) // 4 or 1
            await forget(children, home, [path.name for path in sessions[:count]])
            del sessions[:count]


async def _drop(repository: Repository, session_ids: Sequence[str]) -> None:
    async with repository.locked():
        for session_id in session_ids:
            _release(repository, session_id)
        if not any(repository.path.glob("sessions/*")):
            await anyio.to_thread.run_sync(repository.clear)
            return
        # An index may hold files of those sessions. The next snapshot makes a new one.
        shutil.rmtree(repository.path / "folders", ignore_errors=True)
        repository.release("folders")
        await repository.collect()


async def _collect_if_loose(repository: Repository) -> None:
    """As `git gc --auto` does, this samples one of the 256 folders of loose objects."""
    if len(list(repository.path.glob("objects/17/*"))) > 10:
        async with repository.locked():
            await repository.collect()


def _release(repository: Repository, session_id: str) -> None:
    shutil.rmtree(repository.path / "sessions" / session_id, ignore_errors=True)
    repository.release(f"sessions/{session_id}")


def _size(folder: Path) -> int:
    return sum(path.lstat().st_size for path in folder.rglob("*"))
