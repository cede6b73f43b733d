"""The connection to one server. Whatever the server does costs a warning or an error result, no more."""

import logging
import math
import os
import re
import shlex
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import anyio
from anyio.abc import TaskGroup
from mcp import Client, types
from mcp.client import MCPMessage, SendNext, Transport
from mcp.client.oauth import AuthorizationRequiredError, Challenge
from mcp.shared.dispatcher import ProgressFnT
from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError, SessionNotFoundError
from mcp.types.methods import parse_server_result
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import FileUrl, ValidationError

from veil.core.errors import ToolError, UsageError, sole
from veil.core.messages import JsonObject
from veil.core.tools import Output, ToolContext
from veil.core.wording import one_line
from veil.process.children import Children
from veil.settings.loading import Configuration
from veil.settings.places import absolute
from veil.settings.sections import McpServer
from veil.tools.mcp import transports
from veil.tools.mcp.content import render
from veil.tools.mcp.elicitation import Elicitation
from veil.tools.mcp.oauth import McpLogin, can_log_in
from veil.tools.mcp.prompts import McpPrompt
from veil.tools.mcp.tools import RESOURCE_TOOLS, Exchange, ListedTool, McpTool, call_tool, tool_name

ITEMS = 2000
"""The most tools, and the most prompts, that a server may have."""
EXTRAS_SECONDS = 5
"""How long a server's tools wait for its lists of prompts and resources."""
ROOTS_SECONDS = 0.25
"""server-filesystem 2026.8 refuses every path until it has checked its roots and gives no sign of that."""

_CLIENT = types.Implementation(name="veil", version=metadata.version("veil"))
_QUIET = logging.NullHandler()
_LISTS = {
    "tools/list": "tools",
    "prompts/list": "prompts",
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
    "tools/call": "content",
}
_CHANGES = (
    types.ToolListChangedNotification,
    types.PromptListChangedNotification,
    types.ResourceListChangedNotification,
)


class McpConnection:
    """One task holds the connection, so that it is opened and closed in the same cancel scope."""

    def __init__(
        self,
        name: str,
        settings: McpServer,
        config: Configuration,
        children: Children,
        group: TaskGroup,
        *,
        warn: Callable[[str], None],
        changed: Callable[[], None],
    ) -> None:
        self.name, self.settings = name, settings
        self.state: Literal["off", "connected", "failed"] = "off"
        self.error: str | None = None
        self.challenge: Challenge | None = None
        """How the server last asked for a login."""
        self.tools: dict[str, McpTool] = {}
        self.prompts: dict[str, McpPrompt] = {}
        self._config, self._children, self._group = config, children, group
        self._warn, self._changed, self._redact = warn, changed, config.redactor()
        self._client: Client | None = None
        self._holder: tuple[anyio.CancelScope, anyio.Event] | None = None
        self._switching = anyio.Lock()
        self._stale = anyio.Event()
        self._broken = False
        """The server worked, and then ended or was lost. Its tools stay, and the next call connects anew."""
        self._folders: tuple[str, ...] = ()
        self._ready_at = 0.0
        self._running: list[Elicitation] = []
        self._warned: set[str] = set()
        # With no handler, Python would print the SDK's tracebacks over the user's terminal.
        for logger in ("mcp", "client"):
            logging.getLogger(logger).addHandler(_QUIET)

    async def switch(self, on: bool) -> None:
        """Close the connection and, if `on`, make a new one. Returns once that has worked or failed."""
        async with self._switching:
            await self._switch(on)

    async def _switch(self, on: bool) -> None:
        self.state, self.error, self._broken = "off", None, on  # a call that is cancelled here tries again
        if self._holder:
            scope, closed = self._holder
            scope.cancel()
            await closed.wait()
        if not on:
            self._forget()
            return
        self._holder, settled = (anyio.CancelScope(), anyio.Event()), anyio.Event()
        self._group.start_soon(self._hold, *self._holder, settled)
        await settled.wait()

    async def _hold(self, scope: anyio.CancelScope, closed: anyio.Event, settled: anyio.Event) -> None:
        def lost(reason: str) -> None:
            if not scope.cancel_called:
                self._fail(self._redact(reason), worked=settled.is_set())
                scope.cancel()

        try:
            with scope, anyio.fail_after(self.settings.start_timeout) as starting:
                async with self._connection(lost) as client, anyio.create_task_group() as group:
                    await self._list(client, starting)
                    self._client, self.state, self._broken = client, "connected", False
                    settled.set()
                    group.start_soon(self._listen, client)
                    while True:
                        await self._stale.wait()
                        # If this fails, the old lists stay.
                        with suppress(Exception), anyio.move_on_after(self.settings.start_timeout) as listing:
                            await self._list(client, listing)
        except TimeoutError:
            lost(f"it did not answer within {self.settings.start_timeout:g} seconds")
        except Exception as error:  # noqa: BLE001 (a server's misbehaviour comes out of the SDK in any form)
            lost(self._reason(error))
        finally:
            self._client = None
            closed.set()
            settled.set()

    def _fail(self, reason: str, *, worked: bool) -> None:
        self.state, self.error, self._broken = "failed", reason, worked
        if worked:
            self._warn(f"The MCP server {self.name} stopped, and the next call starts it again: {reason}")
        else:
            self._forget()
            self._warn(f"The MCP server {self.name} is not available: {reason}")

    def _forget(self) -> None:
        self.tools, self.prompts = {}, {}
        self._changed()

    @asynccontextmanager
    async def _connection(self, lost: Callable[[str], None]) -> AsyncIterator[Client]:
        config = self._config
        settings = config.expand(self.settings, f"mcp_servers.{self.name}")
        if bool(settings.command) == bool(settings.url):
            raise ValueError("give it either a command or a url")
        cwd = absolute(settings.cwd or ".", config.root)
        named = [absolute(arg, cwd) for arg in settings.args if arg and os.path.isdir(absolute(arg, cwd))]  # noqa: PTH112
        # The reference filesystem server drops the folders in its arguments for a client's roots.
        roots = [] if named else [config.root]
        if settings.roots is not None:
            roots = [absolute(root, config.root) for root in settings.roots]
        self._folders = tuple(map(str, dict.fromkeys((cwd, *roots, *named))))
        async with AsyncExitStack() as stack:
            transport: Transport
            if settings.url:
                auth = (
                    await McpLogin(self.name, settings, config.home).auth() if can_log_in(settings) else None
                )
                http = transports.http_client(settings.headers, auth)
                stack.push_async_callback(http.aclose)
                transport = transports.over_http(settings, http)
            else:
                transport = transports.over_stdio(
                    settings, self._children, cwd, config.tool_environment(), lost
                )
            yield await stack.enter_async_context(self._speaker(transport, roots))

    def _speaker(self, transport: Transport, roots: Sequence[Path]) -> Client:
        async def list_roots(context: object) -> types.ListRootsResult:
            self._ready_at = anyio.current_time() + ROOTS_SECONDS
            return types.ListRootsResult(
                roots=[types.Root(uri=FileUrl(root.as_uri()), name=root.name) for root in roots]
            )

        return Client(
            transport,
            mode="legacy" if self.settings.type == "sse" else "auto",
            client_info=_CLIENT,
            message_handler=self._notice,
            list_roots_callback=list_roots if roots else None,
            elicitation_callback=self._elicit,
            middleware=[self._sift],
            cache=None,
            # A result that fails the server's own output schema still tells the model what the call did.
            validate_tool_results=False,
        )

    async def _notice(self, message: object) -> None:
        if isinstance(message, _CHANGES):
            self._stale.set()

    async def _listen(self, client: Client) -> None:
        """From protocol 2026-07-28 on, a server reports changes only when it is asked to."""
        has = client.server_capabilities
        tools, prompts, resources = (
            bool(kind and kind.list_changed) for kind in (has.tools, has.prompts, has.resources)
        )
        if (tools or prompts or resources) and client.protocol_version in MODERN_PROTOCOL_VERSIONS:
            with suppress(Exception):  # without it, the lists are merely fixed
                async with client.listen(
                    tools_list_changed=tools, prompts_list_changed=prompts, resources_list_changed=resources
                ) as changes:
                    async for _ in changes:
                        self._stale.set()

    async def _elicit(self, context: object, params: types.ElicitRequestParams) -> types.ElicitResult:
        """A question does not say which call it belongs to, but the calls of a session share their asker."""
        if not self._running:
            return types.ElicitResult(action="decline")
        return await self._running[-1].answer(params)

    async def _sift(self, message: MCPMessage, send: SendNext) -> JsonObject:
        """Leave out the malformed items of a result, for one of which the SDK would refuse it all."""
        result, key = await send(message), _LISTS.get(message.method)
        if key is None or not isinstance(result.get(key), list):
            return result
        items = list(map(_mended, result[key])) if key == "tools" else result[key]

        def fault(some: list[Any]) -> str | None:
            try:
                parse_server_result(message.method, message.context.protocol_version, result | {key: some})
            except ValidationError as error:
                return error.errors()[0]["msg"]
            return None

        if not fault(items) or fault([]):
            return result | {key: items}
        kept = []
        for item in items:
            if not (problem := fault([item])):
                kept.append(item)
            elif key == "content":
                kept.append({"type": "text", "text": "[A malformed part was left out.]"})
            else:
                name = one_line(str(item.get("name") if isinstance(item, dict) else item))
                self._warn_once(
                    f"The MCP server {self.name}'s {name} is malformed, and is left out: {problem}."
                )
        return result | {key: kept}

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._warn(self._redact(text))

    async def _list(self, client: Client, clock: anyio.CancelScope) -> None:
        """`clock` bounds the listing of the tools. The other lists cannot cost a server those."""
        self._stale, has = anyio.Event(), client.server_capabilities
        listed = await _pages(client.list_tools, "tools") if has.tools else []
        clock.deadline = math.inf
        async with anyio.create_task_group() as group:
            group.start_soon(self._list_prompts, client)
            readers = RESOURCE_TOOLS if has.resources and await _has_resources(client) else ()
        # A name that is valid as it stands comes first, so that no rule for it ever means another tool.
        listed.sort(key=lambda each: not tool_name(self.name, each.name).endswith(each.name))
        only, tools = self.settings.enabled_tools, dict[str, McpTool]()
        for offer in (*(ListedTool(each, call_tool) for each in listed), *readers):
            own = offer.listed.name
            if own not in self.settings.disabled_tools and (only is None or own in only):
                name = tool_name(self.name, own, tools)
                known = self.tools.get(name)
                same = known and known.offer == offer
                tools[name] = known if known and same else McpTool(name, offer, self._folders, self._send)
        self.tools = tools
        self._changed()

    async def _list_prompts(self, client: Client) -> None:
        if client.server_capabilities.prompts is None:
            return
        try:
            with anyio.fail_after(EXTRAS_SECONDS):
                listed: list[types.Prompt] = await _pages(client.list_prompts, "prompts")
        except Exception as error:  # noqa: BLE001 (as in `_hold`)
            if not (isinstance(error, MCPError) and error.code == types.METHOD_NOT_FOUND):
                self._warn_once(f"The MCP server {self.name} did not list its prompts: {self._reason(error)}")
            return
        prompts = (
            McpPrompt(
                re.sub(r"[^\w.-]", "_", f"mcp__{self.name}__{each.name}"),
                one_line(each.description or each.title or "", 1000),
                tuple(argument.name for argument in each.arguments or ()),
                frozenset(argument.name for argument in each.arguments or () if argument.required),
                each.name,
            )
            for each in listed
        )
        self.prompts = {prompt.name: prompt for prompt in prompts}

    async def expand(self, prompt: McpPrompt, typed: str) -> Output:
        """The prompt's messages as one. Raises `UsageError`."""
        arguments = prompt.arguments(typed)

        async def get(client: Client, progress: ProgressFnT) -> Output:
            blocks: list[types.ContentBlock] = []
            role = "user"
            for message in (await client.get_prompt(prompt.listed_as, arguments)).messages:
                if message.role != role:
                    role = message.role
                    blocks.append(types.TextContent(text=f"[{role}]"))
                blocks.append(message.content)
            return await render(blocks)

        try:
            return await self._send(get, None)
        except ToolError as error:
            raise UsageError(self._redact(str(error))) from None

    async def _send(self, exchange: Exchange, context: ToolContext | None) -> Output:
        """A request that was cut off is never repeated, since it may have had its effect."""
        async with self._switching:
            if self._broken:
                await self._switch(True)
        await anyio.sleep_until(self._ready_at)
        if (client := self._client) is None:
            raise ToolError(f"The MCP server {self.name} is not connected: {self.error or 'it is off'}")

        async def report(progress: float, total: float | None, message: str | None) -> None:
            if context is not None:
                amount = f"{progress:g}" + (f" of {total:g}" if total else "")
                context.progress(f"{self._redact(message or amount)}\n")

        with anyio.move_on_after(self.settings.timeout) as clock:
            questions = Elicitation(self.name, context, clock, self._redact)
            self._running.append(questions)
            try:
                output = await exchange(client, report)
                return replace(output, text="\n".join((output.text, *questions.notes)))
            except Exception as error:
                raise ToolError("\n".join((self._failure(sole(error), client), *questions.notes))) from error
            finally:
                self._running.remove(questions)
                questions.withdraw()
        raise ToolError(self._failure(TimeoutError(), client))

    def _failure(self, error: BaseException, client: Client) -> str:
        """What the model is told. It notes a broken connection, unless that one has been replaced."""
        unknown = "Whether the call took effect is unknown; check before repeating it."
        if isinstance(error, SessionNotFoundError | ConnectionClosedError) and client is self._client:
            self._broken = True
        match error:
            case TimeoutError() | RequestTimeoutError():
                return f"No answer within {self.settings.timeout:g} seconds. {unknown}"
            case SessionNotFoundError():
                return f"The MCP server {self.name} had restarted, so the call did not run. Try again."
            case ConnectionClosedError():
                return f"The connection to the MCP server {self.name} was lost. {unknown}"
            case AuthorizationRequiredError():
                self._warn_once(f"The MCP server {self.name} refused a call: {self._reason(error)}")
            case MCPError(code=types.URL_ELICITATION_REQUIRED):
                return f"The user must first open an address. {error}: {str(error.data)[:4000]}"
        return f"The MCP server {self.name} failed: {self._reason(error)}"

    def _reason(self, error: BaseException) -> str:
        cause = sole(error)
        if isinstance(cause, ConnectionClosedError) and cause.__cause__:
            cause = cause.__cause__
        if not isinstance(cause, AuthorizationRequiredError):
            return " ".join(self._redact(str(cause)).split())[:1000] or type(cause).__name__
        self.challenge = asked = cause.challenge
        scopes = asked.scopes if asked and asked.insufficient_scope else ()
        command = shlex.join(["veil", "mcp", "login", self.name, *(f"--scope={each}" for each in scopes)])
        instead = ", or check its headers" if self.settings.headers else ""
        return f"it needs a login. Run `{command[:1000]}`{instead}."


async def _pages(fetch: Callable[..., Awaitable[types.PaginatedResult]], key: str) -> list[Any]:
    """All the items of a list, each name once."""
    listed: dict[str, Any] = {}
    cursors: list[str | None] = [None]
    while True:
        page = await fetch(cursor=cursors[-1])
        listed |= {each.name: each for each in getattr(page, key)}
        if max(len(listed), len(cursors)) > ITEMS:
            raise ValueError(f"it has more than {ITEMS} {key}")
        if not page.next_cursor or page.next_cursor in cursors:
            return list(listed.values())
        cursors.append(page.next_cursor)


async def _has_resources(client: Client) -> bool:
    """Many servers declare resources and have none. One that is slow to say gets the benefit of the doubt."""
    with anyio.move_on_after(EXTRAS_SECONDS):
        with suppress(Exception):
            page = await client.list_resources()
            if page.resources or page.next_cursor:
                return True
        with suppress(Exception):
            return bool((await client.list_resource_templates()).resource_templates)
        return False
    return True


def _mended(tool: Any) -> Any:
    """Less what Veil does not use, and with the schema that servers often leave out for no arguments."""
    if not isinstance(tool, dict) or not isinstance(schema := tool.get("inputSchema") or {}, dict):
        return tool
    used = {key: tool[key] for key in ("name", "title", "description", "annotations") if tool.get(key)}
    given = {key: value for key, value in schema.items() if value is not None}
    return used | {"inputSchema": {"type": "object"} | given}
