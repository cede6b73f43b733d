"""How a later source of settings combines with the earlier ones, and which source a mistake came from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from veil.core.errors import SettingsError
from veil.core.messages import JsonObject
from veil.settings.files import read_object
from veil.settings.mistakes import Location, explain, report, spell

M = TypeVar("M", bound=BaseModel)

_ADDITIVE = ("permissions", "hooks", "python_tools")


@dataclass(frozen=True, slots=True)
class Layer:
    source: str
    """A file's path, or a name for what else it came from."""
    data: JsonObject


def read_layer(path: Path) -> Layer:
    data = read_object(path)
    data.pop("$schema", None)  # for editors
    _refuse_nul(path, data, ())
    return Layer(str(path), data)


def _refuse_nul(path: Path, value: Any, location: Location) -> None:
    """No command, path or header can hold one."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _refuse_nul(path, key, (*location, key))
            _refuse_nul(path, item, (*location, key))
    elif isinstance(value, str) and "\0" in value:
        raise SettingsError(f"{path}: {spell(location)}: has a NUL character. Remove it.")


def merge(layers: Iterable[Layer]) -> JsonObject:
    """Objects merge key by key. Rules, hooks and Python tools add up. Any other value is replaced."""
    merged: JsonObject = {}
    for layer in layers:
        merged = _merge(merged, layer.data, ())
    return merged


def _merge(earlier: Any, later: Any, path: tuple[str, ...]) -> Any:
    if isinstance(earlier, dict) and isinstance(later, dict) and not _starts_afresh(earlier, later, path):
        return earlier | {key: _merge(earlier.get(key), value, (*path, key)) for key, value in later.items()}
    if isinstance(earlier, list) and isinstance(later, list) and path[0] in _ADDITIVE:
        known = set(map(repr, earlier))
        return earlier + [item for item in later if repr(item) not in known]
    return later


def _starts_afresh(earlier: JsonObject, later: JsonObject, path: tuple[str, ...]) -> bool:
    """An entry that becomes another thing must not inherit the keys of the old one."""
    match path:
        case ("providers", _):
            return "type" in earlier and later.get("type", earlier["type"]) != earlier["type"]
        case ("mcp_servers", _):
            return "command" in later or "url" in later
    return False


def validate(model: type[M], layers: Sequence[Layer], *, partial: bool = False) -> M:
    """The merged layers as a model. Raises `SettingsError`."""
    try:
        return model.model_validate(merge(layers), context="partial" if partial else None)
    except ValidationError as error:
        found = [problem for details in error.errors() for problem in explain(details)]
        raise report([blame(layers, location, text) for location, text in found]) from None


def check(model: type[BaseModel], layer: Layer) -> JsonObject:
    """One layer's validated values, so that no later layer hides its mistakes. It may be incomplete."""
    return validate(model, [layer], partial=True).model_dump(mode="json", exclude_unset=True)


def blame(layers: Sequence[Layer], location: Location, text: str) -> str:
    """The message for a mistake, naming the last layer that has a say at its location."""
    layer = max(reversed(layers), key=lambda layer: _reach(layer.data, location))
    return f"{layer.source}: {spell(location)}: {text}"


def _reach(data: Any, location: Location) -> int:
    for depth, part in enumerate(location):
        if not isinstance(data, dict) or part not in data:
            return depth
        data = data[part]
    return len(location)
