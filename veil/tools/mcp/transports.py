"""The ways to reach a server: a child's standard streams, streamable HTTP, and the older HTTP with SSE."""

import json
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
import httpx2
from anyio.abc import Process
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp.client import Transport
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from veil.core.encoding import too_deep
from veil.process import proxies, stdio
from veil.process.children import Children
from veil.settings.places import expand_user
from veil.settings.sections import McpServer

MAX_DEPTH = 200
"""The most that pydantic parses."""

_Incoming = SessionMessage | Exception


class _Bounded(httpx2.AsyncByteStream):
    """A reply's body, decoded. The SDK limits only the events of a stream."""

    def __init__(self, response: httpx2.Response) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._response.aiter_bytes():
            if (size := size + len(chunk)) > stdio.MAX_LINE:
                raise httpx2.StreamError(f"it sent a reply of more than {stdio.MAX_LINE >> 20} MiB")
            yield chunk

    async def aclose(self) -> None:
        await self._response.aclose()


def _bounded(response: httpx2.Response) -> httpx2.Response:
    if response.headers.get("content-type", "").lower().startswith("text/event-stream"):
        return response
    headers = response.headers.copy()
    headers.pop("content-encoding", None)
    return httpx2.Response(
        response.status_code, headers=headers, stream=_Bounded(response), extensions=response.extensions
    )


class _ProxyRule(httpx2.AsyncBaseTransport):
    """Applies the rule to each request, since a local server may have its logins done by a remote one."""

    def __init__(self) -> None:
        self._by_proxy: dict[str | None, httpx2.AsyncHTTPTransport] = {}

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        proxy = proxies.proxy_for(str(request.url))
        if proxy not in self._by_proxy:
            # Making one reads the certificates.
            made = await anyio.to_thread.run_sync(lambda: httpx2.AsyncHTTPTransport(proxy=proxy))
            self._by_proxy.setdefault(proxy, made)
        return _bounded(await self._by_proxy[proxy].handle_async_request(request))

    async def aclose(self) -> None:
        for transport in self._by_proxy.values():
            await transport.aclose()


def http_client(
    headers: Mapping[str, str] | None = None, auth: httpx2.Auth | None = None
) -> httpx2.AsyncClient:
    return httpx2.AsyncClient(
        headers={name: value for name, value in (headers or {}).items() if value},
        auth=auth,
        timeout=httpx2.Timeout(30, read=None),
        transport=_ProxyRule(),
    )


def over_http(settings: McpServer, client: httpx2.AsyncClient) -> Transport:
    """The caller closes `client`, and leaves opening it to its first request."""
    assert settings.url is not None
    if settings.type == "sse":
        return sse_client(
            settings.url, httpx_client_factory=lambda *_, **__: client, max_sse_event_size=stdio.MAX_LINE
        )
    return streamable_http_client(
        settings.url, http_client=client, max_sse_event_size=stdio.MAX_LINE, keep_open_on_network_error=True
    )


@asynccontextmanager
async def over_stdio(
    settings: McpServer,
    children: Children,
    cwd: Path,
    environ: Mapping[str, str],
    lost: Callable[[str], None],
) -> AsyncIterator[tuple[MemoryObjectReceiveStream[_Incoming], MemoryObjectSendStream[SessionMessage]]]:
    """`lost` gets the reason if the server ends first. The SDK's own transport would outlive a SIGKILL."""
    assert settings.command is not None
    if not cwd.is_dir():
        raise ValueError(f"its cwd {cwd} is no folder")
    env = proxies.for_child(stdio.allowlisted(environ) | settings.env)
    deliver, incoming = anyio.create_memory_object_stream[_Incoming]()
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
    process: Process, deliver: MemoryObjectSendStream[_Incoming], lost: Callable[[str], None]
) -> None:
    assert process.stdout is not None and process.stderr is not None
    reason, last_words = "it ended", stdio.Tail(400)
    async with anyio.create_task_group() as group:
        group.start_soon(last_words.follow, process.stderr)
        try:
            async for line in stdio.lines(process.stdout):
                # Many servers also print banners and logs here.
                with suppress(ValueError, anyio.BrokenResourceError):
                    await deliver.send(_message(line.decode(errors="replace")))
        except stdio.LineTooLong as error:
            reason = f"it sent {error}"
        except RecursionError:  # if it were passed over, its call would wait for its timeout
            reason = f"it sent a message more than {MAX_DEPTH} levels deep"
        group.cancel_scope.deadline = anyio.current_time() + 1
    words = " ".join(str(last_words).split())
    lost(f"{reason}, after printing: {words}" if words else reason)
    deliver.close()


def _message(line: str) -> SessionMessage:
    try:
        return SessionMessage(jsonrpc_message_adapter.validate_json(line, by_name=False))
    except ValueError:
        if too_deep(value := json.loads(line), MAX_DEPTH):
            raise RecursionError from None
        # JavaScript leaves half a surrogate pair where it cuts a text, and pydantic refuses that.
        whole = json.dumps(value, ensure_ascii=False).encode(errors="replace")
        return SessionMessage(jsonrpc_message_adapter.validate_json(whole, by_name=False))
