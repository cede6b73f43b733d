"""The callbacks of the preset `acme-cli`, for what its manifest cannot say. Each is optional."""

import sys
from pathlib import Path

from veil.plugin import EngineError, JsonObject, Launch, Reading


def find_command() -> Path:
    return Path(sys.executable)


def resolve_args(launch: Launch) -> None:
    """The CLI is a script in this package, unless the user has named another command."""
    if launch.program == find_command():
        launch.args[:0] = ["-I", "-S", str(Path(__file__).with_name("acme.py"))]


def parse_event(event: JsonObject) -> Reading | None:
    if "disconnected" in event:
        return Reading(error=EngineError("transient", "Acme's server broke off."))
    return None
