"""Where the user's and the project's files are."""

import os
from dataclasses import dataclass
from pathlib import Path

from veil.core.errors import SettingsError


def absolute(path: str | Path) -> Path:
    # Unlike Path's own methods, these raise on neither an unknown ~user nor a loop of links.
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111


def find_home() -> Path:
    return absolute(os.environ.get("VEIL_HOME") or "~/.veil")


def find_root(cwd: Path, home: Path) -> Path:
    """The nearest folder at or above `cwd` with a project's `.veil`, else with `.git`, else `cwd`."""
    folders = (cwd, *cwd.parents)
    for folder in folders:
        if os.path.isdir(folder / ".veil") and not _is_users(folder / ".veil", home):  # noqa: PTH112
            return folder
    # A home folder that is kept in git is no project.
    repositories = (folder for folder in folders if os.access(folder / ".git", os.F_OK))
    return next((folder for folder in repositories if folder != absolute("~")), cwd)


def _is_users(folder: Path, home: Path) -> bool:
    return absolute(folder) in (home, absolute("~/.veil"))


@dataclass(frozen=True, kw_only=True)
class Places:
    home: Path
    """Veil's own folder."""
    root: Path
    """The project's folder."""
    cwd: Path
    trusted: bool

    @property
    def project_folder(self) -> Path | None:
        """The project's `.veil`, which need not exist. None where that would be the user's own."""
        folder = self.root / ".veil"
        return None if _is_users(folder, self.home) else folder

    def for_model(self, path: Path) -> Path:
        """The path, if the model may be shown it: an untrusted project may not link to outside itself."""
        projects = path.is_relative_to(self.root) and not (
            path.is_relative_to(self.home) and not self.root.is_relative_to(self.home)
        )
        if projects and not self.trusted and not absolute(path).is_relative_to(self.root):
            raise SettingsError(f"{path}: links to outside the project. Run `veil trust` to allow that.")
        return path
