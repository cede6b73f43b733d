"""Git worktrees: a task's, which stays until it is applied or discarded, and a racer's, which never stays."""

import os
import shutil
import stat
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

import anyio

from veil.core.changes import Changes, some
from veil.core.errors import UsageError
from veil.core.tasks import Place, Task
from veil.core.tools import ToolContext
from veil.gate.protected import logins
from veil.process.children import Children
from veil.process.locks import exclusively, in_turn, is_held
from veil.runtime.workspace.git import Git, GitError
from veil.runtime.workspace.snapshots import Folder, Snapshot, TooLarge, top_of
from veil.runtime.workspace.undo import UndoLog
from veil.runtime.workspace.verify import run_command
from veil.settings.loading import Configuration
from veil.settings.places import WORKTREES, absolute, branch_of, repository_of, worktree_of


class Worktrees:
    """Every method may raise `UsageError`."""

    def __init__(self, children: Children, tell: Callable[[str], None] = lambda _: None) -> None:
        self._children, self._tell = children, tell
        self._changing = anyio.Lock()

    async def head(self, config: Configuration) -> str:
        """The commit that new worktrees start from."""
        if config.project_folder is None or not (top_of(config.project) / ".git").exists():
            raise UsageError(f"A worktree needs a project in a git repository, and {config.project} is none.")
        _folder(config)
        git = self._git(config, config.cwd)
        if not (commit := await git.text("rev-parse", "-q", "--verify", "HEAD^{commit}", check=False)):
            raise UsageError("A worktree starts from the last commit, and git finds none. Make a commit.")
        return commit

    def place(self, config: Configuration, place: Place, name: str, commit: str | None) -> Place:
        """The same folder as `place`, in a worktree. With `commit`, `ensure` makes it when it is needed."""
        top = worktree_of(config.cwd) or top_of(config.project)
        cwd = config.project / WORKTREES / name / config.cwd.relative_to(top)
        return replace(place, cwd=str(cwd), commit=commit)

    async def ensure(self, config: Configuration, commit: str) -> None:
        """Make the worktree that `config` is for, unless it is there."""
        worktree = worktree_of(config.cwd)
        if worktree is None or not config.project.is_dir():
            raise UsageError(f"The project {config.project} is not on this machine.")
        unfinished = worktree.with_suffix(".making")
        if config.cwd.is_dir() and not unfinished.exists():
            return
        async with self._bookkeeping(config):
            if not worktree.exists():
                _mark(unfinished, "")
        with suppress(FileNotFoundError):  # the mark is gone, so another process has made it
            async with in_turn(unfinished):
                if unfinished.exists():
                    await self._make(config, worktree, commit)
                    unfinished.unlink()
        config.cwd.mkdir(parents=True, exist_ok=True)  # git knows no empty or untracked folder

    @asynccontextmanager
    async def temporary(
        self, config: Configuration, source: Folder, snapshot: Snapshot, owner: UndoLog, task_id: str
    ) -> AsyncIterator[None]:
        """The worktree that `config` is for, as a copy of `source`, for the length of the block.

        What `task_id` changes in it is then offered to `owner`. After a crash, `sweep` does that. An
        earlier offer of the same task is written into it first, which can raise `Conflict`.
        """
        worktree = worktree_of(config.cwd)
        assert worktree is not None
        mark = worktree.with_suffix(".racing")
        with ExitStack() as held:
            try:
                async with self._bookkeeping(config):
                    _mark(mark, "")
                    held.enter_context(exclusively(mark))
                    worktree.mkdir()
                    if snapshot.head:
                        await self._add(self._git(config).inert(), worktree, snapshot.head, "--no-checkout")
                    elif repository_of(worktree):  # or git, run in it, would change that repository
                        await self._git(config, worktree).inert().run("init", "--quiet")
                await self._copy(config, source, snapshot)
                await self._prepare(config, worktree)
                await owner.lend(task_id, Folder.of(self._children, config))
                _mark(mark, f"{owner.session_id}\n{task_id}\n{source.path}")  # only now is it worth keeping
                yield
            finally:
                with anyio.CancelScope(shield=True):
                    await self._retire(config, mark)

    async def sweep(self, config: Configuration) -> None:
        """Remove the temporary worktrees of processes that have died."""
        for mark in (config.project / WORKTREES).glob("*.racing"):
            if mark.is_symlink() or not mark.stem.isalnum():  # a clone can hold anything
                continue
            with ExitStack() as held, suppress(UsageError, OSError):
                async with self._bookkeeping(config):
                    if is_held(mark):
                        continue
                    held.enter_context(exclusively(mark))
                await self._retire(config, mark)

    async def apply(self, config: Configuration, task: Task, log: UndoLog, *, force: bool = False) -> Changes:
        """Write what has changed in a task's worktree to the folder of `log`, and remove the worktree.

        It stays if it holds what could not be written, and so does a branch with commits. Raises `Conflict`.
        """
        worktree = _existing(task)
        entry = await self.start_of(config, worktree).pending()
        if entry is None:
            raise no_snapshot(task)
        await log.offer(task.task_id, entry.patch, ())
        changes = await log.take(task.task_id, task.task_id, force=force)
        if not entry.warnings:
            await self._remove(config, worktree)
            return changes
        kept = f"So the worktree stays. `veil tasks discard {task.task_id}` removes it."
        return replace(changes, warnings=(*entry.warnings, kept))

    async def discard(self, config: Configuration, task: Task) -> None:
        """Remove a task's worktree and its branch."""
        await self._remove(config, _existing(task))

    async def _make(self, config: Configuration, worktree: Path, commit: str) -> None:
        try:
            async with self._bookkeeping(config):
                await anyio.to_thread.run_sync(_delete, worktree)  # no task has worked in it yet
                await self._add(self._git(config), worktree, commit)
            if (worktree / ".gitmodules").exists() and not config.settings.worktree.setup:
                listing = await self._git(config, worktree).names("ls-files", "-z", "--stage")
                if empty := [line.partition("\t")[2] for line in listing if line.startswith("160000")]:
                    self._tell(
                        f"In a worktree these submodules are empty: {some(empty)}. To fill them in, "
                        'set worktree.setup to "git submodule update --init --recursive".'
                    )
            await self._prepare(config, worktree)
        except UsageError:
            if not await self._git(config).text(
                "rev-list", "-1", f"{commit}..{branch_of(worktree)}", check=False
            ):
                await self._remove(config, worktree)
            raise

    async def _add(self, git: Git, worktree: Path, commit: str, *options: str) -> None:
        branch = branch_of(worktree)
        if not await git.text("branch", "--list", branch):
            await git.run("branch", branch, commit)
        # Twice, since an addition that was killed stays registered and locked.
        await git.run("worktree", "add", "--force", "--force", "--quiet", *options, worktree, branch)

    async def _copy(self, config: Configuration, source: Folder, snapshot: Snapshot) -> None:
        """From the snapshot and not from a commit, so with uncommitted work and the files of submodules."""
        folder = Folder.of(self._children, config)
        async with folder.repository.locked():
            await folder.fill(snapshot)
        if snapshot.head:
            git = self._git(config, folder.path).inert()
            await git.run("read-tree", "HEAD")
            # What is tracked and too large for a snapshot.
            missing = [
                path
                for path in await git.names("ls-files", "-z")
                if source.look(path) and not folder.look(path)
            ]
            await anyio.to_thread.run_sync(_copy_files, source.path, folder.path, missing)
        config.cwd.mkdir(parents=True, exist_ok=True)

    async def _prepare(self, config: Configuration, worktree: Path) -> None:
        """Copy and run what the settings name. Only what changes after that counts as the task's work."""
        from wcmatch import glob

        settings = config.settings.worktree
        config.root.mkdir(parents=True, exist_ok=True)
        if patterns := [pattern.strip().removeprefix("./").strip("/") for pattern in settings.copy_files]:
            flags = glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE
            never = "**/.git/**", "**/.git", ".veil", f"{WORKTREES}/**"
            names = glob.iglob(patterns, flags=flags, root_dir=config.project, exclude=never)
            await anyio.to_thread.run_sync(_copy_files, config.project, config.root, names)
        if settings.setup:
            context = ToolContext(
                cwd=config.root,
                root=config.root,
                home=config.home,
                agent="",
                session_id="",
                children=self._children,
                environ=config.tool_environment() | {"VEIL_PROJECT_DIR": str(config.project)},
            )
            if failure := await run_command(settings.setup, context):
                raise UsageError(
                    f"worktree.setup failed in {config.root}:\n{config.redactor()(failure)[-2000:]}"
                )
        with suppress(TooLarge):
            await self.start_of(config, worktree).begin(worktree.name)

    async def _retire(self, config: Configuration, mark: Path) -> None:
        worktree = mark.with_suffix("")
        with suppress(GitError, TooLarge, OSError, ValueError):  # the worktree goes in any case
            session_id, task_id, source = mark.read_text(errors="surrogateescape").split("\n", 2)
            known = session_id.isalnum() and worktree.is_dir()
            if known and (entry := await self.start_of(config, worktree).pending()):
                owner = UndoLog(Folder.of(self._children, config, Path(source)), session_id)
                await owner.offer(task_id, entry.patch, entry.warnings)
        await self._remove(config, worktree)

    async def _remove(self, config: Configuration, worktree: Path) -> None:
        _folder(config)
        await anyio.to_thread.run_sync(_delete, worktree)
        with suppress(GitError):
            await self.start_of(config, worktree).delete()
        async with self._bookkeeping(config):
            if (top_of(config.project) / ".git").exists():
                git = self._git(config).inert()
                await git.run("worktree", "remove", "--force", "--force", worktree, check=False)
                await git.run("branch", "-D", branch_of(worktree), check=False)
            for suffix in (".making", ".racing"):
                worktree.with_suffix(suffix).unlink(missing_ok=True)
            if [path.name for path in worktree.parent.glob("*")] == [".gitignore"]:
                shutil.rmtree(worktree.parent)
                with suppress(OSError):  # unless it holds more
                    worktree.parent.parent.rmdir()

    @asynccontextmanager
    async def _bookkeeping(self, config: Configuration) -> AsyncIterator[None]:
        """git's own does not bear two changes at once."""
        try:
            async with self._changing, in_turn(config.project):
                yield
        except OSError as error:
            raise UsageError(
                f"The worktrees in {_folder(config)} cannot be changed: {error.strerror}."
            ) from None

    def start_of(self, config: Configuration, worktree: Path) -> UndoLog:
        """A worktree's whole life is one turn of a log of its own, which never ends."""
        return UndoLog(Folder.of(self._children, config, worktree), f"worktree-{worktree.name}")

    def _git(self, config: Configuration, cwd: Path | None = None) -> Git:
        return Git(self._children, cwd or config.project, config.tool_environment())


def no_snapshot(task: Task) -> UsageError:
    return UsageError(
        f"Veil has no snapshot of how {task.worktree} began, so it cannot tell what has changed. "
        f"Look with `git status` there, commit what you want, and merge the branch {task.branch}."
    )


def _folder(config: Configuration) -> Path:
    folder = config.project / WORKTREES
    if absolute(folder) != folder:
        raise UsageError(f"Worktrees go in {folder}, which must not lead through a symlink.")
    return folder


def _existing(task: Task) -> Path:
    if task.worktree is None:
        raise UsageError(f"Task {task.task_id} has no worktree.")
    if worktree_of(worktree := Path(task.worktree)) != worktree or not worktree.is_dir():
        raise UsageError(f"The worktree {worktree} is no longer there.")
    return worktree


def _mark(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError), path.with_name(".gitignore").open("x") as ignore:
        ignore.write("*\n")
    path.write_text(text, errors="surrogateescape")


def _copy_files(source: Path, target: Path, names: Iterable[str]) -> None:
    """Links stay links, and nothing is written through one."""
    secret = logins()

    def copy(name: str) -> None:
        origin, destination = source / name, target / name
        if str(origin) in secret or absolute(destination.parent) != destination.parent:
            return
        destination.parent.mkdir(parents=True, exist_ok=True)
        if origin.is_dir() and not origin.is_symlink():
            for child in origin.iterdir():
                if child.name != ".git":
                    copy(f"{name}/{child.name}")
        elif origin.is_symlink() or origin.is_file():
            destination.unlink(missing_ok=True)
            shutil.copy2(origin, destination, follow_symlinks=False)

    try:
        for name in names:
            copy(name)
    except OSError as error:
        raise UsageError(f"{error.filename} cannot be copied to the worktree: {error.strerror}.") from None


def _delete(worktree: Path) -> None:
    if worktree.is_symlink():
        worktree.unlink()
    shutil.rmtree(worktree, ignore_errors=True)
    for folder, children, _ in os.walk(worktree):  # Go's module cache, for one, is read-only
        for path in (Path(folder, name) for name in (".", *children)):
            with suppress(OSError):
                if not path.is_symlink():
                    path.chmod(stat.S_IRWXU)
    shutil.rmtree(worktree, ignore_errors=True)
