"""Finding agents, and making an `Agent` of their files and the settings."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from veil.core.errors import NotFound, SettingsError
from veil.core.messages import JsonObject
from veil.core.tasks import AgentMode
from veil.settings.agent import Agent
from veil.settings.definitions import AgentOptions, Daemon, Definition
from veil.settings.files import misnamed, one_text, present, read_object, subfolders, words_of
from veil.settings.inherited import agents as single
from veil.settings.inherited import claude
from veil.settings.inherited.agents import AgentFile
from veil.settings.inherited.intake import Intake
from veil.settings.inherited.setup import Action, InheritedHook, Setup, Sources
from veil.settings.layers import Layer, check, merge, read_layer, validate
from veil.settings.mistakes import Location, explain, nearest, spell, suggest
from veil.settings.models import Settings
from veil.settings.places import Places
from veil.settings.sections import Hook, HookEvent, HookGroup
from veil.settings.skills import Skill
from veil.settings.trust import restrict

DEFAULT = "default"
_DEFAULT_DESCRIPTION = "A general agent that reads, changes and runs code, and researches questions."
_DEFAULT_PROMPT = """\
You are a careful, capable software engineer, and you also take on research and writing.

- Understand before you change: read the code concerned, its callers and its tests.
- Follow the project's conventions, and use the libraries that it already has.
- Fix the cause of a fault, with the smallest change that does the whole job. Leave unrelated code alone.
- Check your work by running the project's tests, or the program itself. Never weaken a test to pass it.
- Commit, push or publish only when you are asked to.
- Lead with the result, and keep it short. Point to code as path:line."""

_MODES: tuple[AgentMode, ...] = get_args(AgentMode)

Warn = Callable[[str], None]


def names(sources: Sources) -> list[str]:
    """The default agent, then the others in alphabetical order."""
    return [DEFAULT, *sorted((own_names(sources) | single.discover(sources).keys()) - {DEFAULT})]


def own_names(places: Places) -> set[str]:
    """Those in Veil's folders."""
    return {folder.name for folder, _ in _folders(places)}


def descriptions(sources: Sources) -> dict[str, tuple[str, Path]]:
    """What each agent but the default is for, and the file that says so. It checks no options."""
    found = {name: (file.description, file.path) for name, file in single.discover(sources).items()}
    own: dict[str, tuple[str, Path]] = {}
    for folder, _ in _folders(sources):
        own.setdefault(folder.name, ("", folder))
        with suppress(SettingsError):  # reported when that agent is used
            if (file := _prompt_file(sources, folder)) and file.description:
                own[folder.name] = file.description, file.path
            if present(path := folder / "agent.json") and (text := read_object(path).get("description")):
                own[folder.name] = one_text(text), path
    return {name: entry for name, entry in sorted((found | own).items()) if name != DEFAULT}


def resolve(
    sources: Sources, settings: Settings, name: str, mode: AgentMode, warn: Warn, *, grants: bool
) -> Agent:
    """Later wins: the settings, the user's definition, its mode, the project's definition, its mode.

    A CLI's agent counts only where Veil has none of its name. `grants` is whether what the CLIs' files
    allow applies.
    """
    folders = [(folder, trusted) for folder, trusted in _folders(sources) if folder.name == name]
    foreign = None if folders or name == DEFAULT else single.discover(sources).get(name)
    if not (folders or foreign or name == DEFAULT):
        hint = " ".join(_unread(sources, name)) or suggest(name, names(sources))
        raise NotFound(f"There is no agent {name!r}. {hint}")
    for hint in _unread(sources, name):
        warn(hint)
    draft = _Draft(settings, mode, warn)
    if name == DEFAULT:
        draft.description, draft.prompt = _DEFAULT_DESCRIPTION, _DEFAULT_PROMPT
    if foreign:
        draft.add_file(foreign, foreign.trusted)
    for folder, trusted in folders:
        if file := _prompt_file(sources, folder):
            draft.add_file(file, trusted)
        if present(folder / "agent.json"):
            draft.add_definition(_read_definition(folder / "agent.json", warn), trusted)
    options = dict(validate(Daemon, draft.layers))
    for provider in sorted(options["models"].keys() - settings.providers.keys()):
        if close := nearest(provider, settings.providers):
            warn(f"Agent {name!r}: models: there is no provider {provider!r}. Did you mean {close!r}?")
    options["prompt"] = "\n\n".join(filter(None, [draft.prompt, *draft.additions]))
    notes = (note for setup in draft.setups for note in setup.notes)
    options["unenforced"] = tuple(str(note) for note in notes if note.fate == "unenforced")
    agent = Agent(name=name, mode=mode, description=draft.description, file=draft.file, **options)
    return _with_inherited(agent, sources.setup, draft.setups, grants)


class _Draft:
    """An agent while its files are laid over each other."""

    def __init__(self, settings: Settings, mode: AgentMode, warn: Warn) -> None:
        self._settings, self._mode, self._warn = settings, mode, warn
        self.description = self.prompt = ""
        self.file: Path | None = None
        self.layers = [_shared(settings)]
        self.additions: list[str] = []
        self.setups: list[Setup] = []

    def add_file(self, file: AgentFile, trusted: bool) -> None:
        self.description = file.description or self.description
        self.prompt, self.file = claude.fill(file.prompt, file.variables), file.path
        options, setup = single.options(file, self._settings)
        for note in setup.notes:
            if note.fate == "unenforced" or (file.own and note.fate == "left out"):
                self._warn(str(note))
        self.setups.append(setup)
        self._add(str(file.path), options, trusted)
        self.layers.append(Layer(str(file.path), {"mcp_servers": setup.servers}))

    def add_definition(self, definition: Layer, trusted: bool) -> None:
        self.description = definition.data.get("description", self.description)
        for part in _parts(definition.data, self._mode):
            self._add(definition.source, part, trusted)

    def _add(self, source: str, options: JsonObject, trusted: bool) -> None:
        kept = options if trusted else restrict(options, merge(self.layers))[0]
        self.layers.append(Layer(source, kept))
        self.additions.append(kept.get("prompt", ""))


def with_command(agent: Agent, command: Skill, warn: Warn, *, grants: bool) -> Agent:
    """The agent for a turn that begins with `/name`, with the rules and hooks of that file."""
    intake = Intake(Setup(), "claude", command.path, command.trusted, command.variables)
    keys: dict[Action, str] = {"allow": "allowed-tools", "deny": "disallowed-tools"}
    for action, key in keys.items():
        claude.rules(intake, action, words_of(claude.fill(command.fields.get(key), command.places)), Path())
    intake.hooks(command.fields.get("hooks"))
    for note in intake.setup.notes:
        if note.fate == "withheld":
            warn(f"{note} applies only after `veil trust`.")
        elif note.fate == "unenforced":
            warn(str(note))
    return _with_inherited(agent, intake.setup, [], grants)


def _with_inherited(agent: Agent, shared: Setup, own: list[Setup], grants: bool) -> Agent:
    """Rules and hooks add up. A mode counts only where Veil's files set none, but for an agent's `plan`."""
    setups = [shared, *own]
    rules = [rule for setup in setups for rule in setup.rules if grants or rule.action != "allow"]
    modes = [setup.mode for setup in setups if setup.mode]
    read_only = any(setup.mode == "plan" for setup in own)
    permissions = agent.permissions
    if grants and modes and permissions.mode is None:
        permissions = permissions.model_copy(update={"mode": modes[-1]})
    hooks = dict(agent.hooks)
    seen = {_identity(at, group, hook) for at in hooks for group in hooks[at] for hook in group.hooks}
    for event, group in (entry for setup in setups for entry in setup.hooks):
        (hook,) = group.hooks
        if (identity := _identity(event, group, hook)) not in seen:
            seen.add(identity)
            hook = hook.model_copy(update={"may_allow": grants})
            hooks[event] = (*hooks.get(event, ()), group.model_copy(update={"hooks": (hook,)}))
    return replace(
        agent,
        inherited_rules=(*agent.inherited_rules, *rules),
        permissions=permissions,
        permission_mode=agent.permission_mode or ("plan" if read_only else None),
        hooks=hooks,
    )


def _identity(event: HookEvent, group: HookGroup, hook: Hook) -> tuple[object, ...]:
    """A hook that stands in several files runs once, unless it is told something else in each."""
    if not isinstance(hook, InheritedHook):
        return event, group.matcher, hook.command, None, None, None
    told_alike = "Tool" not in event or group.matcher == "Bash"
    plugin = hook.env.get("CLAUDE_PLUGIN_ROOT")
    return event, group.matcher, hook.command, plugin, hook.only_if, None if told_alike else hook.cli


def withheld(sources: Sources, settings: Settings) -> Iterator[tuple[Path, list[str]]]:
    """Each untrusted file of an agent, with the keys in it that need trust."""
    files = [] if sources.setup.trusted else list(single.discover(sources).values())
    for folder, trusted in _folders(sources):
        # A mistake is reported when that agent is used. It must not stop the others.
        with suppress(SettingsError):
            files += filter(None, [_prompt_file(sources, folder)])
        with suppress(SettingsError):
            if not trusted and present(path := folder / "agent.json"):
                yield path, _wanted(path, sources.home / "agents" / folder.name / "agent.json", settings)
    for file in files:
        if not file.trusted and not file.fields.keys().isdisjoint(single.GRANTING):
            notes = single.options(file, settings)[1].notes
            yield file.path, [note.text for note in notes if note.fate == "withheld"]


def _wanted(path: Path, users: Path, settings: Settings) -> list[str]:
    layers = [_shared(settings)]
    if present(users):
        layers.append(Layer("", _parts(_read_definition(users, lambda _: None).data, "task")[0]))
    current = merge(layers)
    definition = _read_definition(path, lambda _: None).data
    keys = restrict(_parts(definition, "task")[0], current)[1]
    for mode in _MODES:
        keys += [f"{mode}.{key}" for key in restrict(_parts(definition, mode)[1], current)[1]]
    return keys


def _folders(places: Places) -> Iterator[tuple[Path, bool]]:
    """The user's agents and then the project's, each with whether it is trusted.

    An agent that is only NAME.md is given as the folder NAME, which need not exist.
    """
    for parent, trusted in ((places.home, True), (places.project_folder, places.trusted)):
        if parent is None:
            continue
        inner = subfolders(parent / "agents")
        found = {at for at in inner if present(at / "AGENT.md") or present(at / "agent.json")}
        loose = (path for path in (parent / "agents").glob("[!.]*.md") if path.name.lower() != "readme.md")
        yield from ((folder, trusted) for folder in sorted(found | {path.with_suffix("") for path in loose}))


def _prompt_file(sources: Sources, folder: Path) -> AgentFile | None:
    """Raises `SettingsError`."""
    path = next(filter(present, (folder / "AGENT.md", Path(f"{folder}.md"))), None)
    trusted = sources.setup.trusted or folder.parent == sources.home / "agents"
    return single.read(sources, path, trusted, own=True) if path else None


def _unread(places: Places, name: str) -> Iterator[str]:
    """What to do about files that look meant for this agent, but have the wrong name or place."""
    for parent in filter(None, (places.home, places.project_folder)):
        folder = parent / "agents" / name
        yield from filter(None, map(misnamed, (folder / "AGENT.md", folder / "agent.json")))
        if os.path.lexists(loose := f"{folder}.json") and not os.path.lexists(folder / "agent.json"):
            yield f"{loose} is not read. Move it to {folder / 'agent.json'}."


def _shared(settings: Settings) -> Layer:
    return Layer("the settings", settings.model_dump(mode="json", include=set(AgentOptions.model_fields)))


def _parts(definition: JsonObject, mode: AgentMode) -> list[JsonObject]:
    """The options for all modes and those for this one, with `permissions.mode` as `permission_mode`."""
    common = {key: value for key, value in definition.items() if key in AgentOptions.model_fields}
    parts = [common, dict(definition.get(mode, {}))]
    for part in parts:
        if "mode" in part.get("permissions", {}):
            part["permissions"] = dict(part["permissions"])
            part.setdefault("permission_mode", part["permissions"].pop("mode"))
    return parts


def _read_definition(path: Path, warn: Warn) -> Layer:
    """The checked file, less its unknown keys."""
    layer = read_layer(path)
    while unknown := _unknown_keys(layer.data):
        for location, text in unknown:
            misplaced = location[-1] in Daemon.model_fields.keys() - AgentOptions.model_fields.keys()
            problem = 'belongs under "daemon".' if misplaced else text
            warn(f"{path}: {spell(location)}: {problem} It is ignored.")
            parent: Any = layer.data
            for part in location[:-1]:
                parent = parent[part]
            del parent[location[-1]]
    return Layer(layer.source, check(Definition, layer))


def _unknown_keys(data: JsonObject) -> list[tuple[Location, str]]:
    try:
        Definition.model_validate(data, context="partial")
    except ValidationError as error:
        errors = (details for details in error.errors() if details["type"] == "unknown_keys")
        return [problem for details in errors for problem in explain(details)]
    return []
