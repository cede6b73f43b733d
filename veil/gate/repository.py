"""Whether looking at a git repository would run a program that the repository itself names."""

import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

_NAMES_PROGRAM = re.compile(
    r"filter\..*|gpg\..*|hook\..*|diff\.(external|orderfile)|diff\..*\.(command|textconv)|merge\..*\.driver"
    r"|core\.(fsmonitor|alternaterefscommand)|blame\.ignorerevsfile|mailmap\.file"
    # A partial clone fetches what it lacks, by whatever its remote says.
    r"|extensions\.partialclone|remote\..*\.(promisor|partialclonefilter)",
    re.DOTALL,
)
_USERS_OWN = ("system", "global", "command")
_SUBMODULE = "160000 "
_MOST_SUBMODULES = 16
_SECONDS = 5


class Checkout(NamedTuple):
    top: str
    paths: frozenset[str]
    """The absolute names of the files in the index or in HEAD, also those of submodules."""

    def has(self, name: str) -> bool:
        """Whether this is one of those files, or a folder that holds one."""
        return name in self.paths or any(path.startswith(f"{name}/") for path in self.paths)


def inspect(folder: str) -> Checkout | None:
    """None if it would, if there is no working tree, or if git cannot tell. It blocks."""
    try:
        return _inspect(folder, [])
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def _inspect(folder: str, submodules: list[str]) -> Checkout | None:
    where = _git(folder, "rev-parse", "--show-toplevel", "--git-path", "hooks/post-index-change")
    top, hook = where.splitlines()
    # `git status` refreshes the index, which runs that hook. And core.worktree can lead anywhere.
    if Path(folder, hook).exists() or not Path(folder).resolve().is_relative_to(top):
        return None
    if not Path(top, ".git").exists():
        return None
    settings = _git(folder, "config", "--list", "--show-scope", "--name-only", "-z").split("\0")[:-1]
    for scope, key in zip(settings[::2], settings[1::2], strict=True):
        if scope not in _USERS_OWN and _NAMES_PROGRAM.fullmatch(key):
            return None
    entries = _git(folder, "ls-files", "--stage", "--full-name", "-z", ":/").split("\0")[:-1]
    committed = _git(folder, "ls-tree", "-r", "--full-tree", "-z", "HEAD", check=False).split("\0")[:-1]
    paths: set[str] = set()
    for entry in entries + committed:
        path = f"{top}/" + entry.partition("\t")[2]
        if entry.startswith(_SUBMODULE) and path not in paths and Path(path, ".git").exists():
            submodules.append(path)
            if len(submodules) > _MOST_SUBMODULES or (inner := _inspect(path, submodules)) is None:
                return None
            paths |= inner.paths
        paths.add(path)
    return Checkout(top, frozenset(paths))


def _git(folder: str, *arguments: str, check: bool = True) -> str:
    kept = ("PATH", "HOME", "XDG_CONFIG_HOME")
    env = {name: value for name, value in os.environ.items() if name in kept or name.startswith("GIT_")}
    done = subprocess.run(
        ["git", *arguments],
        cwd=folder,
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=_SECONDS,
        check=check,
    )
    return os.fsdecode(done.stdout)
