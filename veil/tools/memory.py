"""Notes that outlast the session, in Markdown files that people can edit too."""

import os
from pathlib import Path
from typing import Literal

import anyio
from pydantic import Field

from veil.core.errors import ToolError
from veil.core.tools import ToolContext
from veil.process.locks import in_turn
from veil.settings.places import project_of
from veil.tools.disk import explained, open_regular, readable, replace
from veil.tools.edits import substitute
from veil.tools.function import Arguments, tool

FILE_BYTES = 1 << 20
PAGE_CHARACTERS = 24_000
HITS = 20

Scope = Literal["shared", "agent"]
_SCOPES: tuple[Scope, ...] = ("shared", "agent")


class MemoryNote(Arguments):
    scope: Scope = Field(description="shared: for all agents of this project. agent: only for you.")
    content: str = Field(max_length=10_000)
    replace: str | None = Field(None, description="Outdated text in the memory, to put content in place of.")


class MemoryRange(Arguments):
    scope: Scope | None = None
    offset: int = Field(0, ge=0, description="How many characters to skip.")


class MemoryQuery(Arguments):
    query: str = Field(min_length=1, max_length=1000)


@tool(MemoryNote, "internal")
async def memory_write(arguments: MemoryNote, context: ToolContext) -> str:
    """Add a short Markdown note to the memory that later sessions start with. Never store a secret."""
    if not (arguments.content.strip() or arguments.replace):
        raise ToolError("content is empty.")
    path = _path(arguments.scope, context)
    with explained(str(path)):
        path.parent.mkdir(parents=True, exist_ok=True)
        async with in_turn(path.parent):  # locking the folder leaves no lock file in the project
            before = _text(path)
            data = _with_note(before, arguments).encode(errors="surrogateescape")
            if len(data) > FILE_BYTES:
                raise ToolError("The memory is full. Use replace to shorten or remove older notes.")
            await anyio.to_thread.run_sync(replace, path, data, context)
    return f"Saved to the {arguments.scope} memory."


def _with_note(text: str, note: MemoryNote) -> str:
    if note.replace:
        try:
            return substitute(text, note.replace, note.content, everywhere=False)[0]
        except ToolError:
            raise ToolError(
                "replace must occur exactly once in the memory. Copy it from memory_read."
            ) from None
    line_end = "\r\n" if "\r\n" in text else "\n"
    gap = "" if not text else line_end if text.endswith("\n") else line_end * 2
    return text + gap + line_end.join([*note.content.strip().splitlines(), ""])


@tool(MemoryRange, "internal", parallel=True)
async def memory_read(arguments: MemoryRange, context: ToolContext) -> str:
    """Read the memory as it is now: one scope, or both."""
    scopes = (arguments.scope,) if arguments.scope else _SCOPES
    text = "\n\n".join(f"[{scope}]\n{_shown(scope, context).strip() or '(empty)'}" for scope in scopes)
    end = arguments.offset + context.room(PAGE_CHARACTERS, text[arguments.offset :])
    return text[arguments.offset : end] + (f"\n[Continue with offset={end}.]" if len(text) > end else "")


@tool(MemoryQuery, "internal", parallel=True)
async def memory_search(arguments: MemoryQuery, context: ToolContext) -> str:
    """Find the lines of the memory that have the most of these words."""
    words = set(arguments.query.casefold().split())
    hits = [
        (score, f"[{scope}] {line[:1000]}")
        for scope in _SCOPES
        for line in _shown(scope, context).splitlines()
        if (score := sum(map(line.casefold().__contains__, words)))
    ]
    hits.sort(key=lambda hit: -hit[0])
    return "\n".join(line for _, line in hits[:HITS]) or "Nothing in the memory matches."


def _path(scope: Scope, context: ToolContext) -> Path:
    folder = project_of(context.root.resolve()) / ".veil" / "memory"
    path = (folder if scope == "shared" else folder / "agents" / context.agent) / "MEMORY.md"
    # These tools need no approval, so a cloned project must not be able to aim them at another file.
    if Path(os.path.realpath(path)) != path:
        raise ToolError(f"{path} leads through a symlink, which the memory does not follow.")
    if context.hidden(path):
        raise ToolError(f"The policy hides {path}.")
    return path


def _text(path: Path) -> str:
    if not path.exists():
        return ""
    file, size = open_regular(path)
    with file:
        if size > FILE_BYTES:
            raise ToolError(f"{path} is over {FILE_BYTES >> 20} MiB. Ask the user to shorten it.")
        return file.read().decode(errors="surrogateescape")


def _shown(scope: Scope, context: ToolContext) -> str:
    path = _path(scope, context)
    with explained(str(path)):
        return readable(_text(path)).removeprefix("\ufeff").replace("\r\n", "\n")
