"""write_file, edit_file and delete_file. Each plans a change, which is then previewed or made."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import anyio
from pydantic import Field

from veil.core.diffs import unified
from veil.core.errors import ToolError
from veil.core.tools import Output, ToolContext
from veil.tools.disk import explained, locate, open_regular, readable, replace, shown
from veil.tools.edits import substitute
from veil.tools.function import Arguments, Preview, tool

FILE_BYTES = 32 << 20

_ONE_AT_A_TIME = threading.Lock()
"""Agents that run side by side must not undo each other's edits."""


class Target(Arguments):
    path: str


class Write(Target):
    content: str


class Edit(Target):
    old_string: str = Field(min_length=1)
    new_string: str
    replace_all: bool = Field(False, description="Replace every occurrence.")


@dataclass(frozen=True, slots=True)
class _Change:
    before: str | None
    after: str | None
    report: str


T = TypeVar("T", bound=Target)
_Plan = Callable[[T, Path], _Change]


async def _carry_out(plan: _Plan[T], arguments: T, context: ToolContext, *, dry: bool = False) -> Output:
    def work() -> Output:
        with explained(arguments.path), _ONE_AT_A_TIME:
            path = locate(arguments.path, context)
            change = plan(arguments, path)
            output = Output(
                change.report, diff=readable(unified(shown(path, context), change.before, change.after))
            )
            if dry:
                return output
            if change.after is None:
                path.unlink()
            else:
                replace(path, change.after.encode(errors="surrogateescape"), context)
            return output

    return await anyio.to_thread.run_sync(work)


def _preview(plan: _Plan[T]) -> Preview[T]:
    async def preview(arguments: T, context: ToolContext) -> str | None:
        return (await _carry_out(plan, arguments, context, dry=True)).diff

    return preview


def _content(path: Path) -> str | None:
    """None if the file is over the limit."""
    file, size = open_regular(path)
    with file:
        return file.read().decode(errors="surrogateescape") if size <= FILE_BYTES else None


def _lost(path: Path) -> str:
    """What a diff shows of a file that is overwritten or deleted."""
    text = _content(path)
    return f"[{path.stat().st_size:,} bytes]\n" if text is None or "\0" in text else text


def _plan_write(arguments: Write, path: Path) -> _Change:
    if arguments.path.endswith("/"):
        raise ToolError(f"{arguments.path} names a folder. Give the name of the file too.")
    before = _lost(path) if path.exists() else None
    return _Change(
        before, arguments.content, f"{'Created' if before is None else 'Overwrote'} {arguments.path}."
    )


def _plan_edit(arguments: Edit, path: Path) -> _Change:
    if arguments.old_string == arguments.new_string:
        raise ToolError("old_string and new_string are the same, so there is nothing to change.")
    before = _content(path)
    if before is None:
        raise ToolError(f"{arguments.path} is over {FILE_BYTES >> 20} MiB. Change it with bash.")
    if "\0" in before:
        raise ToolError(f"{arguments.path} holds NUL bytes, so it is binary or UTF-16. Change it with bash.")
    after, count = substitute(
        before, arguments.old_string, arguments.new_string, everywhere=arguments.replace_all
    )
    return _Change(before, after, f"Edited {arguments.path}{f' in {count} places' if count > 1 else ''}.")


def _plan_delete(arguments: Target, path: Path) -> _Change:
    before = f"[a link to {path.readlink()}]\n" if path.is_symlink() else _lost(path)
    return _Change(before, None, f"Deleted {arguments.path}.")


@tool(Write, "write", subject="path", preview=_preview(_plan_write))
async def write_file(arguments: Write, context: ToolContext) -> Output:
    """Create a file, with any missing folders, or overwrite one. To change part of a file, use edit_file."""
    return await _carry_out(_plan_write, arguments, context)


@tool(Edit, "write", subject="path", preview=_preview(_plan_edit))
async def edit_file(arguments: Edit, context: ToolContext) -> Output:
    """Replace old_string with new_string in a file.

    Copy old_string exactly from read_file, without the line numbers, and with enough of its
    surroundings that it occurs only once. The file keeps its line endings.
    """
    return await _carry_out(_plan_edit, arguments, context)


@tool(Target, "write", subject="path", preview=_preview(_plan_delete))
async def delete_file(arguments: Target, context: ToolContext) -> Output:
    """Delete one file. Of a symlink, only the link is deleted."""
    return await _carry_out(_plan_delete, arguments, context)
