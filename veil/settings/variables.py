"""The environment's part in the settings: `VEIL_*` variables, and `${NAME}` inside values."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from veil.core.errors import SettingsError
from veil.settings.layers import Layer
from veil.settings.mistakes import nearest
from veil.settings.models import Settings

REFERENCE = re.compile(r"\$(?P<escaped>\$)?\{(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^{}]*))?\}")


def expand(value: Any, where: str, environ: Mapping[str, str]) -> Any:
    """A copy with each `${NAME}` and `${NAME:-default}` filled in. `$${NAME}` gives the text `${NAME}`."""
    match value:
        case str():
            return REFERENCE.sub(lambda found: _read(found, where, environ), value)
        case BaseModel():
            given = {key: item for key, item in value if key in value.model_fields_set}
            return value.model_copy(update=expand(given, where, environ))
        case dict():
            return {key: expand(item, f"{where}.{key}", environ) for key, item in value.items()}
        case list() | tuple():
            return type(value)(expand(item, where, environ) for item in value)
    return value


def _read(reference: re.Match[str], where: str, environ: Mapping[str, str]) -> str:
    if reference["escaped"]:
        return reference[0][1:]
    name = reference["name"]
    # A key that came from a file often ends in a line break, which no header may hold.
    value = environ.get(name, "").strip("\r\n") or reference["default"]
    if value is None:
        state = "empty" if name in environ else "not set"
        raise SettingsError(f"{where} needs the environment variable {name}, which is {state}. Export it.")
    return value


def environment_layer(environ: Mapping[str, str]) -> tuple[Layer | None, list[str]]:
    """The settings that `VEIL_*` variables give, and warnings about those that look mistyped."""
    known = [f"VEIL_{name.upper()}" for name in Settings.model_fields]
    used, warnings = [], []
    for name in sorted(name for name, value in environ.items() if value and name.startswith("VEIL_")):
        head = name.partition("__")[0]
        if head in known:
            used.append(name)
        elif nested := next((prefix for prefix in known if name.startswith(f"{prefix}_")), None):
            meant = f"{nested}__{name.removeprefix(f'{nested}_')}"
            warnings.append(f"{name} is no setting. Did you mean {meant}, with two underscores?")
        elif head not in ("VEIL_HOME", "VEIL_TOKEN") and (close := _near(head)):
            warnings.append(f"{name} is no setting. Did you mean {name.replace(head, close, 1)}?")
    return (_read_settings(used) if used else None), warnings


def _near(variable: str) -> str | None:
    close = nearest(variable.removeprefix("VEIL_"), Settings.model_fields)
    return close and f"VEIL_{close.upper()}"


def _read_settings(names: list[str]) -> Layer:
    # Imported only when a variable is set: it costs a tenth of a second.
    import pydantic_settings

    class Variables(Settings, pydantic_settings.BaseSettings):
        model_config = pydantic_settings.SettingsConfigDict(
            env_prefix="VEIL_", env_nested_delimiter="__", env_ignore_empty=True
        )

    source = f"the environment ({', '.join(names)})"
    try:
        return Layer(source, pydantic_settings.EnvSettingsSource(Variables)())
    except RecursionError:
        raise SettingsError(f"{source}: a value is nested too deeply.") from None
    except pydantic_settings.SettingsError:
        raise SettingsError(
            f'{source}: write a list or an object as JSON, such as ["bash"], '
            "or set one key, as in VEIL_ROUTING__DEFAULT=name."
        ) from None
