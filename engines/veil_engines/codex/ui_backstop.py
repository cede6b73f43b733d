"""A second hook, which holds each of Codex's calls until the first has let it through.

The first is a command. If that dies or is skipped before it reaches Veil, Codex goes on with the call. This
one is a tool of an MCP server, which is connected before the thread opens. Its process only hands Veil its
pipes, so it answers for as long as Veil lives, and the command blocks when Veil is gone.
"""

import json
import os
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import anyio

from veil.core.messages import JsonObject
from veil.process.hooks import NO_ANSWER, TIMEOUT, Answer
from veil_engines.codex.hooks import denial

_SERVER = "veil_guard"
_PATIENCE_SECONDS = 10
"""For the command to reach Veil, through the user's login shell."""
_BRIDGE = (
    "import socket,sys;s=socket.socket(socket.AF_UNIX);s.connect(sys.argv[1]);"
    "socket.send_fds(s,[bytes(1)],[0,1]);s.recv(1)"
)
_CALL = {"thread": "${session_id}", "call": "${tool_use_id}"}
HOOK = {"type": "mcp_tool", "server": _SERVER, "tool": "hold", "input": _CALL, "timeout": TIMEOUT}


@dataclass(slots=True)
class _Check:
    """What the command has made of one call."""

    begun: anyio.Event = field(default_factory=anyio.Event)
    ended: anyio.Event = field(default_factory=anyio.Event)
    answer: Answer = NO_ANSWER


def is_backstop(run: JsonObject) -> bool:
    """For the `run` in a notice about a hook."""
    return (run.get("source"), run.get("handlerType")) == ("sessionFlags", "mcpTool")


class Backstop:
    def __init__(self, folder: Path, judge: Callable[[JsonObject], Awaitable[Answer]]) -> None:
        self._path, self._judge = folder / "hold.sock", judge
        self._checks: defaultdict[tuple[str, str], _Check] = defaultdict(_Check)

    @property
    def config(self) -> JsonObject:
        server = {
            "command": sys.executable,
            "args": ["-I", "-S", "-c", _BRIDGE, str(self._path)],
            "required": True,
            "startup_timeout_sec": 60,
            "tool_timeout_sec": TIMEOUT,
            "omit_tools_from": ["direct", "deferred", "code_mode"],
        }
        return {f"mcp_servers.{_SERVER}": server}

    async def answer_hook(self, question: JsonObject) -> Answer:
        """The command's answer, which is noted for the tool."""
        if "tool_use_id" not in question:
            return await self._judge(question)
        check = self._checks[question["session_id"], question["tool_use_id"]]
        check.begun.set()
        try:
            check.answer = await self._judge(question)
            return check.answer
        finally:
            check.ended.set()

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """End Codex inside the block: it goes on with a call whose server has gone."""
        async with (
            await anyio.create_unix_listener(self._path) as listener,
            anyio.create_task_group() as group,
        ):
            group.start_soon(listener.serve, self._serve)
            yield
            group.cancel_scope.cancel()

    async def _serve(self, bridge: Any) -> None:
        async def reply(request: JsonObject) -> None:
            result = await self._result(request["method"], request.get("params") or {})
            with suppress(OSError):
                replies.write(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | result).encode() + b"\n")

        async with bridge:
            try:
                _, pipes = await bridge.receive_fds(1, 2)
            except (RuntimeError, OSError, anyio.EndOfStream, anyio.BrokenResourceError):
                return
            with open(pipes[0], "rb", 0) as requests, open(pipes[1], "wb", 0) as replies:  # noqa: PTH123
                async with anyio.create_task_group() as group:
                    async for request in _messages(requests.fileno()):
                        if "id" in request and "method" in request:
                            group.start_soon(reply, request)
                    group.cancel_scope.cancel()

    async def _result(self, method: str, params: JsonObject) -> JsonObject:
        match method, params:
            case "initialize", {"protocolVersion": version}:
                about = {"serverInfo": {"name": _SERVER, "version": "1"}, "capabilities": {"tools": {}}}
                return {"result": about | {"protocolVersion": version}}
            case "tools/list", _:
                return {"result": {"tools": [{"name": HOOK["tool"], "inputSchema": {"type": "object"}}]}}
            case "tools/call", {"arguments": {"thread": str(thread), "call": str(call)}}:
                answer = await self._hold(thread, call)
                text = json.dumps(denial(answer) if isinstance(answer, str) else {})
                return {"result": {"content": [{"type": "text", "text": text}]}}
            case "ping" | "resources/list" | "resources/templates/list", _:
                return {"result": {"resources": [], "resourceTemplates": []}}
        return {"error": {"code": -32601, "message": f"There is no method {method}."}}

    async def _hold(self, thread: str, call: str) -> Answer:
        check = self._checks[thread, call]
        with anyio.move_on_after(_PATIENCE_SECONDS):
            await check.begun.wait()
        if check.begun.is_set():
            await check.ended.wait()
        self._checks.pop((thread, call), None)  # some models use an id again
        return check.answer


async def _messages(pipe: int) -> AsyncIterator[JsonObject]:
    rest = b""
    while True:
        await anyio.wait_readable(pipe)
        if not (chunk := os.read(pipe, 1 << 16)):
            return
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            yield json.loads(line)
