"""The CLIs that Veil can run as themselves. The code for each is imported when it is first needed."""

import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import anyio

from veil.core.engine import Site
from veil.core.errors import EngineError
from veil.core.native import CommandLine, SessionLogs, TerminalUi, Unguarded
from veil.process.hooks import HookSocket
from veil.settings.places import Cli, expand_user
from veil.settings.providers import ClaudeProvider, CodexProvider, Provider, VendorCliProvider


@dataclass(frozen=True, slots=True)
class NativeCli:
    name: Cli
    title: str
    default: VendorCliProvider
    """The entry that stands in where the settings have none of its type."""
    window: int
    """In tokens: what every model of it takes."""

    def command_line(self, arguments: Sequence[str]) -> CommandLine:
        """Raises `UsageError`."""
        parse: Callable[..., CommandLine] = self._load("ui_arguments", "parse")
        return parse(arguments)

    def logs(self, provider: str, settings: Provider) -> SessionLogs:
        make: Callable[..., SessionLogs] = self._load("ui_logs", f"{self.name.title()}Logs")
        return make(provider, settings)

    def ui(self, settings: Provider, site: Site) -> TerminalUi:
        make: Callable[..., TerminalUi] = self._load("ui", f"{self.name.title()}Ui")
        return make(settings, site)

    def _load(self, module: str, name: str) -> Any:
        return getattr(import_module(f"veil_engines.{self.name}.{module}"), name)


CLIS = {
    "claude-cli": NativeCli("claude", "Claude Code", ClaudeProvider(), 200_000),
    "codex-cli": NativeCli("codex", "Codex", CodexProvider(), 258_000),
}
"""By provider type."""


def environment(settings: VendorCliProvider) -> dict[str, str]:
    """All of the user's, as the CLI would have it without Veil, and the provider's `env` on top."""
    return dict(os.environ) | {name: expand_user(value) for name, value in settings.env.items()}


def home(settings: VendorCliProvider, variable: str, usual: str) -> Path:
    return Path(environment(settings).get(variable) or expand_user(usual)).absolute()


def modified(log: Path) -> float:
    try:
        return log.stat().st_mtime
    except OSError:
        return 0


@asynccontextmanager
async def unless_lost(hooks: HookSocket) -> AsyncIterator[None]:
    """End the block with `Unguarded` if a hook is killed before it has stopped a call."""

    async def watch() -> None:
        await hooks.lost.wait()
        raise Unguarded("Veil's hook was killed while it held a call back.")

    async with anyio.create_task_group() as group:
        group.start_soon(watch)
        yield
        group.cancel_scope.cancel()


async def show(
    site: Site, argv: Sequence[str], env: Mapping[str, str], on_killed: Callable[[], None] = lambda: None
) -> int:
    """Run a UI on the user's terminal. Raises `EngineError` if it cannot start."""
    try:
        return await site.children.in_foreground(argv, cwd=site.cwd, env=env, on_killed=on_killed)
    except OSError as error:
        raise EngineError("unavailable", f"Cannot start {argv[0]}: {error.strerror}.") from None
