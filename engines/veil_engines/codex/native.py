"""Calls as Codex has them in its own UI, where it runs its own tools, to and from Veil's."""

import json
import shlex
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from veil.core.encoding import too_deep
from veil.core.messages import JsonObject, Message, ToolCall
from veil_engines import session_log
from veil_engines.codex import items
from veil_engines.codex.catalog import PATCH

_SHELLS = (items.SHELL, "shell", "shell_command")


def to_items(messages: Iterable[Message], *, code_mode: bool) -> list[JsonObject]:
    """For `thread/inject_items`. A call that Codex has no tool for keeps its name.

    A model in `code_mode` reaches the shell and patches only from scripts.
    """
    return items.to_items(messages, partial(_to_item, code_mode=code_mode))


def from_item(item: JsonObject, cwd: Path) -> ToolCall:
    """A logged call, under the name of Veil's tool for the same job if there is one."""
    call_id = str(item.get("call_id") or item["id"])
    if item["type"] == "local_shell_call":
        action = item["action"]
        return shell_call(call_id, action | {"workdir": action.get("working_directory")}, cwd)
    name, namespace = str(item.get("name", "tool_search")), item.get("namespace") or ""
    if namespace.startswith("mcp__"):
        name = f"{namespace.removesuffix('__')}__{name}"
    elif namespace == items.NAMESPACE:
        name = name.removeprefix(f"{items.NAMESPACE}_")
    given = {"input": item["input"]} if "input" in item else item["arguments"]
    try:
        call = items.tool_call(call_id, name, json.loads(given) if isinstance(given, str) else given)
    except (ValueError, RecursionError):
        call = None
    if call is None or too_deep(call.arguments, session_log.MAX_DEPTH):
        return ToolCall(call_id, name, {}, malformed=str(given))
    match name, call.arguments:
        case _, {"cmd": _} | {"command": _} if name in _SHELLS:
            return shell_call(call_id, call.arguments, cwd)
        case "view_image", {"path": path}:
            return ToolCall(call_id, "read_file", {"path": path})
        case "update_plan", {"plan": list(steps)}:
            todos = [{"content": step["step"], "status": step["status"]} for step in steps]
            return ToolCall(call_id, "todo_write", {"todos": todos})
    sealed = dict.fromkeys(item.get("encrypted_function_args") or (), "[Encrypted by OpenAI.]")
    return replace(call, arguments=call.arguments | sealed)


def shell_call(call_id: str, given: JsonObject, cwd: Path) -> ToolCall:
    match command := given.get("cmd", given.get("command")):
        case [_, "-c" | "-lc", script]:
            command = script
        case list():
            command = shlex.join(command)
    arguments = items.bash_arguments({"cmd": command, "workdir": given.get("workdir")}, cwd)
    return ToolCall(call_id, "bash", arguments)


def _to_item(call: ToolCall, *, code_mode: bool) -> JsonObject:
    name, given = _twin(call)
    if code_mode and name in (items.SHELL, PATCH):
        name, given = "exec", f"text(await tools.{name}({json.dumps(given, ensure_ascii=False)}))"
    if isinstance(given, str):
        return {"type": "custom_tool_call", "name": name, "input": given}
    item = {"type": "function_call", "arguments": json.dumps(given, ensure_ascii=False)}
    server, _, tool = name.removeprefix("mcp__").partition("__")
    if name.startswith("mcp__") and tool:
        return item | {"namespace": items.safe(f"mcp__{server}"), "name": items.safe(tool)}
    return item | {"name": items.safe(name)}


def _twin(call: ToolCall) -> tuple[str, JsonObject | str]:
    if command := _command(call):
        return items.SHELL, {"cmd": command}
    match call.name, call.arguments:
        case "write_file", {"path": str(path), "content": str(content)}:
            lines = [f"*** Add File: {path}", *_signed("+", content)]
        case "edit_file", {"path": str(path), "old_string": str(old), "new_string": str(new)}:
            lines = [f"*** Update File: {path}", "@@", *_signed("-", old), *_signed("+", new)]
        case "delete_file", {"path": str(path)}:
            lines = [f"*** Delete File: {path}"]
        case "exec" | "apply_patch", {"input": str(text)}:
            return call.name, text
        case _:
            return call.name, call.arguments
    return PATCH, "\n".join(["*** Begin Patch", *lines, "*** End Patch"])


def _command(call: ToolCall) -> str | None:
    """Codex reads and searches through its shell."""
    path = shlex.quote(str(call.arguments.get("path") or "."))
    match call.name, call.arguments:
        case "bash", {"command": str(command)}:
            return command
        case "read_file", {"offset": int()} | {"limit": int()}:
            first, limit = call.arguments.get("offset") or 1, call.arguments.get("limit")
            last = first + limit - 1 if isinstance(first, int) and isinstance(limit, int) else "$"
            return f"cat -n {path} | sed -n {shlex.quote(f'{first},{last}p')}"
        case "read_file", _:
            return f"cat -n {path}"
        case "list_dir", _:
            return f"ls {path}"
        case "glob", {"pattern": str(pattern)}:
            return f"rg --files -g {shlex.quote(pattern)} {path}"
        case "grep", {"pattern": str(pattern)}:
            only = f" -g {shlex.quote(str(glob))}" if (glob := call.arguments.get("glob")) else ""
            return f"rg -n{only} -e {shlex.quote(pattern)} {path}"
    return None


def _signed(sign: str, text: str) -> list[str]:
    return [sign + line for line in text.removesuffix("\n").split("\n")] if text else []
