"""The tools that Claude is offered, and their calls translated to and from Veil's names."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile

from veil.core.messages import JsonObject, ToolCall
from veil.core.tools import ToolSpec
from veil.settings.places import expand_user

SERVER = "veil"
PREFIX = f"mcp__{SERVER}__"
QUESTION = "AskUserQuestion"


@dataclass(frozen=True, slots=True)
class Twin:
    """A tool of Claude Code's that does the job of one of Veil's."""

    native: str
    veil: str
    same: tuple[str, ...] = ()
    """Arguments that both spell alike."""
    renamed: dict[str, str] = field(default_factory=dict)
    """Claude's spelling, then Veil's."""
    required: JsonObject = field(default_factory=dict)
    """What Claude's must be given when it is shown a call of Veil's."""

    @property
    def spellings(self) -> dict[str, str]:
        return {name: name for name in self.same} | self.renamed

    def to_veil(self, given: JsonObject) -> JsonObject:
        arguments = {ours: given[theirs] for theirs, ours in self.spellings.items() if theirs in given}
        if self.native == "Grep":
            arguments.setdefault("output_mode", "files_with_matches")
            if arguments.get("limit") == 0:  # which asks for no limit, and gets Veil's
                del arguments["limit"]
            if around := [given[flag] for flag in ("-C", "-A", "-B") if isinstance(given.get(flag), int)]:
                arguments.setdefault("context", max(around))
        if self.native == "Glob":
            arguments |= _rooted(arguments.get("pattern"))
        if isinstance(path := arguments.get("path"), str):
            arguments["path"] = _as_opened(path)
        return arguments

    def to_native(self, arguments: JsonObject) -> JsonObject:
        spellings = self.spellings.items()
        return {theirs: arguments[ours] for theirs, ours in spellings if arguments.get(ours) is not None}

    def rewritten(self, given: JsonObject, arguments: JsonObject) -> JsonObject:
        """Claude's input with the gate's `arguments` in place, and the options that only Claude's has."""
        own = {name: value for name, value in given.items() if name not in self.spellings}
        return own | self.to_native(arguments)


_FILE = {"file_path": "path"}
TWINS = {
    twin.native: twin
    for twin in (
        Twin("Read", "read_file", ("offset", "limit"), _FILE),
        Twin("Write", "write_file", ("content",), _FILE),
        Twin("Edit", "edit_file", ("old_string", "new_string", "replace_all"), _FILE),
        Twin("Glob", "glob", ("pattern", "path")),
        Twin(
            "Grep",
            "grep",
            ("pattern", "path", "glob", "output_mode", "context", "multiline", "offset"),
            {"-i": "ignore_case", "head_limit": "limit"},
            {"output_mode": "content"},
        ),
        Twin("WebSearch", "web_search", ("query",)),
        Twin("WebFetch", "web_fetch", ("url", "offset"), required={"prompt": "Give the text of the page."}),
    )
}


def _as_opened(path: str) -> str:
    """The gate must judge the file that the CLI opens, which trims a path and folds `..` before any link."""
    path = re.sub(r"^[\s\ufeff]+|(?<![\s\ufeff])[\s\ufeff]+$", "", path)
    return os.path.normpath(expand_user(path)) if ".." in path else path


def _rooted(pattern: object) -> JsonObject:
    """An absolute pattern overrides Glob's `path`, so its fixed start is the folder for the gate to judge."""
    if not isinstance(pattern, str) or not pattern.startswith("/"):
        return {}
    parts = pattern.split("/")
    fixed = list(takewhile(lambda part: not re.search(r"[*?\[{]", part), parts[:-1]))
    return {"path": "/".join(fixed) or "/", "pattern": "/".join(parts[len(fixed) :])}


def _question(given: JsonObject) -> JsonObject:
    """Claude may ask several questions in one call. `ask_user` then puts them as one text."""
    asked: list[tuple[str, list[str]]] = []
    for entry in questions if isinstance(questions := given.get("questions"), list) else ():
        match entry:
            case {"question": str(text), "options": list(options)}:
                asked.append((text, [str(each.get("label")) for each in options if isinstance(each, dict)]))
    if len(asked) == 1:
        return {"question": asked[0][0], "options": asked[0][1]}
    return {"question": "\n".join(f"{text} ({' / '.join(labels)})" for text, labels in asked)}


def stored(call_id: str, name: str, given: JsonObject) -> ToolCall:
    """One of Claude's calls as Veil stores it."""
    twin = TWINS.get(name)
    ours = twin.veil if twin else "ask_user" if name == QUESTION else name.removeprefix(PREFIX)
    match given:
        case {"__unparsedToolInput": {"raw": str(written)}}:
            return ToolCall(call_id, ours, {}, malformed=written)
    if name == QUESTION:
        return ToolCall(call_id, ours, _question(given))
    return ToolCall(call_id, ours, twin.to_veil(given) if twin else given)


class Toolset:
    """A brief's tools, split into Claude's own twins and those that Veil serves over MCP."""

    def __init__(self, specs: Iterable[ToolSpec], *, native: bool) -> None:
        self.specs = {spec.name: spec for spec in specs}
        replaceable = {name for name, spec in self.specs.items() if native and spec.replaceable}
        self._twins = {twin.veil: twin for twin in TWINS.values() if twin.veil in replaceable}
        self.served = [spec for name, spec in self.specs.items() if name not in self._twins]
        self.natives = [twin.native for twin in self._twins.values()]
        if "ask_user" in replaceable:
            # It stands beside `ask_user`, since it cannot put a question that has no options.
            self.natives.append(QUESTION)

    def shown(self, call: ToolCall) -> tuple[str, JsonObject]:
        """A stored call's name and input, as if Claude had made it with these tools."""
        if twin := self._twins.get(call.name):
            return twin.native, twin.required | twin.to_native(call.arguments)
        return (PREFIX + re.sub(r"[^A-Za-z0-9_-]", "_", call.name))[:128], call.arguments
