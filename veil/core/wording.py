"""Text, calls and modes in a few printable words, the same on every front end."""

import json
import re
from datetime import date, datetime
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `veil --help` imports this module, and must not import pydantic
    from veil.core.messages import ToolCall, ToolResult

MODES = {
    "default": "Ask before changing anything, or running what does more than read",
    "acceptEdits": "Edit the project's files without asking",
    "plan": "Only read",
    "bypassPermissions": "Ask nothing. Deny rules still hold",
}

_COLOURS = re.compile(r"\x1b\[[0-9;:]{0,64}m|\r(?=\n)")
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_SUBJECTS = (
    "command",
    "pattern",
    "path",
    "url",
    "query",
    "question",
    "name",
    "agent",
    "scope",
    "seconds",
    "plan",
    "prompt",
)
_PROCESS = re.compile(r"\[(Process \d+ [a-z \d]+)\.")
_COUNTED = frozenset({"read_file", "list_dir", "glob", "grep", "web_fetch", "web_search", "skill"})


def printable(text: str) -> str:
    """Colour codes are dropped. Other controls, but for newline and tab, are spelled out, as in `\\x1b`."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], _COLOURS.sub("", text))


def one_line(text: str, width: int = 100) -> str:
    """Printable, and at most `width` characters."""
    start = text.lstrip()[: 20 * width]
    line = printable(" ".join(start.split()))
    cut = len(line) > width or len(start) == 20 * width
    return line[: width - 1] + "…" if cut else line


def subject(call: "ToolCall", cwd: str = "", width: int = 100) -> str:
    """What the call acts on. A path inside `cwd` is given from there."""
    arguments = call.arguments
    if call.malformed is not None:
        return one_line(call.malformed, width)
    if isinstance(todos := arguments.get("todos"), list):
        return count(len(todos), "item")
    if call.name == "process" and "id" in arguments:
        rest = (f"{k} {json.dumps(v, ensure_ascii=False)}" for k, v in arguments.items() if v and k != "id")
        return one_line(", ".join([str(arguments["id"]), *rest]).replace("stop true", "stop"), width)
    key = next((key for key in _SUBJECTS if key in arguments), None)
    if key is None or call.name.startswith("mcp__"):
        return one_line(json.dumps(arguments, ensure_ascii=False), width) if arguments else ""
    text = str(arguments[key])
    return one_line(text.removeprefix(cwd.rstrip("/") + "/") if key == "path" and cwd else text, width)


def call_line(call: "ToolCall", cwd: str = "", width: int = 100) -> str:
    """As a rule would spell it: `bash(pytest -q)`."""
    return f"{one_line(call.name, 64)}({subject(call, cwd, width)})"


def result_line(call: "ToolCall", result: "ToolResult", width: int = 100) -> str:
    """The size of an edit or of what was read, a command's last line, or else the first line."""
    if result.diff and not result.is_error:
        body = result.diff.partition("\n@@")[2]
        return "+{} -{}".format(body.count("\n+"), body.count("\n-"))
    if result.images:
        return count(len(result.images), "image")
    text = result.text.strip()
    if call.name in ("bash", "process") and (state := _PROCESS.match(text.rpartition("\n")[2])):
        return state[1]
    if call.name == "bash":
        *earlier, last = text.rsplit("\n", 2)
        has_status = earlier and result.is_error and last.startswith("[")
        return one_line(f"{one_line(earlier[-1], width * 3 // 4)} {last}" if has_status else last, width)
    if call.name in _COUNTED and not result.is_error and ("\n" in text or call.name == "read_file"):
        return count(text.count("\n") + 1, "line")
    return one_line(text.partition("\n")[0], width) or "done"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def clock(moment: float) -> str:
    """A time in seconds since the epoch, with its day unless that is today."""
    when = datetime.fromtimestamp(moment)
    return f"{when:%H:%M}" if when.date() == date.today() else f"{when:%b %d %H:%M}"
