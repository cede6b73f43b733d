"""Agents that are one file: Claude Code's Markdown with front matter, and Codex's TOML."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from veil.core.claude_tools import CLAUDE_NAMES
from veil.core.errors import SettingsError
from veil.core.messages import JsonObject
from veil.settings.files import files_in, one_text, read_document, read_toml, words_of
from veil.settings.inherited import claude, codex
from veil.settings.inherited.intake import Intake, items
from veil.settings.inherited.setup import Note, Setup, Sources, leaving_out
from veil.settings.models import Settings

GRANTING = ("hooks", "mcpServers", "mcp_servers", "permissionMode")
"""The keys of such a file that may need trust."""
_TOOLS = {
    theirs.lower(): (ours,) for ours, names in reversed(CLAUDE_NAMES.items()) for theirs in names
} | dict.fromkeys(("task", "agent"), ("agent_*",))
_TOOLS |= {"skill": ("skill",), "todowrite": ("todo_*",)}
_CLAUDE_MODEL = re.compile(r"(opus|sonnet|haiku|fable)(\[1m\])?|claude-.*", re.IGNORECASE)
_CLAUDE_KEYS = ("tools", "disallowedTools", "model", "effort", "maxTurns", "skills")
_CODEX_KEYS = ("developer_instructions", "model", "model_reasoning_effort", "sandbox_mode")


@dataclass(frozen=True, slots=True)
class AgentFile:
    path: Path
    trusted: bool
    fields: Mapping[str, Any] = field(repr=False)
    prompt: str = field(repr=False)
    own: bool = False
    """It is in one of Veil's folders."""
    variables: Mapping[str, str] = field(default_factory=dict)

    @property
    def description(self) -> str:
        return one_text(self.fields.get("description"))


def read(sources: Sources, path: Path, trusted: bool, *, own: bool = False, **more: Any) -> AgentFile:
    """Raises `SettingsError`."""
    if path.suffix == ".toml":
        fields = more.pop("defaults", {}) | read_toml(sources.for_model(path))
        return AgentFile(path, trusted, fields, str(fields.get("developer_instructions", "")).strip())
    return AgentFile(path, trusted, *read_document(sources.for_model(path)), own, **more)


def discover(sources: Sources, note: Callable[[Note], None] = lambda _: None) -> dict[str, AgentFile]:
    """The CLIs' agents by name. Later wins: plugins', Codex's, Claude Code's; the user's, the project's."""
    found: dict[str, AgentFile] = {}
    for path, trusted, prefix, more in _candidates(sources, leaving_out(note)):
        try:
            file = read(sources, path, trusted, **more)
        except SettingsError as error:
            note(Note(path, "left out", str(error).removeprefix(str(path)).lstrip(":, ")))
            continue
        name = prefix + (one_text(file.fields.get("name")) or path.stem)
        if not file.fields:
            note(Note(path, "left out", "it has no front matter, so it is no agent."))
        elif name == "default" or not re.fullmatch(r"\w[\w :.-]{0,99}", name):
            note(Note(path, "left out", f"no inherited agent can be named {name[:100]!r}."))
        else:
            if name in found and found[name].path != path:
                note(Note(found[name].path, "replaced", f"{path} has the same name."))
            found[name] = file
    return found


def _candidates(
    sources: Sources, left_out: Callable[[Path, str], None]
) -> Iterator[tuple[Path, bool, str, JsonObject]]:
    setup = sources.setup
    for plugin in setup.plugins:
        for path in (path for place in plugin.agents for path in files_in(place, ".md", left_out)):
            yield path, True, f"{plugin.name}:", {"variables": plugin.variables}
    declared = {role.path for role in setup.roles}
    for cli, home, suffix in (("codex", sources.codex_home, ".toml"), ("claude", sources.claude_home, ".md")):
        if cli not in setup.clis:
            continue
        for role in setup.roles if cli == "codex" else ():
            yield (
                role.path,
                role.trusted,
                "",
                {"defaults": {"name": role.name, "description": role.description}},
            )
        folders = {home: True} | dict.fromkeys(sources.settings_folders(f".{cli}"), setup.trusted)
        for folder, trusted in folders.items():
            paths = files_in(folder / "agents", suffix, left_out)
            yield from ((path, trusted, "", {}) for path in paths if path not in declared)


def options(file: AgentFile, settings: Settings) -> tuple[JsonObject, Setup]:
    """The file's options as agent.json spells them, and its rules, hooks, servers, mode and notes."""
    is_codex = file.path.suffix == ".toml"
    intake = Intake(Setup(), "codex" if is_codex else "claude", file.path, file.trusted, file.variables)
    fields = dict(file.fields)
    data = _from_codex(intake, fields) if is_codex else _from_claude(intake, fields)
    model = one_text(fields.get("model"))
    if file.own and model not in ("", "inherit") and not _CLAUDE_MODEL.fullmatch(model):
        data["model"] = model
    elif model not in ("", "inherit"):
        # Any other provider would refuse it, and keeps its own.
        entries = settings.providers.items()
        data["models"] = {name: model for name, entry in entries if entry.type == f"{intake.cli}-cli"}
    effort = one_text(fields.get("effort") or fields.get("model_reasoning_effort"))
    if effort in ("low", "medium", "high"):
        data["effort"] = effort
    elif effort:
        intake.leave("its effort", "only low, medium and high mean the same to every provider")
    intake.leave_keys(fields, ("name", "description", *GRANTING, *_CLAUDE_KEYS, *_CODEX_KEYS))
    return data, intake.setup


def _tool_patterns(names: list[str]) -> list[str]:
    """Claude Code's names become Veil's. Any other stays as it is."""
    bare = (name.partition("(")[0].strip() for name in names)
    return list(dict.fromkeys(pattern for name in bare for pattern in _TOOLS.get(name.lower(), (name,))))


def _from_claude(intake: Intake, fields: JsonObject) -> JsonObject:
    data: JsonObject = {}
    if isinstance(fields.get("tools"), dict):
        intake.leave("tools", "it must be a list of names", guard=True)
    elif fields.get("tools", "") != "":
        patterns = _tool_patterns(words_of(fields["tools"]))
        data["tools"] = [pattern for pattern in patterns if not pattern[:1].isupper()]
        if unknown := [pattern for pattern in patterns if pattern[:1].isupper()]:
            intake.leave(", ".join(unknown), "Veil has no such tool")
    claude.rules(intake, "deny", words_of(fields.get("disallowedTools")), Path())
    if re.fullmatch(r"[1-9][0-9]{0,8}", steps := one_text(fields.get("maxTurns"))):
        data["limits"] = {"max_steps": int(steps)}
    if skills := words_of(fields.get("skills")):
        data["prompt"] = f"Before you begin, load these skills: {', '.join(skills)}."
    if mode := claude.MODES.get(one_text(fields.get("permissionMode"))):
        intake.mode("permissionMode", mode)
    elif "permissionMode" in fields:
        intake.leave("permissionMode", "only default, acceptEdits and plan are inherited")
    intake.hooks(fields.get("hooks"))
    intake.setup.hooks += [("SubagentStop", group) for event, group in intake.setup.hooks if event == "Stop"]
    for entry in items(fields.get("mcpServers")):
        if isinstance(entry, dict):  # a name alone is a server that every agent has
            claude.servers(intake, entry)
    return data


def _from_codex(intake: Intake, fields: JsonObject) -> JsonObject:
    if fields.get("sandbox_mode") == "read-only":
        intake.mode("sandbox_mode", "plan")
        intake.rule("deny", "Write")
    intake.hooks(fields.get("hooks"))
    codex.servers(intake, fields.get("mcp_servers"), {})
    return {}
