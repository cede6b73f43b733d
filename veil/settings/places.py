"""Where the user's and the project's files are."""

import os
from dataclasses import dataclass
from pathlib import Path

from veil.core.errors import SettingsError


def find_home() -> Path:
    return Path(os.environ.get("VEIL_HOME") or "~/.veil").expanduser().resolve()


def find_root(cwd: Path, home: Path) -> Path:
    """The nearest folder at or above `cwd` with a project's `.veil`, else with `.git`, else `cwd`."""
    folders = (cwd, *cwd.parents)
    for folder in folders:
        if os.path.isdir(folder / ".veil") and not _is_users(folder / ".veil", home):  # noqa: PTH112
            return folder
    # A home folder that is kept in git is no project.
    repositories = (folder for folder in folders if os.access(folder / ".git", os.F_OK))
    return next((folder for folder in repositories if folder != Path.home().resolve()), cwd)


def _is_users(folder: Path, home: Path) -> bool:
    return os.path.realpath(folder) in (str(home), os.path.realpath(Path.home() / ".veil"))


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
        if projects and not self.trusted and not Path(os.path.realpath(path)).is_relative_to(self.root):
            raise SettingsError(f"{path}: links to outside the project. Run `veil trust` to allow that.")
        return path
