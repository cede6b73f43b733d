"""One session's HTTP connection to a provider."""

import json
import re
import ssl
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import anyio
import httpx2

from veil.core.errors import EngineError
from veil.core.events import EngineEvent
from veil.process.proxies import is_local, proxy_for
from veil.settings.providers import OpenAIProvider
from veil_engines.openai.failures import failure
from veil_engines.openai.reply import StreamedReply

if TYPE_CHECKING:
    import openai

MAX_EVENT = 32 * 2**20
MAX_STREAM = 256 * 2**20
_CONNECT_SECONDS = 15
_USAGE_SECONDS = 5  # how long a finished reply waits for its usage
_CLOSE_SECONDS = 0.25  # and after [DONE] for the end of the body, which makes the connection reusable
_SLACK_SECONDS = 0.005  # events come in bursts, and setting a timer costs as much as reading one


@cache
def _client_class() -> "type[openai.AsyncOpenAI]":
    """The package is slow to import, so call this in a thread first."""
    import openai

    class BareClient(openai.AsyncOpenAI):
        @property
        def default_headers(self) -> dict[str, str | openai.Omit]:
            """Without those that the package takes from OPENAI_ORG_ID, _PROJECT_ID and _CUSTOM_HEADERS."""
            return {"Content-Type": "application/json", "Accept": "application/json", "User-Agent": "veil"}

    return BareClient


@cache
def _tls(needed: bool) -> ssl.SSLContext:
    """Loading the trusted certificates is slow, so all sessions share them and plain HTTP goes without."""
    return httpx2.create_ssl_context() if needed else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class ApiConnection:
    """Opens on first use. Each session has a pool of its own, since a pool scans all its connections on
    every request. Every failure is a classified `EngineError`.
    """

    def __init__(self, provider: OpenAIProvider) -> None:
        self._provider = provider
        self._key = (provider.api_key or "").strip()
        self._client: openai.AsyncOpenAI | None = None

    async def stream(
        self, route: str, body: bytes, reply: StreamedReply, emit: Callable[[EngineEvent], Awaitable[None]]
    ) -> StreamedReply:
        """Send one request and emit its deltas. Returns only a reply that the server has finished."""
        client, idle = await self.open(), self._provider.idle_timeout
        with self._classified(), anyio.move_on_after(idle) as watchdog:
            response = await client.post(
                self._address_of(route),
                content=body,
                cast_to=httpx2.Response,
                stream=True,
                options=self._options,
            )
            try:
                await self._read(response, reply, watchdog, emit)
            except httpx2.RequestError:
                if not reply.finished:
                    raise
            finally:
                if not response.is_closed:
                    with anyio.CancelScope(shield=True):
                        await response.aclose()
        if reply.finished:
            return reply
        if watchdog.cancelled_caught and not reply.closed:
            raise EngineError("silent", f"Nothing came for {idle:g} s. For a slow model, raise idle_timeout.")
        raise EngineError("transient", "The stream ended before the reply was complete.")

    async def fetch(self, path: str, post: Any = None, seconds: float = _CONNECT_SECONDS) -> Any:
        """The decoded JSON of a route, or None if it is not JSON. A path with a leading / is beside /v1."""
        client = await self.open()
        if path.startswith("/"):
            path = self.address.rstrip("/").removesuffix("/v1") + path
        with self._classified(), anyio.move_on_after(min(seconds, self._provider.idle_timeout)):
            if post is None:
                response = await client.get(path, cast_to=httpx2.Response, options=self._options)
            else:
                response = await client.post(path, body=post, cast_to=httpx2.Response, options=self._options)
            with suppress(ValueError, RecursionError):
                return response.json()
            return None
        raise EngineError("silent", f"{self.address} does not answer.")

    async def close(self) -> None:
        if self._client is not None:
            with anyio.CancelScope(shield=True):
                await self._client.close()

    @cached_property
    def is_hosted(self) -> bool:
        """False for what may be a server that the user runs."""
        return self._provider.base_url.startswith("https://") and not is_local(self._provider.base_url)

    @cached_property
    def address(self) -> str:
        """The base URL, without any password or query."""
        return str(self._url.copy_with(userinfo=b"", query=None))

    async def _read(
        self,
        response: httpx2.Response,
        reply: StreamedReply,
        watchdog: anyio.CancelScope,
        emit: Callable[[EngineEvent], Awaitable[None]],
    ) -> None:
        kind = response.headers.get("content-type", "")
        if "html" in kind:
            raise EngineError("unavailable", f"{self.address} serves a web page, not an API. Check base_url.")
        if kind.startswith("application/json"):  # a gateway that does not stream, or fails with HTTP 200
            await response.aread()
            for delta in reply.add(response.text):
                await emit(delta)
            return
        response.headers["content-type"] = "text/event-stream"
        patience, size = self._provider.idle_timeout, 0
        async for event in httpx2.EventSource(response, MAX_EVENT):
            if reply.closed or not event.data or event.event == "ping":
                continue
            if (size := size + len(event.data)) > MAX_STREAM:
                raise EngineError("rejected", f"The reply is longer than {MAX_STREAM >> 20} MiB.")
            for delta in reply.add(event.data, is_error=event.event == "error"):
                await emit(delta)
            if reply.closed or reply.finished:
                patience = min(patience, _CLOSE_SECONDS if reply.closed else _USAGE_SECONDS)
            if abs((due := anyio.current_time() + patience) - watchdog.deadline) > _SLACK_SECONDS:
                watchdog.deadline = due

    @contextmanager
    def _classified(self) -> Iterator[None]:
        import openai

        try:
            try:
                yield
            except openai.APIStatusError as error:
                raise failure(error.status_code, _decoded(error.response), error.response.headers) from None
            except (openai.APIConnectionError, httpx2.RequestError) as error:
                cause = error.__cause__ if isinstance(error, openai.APIConnectionError) else error
                raise self._broken(cause) from None
        except EngineError as error:
            if len(self._key) >= 8:  # servers quote the key that they refuse
                error.args = (str(error).replace(self._key, "[api_key]"),)
            raise

    def _broken(self, cause: BaseException | None) -> EngineError:
        reason = str(cause or "").rstrip(".") or type(cause).__name__
        if isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError):
            advice = "Check base_url, and that the server is running."
            return EngineError("unavailable", f"Cannot connect to {self.address}: {reason}. {advice}")
        return EngineError("transient", f"The connection broke: {reason}.")

    @cached_property
    def _url(self) -> httpx2.URL:
        with suppress(httpx2.InvalidURL):
            url = httpx2.URL(self._provider.base_url.strip())
            if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16:
                return url.copy_with(path=re.sub(r"(/chat/completions|/responses)?/*$", "", url.path))
        raise EngineError("unavailable", "base_url must be an address such as http://localhost:8080/v1.")

    def _address_of(self, route: str) -> str:
        """Given only the route, the package would parse two more URLs for each request."""
        return f"{self._base}/{route}"

    @cached_property
    def _base(self) -> str:
        return str(self._url.copy_with(query=None, fragment=None)).rstrip("/")

    @cached_property
    def _options(self) -> "openai.RequestOptions":
        import openai

        headers = {name.title(): value.strip() for name, value in self._provider.headers.items()}
        if self._key:
            headers.setdefault("Authorization", f"Bearer {self._key}")
        for name, value in headers.items():
            if not ((name + value).isascii() and (name + value).isprintable()):
                problem = f"The header {name!r} holds a character that HTTP does not allow."
                raise EngineError("auth", f"{problem} Check the provider's api_key and headers.")
        return {"headers": {"Authorization": openai.omit, **headers}}

    async def open(self) -> "openai.AsyncOpenAI":
        if self._client is None:
            self._client = await anyio.to_thread.run_sync(self._new_client, abandon_on_cancel=True)
        return self._client

    def _new_client(self) -> "openai.AsyncOpenAI":
        url = self._url
        try:
            # Redirects are not followed: they would carry `headers`, and any key in them, to another host.
            http = httpx2.AsyncClient(
                verify=_tls(url.scheme == "https"),
                proxy=proxy_for(str(url)),
                trust_env=False,
                limits=httpx2.Limits(keepalive_expiry=60),
            )
        except (ImportError, OSError, ValueError, httpx2.InvalidURL) as error:
            problem = f"The proxy or certificate variables of the environment are unusable: {error}"
            raise EngineError("unavailable", problem) from None
        return _client_class()(
            base_url=url.copy_with(query=None),
            default_query=dict(url.params),
            # Anything left unset is read from an OPENAI_* variable. The real key is in `_options`.
            api_key="unused",
            admin_api_key="",
            max_retries=0,
            timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
            http_client=http,
        )


def _decoded(response: httpx2.Response) -> Any:
    try:
        return json.loads(response.text)
    except (ValueError, RecursionError):
        return "" if "html" in response.headers.get("content-type", "") else response.text
