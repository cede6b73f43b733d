"""Finding agents' folders, and making an `Agent` of their files and the settings."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from veil.core.errors import NotFound, SettingsError
from veil.core.messages import JsonObject
from veil.core.tasks import AgentMode
from veil.settings.agent import Agent
from veil.settings.definitions import Daemon, Definition, Options
from veil.settings.files import front_matter, misnamed, present, read_text, subfolders
from veil.settings.layers import Layer, check, merge, read_layer, validate
from veil.settings.mistakes import Location, explain, nearest, spell, suggest
from veil.settings.models import Settings
from veil.settings.places import Places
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


def names(places: Places) -> list[str]:
    """The default agent, then the others in alphabetical order."""
    return [DEFAULT, *sorted({folder.name for folder, _ in _folders(places)} - {DEFAULT})]


def resolve(places: Places, settings: Settings, name: str, mode: AgentMode, warn: Warn) -> Agent:
    """Later wins: the settings, the user's definition, its mode, the project's definition, its mode."""
    if name not in (known := names(places)):
        hint = " ".join(_unread(places, name)) or suggest(name, known)
        raise NotFound(f"There is no agent {name!r}. {hint}")
    for hint in _unread(places, name):
        warn(hint)
    description, prompt = (_DEFAULT_DESCRIPTION, _DEFAULT_PROMPT) if name == DEFAULT else ("", "")
    layers = [_inherited(settings)]
    additions = []
    for folder, trusted in _folders(places):
        if folder.name != name:
            continue
        if present(folder / "AGENT.md"):
            summary, prompt = _read_prompt(places, folder / "AGENT.md", warn)
            description = summary or description
        if present(folder / "agent.json"):
            definition = _read_definition(folder / "agent.json", warn)
            description = definition.data.get("description", description)
            for part in _parts(definition.data, mode):
                kept = part if trusted else restrict(part, merge(layers))[0]
                layers.append(Layer(definition.source, kept))
                additions.append(kept.get("prompt", ""))
    options = dict(validate(Daemon, layers))
    for provider in sorted(options["models"].keys() - settings.providers.keys()):
        if close := nearest(provider, settings.providers):
            warn(f"Agent {name!r}: models: there is no provider {provider!r}. Did you mean {close!r}?")
    options["prompt"] = "\n\n".join(filter(None, [prompt, *additions]))
    return Agent(name=name, mode=mode, description=description, **options)


def withheld(places: Places, settings: Settings) -> Iterator[tuple[Path, list[str]]]:
    """Each untrusted agent.json, with the keys in it that need trust."""
    for folder, trusted in _folders(places):
        if trusted or not present(path := folder / "agent.json"):
            continue
        # A mistake is reported when that agent is used. It must not stop the others.
        with suppress(SettingsError):
            layers = [_inherited(settings)]
            if present(users := places.home / "agents" / folder.name / "agent.json"):
                layers.append(Layer("", _parts(_read_definition(users, lambda _: None).data, "task")[0]))
            current = merge(layers)
            definition = _read_definition(path, lambda _: None).data
            keys = restrict(_parts(definition, "task")[0], current)[1]
            for mode in _MODES:
                keys += [f"{mode}.{key}" for key in restrict(_parts(definition, mode)[1], current)[1]]
            yield path, keys


def _folders(places: Places) -> Iterator[tuple[Path, bool]]:
    """The user's agents and then the project's, each with whether it is trusted."""
    for parent, trusted in ((places.home, True), (places.project_folder, places.trusted)):
        for folder in subfolders(parent / "agents") if parent else ():
            if present(folder / "AGENT.md") or present(folder / "agent.json"):
                yield folder, trusted


def _unread(places: Places, name: str) -> Iterator[str]:
    """What to do about files that look meant for this agent, but have the wrong name or place."""
    for parent in filter(None, (places.home, places.project_folder)):
        folder = parent / "agents" / name
        for path in (folder / "AGENT.md", folder / "agent.json"):
            if hint := misnamed(path):
                yield hint
            elif os.path.lexists(loose := f"{folder}{path.suffix}") and not os.path.lexists(path):
                yield f"{loose} is not read. Move it to {path}."


def _inherited(settings: Settings) -> Layer:
    return Layer("the settings", settings.model_dump(mode="json", include=set(Options.model_fields)))


def _parts(definition: JsonObject, mode: AgentMode) -> list[JsonObject]:
    """The options for all modes and those for this one, with `permissions.mode` as `permission_mode`."""
    common = {key: value for key, value in definition.items() if key in Options.model_fields}
    parts = [common, dict(definition.get(mode, {}))]
    for part in parts:
        if "mode" in part.get("permissions", {}):
            part["permissions"] = dict(part["permissions"])
            part.setdefault("permission_mode", part["permissions"].pop("mode"))
    return parts


def _read_prompt(places: Places, path: Path, warn: Warn) -> tuple[str, str]:
    fields, prompt = front_matter(read_text(places.for_model(path)))
    for key in sorted(fields.keys() - {"name", "description"}):
        warn(f"{path}: {key!r} in the front matter is ignored. Put options in agent.json.")
    return fields.get("description", ""), prompt


def _read_definition(path: Path, warn: Warn) -> Layer:
    """The checked file, less its unknown keys."""
    layer = read_layer(path)
    while unknown := _unknown_keys(layer.data):
        for location, text in unknown:
            misplaced = location[-1] in Daemon.model_fields.keys() - Options.model_fields.keys()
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
