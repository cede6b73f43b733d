"""JSON-RPC on a WebSocket over a Unix socket, which is how Codex's UI speaks to its app-server."""

import itertools
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
from websockets.asyncio.client import unix_connect
from websockets.asyncio.connection import Connection
from websockets.asyncio.server import unix_serve
from websockets.exceptions import ConnectionClosed

from veil.core.errors import EngineError
from veil.core.messages import JsonObject

_SILENT = logging.Logger("veil.codex.ui", logging.CRITICAL)
_OPTIONS: dict[str, Any] = {
    "compression": None,
    "max_size": None,
    "ping_interval": None,  # either side may be suspended with Ctrl-Z
    "close_timeout": 0.1,
    "logger": _SILENT,
}


class Peer:
    """One end. Veil's own requests have ids that are text, and so never meet those that it passes on."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._numbers = itertools.count(1)
        self._waiting: dict[str, anyio.Event] = {}
        self._replies: dict[str, JsonObject] = {}
        self._closed = False

    async def messages(self) -> AsyncIterator[JsonObject]:
        """All but the answers to `request`, which gets them only while this is being read."""
        try:
            with suppress(ConnectionClosed):
                async for text in self._connection:
                    message = json.loads(text)
                    if "method" not in message and (waiter := self._waiting.pop(message.get("id"), None)):
                        self._replies[message["id"]] = message
                        waiter.set()
                    else:
                        yield message
        finally:
            self._closed = True
            for waiter in self._waiting.values():
                waiter.set()

    async def send(self, message: JsonObject) -> None:
        with suppress(ConnectionClosed):
            # An escaped lone surrogate would make Codex drop the message without an answer.
            await self._connection.send(
                json.dumps(message, ensure_ascii=False).encode(errors="replace"), text=True
            )

    async def request(self, method: str, **params: Any) -> JsonObject:
        """Raises `EngineError` if the answer is an error, or if none can come."""
        id = f"veil-{next(self._numbers)}"
        answered = self._waiting[id] = anyio.Event()
        await self.send({"id": id, "method": method, "params": params})
        if not self._closed:
            await answered.wait()
        match self._replies.pop(id, None):
            case {"result": dict(result)}:
                return result
            case {"error": {"message": words}}:
                raise EngineError("rejected", f"Codex refused {method}: {words}")
        raise EngineError("crashed", f"Codex gave no answer to {method}.")


@asynccontextmanager
async def connected(path: Path) -> AsyncIterator[Peer]:
    async with unix_connect(str(path), **_OPTIONS) as connection:
        yield Peer(connection)


@asynccontextmanager
async def listening(path: Path, serve: Callable[[Peer], Awaitable[None]]) -> AsyncIterator[None]:
    """`serve` runs in a task of the block, so that what it raises ends the block."""
    async with anyio.create_task_group() as group:

        async def accept(connection: Connection) -> None:
            group.start_soon(serve_and_close, connection)
            await connection.wait_closed()

        async def serve_and_close(connection: Connection) -> None:
            try:
                await serve(Peer(connection))
            finally:
                connection.transport.close()

        async with unix_serve(accept, str(path), **_OPTIONS):
            yield
        group.cancel_scope.cancel()
