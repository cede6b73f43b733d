"""The socket and its token, and the server's life on them."""

import errno
import os
import secrets
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import anyio
import uvicorn

from veil.core.errors import UsageError, VeilError
from veil.runtime.runtime import Runtime
from veil.server.application import application


def given_token() -> str | None:
    token = os.environ.get("VEIL_TOKEN", "").strip()
    if not (token.isascii() and token.isprintable()):
        raise UsageError("VEIL_TOKEN goes in an HTTP header, so it must be printable ASCII.")
    return token or None


def new_token() -> str:
    return secrets.token_hex(24)


def listen(port: int) -> socket.socket:
    """On loopback. Port 0 is any free one."""
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        cause = (
            "is taken"
            if error.errno == errno.EADDRINUSE
            else f"cannot be used: {os.strerror(error.errno or 0)}"
        )
        raise VeilError(f"Port {port} {cause}. Choose another with --port; 0 picks a free one.") from None
    # asyncio sets this only on sockets that it made. Without it each reply waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """They are the command's to handle."""
        yield

    async def serve_to_the_end(self, listener: socket.socket) -> None:
        with anyio.CancelScope(shield=True):
            await self.serve([listener])


@asynccontextmanager
async def serving(runtime: Runtime, listener: socket.socket, token: str) -> AsyncIterator[None]:
    """Serve while the block lasts. Turns that still run at its end are left to be resumed."""
    closing = anyio.Event()
    async with anyio.create_task_group() as group:
        config = uvicorn.Config(
            application(runtime, token, closing),
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=3,
        )
        server = _Server(config)
        group.start_soon(server.serve_to_the_end, listener)
        try:
            yield
        finally:
            server.should_exit = True
            closing.set()
            await runtime.pool.release_all()
