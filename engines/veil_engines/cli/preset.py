"""What a preset's callbacks get and give. This module is public: plugins import from it."""

import subprocess
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint
from pathlib import Path

from veil.core.engine import Brief, Stop
from veil.core.errors import EngineError
from veil.core.messages import JsonObject
from veil.core.usage import Usage
from veil.process.children import Children
from veil.settings import plugins
from veil.settings.cli_provider import CliProvider

__all__ = ["Launch", "Reading"]


@dataclass(slots=True, kw_only=True)
class Launch:
    """One run, as the settings make it. `resolve_args` may change `args`, `env` and `prompt`."""

    args: list[str]
    """Without the program and the prompt. `{prompt}` is still in place."""
    env: dict[str, str]
    prompt: str
    program: Path
    cwd: Path
    scratch: Path
    """A private folder, removed after the run."""
    settings: CliProvider
    brief: Brief
    session_id: str | None
    resumed: bool
    native_tools: bool
    """False if the CLI must offer the model no tool of its own."""
    children: Children

    def write(self, name: str, content: str | bytes) -> Path:
        """Put a file in `scratch`, for this user alone."""
        path = self.scratch / name
        path.touch(0o600)
        path.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)
        return path

    async def output_of(self, *args: str) -> bytes:
        """Run the program with other arguments, to learn something that the run needs."""
        argv, path = [str(self.program), *args], self.write("output", b"")
        with path.open("wb") as file:
            async with self.children.spawn(
                argv, cwd=self.scratch, env=self.env, stdin=subprocess.DEVNULL, stdout=file, stderr=file
            ) as process:
                await process.wait()
        return path.read_bytes()


@dataclass(frozen=True, slots=True, kw_only=True)
class Reading:
    """What one event of the CLI's output says."""

    text: str | None = None
    reasoning: str | None = None
    session_id: str | None = None
    usage: Usage | None = None
    error: EngineError | None = None
    """The run fails with it, unless text or a `stop` follows."""
    stop: Stop | None = None
    """The model has stopped for this reason, whatever the exit status will be."""


@dataclass(frozen=True, slots=True)
class Callbacks:
    """The attributes of what a preset's entry point names. Each may be missing."""

    find_command: Callable[[], Path] | None = None
    """Where the preset's own `command` is, if it may be elsewhere than on PATH."""
    resolve_args: Callable[[Launch], Awaitable[None] | None] | None = None
    parse_event: Callable[[JsonObject], Reading | None] | None = None
    """None leaves the event to the declared fields."""


@cache
def callbacks(preset: str | None) -> Callbacks:
    """Imports the plugin. Raises `EngineError` if that fails."""
    if preset is None:
        return Callbacks()
    plugin = plugins.installed("preset")[preset]
    try:
        target = EntryPoint(preset, plugin.entry_point, plugins.GROUPS["preset"]).load()
    except Exception as error:
        raise blame(preset, "cannot be loaded", error) from error
    return Callbacks(*(getattr(target, name, None) for name in Callbacks.__slots__))


def blame(preset: str | None, what: str, error: Exception) -> EngineError:
    """A plugin's bug fails its provider, so that the chain can go on."""
    if isinstance(error, EngineError):
        return error
    return EngineError("unsupported", f"The preset {preset} {what}: {type(error).__name__}: {error}")
