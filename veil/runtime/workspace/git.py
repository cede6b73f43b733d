"""Running git: in the user's repository, and in the one where Veil keeps a project's snapshots."""

import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import anyio
from anyio.abc import ByteReceiveStream

from veil.core.errors import UsageError
from veil.process.children import Children
from veil.process.locks import in_turn

_CONFIG = """\
[core]
repositoryformatversion = 0
bare = true
compression = 1
fsync = none
protectNTFS = false
[index]
version = 4
skipHash = true
"""
_ATTRIBUTES = "* -text -eol -filter -ident -working-tree-encoding !diff\n"
"""These outrank every .gitattributes, so that a blob is the file's very bytes."""


class GitError(UsageError):
    """git is missing, or has failed."""


@dataclass(frozen=True, slots=True)
class Git:
    children: Children
    cwd: Path
    environment: Mapping[str, str] = field(repr=False)
    settings: tuple[str, ...] = ()
    forks: bool = True

    def inert(self) -> Self:
        """Runs none of the hooks, monitors or transports that a repository's config names.

        Filters cannot be turned off from outside, so use it for no command that reads or writes a file.
        """
        settings = "core.hooksPath=/dev/null", "core.fsmonitor=false"
        return replace(self, settings=settings).using(GIT_ALLOW_PROTOCOL="", GIT_OPTIONAL_LOCKS="0")

    def using(self, **variables: str | Path) -> Self:
        return replace(self, environment={**self.environment, **{k: str(v) for k, v in variables.items()}})

    async def run(
        self, *arguments: str | Path, input: bytes = b"", check: bool = True, most: int = sys.maxsize
    ) -> bytes:
        """Its output, which is cut off soon after `most` bytes. Raises `GitError`."""
        command = ["git", *(word for setting in self.settings for word in ("-c", setting)), *arguments]
        stdin = subprocess.PIPE if input else subprocess.DEVNULL
        output, errors = bytearray(), bytearray()
        try:
            async with (
                self.children.spawn(
                    list(map(str, command)), cwd=self.cwd, env=self.environment, stdin=stdin, forks=self.forks
                ) as git,
                anyio.create_task_group() as group,
            ):

                async def feed() -> None:
                    if git.stdin is not None:
                        with suppress(anyio.BrokenResourceError, OSError):  # its status will say why
                            await git.stdin.send(input)
                            await git.stdin.aclose()

                group.start_soon(feed)
                group.start_soon(_read, git.stderr, errors, sys.maxsize)
                await _read(git.stdout, output, most)
                if len(output) > most:
                    group.cancel_scope.cancel()
                    return bytes(output)
                status = await git.wait()
        except OSError as error:
            raise GitError(f"git cannot be started: {error.strerror}.") from None
        if status and check:
            raise GitError(f"git {arguments[0]} failed: {errors.decode(errors='replace').strip()[-500:]}")
        return bytes(output)

    async def text(self, *arguments: str | Path, input: bytes = b"", check: bool = True) -> str:
        return os.fsdecode(await self.run(*arguments, input=input, check=check)).strip()

    async def names(self, *arguments: str | Path, check: bool = True) -> list[str]:
        """For a command that was given -z."""
        return os.fsdecode(await self.run(*arguments, check=check)).split("\0")[:-1]


async def _read(stream: ByteReceiveStream | None, into: bytearray, most: int) -> None:
    assert stream is not None
    async for chunk in stream:
        into += chunk
        if len(into) > most:
            return


def nul_separated(names: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{name}\0" for name in names))


def key_of(folder: Path) -> str:
    return hashlib.sha256(os.fsencode(folder)).hexdigest()[:24]


def write_atomically(path: Path, text: str) -> None:
    """Only for the holder of the repository's lock. git takes no file named *.lock for a ref."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.lock")
    draft.write_text(text, errors="surrogateescape")
    draft.replace(path)


class Repository:
    """A bare repository for one project and its worktrees. It reads no config but its own.

    folders/KEY/       the index of a folder, and what git does not record of it
    sessions/ID/       what a session can undo and redo
    running/KEY/ID     the sessions that are changing a folder now
    refs/              keep the objects of the first two, under the same names
    """

    def __init__(self, children: Children, path: Path) -> None:
        self.path = path
        environment = {
            "PATH": os.environ.get("PATH", os.defpath),
            "GIT_DIR": str(path),
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_ATTR_NOSYSTEM": "1",
            "GIT_LITERAL_PATHSPECS": "1",
        }
        self.git = Git(children, path, environment, forks=False)

    @asynccontextmanager
    async def locked(self) -> AsyncIterator[None]:
        """Every use is within this, which makes the repository if need be. Raises `GitError`."""
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.path.mkdir(exist_ok=True)  # It is the lock, so `clear` leaves it.
            async with in_turn(self.path):
                if not (self.path / "HEAD").exists():
                    self._create()
                yield
        except OSError as error:
            raise GitError(f"{error.filename or self.path} cannot be used: {error.strerror}.") from None

    def keep(self, name: str, tree: str) -> None:
        write_atomically(self.path / "refs" / name, f"{tree}\n")

    def kept(self, name: str) -> str | None:
        ref = self.path / "refs" / name
        return ref.read_text().strip() if ref.exists() else None

    def release(self, name: str) -> None:
        """Drop a ref, or all that are below this name."""
        ref = self.path / "refs" / name
        if ref.is_dir():
            shutil.rmtree(ref)
        ref.unlink(missing_ok=True)

    async def flat_tree(self, blobs: Mapping[str, str]) -> str:
        """A tree of these blobs, by plain names."""
        entries = "".join(f"100644 blob {blob}\t{name}\n" for name, blob in blobs.items())
        return await self.git.text("mktree", input=entries.encode())

    async def sizes(self, blobs: Iterable[str]) -> list[int]:
        """Zero for one that is missing, which `read` reports."""
        output = await self.git.run(
            "cat-file", "--batch-check", input="".join(f"{b}\n" for b in blobs).encode()
        )
        return [int(size) if (size := line.split()[-1]).isdigit() else 0 for line in output.splitlines()]

    async def read(self, blobs: Iterable[str]) -> list[bytes]:
        output = await self.git.run("cat-file", "--batch", input="".join(f"{b}\n" for b in blobs).encode())
        contents, at = [], 0
        while at < len(output):
            start = output.index(b"\n", at) + 1
            size = output[at:start].split()[-1]
            if not size.isdigit():
                raise GitError(f"The snapshots in {self.path} are damaged. Delete that folder.")
            contents.append(output[start : start + int(size)])
            at = start + int(size) + 1
        return contents

    async def collect(self) -> None:
        """Delete the objects that no ref keeps."""
        git = replace(self.git, forks=True)
        await git.run("repack", "-a", "-d", "-q", "-n", "--window=0", "--no-write-bitmap-index")
        await git.run("prune", "--expire=now")

    def clear(self) -> None:
        (self.path / "HEAD").unlink(missing_ok=True)
        for name in ("sessions", "folders", "refs", "objects"):
            shutil.rmtree(self.path / name, ignore_errors=True)

    def _create(self) -> None:
        self.clear()
        for name in ("objects", "refs", "info"):
            (self.path / name).mkdir(exist_ok=True)
        (self.path / "config").write_text(_CONFIG)
        (self.path / "info/attributes").write_text(_ATTRIBUTES)
        write_atomically(self.path / "HEAD", "ref: refs/heads/none\n")
