"""Where the user's and the project's files are."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from veil.core.errors import SettingsError

WORKTREES = Path(".veil", "worktrees")
"""Where in a project its tasks' git worktrees are."""


def expand_user(path: str | Path) -> str:
    """Unlike `Path.expanduser`, this keeps a leading ./ and does not raise on an unknown ~user."""
    return os.path.expanduser(path)  # noqa: PTH111


def absolute(path: str | Path, start: str | Path = "") -> Path:
    """Unlike `Path.resolve`, this does not raise on a loop of links."""
    return Path(os.path.realpath(Path(start, expand_user(path))))


def find_home() -> Path:
    return absolute(os.environ.get("VEIL_HOME") or "~/.veil")


def find_root(cwd: Path, home: Path) -> Path:
    """The nearest folder at or above `cwd` with a project's `.veil`, else with `.git`, else `cwd`."""
    if worktree := worktree_of(cwd):
        project = project_of(cwd)
        return worktree / project.relative_to(repository_of(project) or project)
    folders = (cwd, *cwd.parents)
    for folder in folders:
        if os.path.isdir(folder / ".veil") and not _is_users(folder / ".veil", home):  # noqa: PTH112
            return folder
    # A home folder that is kept in git is no project.
    repositories = (folder for folder in folders if os.access(folder / ".git", os.F_OK))
    return next((folder for folder in repositories if folder != absolute("~")), cwd)


def repository_of(folder: Path) -> Path | None:
    return next((above for above in (folder, *folder.parents) if os.access(above / ".git", os.F_OK)), None)


def worktree_of(folder: Path) -> Path | None:
    """The worktree of a task that the folder is in, by its path alone."""
    parts = folder.parts
    ends = (end for end in range(4, len(parts) + 1) if parts[end - 3 : end - 1] == WORKTREES.parts)
    return next((Path(*parts[:end]) for end in ends), None)


def branch_of(worktree: Path) -> str:
    return f"veil/{worktree.name}"


def project_of(root: Path) -> Path:
    """The folder whose `.veil` applies: for a task's worktree, the project that it was made of."""
    worktree = worktree_of(root)
    return root if worktree is None else worktree.parents[len(WORKTREES.parts)]


def _is_users(folder: Path, home: Path) -> bool:
    return absolute(folder) in (home, absolute("~/.veil"))


@dataclass(frozen=True, kw_only=True)
class Places:
    home: Path
    """Veil's own folder."""
    root: Path
    """The project's folder, or its copy in a task's worktree. Rules are relative to it."""
    cwd: Path
    trusted: bool

    @cached_property
    def project(self) -> Path:
        """Where the settings, agents and memory are, and what the user trusts."""
        return project_of(self.root)

    @cached_property
    def project_folder(self) -> Path | None:
        """The project's `.veil`, which need not exist. None where that would be the user's own."""
        folder = self.project / ".veil"
        return None if _is_users(folder, self.home) else folder

    def for_model(self, path: Path) -> Path:
        """The path, if the model may be shown it: an untrusted project may not link to outside itself."""
        project = self.project
        projects = path.is_relative_to(project) and not (
            path.is_relative_to(self.home) and not project.is_relative_to(self.home)
        )
        if projects and not self.trusted and not absolute(path).is_relative_to(project):
            raise SettingsError(f"{path}: links to outside the project. Run `veil trust` to allow that.")
        return path
