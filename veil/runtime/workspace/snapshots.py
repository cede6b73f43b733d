"""Snapshots of a folder, as git trees in Veil's own repository, and what differs between two of them.

git finds and stores what has changed. A snapshot adds what a tree cannot hold: full modes, empty folders,
and the names of what was not saved, so that an undo never takes such a file for a new one.
"""

# ruff: noqa: PTH116, PTH118 - pathlib would cost more than git does

import json
import os
import shutil
import stat
import time
from collections.abc import Awaitable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import anyio

from veil.core.encoding import DAMAGED, parse
from veil.core.errors import UsageError, ungrouped
from veil.gate.paths import below
from veil.gate.protected import logins
from veil.process.children import Children
from veil.runtime.workspace.git import (
    Git,
    GitError,
    Repository,
    key_of,
    nul_separated,
    write_atomically,
)
from veil.settings.loading import Configuration
from veil.settings.places import SNAPSHOTS, absolute, repository_of, worktree_of

A = TypeVar("A")
B = TypeVar("B")

MAX_FILE = 10_000_000
"""Bytes. A larger file is not saved."""
MAX_DEPTH = 100
"""Folders above a file. A deeper one is not saved."""
MAX_FILES, MAX_BYTES = 100_000, 500_000_000
"""What one snapshot may add."""
_LISTING_SECONDS = 5
_REFUSAL_SECONDS = 600
"""How long a folder that was too large is not looked at again."""
_WATCHED = 2000
"""How many of the paths that are not saved are watched for changes."""
_TICK = 2_000_000_000
"""Nanoseconds by which a file system may round a time down."""
_CACHES = "__pycache__/", ".DS_Store"
_IGNORED = "node_modules/", ".venv/", *_CACHES
"""Also where no .gitignore says so."""
_PACKED, _PER_PACK = 200, 10_000
"""Many files go straight into packs, for speed. git 2.39 takes quadratic time to fill one."""


class Version(NamedTuple):
    blob: str
    mode: int
    """As `st_mode` has it: the type and all permissions."""


@dataclass(frozen=True, slots=True)
class Patch:
    """From old to new, by path. None stands for what does not exist."""

    files: dict[str, tuple[Version | None, Version | None]] = field(default_factory=dict)
    folders: dict[str, tuple[int | None, int | None]] = field(default_factory=dict)
    """The permissions of those that come or go."""

    def reversed(self) -> "Patch":
        return Patch(
            {path: (new, old) for path, (old, new) in self.files.items()},
            {path: (new, old) for path, (old, new) in self.folders.items()},
        )

    def then(self, later: "Patch") -> "Patch":
        return Patch(_joined(self.files, later.files), _joined(self.folders, later.folders))

    def __bool__(self) -> bool:
        return bool(self.files or self.folders)


def _joined(first: dict[str, tuple[A, A]], later: dict[str, tuple[A, A]]) -> dict[str, tuple[A, A]]:
    both = first | {path: (first.get(path, pair)[0], pair[1]) for path, pair in later.items()}
    return {path: (old, new) for path, (old, new) in both.items() if old != new}


@dataclass(frozen=True, slots=True)
class Snapshot:
    tree: str
    began: int
    """In nanoseconds since the epoch."""
    head: str
    """The commit that the user's repository was at."""
    usual: int
    """The permissions of a folder or a program. Other files have these without the x."""
    modes: dict[str, int]
    """The permissions that are not the usual ones. A folder's name ends with a slash."""
    empty: dict[str, int]
    """The folders with no file below them, and their permissions."""
    unsaved: dict[str, str]
    """What is ignored, too large or unreadable, each with a mark that changes when it does."""

    def version(self, path: str, git_mode: str, blob: str) -> Version | None:
        if git_mode == "120000":
            return Version(blob, stat.S_IFLNK)
        if not git_mode.startswith("100"):
            return None
        usual = self.usual if git_mode == "100755" else self.usual & 0o666
        return Version(blob, stat.S_IFREG | self.modes.get(path, usual))

    def folder_mode(self, path: str) -> int:
        return self.empty.get(path, self.modes.get(f"{path}/", self.usual))

    def in_unsaved_folder(self, path: str) -> bool:
        return any(f"{folder}/" in self.unsaved for folder in (path, *parents(path)))


@dataclass(slots=True)
class _Memory:
    """What one snapshot of a folder leaves for the next, beside the index."""

    usual: int
    modes: dict[str, int] = field(default_factory=dict)
    recent: list[str] = field(default_factory=list)
    """git compares times in whole seconds, so it may miss the next chmod of these."""
    users_index: str | None = None
    """The mark of the user's index when its files were last listed."""
    users_excludes: str = ""
    refused: float = 0


class TooLarge(UsageError):
    """The folder gets no snapshots."""


def parents(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def top_of(project: Path) -> Path:
    """The folder that snapshots cover. A home folder that is kept in git is no project."""
    repository = repository_of(project)
    return project if repository is None or absolute("~").is_relative_to(repository) else repository


class Folder:
    """A project's working folder, or one of its worktrees. Use it within `repository.locked()`."""

    def __init__(self, repository: Repository, path: Path, users_git: Git, home: Path) -> None:
        self.repository, self.path = repository, path
        self.home, self._users_git = home, replace(users_git.inert(), cwd=path, forks=False)
        self._name = f"folders/{key_of(path)}"
        self._own = repository.path / self._name
        self._git = replace(repository.git, cwd=path).using(
            GIT_WORK_TREE=path, GIT_INDEX_FILE=self._own / "index"
        )

    @classmethod
    def of(cls, children: Children, config: Configuration, path: Path | None = None) -> Self:
        """The one that `config` works in, unless `path` names another of the same project."""
        top = top_of(config.project)
        repository = Repository(children, config.home / SNAPSHOTS / key_of(top))
        users_git = Git(children, top, config.tool_environment())
        return cls(repository, path or worktree_of(config.cwd) or top, users_git, config.home)

    async def snapshot(self, also: Collection[str] = ()) -> Snapshot:
        """`also` are saved even if they are ignored. Raises `TooLarge`, `GitError` or `OSError`."""
        if absolute("~").is_relative_to(self.path):
            raise TooLarge(f"{self.path} holds your whole home folder. Work in a project's folder.")
        try:
            return await self._snapshot(also)
        except GitError:  # A file changed while it was read, or a crash has damaged the index.
            self.forget()
            return await self._snapshot(also)

    def forget(self) -> None:
        self.repository.release(self._name)
        shutil.rmtree(self._own, ignore_errors=True)

    async def versions(self, snapshot: Snapshot, paths: Collection[str]) -> dict[str, Version | None]:
        found: dict[str, Version | None] = dict.fromkeys(paths)
        only = paths if len(paths) <= 100 else ()
        for line in await self.repository.git.names("ls-tree", "-r", "-z", snapshot.tree, "--", *only):
            entry, _, path = line.partition("\t")
            if path in found:
                mode, _, blob = entry.split()
                found[path] = snapshot.version(path, mode, blob)
        return found

    async def fill(self, snapshot: Snapshot) -> None:
        """Write another folder's snapshot into this one, which is empty."""
        self.forget()
        self._own.mkdir(parents=True)
        await self._git.run("read-tree", "--reset", "-u", snapshot.tree)
        self.repository.keep(self._name, snapshot.tree)

        def finish() -> None:
            for path in snapshot.empty:
                (self.path / path).mkdir(parents=True, exist_ok=True)
            for path, mode in snapshot.modes.items():
                if (found := self.look(path.rstrip("/"))) and not stat.S_ISLNK(found.st_mode):
                    (self.path / path).chmod(mode)

        await anyio.to_thread.run_sync(finish)
        self._remember(_Memory(snapshot.usual, dict(snapshot.modes)))

    async def changes(self, before: Snapshot, after: Snapshot) -> tuple[Patch, list[str]]:
        """What happened between the two, and the paths that changed and are not covered.

        `after` must be of just now, since this looks at the folder too.
        """
        files: dict[str, tuple[Version | None, Version | None]] = {}
        gone, made = set[str](), set[str]()
        listing = []
        if before.tree != after.tree:
            listing = await self.repository.git.names("diff-tree", "-r", "-t", "-z", before.tree, after.tree)
        for entry, path in zip(listing[::2], listing[1::2], strict=True):
            old_mode, new_mode, old_blob, new_blob, status = entry[1:].split()
            if "040000" not in (old_mode, new_mode):
                files[path] = (
                    before.version(path, old_mode, old_blob),
                    after.version(path, new_mode, new_blob),
                )
            elif status != "M":
                (made if status == "A" else gone).add(path)
        chmodded = {path for path, _ in before.modes.items() ^ after.modes.items()} - files.keys()
        if chmodded:
            old, new = await self.versions(before, chmodded), await self.versions(after, chmodded)
            files |= {path: (old[path], new[path]) for path in chmodded if old[path] != new[path]}
        return await anyio.to_thread.run_sync(self._sort_out, before, after, files, gone, made)

    def older_than(self, snapshot: Snapshot, patch: Patch) -> list[str]:
        """The files that a patch adds, whose content is from before the snapshot and is not in it."""
        look, moved = _Looker(str(self.path)).look, {old.blob for old, _ in patch.files.values() if old}
        added = (
            path for path, (old, new) in patch.files.items() if new and not old and new.blob not in moved
        )
        return [
            path for path in added if (found := look(path)) and found.st_mtime_ns < snapshot.began - _TICK
        ]

    def look(self, path: str) -> os.stat_result | None:
        """None also for a path that leads through a link."""
        return _Looker(str(self.path)).look(path)

    def _sort_out(
        self,
        before: Snapshot,
        after: Snapshot,
        files: dict[str, tuple[Version | None, Version | None]],
        gone: set[str],
        made: set[str],
    ) -> tuple[Patch, list[str]]:
        look = _Looker(str(self.path)).look
        marks = set(before.unsaved.values())

        def uncovered(path: str, old: Version | None, new: Version | None) -> bool:
            """Whether it only seems to come or go, because one of the snapshots left it out."""
            if (old and new) or (found := look(path)) is None:
                return False
            if old:
                return not stat.S_ISDIR(found.st_mode)
            older = found.st_ctime_ns < before.began and (before.in_unsaved_folder(path) or moved_with(path))
            return older or path in before.unsaved or _mark(found) in marks

        def moved_with(path: str) -> bool:
            """Whether a folder above it is one that was not saved, under another name."""
            return any(found and _mark(found) in marks for found in map(look, parents(path)))

        def is_folder(path: str) -> bool:
            return (found := look(path)) is not None and stat.S_ISDIR(found.st_mode)

        left = {path for path, pair in files.items() if uncovered(path, *pair)}
        folders: dict[str, tuple[int | None, int | None]] = {
            path: (before.folder_mode(path), None)
            for path in gone | before.empty.keys()
            if not is_folder(path)
        }
        for path in (made | after.empty.keys()) - gone - before.empty.keys():
            if not before.in_unsaved_folder(path):
                folders[path] = None, after.folder_mode(path)
        patch = Patch({path: pair for path, pair in sorted(files.items()) if path not in left}, folders)
        for path, mark in before.unsaved.items():
            if mark and ((found := look(path.rstrip("/"))) is None or _mark(found) != mark):
                left.add(path)
        # New folders that are ignored as a whole are what builds and tests leave, and lose nothing.
        left |= {path for path in after.unsaved.keys() - before.unsaved.keys() if not path.endswith("/")}
        return patch, sorted(path for path in left if not path.endswith(_CACHES))

    async def _snapshot(self, also: Collection[str]) -> Snapshot:
        began, memory = time.time_ns(), self._recall()
        if time.time() - memory.refused < _REFUSAL_SECONDS:
            raise self._too_large()
        if (tree := self.repository.kept(self._name)) is None:  # nothing has kept the index's objects
            (self._own / "index").unlink(missing_ok=True)
            memory = _Memory(memory.usual)
        (self._own / "index.lock").unlink(missing_ok=True)  # that of a git that was killed
        touched, (head, tracked, new) = await _both(
            self._git.names("diff-files", "--name-only", "-z"), self._new_files(memory)
        )
        known = {*touched, *memory.recent, *also}
        survey = None
        if new is not None and len(new) <= MAX_FILES:
            survey = await anyio.to_thread.run_sync(self._survey, {*known, *tracked, *new}, memory, began)
        if survey is None or survey.size > MAX_BYTES:
            if tree is None:
                self._remember(_Memory(memory.usual, refused=time.time()))
                raise self._too_large()
            # What was covered stays so, and the flood of new files counts as not saved.
            survey = await anyio.to_thread.run_sync(self._survey, known, memory, began)
        self._remember(memory)
        if survey.saved or survey.dropped:
            self.repository.release(self._name)
            tree = None
            await self._update_index(survey)
        tree, others = await _both(self._tree(tree), self._git.names("ls-files", "-z", "-o", "--directory"))
        empty, unsaved = await anyio.to_thread.run_sync(self._describe, others)
        return Snapshot(tree, began, head, memory.usual, memory.modes, empty, unsaved)

    async def _new_files(self, memory: _Memory) -> tuple[str, list[str], list[str] | None]:
        """The user's HEAD, the files they track though ignored, and the new ones, if listed in time."""
        head, tracked = await self._ask_users_git(memory)
        excludes = "--exclude-from", str(self._own / "excludes"), "--exclude-per-directory=.gitignore"
        home = below(str(self.home), str(self.path))
        never = [f"--exclude={name}" for name in ("**/.veil/worktrees/", *([f"/{home}/"] if home else []))]
        new: list[str] = []
        entered: set[str] = set()
        with anyio.move_on_after(_LISTING_SECONDS):
            while True:
                new = await self._git.names("ls-files", "-z", "-o", *excludes, *never)
                if not (nested := {path for path in new if path.endswith("/")} - entered):
                    return head, tracked, [*new, *(f"{folder}.veil-placeholder" for folder in entered)]
                # git stays out of a submodule or another repository, unless the index has a file in it.
                entered |= nested
                blob = await self._git.text("hash-object", "-w", "--stdin")
                entries = (f"100644 {blob}\t{folder}.veil-placeholder" for folder in nested)
                await self._git.run("update-index", "-z", "--index-info", input=nul_separated(entries))
        return head, tracked, None

    async def _ask_users_git(self, memory: _Memory) -> tuple[str, list[str]]:
        """Also writes down what the user ignores outside of .gitignore files."""
        git, head, tracked, sources = self._users_git, "", list[str](), []
        if (self.path / ".git").exists():
            asked = "--git-path", "index", "--git-path", "info/exclude", "-q", "--verify", "HEAD"
            index, exclude, head, *_ = *(await git.text("rev-parse", *asked, check=False)).split("\n"), "", ""
            mark = _mark(os.stat(self.path / index)) if (self.path / index).is_file() else ""
            if mark != memory.users_index:
                memory.users_index = mark
                tracked, memory.users_excludes = await _both(
                    git.names(
                        "ls-files", "-zci", "--exclude-standard", *(f"-x{n}" for n in _IGNORED), check=False
                    ),
                    git.text("config", "--path", "core.excludesFile", check=False),
                )
            config = git.environment.get("XDG_CONFIG_HOME") or absolute("~/.config")
            sources = [self.path / (memory.users_excludes or f"{config}/git/ignore"), self.path / exclude]
        lines = list(_IGNORED)
        for source in filter(Path.is_file, sources):
            lines.append(source.read_text(encoding="utf-8-sig", errors="surrogateescape"))
        write_atomically(self._own / "excludes", "\n".join(lines))
        return head, tracked

    def _survey(self, paths: set[str], memory: _Memory, began: int) -> "_Survey":
        """Decide which of these paths are saved, and note their modes."""
        top, saved, dropped, size, recent = str(self.path), [], [], 0, []
        looker = _Looker(top)
        secret = {below(login, top) for login in logins()}
        for path in sorted(paths):
            found = looker.look(path) if path.count("/") <= MAX_DEPTH else None
            memory.modes.pop(path, None)
            if found is not None and stat.S_ISLNK(found.st_mode):
                saved.append(path)
            elif found is None or path in secret or not _can_save(found, f"{top}/{path}"):
                dropped.append(path)
            else:
                saved.append(path)
                size += found.st_size
                mode = stat.S_IMODE(found.st_mode)
                if mode != memory.usual & (0o777 if mode & stat.S_IXUSR else 0o666):
                    memory.modes[path] = mode
                if found.st_ctime_ns > began - 1_100_000_000:
                    recent.append(path)
        for folder, permissions in looker.folders.items():
            memory.modes.pop(f"{folder}/", None)
            if permissions not in (None, memory.usual):
                memory.modes[f"{folder}/"] = permissions or 0
        memory.recent = recent
        return _Survey(saved, dropped, size)

    async def _update_index(self, survey: "_Survey") -> None:
        if survey.dropped:
            await self._git.run(
                "update-index", "--force-remove", "-z", "--stdin", input=nul_separated(survey.dropped)
            )
        many = len(survey.saved) > _PACKED
        git = replace(self._git, settings=("core.bigFileThreshold=1",)) if many else self._git
        for start in range(0, len(survey.saved), _PER_PACK):
            paths = nul_separated(survey.saved[start : start + _PER_PACK])
            await git.run("update-index", "--add", "--remove", "--replace", "-z", "--stdin", input=paths)

    async def _tree(self, unchanged: str | None) -> str:
        tree = unchanged or await self._git.text("write-tree", "--missing-ok")
        self.repository.keep(self._name, tree)
        return tree

    def _describe(self, others: list[str]) -> tuple[dict[str, int], dict[str, str]]:
        empty, unsaved = dict[str, int](), dict[str, str]()
        for number, path in enumerate(sorted(others, key=lambda path: path.count("/"))):
            whole = os.path.join(self.path, path)
            if path.endswith(".veil/worktrees/") or f"{self.home}/" == whole:
                continue
            with suppress(OSError):
                if number >= _WATCHED:
                    unsaved[path] = ""
                elif path.endswith("/") and (folders := _only_folders(whole[:-1])):
                    empty |= {os.path.relpath(name, self.path): mode for name, mode in folders.items()}
                else:
                    unsaved[path] = _mark(os.lstat(whole))
        return empty, unsaved

    def _recall(self) -> _Memory:
        try:
            return parse(_Memory, json.loads((self._own / "memory.json").read_text()))
        except (FileNotFoundError, *DAMAGED):
            self.forget()
            self._own.mkdir(parents=True)
            return _Memory(self._own.stat().st_mode & 0o777)  # what the umask leaves

    def _remember(self, memory: _Memory) -> None:
        fields = {name: getattr(memory, name) for name in _Memory.__slots__}
        write_atomically(self._own / "memory.json", json.dumps(fields))

    def _too_large(self) -> TooLarge:
        return TooLarge(
            f"{self.path} has more than {MAX_FILES:,} files or {MAX_BYTES // 1_000_000} MB that are not "
            f"ignored, or takes over {_LISTING_SECONDS} s to list. Name what to leave out in its .gitignore."
        )


class _Survey(NamedTuple):
    saved: list[str]
    dropped: list[str]
    size: int


class _Looker:
    """`lstat` for many paths below one folder, which never goes through a link."""

    def __init__(self, top: str) -> None:
        self._top = top
        self.folders: dict[str, int | None] = {}
        """The permissions of the parents that were passed. None for what is no folder."""

    def look(self, path: str) -> os.stat_result | None:
        parent = path.rpartition("/")[0]
        if parent and parent not in self.folders:
            found = self.look(parent)
            self.folders[parent] = (
                stat.S_IMODE(found.st_mode) if found and stat.S_ISDIR(found.st_mode) else None
            )
        if parent and self.folders[parent] is None:
            return None
        try:
            return os.lstat(f"{self._top}/{path}")
        except OSError:
            return None


def _can_save(found: os.stat_result, path: str) -> bool:
    return stat.S_ISREG(found.st_mode) and found.st_size <= MAX_FILE and os.access(path, os.R_OK)


def _mark(found: os.stat_result) -> str:
    """A folder's time moves with every cache that is written into it, so only its identity counts."""
    if stat.S_ISDIR(found.st_mode):
        return str(found.st_ino)
    return f"{found.st_ino} {found.st_size} {found.st_mtime_ns}"


def _only_folders(top: str) -> dict[str, int]:
    """It and the folders below it, with their permissions. Nothing if there is anything else, or too many."""
    found, pending = dict[str, int](), [top]
    while pending:
        folder = pending.pop()
        found[folder] = stat.S_IMODE(os.lstat(folder).st_mode)
        with os.scandir(folder) as entries:
            for entry in entries:
                if not entry.is_dir(follow_symlinks=False) or len(found) + len(pending) > 100:
                    return {}
                pending.append(entry.path)
    return found


async def _both(first: Awaitable[A], second: Awaitable[B]) -> tuple[A, B]:
    results: list[A] = []

    async def take_first() -> None:
        results.append(await first)

    with ungrouped():
        async with anyio.create_task_group() as group:
            group.start_soon(take_first)
            other = await second
    return results[0], other
