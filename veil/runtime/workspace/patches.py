"""Showing a patch, and applying it to a folder that may have changed since."""

import os
import re
import stat
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate, groupby
from pathlib import Path

import anyio

from veil.core.changes import Conflict, FileChange, readable, some
from veil.core.diffs import DIFF_CHARACTERS
from veil.runtime.workspace.git import GitError
from veil.runtime.workspace.snapshots import Folder, Patch, Version, parents

MAX_DIFF = 4_000_000
"""Bytes of diff for one patch. The files that follow are only counted."""
DRAFT = ".veil-undo.tmp"
_AT_ONCE = 16_000_000
"""Bytes of files that are read into memory together."""


async def describe(
    folder: Folder, patch: Patch, hidden: Callable[[Path], bool], redact: Callable[[str], str]
) -> tuple[FileChange, ...]:
    """The diff of each file. That of a `hidden` one is never read."""
    paths = sorted(patch.files)
    shown = await anyio.to_thread.run_sync(lambda: [not hidden(folder.path / path) for path in paths])
    # A hidden file that was moved or copied is still that file.
    secret = {
        v.blob for path, ok in zip(paths, shown, strict=True) for v in patch.files[path] if v and not ok
    }
    sides: tuple[dict[str, str], dict[str, str]] = {}, {}
    withheld = {path for path in paths if any(v and v.blob in secret for v in patch.files[path])}
    for number, path in enumerate(paths):
        for side, version in zip(sides, patch.files[path], strict=True):
            if version and path not in withheld:
                side[f"{number:09}"] = version.blob
    trees = [await folder.repository.flat_tree(side) for side in sides]
    output = await folder.repository.git.run("diff-tree", "--numstat", "-p", *trees, most=MAX_DIFF)

    def parse() -> tuple[FileChange, ...]:
        counts, *parts = re.split(r"(?m)^diff --git a/(\d+) b/\d+\n", output.decode(errors="replace"))
        bodies = {int(number): body for number, body in zip(parts[::2], parts[1::2], strict=True)}
        if len(output) > MAX_DIFF and bodies:
            bodies.popitem()  # it was cut, perhaps in the middle of a key
        lines = {int(n): (a, r) for a, r, n in re.findall(r"(?m)^(\S+)\t(\S+)\t(\d+)$", counts)}
        changes = []
        for number, path in enumerate(paths):
            added, removed = lines.get(number, ("0", "0"))
            if path in withheld:
                body = "[A rule hides this file.]\n"
            elif added == "-":
                body, added, removed = "[A binary file.]\n", "0", "0"
            elif number in lines and number not in bodies:
                body = "[The diff is too long to show this file.]\n"
            else:
                body = "".join(bodies.get(number, "").partition("\n@@ ")[1:])[1:]
            changes.append(
                _change(redact(readable(path)), *patch.files[path], int(added), int(removed), redact(body))
            )
        return tuple(changes)

    return await anyio.to_thread.run_sync(parse)


def _change(
    name: str, old: Version | None, new: Version | None, added: int, removed: int, body: str
) -> FileChange:
    header = f"diff --git a/{name} b/{name}\n"
    if old and new:
        header += f"old mode {old.mode:o}\nnew mode {new.mode:o}\n" if old.mode != new.mode else ""
    elif version := old or new:
        header += f"{'deleted' if old else 'new'} file mode {version.mode:o}\n"
    if body.startswith("@@"):
        header += f"--- {f'a/{name}' if old else '/dev/null'}\n+++ {f'b/{name}' if new else '/dev/null'}\n"
    if len(body) > DIFF_CHARACTERS:
        body = f"{body[:DIFF_CHARACTERS]}\n[{len(body) - DIFF_CHARACTERS:,} more characters of diff]\n"
    return FileChange(
        path=name,
        status="modified" if old and new else "deleted" if old else "added",
        added=added,
        removed=removed,
        diff=header + body,
    )


async def fit(folder: Folder, patches: Sequence[Patch], *, force: bool = False) -> Patch:
    """What must be written for these patches, in order, to hold in the folder as it is now.

    Changes that were made since are merged in, and both sides of the result are in the repository.
    With `force`, the patch wins where they cannot be merged. Writes nothing. Raises `Conflict`.
    """
    paths = {path for patch in patches for path in patch.files}
    now = await folder.versions(await folder.snapshot(also=paths), paths)
    wanted, conflicts, whole = dict(now), set[str](), Patch()
    for patch in patches:
        whole = whole.then(patch)
        for path, (old, new) in patch.files.items():
            current = wanted[path]
            if current in (old, new):
                wanted[path] = new
            elif old and current and new and (merged := await _merge(folder, old, current, new)):
                wanted[path] = merged
            else:
                wanted[path] = new
                conflicts.add(path)
    result = Patch(
        {path: (now[path], new) for path, new in sorted(wanted.items()) if now[path] != new}, whole.folders
    )
    if blocked := await anyio.to_thread.run_sync(_blocked, folder, result):
        raise Conflict(
            f"Something that Veil has no copy of is in the way of {some(blocked)}. No file was changed. "
            "Move it away, and try again.",
            blocked,
        )
    if conflicts and not force:
        names = sorted(conflicts)
        raise Conflict(
            f"Later changes to {some(names)} conflict with this. No file was changed. "
            "--force overwrites them.",
            names,
        )
    return result


async def _merge(folder: Folder, old: Version, current: Version, new: Version) -> Version | None:
    """None if both sides changed the same thing."""
    versions, git = (current, old, new), folder.repository.git
    if not all(stat.S_ISREG(v.mode) for v in versions) or len({v.mode for v in versions}) == 3:
        return None
    mode = new.mode if current.mode == old.mode else current.mode
    if len({v.blob for v in versions}) < 3:
        return Version(new.blob if current.blob == old.blob else current.blob, mode)
    with git.children.scratch() as scratch:
        files = [scratch / name for name in ("current", "old", "new")]
        for file, content in zip(files, await folder.repository.read(v.blob for v in versions), strict=True):
            await anyio.Path(file).write_bytes(content)
        try:
            await git.run("merge-file", "--quiet", *files)
        except GitError:  # a conflict, or a binary file
            return None
        return Version(await git.text("hash-object", "-w", "--no-filters", files[0]), mode)


def _blocked(folder: Folder, patch: Patch) -> list[str]:
    """The files whose writing would destroy what the patch does not hold."""
    removed = {path for path, (_, new) in patch.files.items() if new is None}

    def in_the_way(path: str, known: bool) -> bool:
        for parent in parents(path):
            if (found := folder.look(parent)) and not stat.S_ISDIR(found.st_mode) and parent not in removed:
                return True
        if known or (found := folder.look(path)) is None:
            return False
        return not stat.S_ISDIR(found.st_mode) or any(
            (each.is_symlink() or not each.is_dir()) and str(each.relative_to(folder.path)) not in removed
            for each in (folder.path / path).rglob("*")
        )

    return sorted(path for path, (old, new) in patch.files.items() if new and in_the_way(path, bool(old)))


async def write(folder: Folder, patch: Patch) -> None:
    """Apply what `fit` has just returned. At any moment, each file is whole. Raises `OSError`."""
    await anyio.to_thread.run_sync(_make_room, folder, patch)
    files = [(path, new) for path, (_, new) in patch.files.items() if new]
    ends = accumulate(await folder.repository.sizes(version.blob for _, version in files))
    for _, batch in groupby(zip(files, ends, strict=True), lambda pair: pair[1] // _AT_ONCE):
        group = [file for file, _ in batch]
        contents = await folder.repository.read(version.blob for _, version in group)
        await anyio.to_thread.run_sync(_put, folder.path, group, contents)


def remove_drafts(folder: Folder, patch: Patch) -> None:
    """Those of a `write` that was killed."""
    for draft in {str(Path(path).with_name(DRAFT)) for path in patch.files}:
        if folder.look(draft):
            (folder.path / draft).unlink()


def _make_room(folder: Folder, patch: Patch) -> None:
    for path, (_, new) in patch.files.items():
        if new is None:
            (folder.path / path).unlink(missing_ok=True)
    for path, (_, mode) in sorted(patch.folders.items(), reverse=True):
        if mode is None and folder.look(path):
            with suppress(OSError):  # it holds something else
                (folder.path / path).rmdir()
    for path, (_, mode) in sorted(patch.folders.items()):
        above = [folder.look(parent) for parent in parents(path)]
        if (
            mode is not None
            and not folder.look(path)
            and all(not a or stat.S_ISDIR(a.st_mode) for a in above)
        ):
            (folder.path / path).mkdir(parents=True)
            (folder.path / path).chmod(mode | stat.S_IRWXU)


def _put(top: Path, files: list[tuple[str, Version]], contents: list[bytes]) -> None:
    for (path, version), content in zip(files, contents, strict=True):
        target = top / path
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_dir() and not target.is_symlink():
            for emptied, _, _ in os.walk(target, topdown=False):
                Path(emptied).rmdir()
        draft = target.with_name(DRAFT)
        try:
            if stat.S_ISLNK(version.mode):
                draft.symlink_to(os.fsdecode(content))
            else:
                with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                    file.write(content)
                draft.chmod(stat.S_IMODE(version.mode))
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
