"""The loopback MCP server through which a CLI reaches Veil's tools for the length of one run."""

import asyncio
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager

import uvicorn
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from veil.core.messages import JsonObject, ToolResult
from veil.core.tools import ToolSpec
from veil.process.stdio import MAX_LINE
from veil_engines import tool_server
from veil_engines.cli.bundle import SERVER

Caller = Callable[[str, JsonObject], Awaitable[ToolResult]]


@asynccontextmanager
async def serve(tools: Sequence[ToolSpec], call: Caller) -> AsyncIterator[tuple[str, str]]:
    """Gives the URL and the token. A request without that token reaches nothing."""
    token = secrets.token_urlsafe(32)
    sessions = StreamableHTTPSessionManager(
        tool_server.create(SERVER, tools, lambda params: call(params.name, params.arguments or {})),
        stateless=True,
        max_request_body_size=MAX_LINE,
    )

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        given = dict(scope["headers"]).get(b"authorization", b"")
        known = secrets.compare_digest(given, f"Bearer {token}".encode())
        try:
            await (sessions.handle_request if known else Response(status_code=401))(scope, receive, send)
        except asyncio.CancelledError:
            return  # uvicorn 0.58 would log it as a crash

    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
    )
    config.load()
    # `Server.serve` would take over the signals, and poll for its end.
    web = uvicorn.Server(config)
    web.lifespan = config.lifespan_class(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        async with sessions.run():
            await web.startup([listener])
            try:
                yield url, token
            finally:
                _halt(web)


def _halt(web: uvicorn.Server) -> None:
    for server in web.servers:
        server.close()
    for connection in list(web.server_state.connections):
        connection.transport.abort()
        if cycle := getattr(connection, "cycle", None):
            cycle.disconnected = True  # now, or its unfinished response is logged as an error
    for task in web.server_state.tasks:
        task.cancel()
