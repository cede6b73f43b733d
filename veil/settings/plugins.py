"""The installed plugins and their manifests, read without importing any of them."""

import sys
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.machinery import PathFinder
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from veil.core.errors import SettingsError
from veil.core.messages import JsonObject
from veil.settings.files import present, read_object
from veil.settings.mistakes import explain, spell

Kind = Literal["engine", "preset"]

MANIFEST = "veil-plugin.json"
GROUPS: dict[Kind, str] = {"engine": "veil.engines", "preset": "veil.presets"}


class _Declared(BaseModel, defer_build=True):
    description: str = ""
    defaults: JsonObject = {}


class _Manifest(BaseModel, defer_build=True):
    """Keys that it does not know are passed over, so that a newer plugin still loads."""

    engines: dict[str, _Declared] = {}
    presets: dict[str, _Declared] = {}


@dataclass(frozen=True, slots=True)
class Plugin:
    """One engine or preset that a package adds."""

    name: str
    kind: Kind
    package: str
    version: str
    entry_point: str
    description: str = ""
    defaults: JsonObject = field(default_factory=dict)
    """A preset's settings."""
    fault: str | None = None
    """Why its manifest cannot be used."""


def installed(kind: Kind) -> dict[str, Plugin]:
    """By name. Of two with one name, the first on the import path counts."""
    return _scan(kind, tuple(sys.path))


@lru_cache(maxsize=4)
def _scan(kind: Kind, import_path: tuple[str, ...]) -> dict[str, Plugin]:
    entries = {entry.name: entry for entry in reversed(tuple(entry_points(group=GROUPS[kind])))}
    return {name: _describe(kind, entries[name]) for name in sorted(entries)}


def _describe(kind: Kind, entry: EntryPoint) -> Plugin:
    package, version = (entry.dist.name, entry.dist.version) if entry.dist else ("", "")
    try:
        manifest = _manifest(entry.module)
    except SettingsError as error:
        return Plugin(entry.name, kind, package, version, entry.value, fault=str(error))
    declared = (manifest.engines if kind == "engine" else manifest.presets).get(entry.name)
    if declared is None:
        # An engine can do without, but a preset is its defaults.
        fault = f"{package} has no {MANIFEST} that declares it." if kind == "preset" else None
        return Plugin(entry.name, kind, package, version, entry.value, fault=fault)
    return Plugin(entry.name, kind, package, version, entry.value, declared.description, declared.defaults)


def _manifest(module: str) -> _Manifest:
    """The first one found in the packages that lead to `module`."""
    top, *inner = module.split(".")
    spec = find_spec(top)  # For a dotted name, this would import the parents.
    while spec is not None and (folders := list(spec.submodule_search_locations or ())):
        for path in (Path(folder, MANIFEST) for folder in folders):
            if present(path):
                return _read(path)
        spec = PathFinder.find_spec(inner.pop(0), folders) if inner else None
    return _Manifest()


def _read(path: Path) -> _Manifest:
    try:
        return _Manifest.model_validate(read_object(path))
    except ValidationError as error:
        location, text = next(explain(error.errors()[0]))
        raise SettingsError(f"{path}: {spell(location)}: {text}") from None
