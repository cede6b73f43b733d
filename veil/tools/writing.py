"""write_file, edit_file, notebook_edit and delete_file. Each plans a change, to preview or to make."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

import anyio
from pydantic import Field

from veil.core.diffs import in_form_of, unified
from veil.core.errors import ToolError
from veil.core.redaction import MARK
from veil.core.tools import Output, ToolContext
from veil.tools.disk import FILE_BYTES, explained, locate, open_regular, readable, replace, shown
from veil.tools.edits import restore_hidden, substitute
from veil.tools.function import Arguments, Preview, tool
from veil.tools.notebooks import CellType, Notebook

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


class CellEdit(Target):
    cell_id: str | None = Field(None, description="A new cell goes after this one, or else first.")
    new_source: str | None = None
    cell_type: CellType | None = None
    edit_mode: Literal["replace", "insert", "delete"] = "replace"


@dataclass(frozen=True, slots=True)
class _Change:
    before: str | None
    after: str | None
    report: str


T = TypeVar("T", bound=Target)
_Plan = Callable[[T, Path, ToolContext], _Change]


async def _carry_out(plan: _Plan[T], arguments: T, context: ToolContext, *, dry: bool = False) -> Output:
    def work() -> Output:
        with explained(arguments.path, context), _ONE_AT_A_TIME:
            path = locate(arguments.path, context)
            change = plan(arguments, path, context)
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


def _plan_write(arguments: Write, path: Path, context: ToolContext) -> _Change:
    if arguments.path.endswith("/"):
        raise ToolError(f"{arguments.path} names a folder. Give the name of the file too.")
    if not path.exists():
        return _Change(None, arguments.content, f"Created {arguments.path}.")
    before = _lost(path)
    after, kept = in_form_of(before, arguments.content)
    report = f"Overwrote {arguments.path}." + (f" It keeps its {kept}." if kept else "")
    return _Change(before, restore_hidden(before, after, context.redact), report)


def _editable(arguments: Target, path: Path) -> str:
    text = _content(path)
    if text is None:
        raise ToolError(f"{arguments.path} is over {FILE_BYTES >> 20} MiB. Change it with bash.")
    if "\0" in text:
        raise ToolError(f"{arguments.path} holds NUL bytes, so it is binary or UTF-16. Change it with bash.")
    return text


def _edited(text: str, edit: Edit, context: ToolContext) -> tuple[str, int]:
    masked = MARK in edit.old_string
    seen = context.redact(text) if masked else text
    after, count = substitute(seen, edit.old_string, edit.new_string, everywhere=edit.replace_all)
    return (restore_hidden(text, after, context.redact) if seen != text else after), count


def _plan_edit(arguments: Edit, path: Path, context: ToolContext) -> _Change:
    if arguments.old_string == arguments.new_string:
        raise ToolError("old_string and new_string are the same, so there is nothing to change.")
    before = _editable(arguments, path)
    in_cells = _edited_cells(before, arguments, context) if path.suffix.lower() == ".ipynb" else None
    after, count = in_cells or _edited(before, arguments, context)
    return _Change(before, after, f"Edited {arguments.path}{f' in {count} places' if count > 1 else ''}.")


def _edited_cells(text: str, edit: Edit, context: ToolContext) -> tuple[str, int] | None:
    """The edit as read_file shows a notebook. None if it can only be meant for the JSON."""
    with suppress(ValueError):
        book, total = Notebook(text), 0
        holders = [i for i in range(len(book.cells)) if edit.old_string in context.redact(book.source(i))]
        if len(holders) > 1 and not edit.replace_all:
            raise ToolError(
                f"old_string occurs in more than one cell, first in {book.id(holders[0])} and "
                f"{book.id(holders[1])}. Make it unique, set replace_all, or use notebook_edit."
            )
        for index in holders:
            source, count = _edited(book.source(index), edit, context)
            book.replace(index, source)
            total += count
        if holders:
            return in_form_of(text, book.saved())[0], total
    return None


def _plan_cell(arguments: CellEdit, path: Path, context: ToolContext) -> _Change:
    before, mode, source = _editable(arguments, path), arguments.edit_mode, arguments.new_source
    try:
        book = Notebook(before)
    except ValueError as error:
        raise ToolError(f"{arguments.path} is not a notebook: {error}. Use edit_file.") from None
    if not arguments.cell_id and mode != "insert":
        raise ToolError(f"Give the cell_id of the cell to {mode}. read_file shows the ids.")
    index = book.find(arguments.cell_id) if arguments.cell_id else -1
    if mode == "delete":
        report = f"Deleted cell {book.id(index)}"
        del book.cells[index]
    elif source is None:
        raise ToolError("Give the cell's new_source.")
    elif mode == "insert":
        book.insert(index + 1, source, arguments.cell_type or "code")
        report = f"Inserted cell {book.id(index + 1)}"
    else:
        book.replace(index, restore_hidden(book.source(index), source, context.redact), arguments.cell_type)
        report = f"Replaced cell {book.id(index)}"
    return _Change(before, in_form_of(before, book.saved())[0], f"{report} in {arguments.path}.")


def _plan_delete(arguments: Target, path: Path, context: ToolContext) -> _Change:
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


@tool(CellEdit, "write", subject="path", preview=_preview(_plan_cell))
async def notebook_edit(arguments: CellEdit, context: ToolContext) -> Output:
    """Replace, insert or delete a whole cell of a Jupyter notebook. read_file shows the cells' ids."""
    return await _carry_out(_plan_cell, arguments, context)


@tool(Target, "write", subject="path", preview=_preview(_plan_delete))
async def delete_file(arguments: Target, context: ToolContext) -> Output:
    """Delete one file. Of a symlink, only the link is deleted."""
    return await _carry_out(_plan_delete, arguments, context)
