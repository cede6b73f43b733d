"""The two ways to reach a server: a child's standard streams, and streamable HTTP."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
import httpx2
from anyio.abc import ByteReceiveStream, Process
from anyio.streams.buffered import BufferedByteReceiveStream
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp.client._transport import TransportStreams
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from veil.process.children import Children
from veil.settings.places import expand_user
from veil.settings.sections import McpServer

MESSAGE_BYTES = 32 << 20

_INHERITED = frozenset(
    {
        *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "TERM", "TMPDIR", "TZ", "LANG", "LC_ALL"),
        *("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS"),
    }
)


@asynccontextmanager
async def http(settings: McpServer) -> AsyncIterator[TransportStreams]:
    assert settings.url is not None
    async with (
        httpx2.AsyncClient(headers=settings.headers, timeout=httpx2.Timeout(30, read=None)) as client,
        streamable_http_client(
            settings.url,
            http_client=client,
            max_sse_event_size=MESSAGE_BYTES,
            keep_open_on_network_error=True,
        ) as streams,
    ):
        yield streams


@asynccontextmanager
async def stdio(
    settings: McpServer,
    children: Children,
    cwd: Path,
    environ: Mapping[str, str],
    lost: Callable[[str], None],
) -> AsyncIterator[TransportStreams]:
    """`lost` gets the reason if the server ends first. The SDK's own transport would outlive a SIGKILL."""
    assert settings.command is not None
    env = {name: value for name, value in environ.items() if name.upper() in _INHERITED} | settings.env
    deliver, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
    outgoing, to_send = anyio.create_memory_object_stream[SessionMessage]()
    argv = [expand_user(settings.command), *settings.args]
    with deliver, incoming, outgoing, to_send:
        async with (
            children.spawn(argv, cwd=cwd, env=env, grace=2) as process,
            anyio.create_task_group() as group,
        ):
            group.start_soon(_receive, process, deliver, lost)
            group.start_soon(_send, process, to_send)
            yield incoming, outgoing
            group.cancel_scope.cancel()


async def _send(process: Process, messages: MemoryObjectReceiveStream[SessionMessage]) -> None:
    assert process.stdin is not None
    async for each in messages:
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError, OSError):  # `_receive` reports it
            await process.stdin.send(
                each.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n"
            )


async def _receive(
    process: Process, deliver: MemoryObjectSendStream[SessionMessage | Exception], lost: Callable[[str], None]
) -> None:
    assert process.stdout is not None and process.stderr is not None
    lines, last_words = BufferedByteReceiveStream(process.stdout), bytearray()
    async with anyio.create_task_group() as group:
        group.start_soon(_keep_end, process.stderr, last_words)
        try:
            while True:
                line = await lines.receive_until(b"\n", MESSAGE_BYTES)
                # Many servers also print banners and logs here.
                with suppress(ValueError, anyio.BrokenResourceError):
                    text = line.decode(errors="replace")
                    await deliver.send(
                        SessionMessage(jsonrpc_message_adapter.validate_json(text, by_name=False))
                    )
        except anyio.DelimiterNotFound:
            reason = f"it sent a message of more than {MESSAGE_BYTES >> 20} MiB"
        except anyio.IncompleteRead:
            reason = "it ended"
        group.cancel_scope.deadline = anyio.current_time() + 1
    words = " ".join(last_words.decode(errors="replace").split())
    lost(f"{reason}, after printing: {words}" if words else reason)
    deliver.close()


async def _keep_end(stream: ByteReceiveStream, kept: bytearray) -> None:
    async for chunk in stream:
        kept[:] = (kept + chunk)[-400:]
