"""Loading the layers of settings into the one `Configuration` that the rest of Veil reads."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar, get_args

from pydantic import BaseModel

from veil.core.errors import NotFound
from veil.core.messages import JsonObject
from veil.core.redaction import Redactor
from veil.core.tasks import AgentMode
from veil.settings import agents, editables, keys, skills, variables
from veil.settings.agent import Agent
from veil.settings.files import misnamed, present
from veil.settings.inherited import claude, codex
from veil.settings.inherited.setup import Setup, Sources
from veil.settings.layers import Layer, blame, check, merge, read_layer, validate
from veil.settings.logins import TokenWatch
from veil.settings.mistakes import Location, report, suggest
from veil.settings.models import Settings
from veil.settings.places import Cli, Places, absolute, find_home, find_root, project_of
from veil.settings.providers import Provider
from veil.settings.trust import approved, covers_inherited, is_trusted, restrict

M = TypeVar("M", bound=BaseModel)

DETECTED = ("claude", "codex", "openai", "openrouter", "anthropic", "ollama", "llama-cpp", "lm-studio")
"""The names of the providers that detection can add. With no providers, routes may use them."""


@dataclass(frozen=True, kw_only=True)
class Configuration(Sources):
    settings: Settings
    """With each `${NAME}` still as it was written."""
    withheld: tuple[str, ...] = ()
    """What an untrusted project wanted, each as `FILE: KEY`."""
    warnings: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()
    """The settings files that were read, in order."""
    attended: bool = False
    """Whether a person watches the session that has this configuration."""

    def inherits_grants(self, mode: AgentMode) -> bool:
        """Whether the CLIs' allow rules and modes apply. They were written for a person who watches."""
        return self.settings.inherit is not None or (self.attended and mode in ("chat", "subagent"))

    @property
    def unenforced(self) -> list[str]:
        """The guards in the CLIs' settings that Veil cannot enforce. Every run warns of them."""
        return [str(note) for note in self.setup.notes if note.fate == "unenforced"]

    @property
    def withholds_providers(self) -> bool:
        return any(item.endswith(": providers") for item in self.withheld)

    def provider(self, name: str) -> Provider:
        """An entry as its type's model, expanded. Raises `NotFound`, or `SettingsError` as `expand` does."""
        if name not in self.settings.providers:
            raise NotFound(_no_provider(name, self))
        expanded = self.expand(self.settings.providers[name], f"providers.{name}")
        entry = expanded.model_dump(by_alias=True, exclude_unset=True) | {"type": expanded.type}
        layer = Layer("With its variables filled in", {"providers": {name: entry}})
        return validate(Settings, [layer]).providers[name]

    def expand(self, section: M, where: str) -> M:
        """A copy with each `${NAME}` read now. An unset one raises `SettingsError`, citing `where`."""
        expanded: M = variables.expand(section, where, self.environ)
        return expanded

    def database_url(self) -> str | None:
        url: str | None = variables.expand(self.settings.database_url, "database_url", self.environ)
        return url

    def secrets(self) -> frozenset[str]:
        """The values to blank out wherever they appear."""
        return self._secrets

    def redactor(self) -> Redactor:
        return Redactor(self.secrets(), TokenWatch(self.home))

    def tool_environment(self) -> dict[str, str]:
        """The environment for the programs that tools and hooks start."""
        return dict(self._tool_environment)

    @cached_property
    def _secrets(self) -> frozenset[str]:
        return keys.secrets(self.settings, self.environ)

    @cached_property
    def _tool_environment(self) -> dict[str, str]:
        return keys.tool_environment(self.settings, self.environ) | editables.python_path(
            self.cwd, self.environ
        )

    def agent_names(self) -> list[str]:
        return agents.names(self)

    def agent(
        self, name: str | None = None, mode: AgentMode = "task", warn: Callable[[str], None] = lambda _: None
    ) -> Agent:
        """Read an agent's files afresh. None is the default agent. Raises `NotFound` or `SettingsError`."""
        name = name or agents.DEFAULT
        return agents.resolve(self, self.settings, name, mode, warn, grants=self.inherits_grants(mode))


def load(cwd: Path, *, settings_file: Path | None = None, trust: bool = False) -> Configuration:
    """Later wins: the CLIs' files, the user's, the project's, its local one, `settings_file`, `VEIL_*`.

    `trust` trusts the project for this configuration alone. Writes nothing. Raises `SettingsError`.
    """
    environ = dict(os.environ)
    cwd, home = cwd.resolve(), find_home(environ)
    root = find_root(cwd, home)
    project = project_of(root)
    places = Places(
        home=home, root=root, cwd=cwd, trusted=trust or is_trusted(home, project), environ=environ
    )
    files = _files(places, settings_file)
    layers: list[Layer] = []
    withheld: list[str] = []
    for path, trusted in files.items():
        layer = _checked(read_layer(path))
        if not trusted:
            current = merge([Layer("", Settings().model_dump(mode="json")), *layers])
            kept, wanted = restrict(layer.data, current, approved(home, project))
            layer = Layer(layer.source, kept)
            withheld += [f"{path.relative_to(project)}: {key}" for key in wanted]
        layers.append(layer)
    environment, warnings = variables.environment_layer(environ)
    if environment:
        layers.append(_checked(environment))
    setup = _inherit(places, merge(layers), trusted=trust or covers_inherited(home, project))
    if setup.servers:
        layers.insert(0, Layer("the CLIs' files", {"mcp_servers": setup.servers}))
    settings = validate(Settings, layers)
    sources = Sources(**asdict(places), setup=setup)
    waiting = [(note.path, [note.text]) for note in setup.notes if note.fate == "withheld"]
    for path, wanted in (*agents.withheld(sources, settings), *waiting):
        withheld += [f"{os.path.relpath(path, project)}: {key}" for key in wanted]
    warnings += [str(note) for note in setup.notes if note.fate == "unenforced"]
    warnings.extend(filter(None, map(misnamed, _candidates(places))))
    warnings += _skill_warnings(sources)
    config = Configuration(
        **asdict(places),
        setup=setup,
        settings=settings,
        withheld=tuple(dict.fromkeys(withheld)),
        warnings=tuple(warnings),
        files=tuple(files),
    )
    _check_routes(config, layers)
    return config


def _inherit(places: Places, own: JsonObject, *, trusted: bool) -> Setup:
    """`own` is Veil's settings, merged. Where both CLIs set one thing, Claude Code's value counts."""
    named = own.get("inherit")
    setup = Setup(clis=get_args(Cli) if named is None else tuple(named), trusted=trusted)
    if "codex" in setup.clis:
        codex.read(places, setup)
    if "claude" in setup.clis:
        claude.read(places, setup, sandboxed=own.get("sandbox", {}).get("mode", "off") != "off")
    return setup


def _skill_warnings(sources: Sources) -> list[str]:
    """A skill among the user's files for another program is only for `veil doctor` to mention."""
    notes = skills.left_out(sources, within=(sources.project, sources.home))
    return [note.text if note.text.startswith(str(note.path)) else str(note) for note in notes]


def _candidates(places: Places) -> dict[Path, bool]:
    candidates = {places.home / "settings.json": True}
    if folder := places.project_folder:
        candidates |= {folder / name: places.trusted for name in ("settings.json", "settings.local.json")}
    return candidates


def _files(places: Places, settings_file: Path | None) -> dict[Path, bool]:
    """The files to read, each with whether it is trusted."""
    files = {path: trusted for path, trusted in _candidates(places).items() if present(path)}
    if settings_file is not None:
        named = absolute(settings_file)
        files = {path: trusted for path, trusted in files.items() if absolute(path) != named} | {named: True}
    return files


def _checked(layer: Layer) -> Layer:
    """Providers are checked once they are merged, since only then is each one's type known."""
    providers = layer.data.get("providers")
    if not isinstance(providers, dict):
        return Layer(layer.source, check(Settings, layer))
    rest = check(Settings, Layer(layer.source, layer.data | {"providers": {}}))
    return Layer(layer.source, rest | {"providers": providers})


def routes(settings: Settings) -> Iterator[tuple[Location, str]]:
    """Every route in the settings, with its place."""
    chains = {("routing", "per_agent", name): chain for name, chain in settings.routing.per_agent.items()}
    for location, chain in [(("routing",), settings.routing), *chains.items()]:
        if chain.default is not None:
            yield (*location, "default"), chain.default
        for index, route in enumerate(chain.fallback or ()):
            yield (*location, "fallback", index), route
    if settings.compaction.model is not None:
        yield ("compaction", "model"), settings.compaction.model


def _check_routes(config: Configuration, layers: Sequence[Layer]) -> None:
    problems = [
        blame(layers, location, _no_provider(name, config))
        for location, route in routes(config.settings)
        if (name := route.partition("/")[0]) not in (config.settings.providers or DETECTED)
    ]
    if problems:
        raise report(problems)


def _no_provider(name: str, config: Configuration) -> str:
    providers = config.settings.providers
    hint = suggest(name, providers) if providers else "Add it under `providers`."
    if config.withholds_providers:
        hint += " The project's own providers apply only after `veil trust`, or with --trust."
    return f"There is no provider {name!r}. {hint}"
