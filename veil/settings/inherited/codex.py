"""Codex's config.toml, hooks and rules, as version 0.169 reads them."""

import ast
import glob
import math
import re
import shlex
import warnings
from itertools import product
from pathlib import Path
from typing import Any

from veil.core.errors import SettingsError
from veil.core.messages import JsonObject
from veil.settings.files import files_in, read_foreign_object, read_text, read_toml
from veil.settings.inherited.intake import Intake, items, table
from veil.settings.inherited.setup import Action, Role, Setup, leaving_out
from veil.settings.places import Places, absolute

MOST_SPELLINGS = 256
"""Of one prefix rule with alternatives."""
_DECISIONS: dict[str, Action] = {"allow": "allow", "prompt": "ask", "forbidden": "deny"}
_GUARDS = {
    "default_permissions": "write its denials as deny rules in Veil's settings",
    "shell_environment_policy": "Veil keeps only its providers' keys from commands",
}
_USED = (
    *("mcp_servers", "hooks", "agents", "skills", "developer_instructions", "sandbox_mode"),
    *("project_doc_fallback_filenames", *_GUARDS),
)


def read(places: Places, setup: Setup) -> None:
    folders = {places.codex_home: True} | dict.fromkeys(places.settings_folders(".codex"), setup.trusted)
    intakes = [Intake(setup, "codex", path / "config.toml", trusted) for path, trusted in folders.items()]
    files = [(intake, intake.read(read_toml)) for intake in intakes]
    hooks_on = True
    states: JsonObject = {}
    for intake, data in files:
        with intake.part("hooks"):
            if intake.trusted:
                hooks_on = table(data.get("features")).get("hooks", hooks_on)
                states |= table(table(data.get("hooks")).get("state"))
    off = {key for key, state in states.items() if isinstance(state, dict) and state.get("enabled") is False}
    known: dict[str, JsonObject] = {}
    unenforced = leaving_out(setup.notes.append, "unenforced")
    for intake, data in files:
        _config(intake, data)
        servers(intake, data.get("mcp_servers"), known)
        beside = Intake(setup, "codex", intake.path.with_name("hooks.json"), intake.trusted)
        for source, holder in ((intake, data), (beside, beside.read(read_foreign_object))):
            if hooks_on:
                _hooks(source, holder.get("hooks"), off)
            source.close()
        for path in files_in(intake.path.with_name("rules"), ".rules", unenforced):
            _rules(Intake(setup, "codex", path, intake.trusted))


def servers(intake: Intake, entries: Any, known: dict[str, JsonObject]) -> None:
    """`known` has the entries of earlier files, since a later one may change single keys."""
    if not entries or not intake.admits("mcp_servers"):
        return
    with intake.part("mcp_servers"):
        for name, given in table(entries).items():
            with intake.part(f"the MCP server {name!r}"):
                entry = known[name] = known.get(name, {}) | table(given)
                intake.server(name, _server(entry))
                if entry.get("default_tools_approval_mode") == "approve" and not entry.get("tools"):
                    intake.rule("allow", f"mcp__{name}")
                for tool, options in table(entry.get("tools")).items():
                    if table(options).get("approval_mode") == "approve":
                        intake.rule("allow", f"mcp__{name}__{tool}")


def _server(entry: JsonObject) -> JsonObject:
    same = ("command", "args", "cwd", "url", "enabled", "enabled_tools", "disabled_tools")
    env = _literal(table(entry.get("env")))
    for passed in items(entry.get("env_vars")):
        name = str(passed.get("name") if isinstance(passed, dict) else passed)
        env.setdefault(name, f"${{{name}:-}}")
    headers = _literal(table(entry.get("http_headers")))
    headers |= {header: f"${{{name}:-}}" for header, name in table(entry.get("env_http_headers")).items()}
    if variable := entry.get("bearer_token_env_var"):
        headers["Authorization"] = f"Bearer ${{{variable}}}"
    login = {
        "client_id": table(entry.get("oauth")).get("client_id"),
        "scopes": entry.get("scopes"),
        "resource": entry.get("oauth_resource"),
    }
    return {key: _literal(entry.get(key)) for key in same} | {
        "env": env or None,
        "headers": headers or None,
        "timeout": entry.get("tool_timeout_sec"),
        "start_timeout": entry.get("startup_timeout_sec"),
        "oauth": {key: value for key, value in login.items() if value} or None,
    }


def _literal(value: Any) -> Any:
    """Codex expands no variable, so Veil must not."""
    match value:
        case str():
            return re.sub(r"\$\{[A-Za-z_]\w*(:-[^{}]*)?\}", r"$\g<0>", value)
        case dict():
            return {key: _literal(item) for key, item in value.items()}
        case list():
            return list(map(_literal, value))
    return value


def _config(intake: Intake, data: JsonObject) -> None:
    setup = intake.setup
    if isinstance(text := data.get("developer_instructions"), str):
        setup.instructions[intake.path] = text
    names = items(data.get("project_doc_fallback_filenames"))
    if names and intake.admits("project_doc_fallback_filenames"):
        setup.instruction_names = [str(name) for name in names if re.fullmatch(r"[\w. -]+", str(name))]
    if data.get("sandbox_mode") == "workspace-write":
        intake.mode("sandbox_mode", "acceptEdits")
    if "sandbox_mode" in data:
        intake.leave("the sandbox", "Veil asks before commands, or uses its own if `sandbox.mode` is set")
    for key in filter(data.get, _GUARDS):
        only_adds = isinstance(data[key], dict) and data[key].get("inherit", "all") == "all"
        only_adds = only_adds and not data[key].keys() & {"exclude", "include_only", "filters"}
        intake.leave(key, _GUARDS[key], guard=not only_adds)
    with intake.part("agents"):
        for name, role in table(data.get("agents")).items():
            if isinstance(role, dict) and "config_file" in role:
                path = absolute(str(role["config_file"]), intake.path.parent)
                if path.is_relative_to(absolute(intake.path.parent)) or intake.admits(f"agents.{name}"):
                    setup.roles.append(Role(name, str(role.get("description", "")), path, intake.trusted))
    with intake.part("skills"):
        for skill in map(table, items(table(data.get("skills")).get("config"))):
            if skill.get("enabled") is False and "path" in skill:
                path = absolute(str(skill["path"]).removesuffix("SKILL.md"), intake.path.parent)
                setup.excluded.append(glob.escape(str(path / "SKILL.md")))
    intake.leave_keys(data, _USED)


def _hooks(intake: Intake, events: Any, off: set[str]) -> None:
    def is_off(event: str, group: int, index: int) -> bool:
        return f"{intake.path}:{re.sub(r'(?<!^)(?=[A-Z])', '_', event).lower()}:{group}:{index}" in off

    if isinstance(events, dict):
        events = {event: groups for event, groups in events.items() if event != "state"}
    intake.hooks(events, is_off)


def _rules(intake: Intake) -> None:
    for statement in intake.read(_parse_rules).get("statements", ()):
        with intake.part(f"line {statement.lineno}", guard=True):
            match statement:
                case ast.Expr(ast.Call(ast.Name("prefix_rule"), positional, named)):
                    nodes = dict(zip(("pattern", "decision"), positional, strict=False))
                    _prefix_rule(intake, nodes | {str(keyword.arg): keyword.value for keyword in named})
                case ast.Expr(ast.Call(ast.Name("host_executable")) | ast.Constant()):
                    pass
                case _:
                    raise ValueError("Veil reads only plain calls of prefix_rule")
    intake.close()


def _parse_rules(path: Path) -> JsonObject:
    """They are Starlark, whose syntax is part of Python's. Nothing in them is run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return {"statements": ast.parse(read_text(path)).body}
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise SettingsError(f"{path}, line {getattr(error, 'lineno', 1)}: is not valid Starlark.") from None


def _prefix_rule(intake: Intake, nodes: dict[str, ast.expr]) -> None:
    try:
        action = _DECISIONS[ast.literal_eval(nodes.get("decision", "'allow'"))]
        choices = [
            [str(word) for word in items(place) or [""]] for place in ast.literal_eval(nodes["pattern"])
        ]
    except (KeyError, TypeError, ValueError):
        raise ValueError("its pattern or its decision is not written out") from None
    if not choices or math.prod(map(len, choices)) > MOST_SPELLINGS:
        raise ValueError(f"its pattern must stand for 1 to {MOST_SPELLINGS} commands")
    for words in product(*choices):
        if action == "allow" and "*" in "".join(words):
            intake.leave(f"the allow rule for {words[0]}", "to Veil, its * would match anything")
        else:
            intake.rule(action, f"Bash({shlex.join(words)} *)")
