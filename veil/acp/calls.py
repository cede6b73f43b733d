"""A tool call as an editor shows it: its kind, its place, and what it changed or printed."""

import json
import os
from pathlib import Path
from typing import Any

from acp import schema

from veil.core.asking import PLAN_TOOL
from veil.core.diffs import hunks
from veil.core.markdown import fenced
from veil.core.messages import ToolCall, ToolResult
from veil.core.wording import call_line
from veil.settings.places import expand_user

Content = (
    schema.ContentToolCallContent
    | schema.FileEditToolCallContent
    | schema.TerminalToolCallContent
    | schema.ToolCallContentSession
)

_KINDS: dict[str, schema.ToolKind] = {
    "read_file": "read",
    "list_dir": "read",
    "write_file": "edit",
    "edit_file": "edit",
    "delete_file": "delete",
    "glob": "search",
    "grep": "search",
    "bash": "execute",
    "web_fetch": "fetch",
    "web_search": "fetch",
    "todo_write": "think",
    PLAN_TOOL: "switch_mode",
}
_ON_FILES = "read", "edit", "delete", "search"


def facts(call: ToolCall, cwd: str) -> dict[str, Any]:
    """The fields that describe a call, in an update and in a request for permission."""
    path, line = _path(call, cwd), call.arguments.get("offset") if call.name == "read_file" else None
    line = line if type(line) is int and 0 < line < 2**32 else None
    return {
        "title": call_line(call, cwd),
        "name": call.name,
        "kind": _KINDS.get(call.name, "other"),
        "locations": [schema.ToolCallLocation(path=path, line=line)] if path else [],
        "raw_input": call.arguments,
    }


def outcome(call: ToolCall, result: ToolResult, cwd: str) -> dict[str, Any]:
    """The fields that its result changes."""
    path = _path(call, cwd)
    if path and result.diff and not result.is_error and (found := hunks(result.diff)):
        places = [schema.ToolCallLocation(path=path, line=max(hunk.line, 1)) for hunk in found]
        return {"status": "completed", "content": _changes(path, result.diff), "locations": places}
    pictures = (schema.ImageContentBlock(data=one.data, mime_type=one.media_type) for one in result.images)
    return {
        "status": "failed" if result.is_error else "completed",
        "content": [verbatim(result.text), *(schema.ContentToolCallContent(content=one) for one in pictures)],
    }


def proposal(call: ToolCall, diff: str | None, cwd: str) -> list[Content]:
    """All that the call would do. Its title may be cut short, so nobody should approve by that alone."""
    path = _path(call, cwd)
    if path and diff and (changes := _changes(path, diff)):
        return changes
    if call.name == PLAN_TOOL:
        plan = schema.TextContentBlock(text=str(call.arguments.get("plan")))
        return [schema.ContentToolCallContent(content=plan)]
    if call.name == "bash":
        return [verbatim(str(call.arguments.get("command")))]
    return [verbatim(json.dumps(call.arguments, ensure_ascii=False, indent=2))]


def verbatim(text: str) -> Content:
    """Editors read text as Markdown, so it goes in a fence that nothing in it can close."""
    block = schema.TextContentBlock(text=fenced(text.rstrip()))
    return schema.ContentToolCallContent(content=block)


def _changes(path: str, diff: str) -> list[Content]:
    """One for each hunk. Unlike the whole file, that is stored, and so is the same in a loaded session."""
    changes: list[Content] = [
        schema.FileEditToolCallContent(path=path, old_text=hunk.old or None, new_text=hunk.new)
        for hunk in hunks(diff)
    ]
    if (last := diff.rstrip("\n").rpartition("\n")[2]).startswith("["):  # how much of a long diff is missing
        changes.append(verbatim(last))
    return changes


def _path(call: ToolCall, cwd: str) -> str | None:
    path = call.arguments.get("path")
    if _KINDS.get(call.name) not in _ON_FILES or not isinstance(path, str) or "\0" in path:
        return None
    return os.path.normpath(Path(cwd, expand_user(path)))
