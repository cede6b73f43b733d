"""Claude Code's settings, MCP servers and installed plugins, as version 2.1 reads them."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, get_args

from veil.core.claude_tools import CLAUDE_NAMES
from veil.core.messages import JsonObject
from veil.core.tasks import PermissionMode
from veil.settings.files import read_foreign_object
from veil.settings.inherited.intake import Intake, items, table
from veil.settings.inherited.setup import Action, ClaudePlugin, Setup
from veil.settings.places import Places, absolute

MODES: dict[str, PermissionMode] = {
    "default": "default",
    "manual": "default",
    "acceptEdits": "acceptEdits",
    "plan": "plan",
}
_TOOLS = {name.lower() for ours, theirs in CLAUDE_NAMES.items() for name in (ours, *theirs)} | {"skill"}
_FILE_TOOLS = ("Read", "Edit", "MultiEdit", "Write", "NotebookEdit", "Glob", "Grep", "LS")
_USED = (
    *("$schema", "permissions", "hooks", "disableAllHooks", "enabledPlugins", "claudeMdExcludes"),
    *("disabledMcpjsonServers", "deniedMcpServers", "allowedMcpServers", "sandbox", "env"),
)
_KEY_NAME = re.compile(r"^(ANTHROPIC|AWS)_|KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL", re.IGNORECASE)


def read(places: Places, setup: Setup, *, sandboxed: bool) -> None:
    """`sandboxed` is whether Veil's own sandbox is on."""
    home = places.claude_home
    paths = {home / "settings.json": True}
    for folder in places.settings_folders(".claude"):
        paths |= {folder / name: setup.trusted for name in ("settings.json", "settings.local.json")}
    intakes = [Intake(setup, "claude", path, trusted) for path, trusted in paths.items()]
    files = [(intake, intake.read(read_foreign_object)) for intake in intakes]
    # An untrusted project may not switch off the user's guards, nor the plugins that hold them.
    switches = [data.get("disableAllHooks") for intake, data in files if intake.trusted]
    hooks_on = next((not off for off in reversed(switches) if off is not None), True)
    plugins: JsonObject = {}
    refused: set[str] = set()
    env = dict(pair for intake, data in files for pair in _hook_variables(intake, data.get("env")))
    for intake, data in files:
        intake.variables = env
        _permissions(intake, data.get("permissions"), places)
        _guards(intake, data, sandboxed)
        if hooks_on:
            intake.hooks(data.get("hooks"))
        elif data.get("hooks"):
            intake.leave("hooks", "disableAllHooks is set")
        with intake.part("enabledPlugins"):
            if table(data.get("enabledPlugins")) and intake.admits("enabledPlugins"):
                plugins |= data["enabledPlugins"]
        if data.get("claudeMdExcludes") and intake.admits("claudeMdExcludes"):
            setup.excluded += map(str, items(data["claudeMdExcludes"]))
        refused.update(map(str, items(data.get("disabledMcpjsonServers"))))
        intake.leave_keys(data, _USED)
        intake.close()
    _plugins(places, setup, [key for key, on in plugins.items() if on], hooks_on)
    _all_servers(places, setup, refused)


def rules(intake: Intake, action: Action, texts: Any, root: Path) -> None:
    """In these, a path with one leading slash starts at `root`."""
    for text in items(texts):
        tool, bracket, rest = str(text).replace("\xa0", " ").strip().partition("(")
        tool = tool.strip()
        if tool == "NotebookEdit" and not bracket:  # a rule for one of Veil's writers is for them all
            bracket, rest = "(", "*.ipynb)"
        if tool.lower() not in _TOOLS and re.fullmatch(r"(?!mcp__)\w+", tool):
            intake.leave(f"{tool} under {action}", "Veil has no such tool")
        elif tool in _FILE_TOOLS and re.match("/(?!/)", rest):
            intake.rule(action, f"{tool}({'.' if root == Path() else f'/{root}'}{rest}")
            if action != "allow":  # its writer may well have meant an absolute path
                intake.rule(action, f"{tool}(/{rest}")
        else:
            intake.rule(action, tool + bracket + rest)


def servers(intake: Intake, entries: Any, prefix: str = "") -> None:
    if not entries or not intake.admits("mcpServers"):
        return
    with intake.part("mcpServers"):
        for name, entry in table(entries).items():
            with intake.part(f"the MCP server {name!r}"):
                intake.server(prefix + name, _server(table(fill(entry, intake.variables))))


def fill(value: Any, variables: Mapping[str, str]) -> Any:
    """A copy with these `${NAME}`s filled in. Any other stays."""
    match value:
        case str():
            return re.sub(r"\$\{(\w+)\}", lambda found: variables.get(found[1], found[0]), value)
        case dict():
            return {key: fill(item, variables) for key, item in value.items()}
        case list():
            return [fill(item, variables) for item in value]
    return value


def _server(entry: JsonObject) -> JsonObject:
    if "headersHelper" in entry:
        raise ValueError("Veil runs no headersHelper")
    server = {key: entry.get(key) for key in ("type", "command", "args", "env", "cwd", "url", "headers")}
    oauth = table(entry.get("oauth"))
    spellings = {"clientId": "client_id", "callbackPort": "callback_port"}
    login = {ours: oauth[theirs] for theirs, ours in spellings.items() if theirs in oauth}
    if scopes := oauth.get("scopes"):
        login["scopes"] = scopes.split() if isinstance(scopes, str) else scopes
    return server | {"oauth": login or None}


def _hook_variables(intake: Intake, given: Any) -> Iterator[tuple[str, str]]:
    if given:
        intake.leave("env", "only hooks get these, less the keys among them")
    for name, value in given.items() if intake.trusted and isinstance(given, dict) else ():
        if name.isidentifier() and not _KEY_NAME.search(name) and "\0" not in str(value):
            yield name, str(value)


def _permissions(intake: Intake, given: Any, places: Places) -> None:
    with intake.part("permissions", guard=True):
        permissions = table(given)
        root = places.claude_home if intake.path.parent == places.claude_home else Path()
        for action in get_args(Action):
            rules(intake, action, permissions.get(action), root)
        for folder in items(permissions.get("additionalDirectories")):
            if "\0" not in str(folder):
                intake.rule("allow", f"Read(/{absolute(str(folder), places.project)}/**)")
        if mode := MODES.get(str(permissions.get("defaultMode"))):
            intake.mode("permissions.defaultMode", mode)
        elif "defaultMode" in permissions:
            intake.leave("permissions.defaultMode", "only default, acceptEdits and plan are inherited")
        if permissions.get("disableBypassPermissionsMode"):
            intake.leave("disableBypassPermissionsMode", "Veil's own mode decides", guard=True)
        used = (*get_args(Action), "additionalDirectories", "defaultMode", "disableBypassPermissionsMode")
        intake.leave_keys(permissions, used, "permissions.")


def _guards(intake: Intake, data: JsonObject, sandboxed: bool) -> None:
    """Those that Veil has no twin of."""
    if isinstance(sandbox := data.get("sandbox"), dict):
        guard = bool(sandbox.get("enabled")) and not sandboxed
        intake.leave("sandbox", "Veil has its own, which `sandbox.mode` turns on", guard=guard)
    for key in ("deniedMcpServers", "allowedMcpServers"):
        if key in data:
            intake.leave(key, "switch servers off under `mcp_servers` in Veil's settings", guard=True)


def _all_servers(places: Places, setup: Setup, refused: set[str]) -> None:
    """Later wins: the user's, the project's .mcp.json, and the user's for this project."""
    user = Intake(setup, "claude", places.claude_state, True)
    # This file also has the account's details. Nothing but the servers is kept.
    state = user.read(partial(read_foreign_object, limit=64 << 20), guards=False)
    local: JsonObject = {}
    with user.part("projects"):
        for folder in (places.repository, places.project, places.cwd):
            local |= table(table(state.get("projects")).get(str(folder)))
    refused.update(map(str, items(local.get("disabledMcpjsonServers"))))
    servers(user, state.get("mcpServers"))
    for folder in places.settings_folders(""):
        shared = Intake(setup, "claude", folder / ".mcp.json", setup.trusted)
        shared.variables = {"CLAUDE_PROJECT_DIR": str(places.project)}
        with shared.part("mcpServers"):
            data = shared.read(read_foreign_object, guards=False)
            if data and "mcpServers" not in data:
                raise ValueError("the file has no such key, and its servers must stand under it")
            entries = table(data.get("mcpServers"))
            servers(shared, {name: entry for name, entry in entries.items() if name not in refused})
        shared.close()
    servers(user, local.get("mcpServers"))
    for name in (str(name).replace(":", "_") for name in items(local.get("disabledMcpServers"))):
        if name in setup.servers:
            setup.servers[name]["enabled"] = False
    user.close()


def _plugins(places: Places, setup: Setup, enabled: list[str], hooks_on: bool) -> None:
    if not enabled:
        return
    folder = places.claude_home / "plugins"
    index = Intake(setup, "claude", folder / "installed_plugins.json", True)
    installed = index.read(read_foreign_object).get("plugins")
    here = (None, *map(str, filter(None, (places.project, places.cwd, places.repository))))
    for key in enabled:
        with index.part(f"the plugin {key!r}"):
            copies = map(table, items(table(installed).get(key)))
            paths = [copy.get("installPath") for copy in copies if copy.get("projectPath") in here]
            if not paths or not (root := absolute(str(paths[-1]))).is_dir():
                raise ValueError("it is not installed for this project")
            variables = {
                "CLAUDE_PLUGIN_ROOT": str(root),
                "CLAUDE_PLUGIN_DATA": str(folder / "data" / re.sub(r"[^\w-]", "-", key)),
                "CLAUDE_PROJECT_DIR": str(places.project),
            }
            _plugin(setup, key.partition("@")[0], root, variables, hooks_on)


def _plugin(setup: Setup, name: str, root: Path, variables: dict[str, str], hooks_on: bool) -> None:
    intake = Intake(setup, "claude", root / ".claude-plugin" / "plugin.json", True, variables)
    manifest = intake.read(read_foreign_object)
    name = str(manifest.get("name") or name)

    def paths(key: str, usual: str) -> tuple[Path, ...]:
        named = (path for path in items(manifest.get(key)) if isinstance(path, str) and "\0" not in path)
        return tuple(dict.fromkeys(root / path for path in (usual, *named)))

    def sections(key: str, usual: str) -> Iterator[tuple[Intake, Any]]:
        """Those in files, then those in the manifest. Each may be wrapped in its key."""
        for path in paths(key, usual):
            file = Intake(setup, "claude", path, True, variables)
            data = file.read(read_foreign_object, guards=key == "hooks")
            yield file, data.get(key, data)
            file.close()
        for inline in items(manifest.get(key)):
            if isinstance(inline, dict):
                yield intake, inline.get(key, inline)

    for source, events in sections("hooks", "hooks/hooks.json") if hooks_on else ():
        source.hooks(events)
    for source, entries in sections("mcpServers", ".mcp.json"):
        servers(source, entries, f"plugin_{name}_")
    skills, commands, agents = (paths(key, key) for key in ("skills", "commands", "agents"))
    setup.plugins.append(ClaudePlugin(name, root, variables, skills, commands, agents))
    for key in sorted(manifest.keys() & {"lspServers", "outputStyles", "userConfig", "monitors"}):
        intake.leave(key, "Veil does not inherit this")
    intake.took("plugin")
    intake.close()
