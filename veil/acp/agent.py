"""The methods that an editor calls, and the serving of them on stdio."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from datetime import UTC, datetime
from functools import wraps
from importlib.metadata import version
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import acp
import anyio
from acp import RequestError, schema
from acp.agent.connection import AgentSideConnection
from anyio.abc import TaskGroup

from veil.acp.conversation import EditorSession
from veil.acp.editor import EditorConnection
from veil.acp.feed import Feed
from veil.acp.inputs import Block, Server, read_folder, read_servers
from veil.acp.transport import Transport
from veil.core.errors import NotFound, SessionBusy, SettingsError, UsageError, VeilError
from veil.core.tasks import TurnOptions
from veil.core.usage import Usage
from veil.process.wire import Wire
from veil.runtime.configurations import withheld
from veil.runtime.runtime import Runtime
from veil.settings.places import find_root

P = ParamSpec("P")
T = TypeVar("T")

PAGE = 100
_ERRORS = (
    (NotFound, -32002, "not_found"),
    (SettingsError, -32603, "settings"),
    (UsageError, -32602, "usage"),
    (SessionBusy, -32600, "busy"),
    (VeilError, -32603, "error"),
)


def _method(
    work: Callable[Concatenate["AcpAgent", P], Awaitable[T]],
) -> Callable[Concatenate["AcpAgent", P], Coroutine[Any, Any, T]]:
    """Answer after the updates that came of it, and give an expected failure its code.

    The SDK cancels a handler in asyncio's way, which would cut through the runtime's shielded writes. So
    the work runs in the agent's own task group, where methods start in the order of their arrival.
    """

    @wraps(work)
    async def method(agent: "AcpAgent", /, *args: P.args, **kwargs: P.kwargs) -> T:
        answer: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        scope = anyio.CancelScope()

        async def run() -> None:
            with scope:
                try:
                    answer.set_result(await work(agent, *args, **kwargs))
                except Exception as error:  # noqa: BLE001 (the handler raises it)
                    answer.set_exception(error)

        agent.group.start_soon(run)
        try:
            await asyncio.wait([answer])
        finally:
            scope.cancel()
        await agent.editor.flush()
        try:
            return answer.result()
        except VeilError as error:
            code, kind = next((code, kind) for type, code, kind in _ERRORS if isinstance(error, type))
            raise RequestError(code, str(error), {"kind": kind}) from None

    return method


class AcpAgent:
    """`name` and `flags` are what the command line chose for every session."""

    editor: EditorConnection

    def __init__(self, runtime: Runtime, group: TaskGroup, name: str | None, flags: TurnOptions) -> None:
        self.group = group
        self._runtime, self._name, self._flags = runtime, name, flags
        self._open: dict[str, EditorSession] = {}
        self._opening = anyio.Lock()

    def on_connect(self, connection: AgentSideConnection) -> None:
        self.editor = EditorConnection(connection)
        self.group.start_soon(self.editor.deliver)

    def suspend_all(self) -> None:
        for conversation in self._open.values():
            conversation.suspend()

    def answered(self, result: object) -> None:
        """An editor drops an update for a session that it has not been given, so commands follow that."""
        if isinstance(result, dict) and (opened := self._open.get(result.get("sessionId", ""))):
            opened.feed.offer(opened.commands)

    async def initialize(
        self, client_capabilities: schema.ClientCapabilities | None = None, **_: Any
    ) -> schema.InitializeResponse:
        self.editor.capabilities = client_capabilities or self.editor.capabilities
        return schema.InitializeResponse(
            protocol_version=acp.PROTOCOL_VERSION,
            agent_info=schema.Implementation(name="veil", title="Veil", version=version("veil")),
            auth_methods=[],
            agent_capabilities=schema.AgentCapabilities(
                load_session=True,
                prompt_capabilities=schema.PromptCapabilities(image=True, audio=False, embedded_context=True),
                mcp_capabilities=schema.McpCapabilities(http=True, sse=False),
                session_capabilities=schema.SessionCapabilities(
                    list=schema.SessionListCapabilities(),
                    resume=schema.SessionResumeCapabilities(),
                    close=schema.SessionCloseCapabilities(),
                ),
            ),
        )

    @_method
    async def new_session(
        self, /, cwd: str, mcp_servers: list[Server] | None = None, **_: Any
    ) -> schema.NewSessionResponse:
        opened = await self._open_session(None, cwd, mcp_servers)
        return schema.NewSessionResponse(
            session_id=opened.session.id, modes=opened.modes(), config_options=opened.choices()
        )

    @_method
    async def load_session(
        self, /, cwd: str, session_id: str, mcp_servers: list[Server] | None = None, **_: Any
    ) -> schema.LoadSessionResponse:
        opened = await self._open_session(session_id, cwd, mcp_servers)
        opened.feed.replay()
        return schema.LoadSessionResponse(modes=opened.modes(), config_options=opened.choices())

    @_method
    async def resume_session(
        self, /, cwd: str, session_id: str, mcp_servers: list[Server] | None = None, **_: Any
    ) -> schema.ResumeSessionResponse:
        opened = await self._open_session(session_id, cwd, mcp_servers)
        return schema.ResumeSessionResponse(modes=opened.modes(), config_options=opened.choices())

    @_method
    async def close_session(self, /, session_id: str, **_: Any) -> schema.CloseSessionResponse:
        conversation = self._conversation(session_id)
        del self._open[session_id]
        await conversation.close()
        return schema.CloseSessionResponse()

    @_method
    async def list_sessions(
        self, /, cwd: str | None = None, cursor: str | None = None, **_: Any
    ) -> schema.ListSessionsResponse:
        if cursor and not (cursor.isdecimal() and len(cursor) < 10):
            raise UsageError("That cursor is not one of Veil's. List again without it.")
        offset, folder = int(cursor or 0), None if cwd is None else str(read_folder(cwd))
        found = await self._runtime.sessions.list(PAGE + 1, offset, folder, top_level=True)
        sessions = [
            schema.SessionInfo(
                session_id=info.session_id,
                cwd=cwd or info.cwd,
                title=info.title or None,
                updated_at=datetime.fromtimestamp(info.updated_at, UTC).isoformat(timespec="seconds"),
            )
            for info in found[:PAGE]
        ]
        more = str(offset + PAGE) if len(found) > PAGE else None
        return schema.ListSessionsResponse(sessions=sessions, next_cursor=more)

    @_method
    async def set_session_mode(
        self, /, session_id: str, mode_id: str, **_: Any
    ) -> schema.SetSessionModeResponse:
        await self._conversation(session_id).choose("mode", mode_id)
        return schema.SetSessionModeResponse()

    @_method
    async def set_config_option(
        self, /, session_id: str, config_id: str, value: str | bool, **_: Any
    ) -> schema.SetSessionConfigOptionResponse:
        conversation = self._conversation(session_id)
        await conversation.choose(config_id, str(value))
        return schema.SetSessionConfigOptionResponse(config_options=conversation.choices())

    @_method
    async def prompt(self, /, session_id: str, prompt: list[Block], **_: Any) -> schema.PromptResponse:
        return await self._conversation(session_id).prompt(prompt)

    @_method
    async def cancel(self, /, session_id: str, **_: Any) -> None:
        if session_id in self._open:
            self._open[session_id].cancel()

    def _conversation(self, session_id: str) -> EditorSession:
        if session_id not in self._open:
            raise NotFound(f"No session {session_id!r} is open. Load it first, or start a new one.")
        return self._open[session_id]

    async def _open_session(self, id: str | None, cwd: str, servers: list[Server] | None) -> EditorSession:
        runtime, folder = self._runtime, read_folder(cwd)
        # --trust is for the project that Veil was started in, not for each that the editor opens later.
        trust = runtime.place.trust and find_root(folder, runtime.config.home) == runtime.config.root
        place = replace(runtime.place, cwd=str(folder), trust=trust)
        async with self._opening:
            if id is not None and id in self._open:
                self._open[id].require_idle()
                await self._open[id].session.save()  # it may have had no turn yet
                await self._open.pop(id).close()
            session = await runtime.open_session(
                id, self._name if id is None else None, "chat", place, attended=True
            )
            try:
                warnings = [*session.config.warnings, *filter(None, [withheld(session.config)])]
                session.tools.add_servers(read_servers(servers or (), warnings.append))
                spent = Usage() if id is None else (await runtime.sessions.tree(session.id)).spend.usage
                # Under the editor's name for the folder, which may be a link: it knows its files by that.
                feed = Feed(self.editor, id or session.id, str(Path(cwd)), lambda: session.messages, spent)
                conversation = EditorSession(session, runtime.tasks, feed, self._flags, warnings)
                conversation.commands = await session.commands()
            except BaseException:
                await session.close()
                raise
            self._open[feed.session_id] = conversation
            if id is not None:
                feed.offer(conversation.commands)
        return conversation


async def serve(runtime: Runtime, agent_name: str | None, flags: TurnOptions) -> None:
    """Until stdin ends. The turns that are still running are then stored as interrupted."""
    async with anyio.create_task_group() as group:
        agent = AcpAgent(runtime, group, agent_name, flags)
        await acp.run_agent(cast(acp.Agent, agent), Transport(Wire(), agent.suspend_all, agent.answered))
        group.cancel_scope.cancel()
