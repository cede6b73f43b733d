"""The tools that Claude is offered, and their calls translated to and from Veil's names."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Self

from veil.core.claude_tools import BY_CLAUDE_NAME, BY_VEIL_NAME, PREFIX, Twin, questions
from veil.core.messages import JsonObject, ToolCall
from veil.core.tools import ToolSpec
from veil.settings.places import expand_user

SERVER = "veil"
SHELL, QUESTION = "Bash", "AskUserQuestion"
FURTHER_QUESTION = "__question"
"""Each question of one AskUserQuestion is stored as a call. This and a number make the later ones' ids."""


@dataclass(frozen=True, slots=True)
class _Native:
    """What there is to know of one of Claude Code's own tools, beyond its spellings."""

    shared: tuple[str, ...]
    """The arguments that Veil's tool has too, as Claude spells them."""
    required: JsonObject = field(default_factory=dict)
    """What it must be given when it is shown a call of Veil's."""


_NATIVES = {
    "Read": _Native(("file_path", "offset", "limit")),
    "Write": _Native(("file_path", "content")),
    "Edit": _Native(("file_path", "old_string", "new_string", "replace_all")),
    "Glob": _Native(("pattern", "path")),
    "Grep": _Native(
        ("pattern", "path", "glob", "output_mode", "context", "multiline", "offset", "-i", "head_limit"),
        {"output_mode": "content"},
    ),
    "WebSearch": _Native(("query",)),
    "WebFetch": _Native(("url", "offset"), {"prompt": "Give the text of the page."}),
}
# The model writes these from habit, also for Veil's tool of the same name, which does without them.
_HABITS = ("-n", "-o", "-A", "-B", "-C", "type", "prompt", "allow_large", "dangerouslyDisableSandbox")


_BRACKETS = re.compile(r"(?<!\\)\[+[\w.]{1,100}\]+")


def _either_reading(found: re.Match[str]) -> str:
    """Brackets are a class of characters, or part of a name such as `app/[id]`. Glob knows only the first."""
    literal = found[0].replace("[", "\\[").replace("]", "\\]")
    return f"{{{found[0]},{literal}}}"


def _object(required: list[str], **properties: JsonObject) -> JsonObject:
    return {"type": "object", "properties": properties, "required": required}


_TEXT = {"type": "string"}
_ONE_QUESTION = _object(
    ["question"], question=_TEXT, options={"type": "array", "items": _object(["label"], label=_TEXT)}
)
_QUESTIONS = _object(["questions"], questions={"type": "array", "items": _ONE_QUESTION, "minItems": 1})


class Toolset:
    """A brief's tools, split into Claude Code's own and those that Veil serves over MCP.

    A served tool takes the name and the spellings of its twin in Claude Code, which the model is tuned for
    and Claude Code's prompt speaks of.
    """

    def __init__(self, specs: Iterable[ToolSpec], *, native: bool) -> None:
        self.specs = {spec.name: spec for spec in specs}
        self._twins = {
            name: twin
            for name, spec in self.specs.items()
            if (twin := BY_VEIL_NAME.get(name)) and spec.effect != "unknown"
        }
        self.natives = [
            twin.claude
            for name, twin in self._twins.items()
            if native and twin.claude in _NATIVES and self.specs[name].replaceable
        ]
        offered = (self._offered(spec) for spec in self.specs.values())
        self.served = {spec.name: spec for spec in offered if spec.name not in self.natives}
        """As they are listed to Claude, by its name for them."""

    @classmethod
    def bare(cls) -> Self:
        """The tools of Claude Code on its own, to read and to write the user's sessions."""
        return cls((ToolSpec(name, "", {}, "internal") for name in BY_VEIL_NAME), native=True)

    def guide(self) -> str:
        """The end of the system prompt. Veil's own texts, and the user's, keep Veil's names."""
        pairs = ", ".join(f"{name} is {twin.claude}" for name, twin in self._twins.items())
        lines = [
            "The user works in Veil, so Claude Code's slash commands and settings do not apply."
            if SHELL in self.served
            else "",
            f"Instructions and results may use other names for your tools: {pairs}." if pairs else "",
        ]
        return " ".join(filter(None, lines))

    def stored(self, call_id: str, name: str, given: JsonObject) -> list[ToolCall]:
        """One of Claude's calls as Veil stores it: as one call, or as one for each question."""
        twin = BY_CLAUDE_NAME.get(name)
        ours = twin.veil if twin else name.removeprefix(PREFIX)
        match given:
            case {"__unparsedToolInput": {"raw": str(written)}}:
                return [ToolCall(call_id, ours, {}, malformed=written)]
        if name == QUESTION:
            return [
                ToolCall(f"{call_id}{FURTHER_QUESTION}{number}" if number > 1 else call_id, ours, asked)
                for number, asked in enumerate(questions(given), 1)
            ]
        return [ToolCall(call_id, ours, self._to_veil(twin, given) if twin else given)]

    def shown(self, call: ToolCall) -> tuple[str, JsonObject]:
        """A stored call's name and input, as if Claude had made it with these tools."""
        if not (twin := self._twins.get(call.name)):
            return self._name(call.name), call.arguments
        if twin.claude in self.natives:
            return twin.claude, _NATIVES[twin.claude].required | _to_native(twin, call.arguments)
        return twin.claude, twin.to_claude(call.arguments)

    def rewritten(self, name: str, given: JsonObject, arguments: JsonObject) -> JsonObject:
        """A native tool's input with the gate's `arguments` in place, and the options that only it has."""
        own = {key: value for key, value in given.items() if key not in _NATIVES[name].shared}
        if name == "Glob" and "{" not in (pattern := arguments["pattern"]):
            arguments = arguments | {"pattern": _BRACKETS.sub(_either_reading, pattern)}
        return own | _to_native(BY_CLAUDE_NAME[name], arguments)

    def _name(self, name: str) -> str:
        """A user's tool that has one of Claude Code's names must not pass for that tool."""
        taken = name in self.specs and (name in BY_CLAUDE_NAME or name.startswith(PREFIX))
        return ((PREFIX if taken else "") + re.sub(r"[^A-Za-z0-9_-]", "_", name))[:128] or "_"

    def _offered(self, spec: ToolSpec) -> ToolSpec:
        if not (twin := self._twins.get(spec.name)):
            return replace(spec, name=self._name(spec.name))
        schema = _QUESTIONS if twin.claude == QUESTION else _respelled(spec.parameters, twin)
        return replace(spec, name=twin.claude, parameters=schema)

    def _to_veil(self, twin: Twin, given: JsonObject) -> JsonObject:
        if twin.claude == "Grep":
            if around := [given[flag] for flag in ("-C", "-A", "-B") if isinstance(given.get(flag), int)]:
                given = {"context": max(around)} | given
            if given.get("head_limit") == 0:  # which asks for no limit, and gets Veil's
                given = {key: value for key, value in given.items() if key != "head_limit"}
        if twin.claude in self.natives:
            return _from_native(twin, given)
        spec = self.specs.get(twin.veil)
        known = spec.parameters.get("properties", ()) if spec else ()
        return twin.to_veil({key: each for key, each in given.items() if key in known or key not in _HABITS})


def _respelled(schema: JsonObject, twin: Twin) -> JsonObject:
    theirs = {ours: name for name, ours in twin.renamed.items()}
    properties = {theirs.get(name, name): each for name, each in schema.get("properties", {}).items()}
    if twin.claude == SHELL and (seconds := properties.get("timeout")):
        scaled = {key: round(seconds[key] * 1000) for key in ("default", "maximum") if seconds.get(key)}
        properties["timeout"] = seconds | scaled | {"description": "In milliseconds."}
    required = [theirs.get(name, name) for name in schema.get("required", ())]
    return schema | {"properties": properties, "required": required}


def _to_native(twin: Twin, arguments: JsonObject) -> JsonObject:
    shared = _NATIVES[twin.claude].shared
    given = twin.to_claude(arguments)
    return {key: value for key, value in given.items() if key in shared and value is not None}


def _from_native(twin: Twin, given: JsonObject) -> JsonObject:
    arguments = twin.to_veil({key: given[key] for key in _NATIVES[twin.claude].shared if key in given})
    if twin.claude == "Grep":
        arguments.setdefault("output_mode", "files_with_matches")
    if twin.claude == "Glob":
        arguments |= _rooted(arguments.get("pattern"))
    if isinstance(path := arguments.get("path"), str):
        arguments["path"] = _as_opened(path)
    return arguments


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
