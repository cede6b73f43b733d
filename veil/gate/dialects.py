"""A tool call as each CLI tells its hooks of it. Seen in Claude Code 2.1.358 and Codex 0.169."""

from typing import Any, NamedTuple

from veil.core.claude_tools import BY_VEIL_NAME, CLAUDE_NAMES, as_claude
from veil.core.messages import JsonObject
from veil.gate.names import FILE_WRITERS
from veil.gate.paths import locate
from veil.settings.places import Cli


class Told(NamedTuple):
    name: str
    arguments: JsonObject
    aliases: tuple[str, ...] = ()
    """Other names that a matcher may know the tool by."""


def tell(cli: Cli, tool: str, arguments: JsonObject, cwd: str) -> Told | None:
    """None if that CLI's hooks never hear of such a call."""
    if cli == "codex":
        if tool == "bash":
            return Told("Bash", {"command": arguments.get("command", "")})
        if tool in FILE_WRITERS:
            return Told("apply_patch", {"command": _patch(tool, arguments)}, ("Edit", "Write"))
        return Told(tool, arguments) if tool.startswith("mcp__") else None
    path, aliases = arguments.get("path"), CLAUDE_NAMES.get(tool, ())
    if (aliases or tool in FILE_WRITERS) and isinstance(path, str) and "\0" not in path:
        arguments = arguments | {"path": locate(path, cwd).written}
    match tool:
        case "delete_file":  # Claude Code has none, and a hook that guards a file must hear of this too
            return Told("Write", {"file_path": arguments.get("path"), "content": ""}, aliases)
        case "agent_spawn":
            kind = arguments.get("agent") or "general-purpose"
            return Told("Agent", arguments | {"subagent_type": kind}, aliases)
        case "skill":
            return Told("Skill", {"skill": arguments.get("name")})
        case "list_dir":
            return Told("LS", arguments)
    return Told(*as_claude(tool, arguments), aliases)


def response(cli: Cli, told: Told, text: str) -> Any:
    """`tool_response`. Veil keeps a command's two streams as one."""
    path = told.arguments.get("file_path")
    match (cli, told.name):
        case ("claude", "Bash"):
            return {"stdout": text, "stderr": "", "interrupted": False, "isImage": False}
        case ("claude", "Read"):
            return {"type": "text", "file": {"filePath": path, "content": text}}
        case ("claude", "Write"):
            return {"filePath": path, "content": told.arguments.get("content")}
        case ("claude", "Edit"):
            old, new = (told.arguments.get(key) for key in ("old_string", "new_string"))
            return {"filePath": path, "oldString": old, "newString": new}
    return text


def rewritten(cli: Cli, tool: str, arguments: JsonObject, updated: JsonObject) -> JsonObject | None:
    """A hook's `updatedInput` as Veil's arguments. None if it cannot be turned back."""
    if cli == "codex":
        return None if tool in FILE_WRITERS else arguments | updated if tool == "bash" else updated
    match tool:
        case "delete_file":
            return {"path": updated.get("file_path")}
        case "agent_spawn":
            return {key: value for key, value in updated.items() if key != "subagent_type"}
        case "skill":
            return {"name": updated.get("skill")}
    return BY_VEIL_NAME[tool].to_veil(updated) if tool in BY_VEIL_NAME else updated


def _patch(tool: str, arguments: JsonObject) -> str:
    def lines(sign: str, *keys: str) -> list[str]:
        return [sign + line for key in keys for line in str(arguments.get(key, "")).splitlines()]

    path = arguments.get("path")
    if tool == "write_file":
        body = [f"*** Add File: {path}", *lines("+", "content")]
    elif tool == "delete_file":
        body = [f"*** Delete File: {path}"]
    else:
        body = [f"*** Update File: {path}", "@@", *lines("-", "old_string")]
        body += lines("+", "new_string", "new_source")
    return "\n".join(["*** Begin Patch", *body, "*** End Patch"])
