"""`@path` in a message: the images that it attaches, and the paths that could complete it."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from veil.settings.places import expand_user

MOST_FILES = 20_000
"""That are searched by name. Any other is still reached folder by folder."""

_MENTION = re.compile(r'(?<![^\s(])@(?:"([^"\n]{1,1000})"|(\S{1,1000}))')
_PICTURES = ".png", ".jpg", ".jpeg", ".gif", ".webp"
_SKIPPED = "node_modules", "__pycache__"
_FRESH_SECONDS = 10


def pictures(text: str, cwd: Path) -> list[Path]:
    """The files with an image's name that `text` mentions, whether they exist or not."""
    names = (quoted or bare.rstrip(".,;:!?)") for quoted, bare in _MENTION.findall(text))
    wanted = (name for name in names if name.lower().endswith(_PICTURES) and "\0" not in name)
    return [cwd / expand_user(name) for name in dict.fromkeys(wanted)]


def spell(path: str) -> str:
    """A folder's quote stays open, so that completion can go on inside it."""
    if " " not in path:
        return f"@{path}"
    return f'@"{path}' if path.endswith("/") else f'@"{path}"'


class Files:
    """The paths in and below a folder."""

    def __init__(self, cwd: Path) -> None:
        self.cwd = cwd
        self._paths: list[str] = []
        self._stale_at = 0.0

    def matching(self, typed: str) -> list[str]:
        """The entries of the folder that is being typed, then any path that contains the text."""
        folder, slash, start = typed.rpartition("/")
        near: list[str] = []
        with suppress(OSError, ValueError), os.scandir(self.cwd / expand_user(folder + slash)) as entries:
            near = sorted(
                folder + slash + entry.name + "/" * entry.is_dir()
                for entry in islice(entries, MOST_FILES)
                if entry.name.startswith(start) and (start or not entry.name.startswith("."))
            )
        far = []
        if start and not typed.startswith(("/", "~", "../")):
            if time.monotonic() >= self._stale_at:
                self._paths = list(islice(self._walk(), MOST_FILES))
                self._stale_at = time.monotonic() + _FRESH_SECONDS
            far = sorted((path for path in self._paths if typed.lower() in path.lower()), key=len)
        return [path for path in dict.fromkeys(near + far) if path.isprintable()]

    def _walk(self) -> Iterator[str]:
        from pathspec import GitIgnoreSpec

        ignored = GitIgnoreSpec.from_lines([])
        with suppress(OSError, ValueError):
            if (rules := self.cwd / ".gitignore").is_file():
                ignored = GitIgnoreSpec.from_lines(rules.read_text("utf-8-sig", "replace").splitlines())
        for parent, folders, files in islice(os.walk(self.cwd), MOST_FILES):
            here = f"{Path(parent).relative_to(self.cwd)}/".removeprefix("./")
            folders[:] = [
                name
                for name in folders
                if name[0] != "." and name not in _SKIPPED and not ignored.match_file(f"{here}{name}/")
            ]
            yield from (here + name for name in files if not ignored.match_file(here + name))
