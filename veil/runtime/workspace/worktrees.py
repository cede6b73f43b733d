"""A git worktree and a branch for each task that asks for one. Veil never removes one that was used."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import anyio

from veil.core.errors import UsageError
from veil.core.tasks import Place
from veil.process.children import Children
from veil.process.locks import in_turn
from veil.settings.loading import Configuration
from veil.settings.places import WORKTREES, absolute, branch_of, repository_of, worktree_of


class Worktrees:
    def __init__(self, children: Children) -> None:
        self._children = children
        self._making = anyio.Lock()

    async def head(self, config: Configuration) -> str:
        """The commit that new worktrees start from. Raises `UsageError` if the project can have none."""
        folder = config.project / WORKTREES
        if config.project_folder is None or repository_of(config.project) is None:
            raise UsageError(f"A worktree needs a project in a git repository, and {config.project} is none.")
        if absolute(folder) != folder:
            raise UsageError(f"Worktrees go in {folder}, which must not lead through a symlink.")
        try:
            return await self._git(config, "rev-parse", "--verify", "HEAD^{commit}")
        except UsageError as error:
            raise UsageError(f"A worktree starts from the last commit, and there is none. {error}") from None

    def place(self, config: Configuration, place: Place, name: str, commit: str) -> Place:
        """The same folder as `place`, in a worktree that `ensure` makes when it is first needed."""
        top = worktree_of(config.cwd) or repository_of(config.project) or config.project
        cwd = config.project / WORKTREES / name / config.cwd.relative_to(top)
        return replace(place, cwd=str(cwd), commit=commit)

    async def ensure(self, config: Configuration, commit: str) -> None:
        """Make the worktree that `config` is for, unless it is there. Raises `UsageError`."""
        worktree = worktree_of(config.cwd)
        if worktree is None or not config.project.is_dir():
            raise UsageError(f"The project {config.project} is not on this machine.")
        unfinished = worktree.with_suffix(".making")
        if config.cwd.is_dir() and not unfinished.exists():
            return
        try:
            worktree.parent.mkdir(parents=True, exist_ok=True)
            # git's own bookkeeping does not bear two additions at once.
            async with self._making, in_turn(worktree.parent):
                (worktree.parent / ".gitignore").write_text("*\n")
                if unfinished.exists() or not worktree.exists():
                    unfinished.touch()
                    shutil.rmtree(worktree, ignore_errors=True)  # no task has worked in it yet
                    await self._add(replace(config, cwd=config.project), worktree, commit)
                    unfinished.unlink()
            config.cwd.mkdir(parents=True, exist_ok=True)  # git knows no empty or untracked folder
        except OSError as error:
            raise UsageError(f"The worktree {worktree} cannot be made: {error.strerror}.") from None

    async def _add(self, config: Configuration, worktree: Path, commit: str) -> None:
        branch = branch_of(worktree)
        if not await self._git(config, "branch", "--list", branch):
            await self._git(config, "branch", branch, commit)
        # Twice, since an addition that was killed stays registered and locked.
        await self._git(config, "worktree", "add", "--force", "--force", "--quiet", str(worktree), branch)

    async def _git(self, config: Configuration, *arguments: str) -> str:
        try:
            async with self._children.spawn(
                ["git", *arguments],
                cwd=config.cwd,
                env=config.tool_environment(),
                stdin=subprocess.DEVNULL,
                stderr=subprocess.STDOUT,
            ) as git:
                assert git.stdout is not None
                said = b"".join([chunk async for chunk in git.stdout]).decode(errors="replace").strip()
                status = await git.wait()
        except OSError as error:
            raise UsageError(f"A worktree needs git, which cannot be started: {error.strerror}.") from None
        if status:
            raise UsageError(f"git {arguments[0]} failed: {said[-500:]}")
        return said
