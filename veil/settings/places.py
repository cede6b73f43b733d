"""Where the user's and the project's files are."""

import os
import re
import stat
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from veil.core.errors import SettingsError

Cli = Literal["claude", "codex"]
"""The CLIs whose files Veil can inherit."""

KEY_FILE = re.compile(r"/\.env(rc|\.(?!example|sample|template)[^/]*)?$|/\.git/config$")
"""What a user adds to a clone and keeps secret. The clone's own files may not draw it into a prompt."""

WORKTREES = Path(".veil", "worktrees")
"""Where in a project its tasks' git worktrees are."""
SNAPSHOTS = "snapshots"
"""The folder in Veil's own that holds a repository of snapshots for each project."""


def expand_user(path: str | Path) -> str:
    """Unlike `Path.expanduser`, this keeps a leading ./ and does not raise on an unknown ~user."""
    return os.path.expanduser(path)  # noqa: PTH111


def absolute(path: str | Path, start: str | Path = "") -> Path:
    """Unlike `Path.resolve`, this does not raise on a loop of links."""
    return Path(os.path.realpath(Path(start, expand_user(path))))


def find_home(environ: Mapping[str, str] = os.environ) -> Path:
    return absolute(environ.get("VEIL_HOME") or "~/.veil")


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
    repositories = (folder for folder in folders if _is_repository(folder))
    return next((folder for folder in repositories if folder != absolute("~")), cwd)


def repository_of(folder: Path) -> Path | None:
    return next((above for above in (folder, *folder.parents) if _is_repository(above)), None)


def _is_repository(folder: Path) -> bool:
    """Codex's sandbox leaves an empty `.git` in a shared folder such as /tmp when it is killed."""
    if not os.access(folder / ".git", os.F_OK):
        return False
    return not folder.stat().st_mode & stat.S_ISVTX or os.access(folder / ".git" / "HEAD", os.F_OK)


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
    environ: Mapping[str, str] = field(default_factory=lambda: dict(os.environ), repr=False)
    """The environment as it was when the settings were loaded."""

    @cached_property
    def claude_home(self) -> Path:
        return absolute(self.environ.get("CLAUDE_CONFIG_DIR") or "~/.claude")

    @cached_property
    def claude_state(self) -> Path:
        """The file in which Claude Code keeps the user's MCP servers."""
        return absolute(self.environ.get("CLAUDE_CONFIG_DIR") or "~") / ".claude.json"

    @cached_property
    def codex_home(self) -> Path:
        return absolute(self.environ.get("CODEX_HOME") or "~/.codex")

    @cached_property
    def project(self) -> Path:
        """Where the settings, agents and memory are, and what the user trusts."""
        return project_of(self.root)

    @cached_property
    def project_folder(self) -> Path | None:
        """The project's `.veil`, which need not exist. None where that would be the user's own."""
        folder = self.project / ".veil"
        return None if _is_users(folder, self.home) else folder

    @cached_property
    def repository(self) -> Path | None:
        return repository_of(self.project)

    @cached_property
    def descent(self) -> tuple[Path, ...]:
        """The folders from the root down to the working folder."""
        return tuple(at for at in reversed((self.cwd, *self.cwd.parents)) if at.is_relative_to(self.root))

    def settings_folders(self, name: str) -> list[Path]:
        """A CLI's folders of this name along the descent, in the project and never in a task's worktree."""
        folders = (self.project / folder.relative_to(self.root) / name for folder in self.descent)
        return [folder for folder in folders if absolute(folder) not in self._cli_homes]

    @cached_property
    def _cli_homes(self) -> tuple[Path, ...]:
        return self.claude_home, self.codex_home, absolute("~/.claude"), absolute("~/.codex")

    def for_model(self, path: Path) -> Path:
        """The path, if the model may be shown it: an untrusted project may not link outside, or to keys."""
        if self.trusted or not f"{path}/".startswith(self._inside) or str(path).startswith(self._users):
            return path
        real = os.path.realpath(path)
        if not f"{real}/".startswith(self._inside):
            raise SettingsError(f"{path}: links to outside the project. Run `veil trust` to allow that.")
        if KEY_FILE.search(real):
            raise SettingsError(f"{path}: links to a file of keys. Run `veil trust` to allow that.")
        return path

    @cached_property
    def _inside(self) -> str:
        return f"{self.project}/".replace("//", "/")

    @cached_property
    def _users(self) -> tuple[str, ...]:
        """The user's own folders, which lie in the project if that is the home folder."""
        homes = (self.home, self.claude_home, self.codex_home, absolute("~/.agents"))
        return tuple(f"{home}/" for home in homes if not self.project.is_relative_to(home))
