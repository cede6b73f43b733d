"""Which model an entry of `providers` gets: a built-in type's, a preset's or a plugin's."""

from typing import Any

from pydantic_core import PydanticCustomError

from veil.settings.cli_provider import CliProvider
from veil.settings.providers import ClaudeProvider, CodexProvider, OpenAIProvider, PluginProvider, Provider

PROVIDER_MODELS: dict[str, type[Provider]] = {
    "openai": OpenAIProvider,
    "claude-cli": ClaudeProvider,
    "codex-cli": CodexProvider,
    "cli": CliProvider,
}
"""By type. An entry here is all that validation and the generated schema need."""


def typed_provider(entry: Any) -> Any:
    """An entry as the model of its type. A preset's name as the type is short for `cli` with that preset."""
    if not isinstance(entry, dict):
        return entry
    name = entry.get("type")
    if not isinstance(name, str):
        raise ValueError(f'needs a "type", such as {", ".join(PROVIDER_MODELS)}.')
    if name in PROVIDER_MODELS:
        return PROVIDER_MODELS[name].model_validate(entry)
    from veil.settings.plugins import installed

    if name in installed("engine"):
        return PluginProvider.model_validate(entry)
    if name in installed("preset"):
        return CliProvider.model_validate(entry | {"type": "cli", "preset": name})
    known = sorted({*PROVIDER_MODELS, *installed("engine"), *installed("preset")})
    raise PydanticCustomError("unknown_type", "Unknown type {name}", {"name": name, "known": known})
