"""The Claude Agent SDK, set up to pass all that the CLI says or asks into one ordered inbox.

This is the only module that imports the SDK to run a turn. That takes a second, so a thread imports it.
"""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, cast

import anyio
from anyio.abc import ByteReceiveStream, ByteSendStream
from claude_agent_sdk import (
    ClaudeAgentOptions,
    ClaudeSDKClient,
    HookMatcher,
    PermissionResultAllow,
    PermissionResultDeny,
    ToolPermissionContext,
    Transport,
)
from mcp.server import Server
from mcp.types import CallToolRequestParams

from veil.core.errors import EngineError
from veil.core.messages import JsonObject, ToolResult
from veil_engines import child, tool_server
from veil_engines.claude.inbox import Inbox
from veil_engines.claude.journal import Journal
from veil_engines.claude.launch import FOREVER
from veil_engines.claude.toolset import SERVER, Toolset


class _Pipes(Transport):
    """Gives the SDK the control frames, the journal its entries, and the inbox all others.

    The SDK's own message types leave out fields that Veil needs, and its queue does not keep messages
    in order with the hooks that follow them.
    """

    def __init__(
        self, stdin: ByteSendStream, stdout: ByteReceiveStream, inbox: Inbox, journal: Journal
    ) -> None:
        self._stdin, self._stdout, self._inbox, self._journal = stdin, stdout, inbox, journal
        self._writing = anyio.Lock(fast_acquire=True)

    async def write(self, data: str) -> None:
        # The reading side reports a CLI that has died.
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError, OSError):
            async with self._writing:
                await self._stdin.send(data.encode())

    async def read_messages(self) -> AsyncIterator[JsonObject]:
        try:
            async for line in child.lines(self._stdout):
                if (frame := child.decode(line)) is None:
                    continue
                match frame:
                    case (
                        {"type": "control_request", "request_id": str(), "request": {"subtype": str()}}
                        | {"type": "control_response", "response": {"request_id": str()}}
                        | {"type": "control_cancel_request", "request_id": str()}
                    ):
                        yield frame
                    case {"type": "transcript_mirror", "entries": list(entries)}:
                        self._journal.add(entries)
                    case _:
                        self._inbox.put(frame)
        except EngineError as error:
            self._inbox.put(error)
        except (anyio.BrokenResourceError, anyio.ClosedResourceError):
            pass
        finally:
            self._inbox.end()

    def is_ready(self) -> bool:
        return True

    async def connect(self) -> None:
        """The process is running already."""

    async def end_input(self) -> None:
        """The input stays open for the next turn."""

    async def close(self) -> None:
        """Whoever started the process ends it."""


def _server(tools: Toolset, inbox: Inbox) -> Server[Any]:
    async def call(params: CallToolRequestParams) -> ToolResult:
        request = await inbox.ask("call", {"tool_use_id": (params.meta or {}).get("claudecode/toolUseId")})
        assert request.result is not None
        return request.result

    # Above its default, the CLI shows the model a preview and a file name instead.
    meta = {"anthropic/maxResultSizeChars": 500_000}
    return tool_server.create(SERVER, list(tools.served.values()), call, meta)


def create(
    stdin: ByteSendStream, stdout: ByteReceiveStream, tools: Toolset, inbox: Inbox, journal: Journal
) -> ClaudeSDKClient:
    """A client, not yet connected, for a CLI that is running."""

    async def before_tool(given: Any, call_id: object, context: object) -> Any:
        return (await inbox.ask("before_tool", given)).answer

    async def after_tools(given: Any, call_id: object, context: object) -> Any:
        return (await inbox.ask("after_tools", given)).answer

    async def may_use(
        name: str, given: JsonObject, context: ToolPermissionContext
    ) -> PermissionResultAllow | PermissionResultDeny:
        request = await inbox.ask("confirm", {"tool_use_id": context.tool_use_id})
        if request.answer["allowed"]:
            return PermissionResultAllow(updated_input=given)
        return PermissionResultDeny(message="Veil has not allowed this call.")

    hooks = {
        # Without `on_failure`, a hook that fails lets the tool run.
        "PreToolUse": [HookMatcher(hooks=[before_tool], timeout=FOREVER, on_failure="block")],
        "PostToolBatch": [HookMatcher(hooks=[after_tools], timeout=FOREVER, on_failure="block")],
    }
    options = ClaudeAgentOptions(
        hooks=cast(Any, hooks),  # the SDK's types lack PostToolBatch (0.2.205)
        can_use_tool=may_use,
        mcp_servers={SERVER: {"type": "sdk", "name": SERVER, "instance": _server(tools, inbox)}},
        verbatim_prompts=True,  # or else `@file` in a prompt reads that file
    )
    return ClaudeSDKClient(options, _Pipes(stdin, stdout, inbox, journal))
