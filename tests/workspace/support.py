"""Shell commands that set up a folder, and what is then in it."""

import stat
import subprocess
from pathlib import Path

from veil.testing import Call

IDENTITY = (
    'git() { command git -c user.name=t -c user.email=t@example.com -c protocol.file.allow=always "$@"; }'
)
COMMIT = "git -c user.name=a -c user.email=a@example.com commit -am work"


def sh(script):
    return subprocess.run(["bash", "-ec", f"{IDENTITY}\n{script}"], check=True, capture_output=True).stdout


def tree(top="."):
    """All that an undo promises to restore."""
    found = {}
    for path in Path(top).rglob("*"):
        if ".git" not in path.parts:
            mode = path.lstat().st_mode
            content = path.readlink() if stat.S_ISLNK(mode) else stat.S_ISREG(mode) and path.read_bytes()
            found[str(path.relative_to(top))] = oct(mode), content
    return found


def repository():
    """All that git shows of the user's repository."""
    return sh("git worktree list; git for-each-ref; git ls-files --stage; git stash list").decode()


def bash(command):
    return Call("bash", command=command)


def paths(changes):
    return [file["path"] for file in changes["files"]]
