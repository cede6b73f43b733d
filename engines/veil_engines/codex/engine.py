"""The `codex-cli` engine: a warm `codex app-server` whose tools all pass Veil's gate."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Self

import anyio

from veil.core.engine import Brief, Capabilities, Finding, Site, Stop, Turn
from veil.core.errors import EngineError
from veil.core.events import EngineEvent
from veil.core.tools import ToolSpec
from veil.core.usage import Usage
from veil.settings.providers import CodexProvider
from veil_engines import prices
from veil_engines.child import Watchdog
from veil_engines.codex import doctor, repairs, sessions, threads
from veil_engines.codex.account import CodexAccount
from veil_engines.codex.catalog import PATCH
from veil_engines.codex.items import SHELL
from veil_engines.codex.notifications import NotificationReader
from veil_engines.codex.rpc import RpcRefused
from veil_engines.codex.run import CodexRun
from veil_engines.codex.server import AppServer
from veil_engines.refusals import RefusalProbes, is_mendable

USABLE_WINDOW = 258_400
"""What Codex 0.169 lets most of its models use. A thread knows the true figure."""

_LIMITS_PATIENCE = 2.0


class CodexEngine:
    def __init__(self, settings: CodexProvider, site: Site) -> None:
        self._settings = settings
        self._site = site
        self._server: AppServer | None = None
        self._knows_account = False
        self._thread: threads.CodexThread | None = None
        self._window = settings.context_window or USABLE_WINDOW
        self._account = CodexAccount(subscribed=not settings.api_key)
        self._probes = RefusalProbes("Codex")

    async def __aenter__(self) -> Self:
        self._owner = anyio.create_task_group()
        await self._owner.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._owner.cancel_scope.cancel()
        await self._owner.__aexit__(None, None, None)  # so that the block's own error is not wrapped

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            images=self._settings.images is not False,
            compacts=True,
            metered=self._account.metered,
            context_window=self._window,
        )

    async def run(self, turn: Turn) -> Stop:
        return await self._probes.run(turn, self._run_with_repairs)

    async def _run_with_repairs(self, turn: Turn) -> Stop:
        brief = replace(
            turn.brief,
            model=turn.brief.model or self._settings.model,
            effort=turn.brief.effort or self._settings.effort,
            tools=self._probes.offered(turn.brief.tools),
        )
        await prices.load(self._settings)
        repair, untried, refusal = None, list[repairs.ThreadRepair](), None
        while True:
            try:
                return await self._run_thread(turn, brief, repair)
            except EngineError as error:
                if not is_mendable(error) or not (thread := self._thread):
                    raise
                if refusal is None or thread.trial is None:
                    refusal = error
                    untried = repairs.candidates(
                        str(error), turn.history(), thread.images_from, thread.sealed
                    )
                if not untried:
                    raise refusal from None
                repair = untried.pop(0)

    async def _run_thread(self, turn: Turn, brief: Brief, repair: repairs.ThreadRepair | None) -> Stop:
        watchdog, cwd = Watchdog(self._settings.idle_timeout), self._site.cwd
        run = None
        try:
            with watchdog.watching():
                server = await self._warm_server(turn)
                self._account.check()
                self._thread = thread = await threads.prepare(server, self._thread, turn, brief, cwd, repair)
                self._window = thread.window
                reader = NotificationReader(thread.model, thread.totals, self._priced, self._account)
                run = CodexRun(server, self._account, thread, turn, brief, cwd, reader, watchdog)
                return await run.finish()
        except EngineError as error:
            if error.kind == "overflow":
                if run:
                    await run.interrupt()
                await self._delete(threads.made_by_veil(turn.binding))  # the runtime drops its binding
            if error.kind == "auth" and run and not self._settings.api_key:
                raise EngineError("auth", f"{error} {server.login_advice}") from None
            raise
        finally:
            if run:
                await run.interrupt()
            if not (run and run.idle):
                await self._stop_server()

    async def check(self) -> Sequence[Finding]:
        return await doctor.examine(self._settings, self._site.cwd, self._visit())

    async def prewarm(self, model: str | None, tools: Sequence[ToolSpec]) -> None:
        await prices.load(self._settings)
        await self._running_server(tools)

    async def _running_server(self, offered: Sequence[ToolSpec]) -> AppServer:
        tools = _familiar_tools(self._settings, offered)
        if self._server and not (self._server.rpc.alive and self._server.tools == tools):
            await self._stop_server()
        if self._server is None:
            self._server = await AppServer.start(self._owner, self._settings, self._site, tools)
            self._knows_account = False
        return self._server

    async def _warm_server(self, turn: Turn) -> AppServer:
        server = await self._running_server(turn.brief.tools)
        if not self._knows_account:
            self._knows_account = True
            subscribed = not self._settings.api_key and await server.is_subscribed()
            self._account = CodexAccount(subscribed=subscribed, extra_usage=self._settings.extra_usage)
            if subscribed:
                await turn.emit(*await self._ask_for_limits(server))
        return server

    async def _ask_for_limits(self, server: AppServer) -> list[EngineEvent]:
        """So that not even the first request is paid with credits. Each reply states the limits anyway."""
        with anyio.move_on_after(_LIMITS_PATIENCE), suppress(RpcRefused):
            reply = await server.rpc.request("account/rateLimits/read")
            return self._account.report(reply.get("rateLimits") or {})
        return []

    async def _delete(self, thread_id: str | None) -> None:
        self._thread = None
        with anyio.move_on_after(2):
            if self._server and thread_id:
                await sessions.delete(self._server.rpc, thread_id)

    async def _stop_server(self) -> None:
        server, self._server, self._thread = self._server, None, None
        if server:
            await server.stop()

    @asynccontextmanager
    async def _visit(self) -> AsyncIterator[AppServer]:
        """An app-server for one errand that asks nothing of a model."""
        with Watchdog(self._settings.idle_timeout).watching():
            server = await AppServer.start(self._owner, self._settings, self._site, frozenset())
            try:
                yield server
            finally:
                await server.stop()

    def _priced(self, usage: Usage, model: str) -> Usage:
        return prices.priced(usage, model, self._settings)


def _familiar_tools(settings: CodexProvider, tools: Sequence[ToolSpec]) -> frozenset[str]:
    """Which of the tools that Codex's prompts speak of can be offered."""
    twins = {tool.name for tool in tools if tool.replaceable}
    offered = {
        PATCH: settings.native_tools and twins >= {"write_file", "edit_file"},
        SHELL: any(tool.name == "bash" for tool in tools),
    }
    return frozenset(name for name, possible in offered.items() if possible)
