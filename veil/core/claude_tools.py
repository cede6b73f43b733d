"""Claude Code's spellings of Veil's tools: the one table for its engine, rules, hooks and scripts."""

from dataclasses import dataclass, field
from typing import TypeGuard

from veil.core.messages import JsonObject

PREFIX = "mcp__veil__"
"""What Claude Code puts before a tool of Veil's MCP server, unless it is told not to."""


@dataclass(frozen=True, slots=True)
class Twin:
    """A tool of Claude Code's that does the job of one of Veil's.

    Arguments that the table does not name, or that are not of the expected shape, pass as they are, so
    that whoever validates them can say what is wrong.
    """

    claude: str
    veil: str
    renamed: dict[str, str] = field(default_factory=dict)
    """Claude's spelling of an argument, then Veil's."""

    def to_veil(self, given: JsonObject) -> JsonObject:
        """Of several questions, this gives the first. See `questions`."""
        if self.veil == "ask_user":
            return questions(given)[0]
        arguments = {self.renamed.get(name, name): value for name, value in given.items()}
        if self.veil == "bash":
            arguments.pop("description", None)
            if _is_number(timeout := arguments.get("timeout")):
                arguments["timeout"] = timeout / 1000 if timeout % 1000 else timeout // 1000
        if self.veil == "todo_write" and isinstance(todos := arguments.get("todos"), list):
            arguments["todos"] = [_without(todo, "activeForm") for todo in todos]
        return arguments

    def to_claude(self, arguments: JsonObject) -> JsonObject:
        if self.veil == "ask_user" and isinstance(options := arguments.get("options", []), list):
            labelled = {"options": [{"label": label} for label in options]} if "options" in arguments else {}
            return {"questions": [arguments | labelled]}
        theirs = {ours: name for name, ours in self.renamed.items()}
        given = {theirs.get(name, name): value for name, value in arguments.items()}
        if self.veil == "bash" and _is_number(timeout := given.get("timeout")):
            given["timeout"] = round(timeout * 1000)
        return given


_FILE = {"file_path": "path"}
_TWINS = (
    Twin("Bash", "bash", {"run_in_background": "background"}),
    Twin("Read", "read_file", _FILE),
    Twin("Write", "write_file", _FILE),
    Twin("Edit", "edit_file", _FILE),
    Twin("NotebookEdit", "notebook_edit", {"notebook_path": "path"}),
    Twin("Glob", "glob"),
    Twin("Grep", "grep", {"-i": "ignore_case", "head_limit": "limit"}),
    Twin("WebSearch", "web_search"),
    Twin("WebFetch", "web_fetch"),
    Twin("TodoWrite", "todo_write"),
    Twin("AskUserQuestion", "ask_user"),
)
BY_CLAUDE_NAME = {twin.claude: twin for twin in _TWINS}
BY_VEIL_NAME = {twin.veil: twin for twin in _TWINS}

CLAUDE_NAMES: dict[str, tuple[str, ...]] = {twin.veil: (twin.claude,) for twin in _TWINS} | {
    "edit_file": ("Edit", "MultiEdit"),
    "delete_file": ("Edit", "Write"),
    "list_dir": ("LS",),
    "agent_spawn": ("Task", "Agent"),
}
"""The names that a rule or a hook's matcher, written for Claude Code, may use for each of Veil's tools."""


def as_claude(name: str, arguments: JsonObject) -> tuple[str, JsonObject]:
    """A call of Veil's as Claude Code spells it. One that has no twin stays as it is."""
    twin = BY_VEIL_NAME.get(name)
    return (twin.claude, twin.to_claude(arguments)) if twin else (name, arguments)


def as_veil(name: str, given: JsonObject) -> tuple[str, JsonObject]:
    twin = BY_CLAUDE_NAME.get(name)
    return (twin.veil, twin.to_veil(given)) if twin else (name.removeprefix(PREFIX), given)


def questions(given: JsonObject) -> list[JsonObject]:
    """The arguments of one `ask_user` for each question of an AskUserQuestion. There is at least one."""
    asked = given.get("questions")
    if not isinstance(asked, list) or not asked or not all(isinstance(each, dict) for each in asked):
        return [given]
    return [_question(each) for each in asked]


def _question(asked: JsonObject) -> JsonObject:
    arguments = {name: value for name, value in asked.items() if name not in ("header", "multiSelect")}
    if isinstance(options := asked.get("options"), list):
        arguments["options"] = [each.get("label") if isinstance(each, dict) else each for each in options]
    return arguments


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e15


def _without(value: object, key: str) -> object:
    return {name: inner for name, inner in value.items() if name != key} if isinstance(value, dict) else value
