"""`veil providers inspect`: a provider's settings as they apply, with no secret among them."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from veil.cli.output import out, out_json
from veil.core.engine import Capabilities
from veil.core.errors import EngineError
from veil.core.messages import JsonObject
from veil.core.redaction import Redactor
from veil.runtime import routing
from veil.runtime.runtime import Runtime
from veil.settings.cli_provider import CliProvider, preset_defaults
from veil.settings.variables import REFERENCE

_PRIVATE = ("api_key", "env", "headers")
"""Any value here may be a secret, whatever its name or length."""


@dataclass(frozen=True)
class Inspection:
    name: str
    settings: JsonObject
    """Each `${NAME}` is as it was written."""
    sources: dict[str, str]
    """Of each setting: `settings`, `preset` or `default`."""
    capabilities: Capabilities | None
    error: str | None


async def inspect(runtime: Runtime, name: str) -> Inspection:
    config = await runtime.configuration()
    route = routing.resolve(config, name)
    entry, redact = config.settings.providers[name], config.redactor()
    values, preset = entry.model_dump(mode="json"), {}
    if isinstance(entry, CliProvider):
        values["session_mode"] = entry.sessions
        if entry.preset:
            plain = CliProvider.model_validate({"preset": entry.preset, "command": entry.command})
            declared = preset_defaults(entry.preset)
            preset = {key: value for key, value in plain.model_dump(mode="json").items() if key in declared}
            preset["command"] = declared.get("command")
    given = entry.model_fields_set | set(entry.model_extra or ())
    sources = {
        key: "default" if key not in given else "preset" if preset.get(key, ...) == value else "settings"
        for key, value in values.items()
    }
    shown = {key: _masked(value, redact, key in _PRIVATE) for key, value in values.items()}
    try:
        return Inspection(
            name, shown, sources, (await runtime.host.engine(route, config.cwd)).capabilities, None
        )
    except EngineError as error:
        return Inspection(name, shown, sources, None, redact(str(error)))


def _masked(value: Any, redact: Redactor, private: bool) -> Any:
    match value:
        case dict():
            return {key: _masked(item, redact, private) for key, item in value.items()}
        case list():
            return [_masked(item, redact, private) for item in value]
        case str() if private:
            reference = REFERENCE.fullmatch(value)
            return value if reference and not reference["default"] else "(hidden)"
        case str():
            return redact(value)
    return value


def show(inspection: Inspection, as_json: bool) -> None:
    if as_json:
        out_json(inspection)
        return
    width = max(map(len, inspection.settings))
    for source in "settings", "preset", "default":
        if keys := [key for key, found in inspection.sources.items() if found == source]:
            out("Defaults" if source == "default" else f"From the {source}", "bold")
        for key in keys:
            out(f"  {key:<{width}}  {json.dumps(inspection.settings[key], ensure_ascii=False)}")
    if inspection.capabilities is None:
        out(f"It cannot be used: {inspection.error}", "red")
        return
    out("Capabilities", "bold")
    for key, value in asdict(inspection.capabilities).items():
        out(f"  {key:<{width}}  {json.dumps(value)}")
