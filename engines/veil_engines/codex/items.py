"""Veil's messages and tools in the form that Codex takes: Responses items and dynamic tools."""

import hashlib
import json
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from veil.core.messages import Image, JsonObject, Message, Text, ToolCall, ToolResult
from veil.core.tools import ToolSpec

NAMESPACE = "veil"
SHELL = "exec_command"
"""The name that Codex's models know for `bash`. Codex reserves it everywhere but in a namespace."""

_SAFE = re.compile(r"[A-Za-z0-9_-]{1,64}")
_SHELL_HINTS = ("yield_time_ms", "max_output_tokens", "tty", "login", "justification", "prefix_rule")
"""What models are used to giving Codex's own shell, and what makes no difference to `bash`."""


def to_items(
    messages: Iterable[Message], spell: Callable[[ToolCall], JsonObject] | None = None
) -> list[JsonObject]:
    """Everything but reasoning, which the API takes back only in the encrypted form that Codex keeps.

    `spell` gives a call's item, but for its id. Without it, each is a call of a dynamic tool.
    """
    found: list[JsonObject] = []
    kinds: dict[str, str] = {}
    for message in messages:
        if message.role == "user":
            content = [_input(part) for part in message.parts if isinstance(part, Text | Image)]
            found.append({"type": "message", "role": "user", "content": content})
            continue
        phase = "commentary" if message.calls or message.partial else "final_answer"
        for part in message.parts:
            match part:
                case Text(text):
                    content = [{"type": "output_text", "text": text}]
                    found.append({"type": "message", "role": "assistant", "content": content, "phase": phase})
                case ToolCall(call_id):
                    found.append((spell or _dynamic_call)(part) | {"call_id": safe(call_id)})
                    kinds[call_id] = found[-1]["type"]
                case ToolResult(call_id, text, images=images):
                    output = [_input(Text(text)), *map(_input, images)] if images else text
                    kind = kinds.get(call_id, "function_call")
                    found.append({"type": f"{kind}_output", "call_id": safe(call_id), "output": output})
    return found


def note(text: str) -> JsonObject:
    """Words from Veil that are not the user's."""
    return {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": text}]}


def dynamic_tools(tools: Sequence[ToolSpec]) -> list[JsonObject]:
    if not tools:
        return []
    functions = [
        {
            "type": "function",
            "name": offered_name(tool.name),
            "description": tool.description,
            "inputSchema": _shell_schema(tool.parameters) if tool.name == "bash" else tool.parameters,
        }
        for tool in tools
    ]
    description = "The tools of this session. Call them directly. Calls in one reply can run side by side."
    return [{"type": "namespace", "name": NAMESPACE, "description": description, "tools": functions}]


def offered_name(name: str) -> str:
    if name == "bash":
        return SHELL
    # Codex 0.169 reserves `mcp` and `mcp__*`, inside a namespace too.
    return safe(f"{NAMESPACE}_{name}" if name in ("mcp", SHELL) or name.startswith("mcp__") else name)


def bash_arguments(given: JsonObject, cwd: Path) -> JsonObject:
    """The arguments of an `exec_command` call as `bash` takes them. It refuses any that are left over."""
    arguments = {name: value for name, value in given.items() if name not in _SHELL_HINTS}
    match arguments := _renamed(arguments, "cmd", "command"):
        case {"command": str(command), "workdir": str() | None as folder}:
            del arguments["workdir"]
            if folder and cwd / folder != cwd:
                arguments["command"] = f"cd {shlex.quote(str(cwd / folder))} || exit\n{command}"
    return arguments


def tool_call(call_id: str, name: str, arguments: object) -> ToolCall:
    """The call in an `item/tool/call` request, whose arguments can be any JSON."""
    if isinstance(arguments, dict):
        return ToolCall(call_id, name, arguments)
    return ToolCall(call_id, name, {}, malformed=json.dumps(arguments))


def tool_answer(result: ToolResult) -> JsonObject:
    """The answer to an `item/tool/call` request."""
    images = [{"type": "inputImage", "imageUrl": _url(image)} for image in result.images]
    text = {"type": "inputText", "text": result.text}
    return {"success": not result.is_error, "contentItems": [text, *images]}


def _shell_schema(schema: JsonObject) -> JsonObject:
    return schema | {
        "properties": _renamed(schema.get("properties", {}), "command", "cmd"),
        "required": ["cmd" if name == "command" else name for name in schema.get("required", ())],
    }


def _renamed(fields: JsonObject, old: str, new: str) -> JsonObject:
    return {new if name == old else name: value for name, value in fields.items()}


def _dynamic_call(call: ToolCall) -> JsonObject:
    arguments = _renamed(call.arguments, "command", "cmd") if call.name == "bash" else call.arguments
    return {
        "type": "function_call",
        "namespace": NAMESPACE,
        "name": offered_name(call.name),
        "arguments": json.dumps(arguments, ensure_ascii=False),
    }


def _input(part: Text | Image) -> JsonObject:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    return {"type": "input_image", "image_url": _url(part)}


def _url(image: Image) -> str:
    return f"data:{image.media_type};base64,{image.data}"


def safe(name: str) -> str:
    """A name or id that the Responses API accepts: the same each time, and distinct for distinct ones."""
    if _SAFE.fullmatch(name):
        return name
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:16]
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:47]}_{digest}"
