"""Calls, results, costs and times in a few printable words."""

import json
import math
from datetime import date, datetime

from veil.cli.output import one_line
from veil.core.messages import ToolCall, ToolResult
from veil.core.usage import Usage

_SUBJECTS = "command", "pattern", "path", "url", "query", "question", "name", "agent", "scope", "seconds"
_COUNTED = frozenset({"read_file", "list_dir", "glob", "grep", "web_fetch", "web_search", "skill"})


def subject(call: ToolCall, cwd: str = "", width: int = 100) -> str:
    """What the call acts on. A path inside `cwd` is given from there."""
    arguments = call.arguments
    if call.malformed is not None:
        return one_line(call.malformed, width)
    if isinstance(todos := arguments.get("todos"), list):
        return count(len(todos), "item")
    key = next((key for key in _SUBJECTS if key in arguments), None)
    if key is None or call.name.startswith("mcp__"):
        return one_line(json.dumps(arguments, ensure_ascii=False), width) if arguments else ""
    text = str(arguments[key])
    return one_line(text.removeprefix(cwd.rstrip("/") + "/") if key == "path" and cwd else text, width)


def call_line(call: ToolCall, cwd: str = "", width: int = 100) -> str:
    """As a rule would spell it: `bash(pytest -q)`."""
    return f"{one_line(call.name, 64)}({subject(call, cwd, width)})"


def result_line(call: ToolCall, result: ToolResult, width: int = 100) -> str:
    """The size of an edit or of what was read, a command's last line, or else the first line."""
    if result.diff and not result.is_error:
        body = result.diff.partition("\n@@")[2]
        return "+{} -{}".format(body.count("\n+"), body.count("\n-"))
    if result.images:
        return count(len(result.images), "image")
    text = result.text.strip()
    if call.name == "bash":
        return one_line(text.rpartition("\n")[2], width) or "no output"
    if call.name in _COUNTED and not result.is_error and ("\n" in text or call.name == "read_file"):
        return count(text.count("\n") + 1, "line")
    return one_line(text.partition("\n")[0], width) or "done"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def dollars(cost: float | None) -> str:
    if cost is None:
        return "unknown"
    return f"${cost:.4f}" if 0 < cost < 0.1 else f"${cost:,.2f}"


def spent(usage: Usage) -> str:
    tokens = f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out"
    return tokens if usage.cost_usd is None else f"{tokens}, {dollars(usage.cost_usd)}"


def route(provider: str | None, model: str | None) -> str:
    return one_line(f"{provider} ({model})" if provider and model else provider or "")


def moment(timestamp: float) -> str:
    when = datetime.fromtimestamp(timestamp)
    return f"today {when:%H:%M}" if when.date() == date.today() else f"{when:%Y-%m-%d %H:%M}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(max(0, math.ceil(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"
