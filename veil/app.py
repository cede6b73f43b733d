"""The only wiring: settings, the database, child processes and engines become a `Runtime`."""

import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

import anyio

from veil.core.engine import EngineFactory
from veil.core.errors import EngineError, StoreError, ungrouped
from veil.core.tasks import Place
from veil.core.tools import Tool
from veil.process.children import Children
from veil.process.presence import present
from veil.runtime.configurations import Configurations
from veil.runtime.host import Host
from veil.runtime.runtime import Runtime
from veil.settings.loading import load
from veil.store.database import locate, open_database
from veil.store.leases import Holder

_log = logging.getLogger("veil")


@cache
def _engine_for(provider_type: str) -> EngineFactory:
    """Built-in engines come the same way as a plugin's, and none is imported before it is used."""
    for entry in entry_points(group="veil.engines", name=provider_type):
        try:
            factory: EngineFactory = entry.load()
        except ImportError as error:
            raise EngineError(
                "unsupported", f"The engine {provider_type} cannot be loaded: {error}."
            ) from error
        return factory
    raise EngineError("unsupported", f"No installed package provides the engine {provider_type}.")


@asynccontextmanager
async def open_runtime(
    cwd: str | Path | None = None,
    settings_file: str | Path | None = None,
    trust: bool = False,
    tools: Sequence[Tool] = (),
    tell: Callable[[str], None] = _log.warning,
) -> AsyncIterator[Runtime]:
    """Leaving the block ends every process that it started. Raises `SettingsError` and `StoreError`.

    `tell` gets what the user should know about the settings, each line once.
    """
    file = Path(settings_file).resolve() if settings_file else None
    config = load(Path(cwd or "."), settings_file=file, trust=trust)
    place = Place(str(config.cwd), str(file) if file else None, trust)
    url = locate(config.database_url(), config.home)
    async with AsyncExitStack() as stack:
        try:
            config.home.mkdir(mode=0o700, parents=True, exist_ok=True)
            presence = stack.enter_context(present(config.home / "run"))
        except OSError as error:
            raise StoreError(
                f"Veil cannot write to {config.home}: {error.strerror}. Set VEIL_HOME."
            ) from error
        children = Children(presence)
        stack.callback(children.close)
        tracer = None
        if config.settings.telemetry.on:
            from veil.runtime.tracing import tracing

            telemetry = config.expand(config.settings.telemetry, "telemetry")
            tracer = stack.enter_context(tracing(telemetry, config.settings.providers))
        database = await stack.enter_async_context(open_database(url))
        with ungrouped():
            async with anyio.create_task_group() as group:
                host = Host(database, Holder.of(presence), children, group, _engine_for)
                runtime = Runtime(host, Configurations(config, place, tell), tools)
                if tracer is not None:
                    host.events.subscribe(tracer)
                try:
                    await runtime.pool.worktrees.sweep(config)
                    yield runtime
                finally:
                    await runtime.close()
                    group.cancel_scope.cancel()
