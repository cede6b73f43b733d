"""The `codex-cli` engine: a warm `codex app-server` whose tools all pass Veil's gate."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Self

import anyio

from veil.core.engine import Brief, Capabilities, Finding, ForeignSession, Site, Stop, Turn
from veil.core.errors import EngineError
from veil.core.messages import Message
from veil.core.usage import Usage
from veil.settings.providers import CodexProvider
from veil_engines import prices
from veil_engines.child import Watchdog
from veil_engines.codex import doctor, sessions, threads
from veil_engines.codex.reader import Reader
from veil_engines.codex.run import Run
from veil_engines.codex.server import Server

USABLE_WINDOW = 258_400
"""What Codex 0.169 lets most of its models use. Each step reports the true figure."""


class CodexEngine:
    def __init__(self, settings: CodexProvider, site: Site) -> None:
        self._settings = settings
        self._site = site
        self._server: Server | None = None
        self._thread: threads.Thread | None = None
        self._window = settings.context_window or USABLE_WINDOW
        self._metered = bool(settings.api_key)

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
            metered=self._metered,
            context_window=self._window,
        )

    async def run(self, turn: Turn) -> Stop:
        brief = replace(
            turn.brief,
            model=turn.brief.model or self._settings.model,
            effort=turn.brief.effort or self._settings.effort,
        )
        watchdog = Watchdog(self._settings.idle_timeout)
        run = None
        try:
            with watchdog.watching():
                server = await self._warm_server(brief)
                thread = await threads.prepare(
                    server, self._thread, turn, brief, self._site.cwd, self._window
                )
                self._thread = thread
                reader = Reader(thread.model, thread.totals, self._priced, self._metered)
                run = Run(server, thread, turn, brief, reader, watchdog)
                return await run.finish()
        except EngineError as error:
            if error.kind == "auth" and run and not self._settings.api_key:
                raise EngineError("auth", f"{error} {server.login_advice}") from None
            raise
        finally:
            if run is None or not run.bound:
                await self._abandon(run, turn)

    async def check(self) -> Sequence[Finding]:
        return await doctor.examine(self._settings, self._visit())

    async def list_sessions(self) -> Sequence[ForeignSession]:
        async with self._visit() as server:
            return await sessions.list_all(server.rpc)

    async def read_session(self, external_id: str) -> Sequence[Message]:
        async with self._visit() as server:
            return await sessions.read(server.rpc, external_id, self._site.provider)

    async def _warm_server(self, brief: Brief) -> Server:
        twins = {tool.name for tool in brief.tools if tool.replaceable}
        patches = self._settings.native_tools and twins >= {"write_file", "edit_file"}
        if self._server and not (self._server.rpc.alive and self._server.patches == patches):
            await self._stop_server()
        if self._server is None:
            self._server = await Server.start(self._owner, self._settings, self._site, patches=patches)
            if not self._settings.api_key:
                self._metered = not await self._server.is_subscribed()
        return self._server

    async def _abandon(self, run: Run | None, turn: Turn) -> None:
        """Stop whatever Codex is doing. A thread that the next run cannot roll back is deleted."""
        if run and self._thread and self._server:
            await run.interrupt()
            is_bound = turn.binding is not None and turn.binding.external_id == self._thread.id
            if run.idle and (is_bound or turn.brief.ephemeral):
                return
            with anyio.move_on_after(2, shield=True), suppress(EngineError):
                if run.idle:
                    await self._server.rpc.request("thread/delete", threadId=self._thread.id)
                    self._thread = None
                    return
        await self._stop_server()

    async def _stop_server(self) -> None:
        server, self._server, self._thread = self._server, None, None
        if server:
            await server.stop()

    @asynccontextmanager
    async def _visit(self) -> AsyncIterator[Server]:
        """An app-server for one errand that asks nothing of a model."""
        with Watchdog(self._settings.idle_timeout).watching():
            server = await Server.start(self._owner, self._settings, self._site, patches=False)
            try:
                yield server
            finally:
                await server.stop()

    def _priced(self, usage: Usage, model: str) -> Usage:
        return replace(usage, cost_usd=prices.cost(usage, model, self._settings))
