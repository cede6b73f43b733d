"""HTTP for the web tools: only to addresses that were checked, and only so many bytes."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import anyio
import httpx2

from veil.core.errors import ToolError
from veil.process.proxies import proxy_for

SECONDS = 30
BODY_BYTES = 4 << 20
REDIRECTS = 10

_HEADERS = {"User-Agent": "Veil", "Accept": "text/markdown, text/html;q=0.9, */*;q=0.5"}
_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
_NOT_PUBLIC = (
    ip_network("192.0.0.0/24"),  # Python before 3.11.10 calls most of it global
    ip_network("168.63.129.16/32"),  # Azure's host services
)


@dataclass(frozen=True, slots=True)
class WebPage:
    url: str
    status: int
    media_type: str
    charset: str | None
    encoding: str
    """The charset if Python knows it, else UTF-8."""
    body: bytes
    cut: bool
    location: str | None
    """Where it redirects to."""


def is_public(address: str) -> bool:
    """Whether this IP address is on the open internet. IPv4 inside IPv6 is judged as IPv4."""
    ip = ip_address(address)
    if isinstance(ip, IPv6Address):
        inner = IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour
        return is_public(str(inner)) if inner else ip in _UNICAST and ip.is_global
    return ip.is_global and not ip.is_multicast and not any(ip in network for network in _NOT_PUBLIC)


async def fetch(address: str, *, allow_private: bool) -> WebPage:
    """GET it. A redirect to another host or port is returned, not followed, since no rule has seen it."""
    with _explained():
        url = httpx2.URL(address)
        for _ in range(REDIRECTS + 1):
            page = await _get(url, allow_private)
            if page.location is None or not _stays(url, target := httpx2.URL(page.location)):
                return page
            url = target
    raise ToolError(f"The page redirects more than {REDIRECTS} times.")


def _stays(url: httpx2.URL, target: httpx2.URL) -> bool:
    return (target.host, target.port) == (url.host, url.port) and target.scheme in (url.scheme, "https")


@contextmanager
def _explained() -> Iterator[None]:
    try:
        with anyio.fail_after(SECONDS):
            yield
    except TimeoutError:
        raise ToolError(f"The server did not answer within {SECONDS} seconds.") from None
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError) as error:
        raise ToolError(f"The request failed: {str(error) or type(error).__name__}") from None


async def _resolve(url: httpx2.URL, allow_private: bool) -> list[str]:
    found = await anyio.getaddrinfo(url.raw_host, None, type=socket.SOCK_STREAM)
    addresses = list(dict.fromkeys(entry[4][0] for entry in found))
    if not allow_private and not all(map(is_public, addresses)):
        raise ToolError(
            f"{url.host} is a private or local address. The user can allow those with web.allow_private."
        )
    return addresses


async def _get(url: httpx2.URL, allow_private: bool) -> WebPage:
    proxy = proxy_for(str(url))
    if proxy and allow_private:
        return await _get_from(url, url.host, proxy)
    try:
        addresses = await _resolve(url, allow_private)
    except socket.gaierror as error:
        advice = " The proxy may know it: the user can allow that with web.allow_private." if proxy else ""
        raise ToolError(f"The request failed: {url.host} cannot be looked up: {error}.{advice}") from None
    # A proxy looks the name up again, and only a certificate shows that it has reached the same server.
    if proxy and url.scheme == "https":
        return await _get_from(url, url.host, proxy)
    for address in addresses[:-1]:
        try:
            return await _get_from(url, address)
        except (httpx2.ConnectError, httpx2.ConnectTimeout):
            continue
    return await _get_from(url, addresses[-1])


async def _get_from(url: httpx2.URL, address: str, proxy: str | None = None) -> WebPage:
    """Connects to the address itself. Looking the name up again could give another answer."""
    # With a transport of its own, the client reads no proxy from the environment. Making one is slow.
    transport = await anyio.to_thread.run_sync(lambda: httpx2.AsyncHTTPTransport(proxy=proxy))
    async with (
        httpx2.AsyncClient(transport=transport) as client,
        client.stream(
            "GET",
            url.copy_with(host=address),
            headers={**_HEADERS, "Host": url.netloc.decode()},
            extensions={} if proxy else {"sni_hostname": url.raw_host.decode()},
            timeout=httpx2.Timeout(None, connect=5),
        ) as response,
    ):
        body = bytearray()
        async for chunk in response.aiter_bytes():
            body += chunk
            if len(body) > BODY_BYTES:
                break
        return WebPage(
            url=str(url),
            status=response.status_code,
            media_type=response.headers.get("content-type", "").partition(";")[0].strip().lower(),
            charset=response.charset_encoding,
            encoding=response.encoding or "utf-8",
            body=bytes(body[:BODY_BYTES]),
            cut=len(body) > BODY_BYTES,
            location=str(url.join(response.headers["location"])) if response.has_redirect_location else None,
        )
