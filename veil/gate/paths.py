"""Where a path leads, and whether a rule's pattern covers it.

Paths are plain strings here: every `read_file` passes through, and `pathlib` would cost more than the rest.
"""

# ruff: noqa: PTH111, PTH118

import os
import re
import sys
from typing import NamedTuple

WILDCARD = re.compile(r"[*?\[]")


class Location(NamedTuple):
    """Two absolute names of one file. A restriction applies to either, a permission only to `real`."""

    written: str
    real: str


def locate(path: str, cwd: str) -> Location:
    joined = os.path.join(cwd, os.path.expanduser(path))
    real = os.path.realpath(joined)
    if ".." in joined:  # After a loop of links, `realpath` drops `..` and follows no further link.
        real = os.path.realpath(real)
    return Location(os.path.normpath(joined), real)


def below(path: str, folder: str) -> str | None:
    """The part of `path` inside `folder`: empty for the folder itself, None for a path outside it."""
    if path == folder:
        return ""
    prefix = folder.rstrip("/") + "/"
    return path[len(prefix) :] if path.startswith(prefix) else None


def split_pattern(pattern: str) -> tuple[str, str]:
    """The folders before the first wildcard, and the rest."""
    wildcard = WILDCARD.search(pattern)
    cut = pattern.rfind("/", 0, wildcard.start()) + 1 if wildcard else len(pattern)
    return pattern[:cut], pattern[cut:]


class PathPattern:
    """A pattern in the style of .gitignore. Where it can be read two ways, a restriction takes both."""

    def __init__(self, pattern: str, root: str, cwd: str, *, restricts: bool) -> None:
        """Raises `ValueError` if it is malformed."""
        self._root = root
        self._flags = re.DOTALL | (re.IGNORECASE if restricts and sys.platform == "darwin" else 0)
        self._anywhere: set[re.Pattern[str]] = set()
        self._anchored: set[tuple[str, re.Pattern[str] | None]] = set()
        # Brackets are a class of characters, or part of a name such as `app/[id]`.
        for reading in {pattern, re.sub(r"(?<!\\)\[", r"\\[", pattern)}:
            self._add(reading.rstrip("/") or "//", root, cwd, restricts)

    def _add(self, pattern: str, root: str, cwd: str, restricts: bool) -> None:
        name = pattern.removeprefix("**/")
        if name != pattern or ("/" not in name and name not in (".", "..", "~")):
            if restricts:
                self._anywhere.add(self._compile(f"**/{name}"))
                self._anchor(name, root)  # It may be a link to a file of another name.
            else:
                self._anchor(f"**/{name}", root)
        elif pattern.startswith("//"):
            self._anchor(pattern[1:], root)
        elif pattern.startswith("/"):
            # Claude Code reads one slash as the project's folder. Everyone else means an absolute path.
            first = pattern.split("/")[1]
            local = bool(WILDCARD.search(first)) or os.path.lexists(os.path.join(root, first))
            local = local or not os.path.lexists(f"/{first}")
            if restricts or local:
                self._anchor(f".{pattern}", root)
            if restricts or not local:
                self._anchor(pattern, root)
        else:
            self._anchor(pattern, root)
            if restricts:
                self._anchor(pattern, cwd)

    @property
    def folders(self) -> list[str]:
        """The files and folders that hold every match, apart from matches by name outside the project."""
        return [folder for folder, _ in self._anchored] + ([self._root] if self._anywhere else [])

    def matches(self, path: str) -> bool:
        """Whether it covers this absolute path, or a folder above it."""
        for anywhere in self._anywhere:
            # The names of the folders that the project lies in do not count.
            if (rest := below(path, self._root)) != "" and anywhere.search(rest or path[1:]):
                return True
        for folder, regex in self._anchored:
            rest = below(path, folder)
            if rest is not None and (regex is None or (rest and regex.search(rest))):
                return True
        return False

    def _anchor(self, pattern: str, base: str) -> None:
        folder, rest = split_pattern(pattern)
        for spelling in locate(folder, base):
            self._anchored.add((spelling, None if rest in ("", "**") else self._compile(f"/{rest}")))

    def _compile(self, pattern: str) -> re.Pattern[str]:
        from pathspec.patterns.gitignore.basic import GitIgnoreBasicPattern

        regex, _ = GitIgnoreBasicPattern.pattern_to_regex(pattern)
        if not isinstance(regex, str):
            raise ValueError("its pattern is no valid path pattern")
        return re.compile(regex, self._flags)
