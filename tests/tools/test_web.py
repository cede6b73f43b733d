"""web_fetch and web_search against a server on loopback, and the address check as a pure function."""

import gzip
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.cli.samples import PNG
from tests.tools.calling import Caller, toolbox
from veil.tools.fetching import is_public

HTML = {"Content-Type": "text/html"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.headers["Host"], self.path))
        status, headers, body = self.server.pages.get(self.path.partition("?")[0], (404, {}, b"gone"))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.pages, server.seen, server.url = {}, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
async def call(children):
    async with toolbox(children, web={"allow_private": True}) as box:
        yield Caller(children, box)


def test_which_addresses_are_public():
    private = """0.0.0.0 127.0.0.1 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 224.0.0.1
        192.0.0.100 255.255.255.255 :: ::1 fe80::1%eth0 fd00::1 fec0::1 ff02::1 ::ffff:10.0.0.1 ::10.0.0.1
        64:ff9b::10.0.0.1 2002:a00:1:: 2001::1"""
    assert [address for address in private.split() if is_public(address)] == []
    assert all(
        map(is_public, ["93.184.216.34", "2606:2800::1", "::ffff:93.184.216.34", "64:ff9b::5db8:d822"])
    )


async def test_a_private_address_is_refused_however_it_is_spelled(children, site):
    async with toolbox(children) as box:
        for host in ("127.0.0.1", "localhost", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]"):
            url = f"http://{host}:{site.server_port}/"
            assert "web.allow_private" in await Caller(children, box).error("web_fetch", url=url)
    assert site.seen == []


async def test_the_policy_sees_one_spelling_of_a_url(call):
    validate = call.get("web_fetch").validate
    assert validate({"url": " HTTPS://Docs.Example.:443\\a b"})["url"] == "https://docs.example/a%20b"
    for url in ("file:///a", "docs.example", "http://me@docs.example/", ""):
        assert "Wrong arguments" in await call.error("web_fetch", url=url)


async def test_a_name_is_looked_up_once_and_that_address_is_used(call, site, monkeypatch):
    asked, resolve = [], socket.getaddrinfo

    def dns(host, *args, **options):
        asked.append(host)
        return resolve("127.0.0.1", *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", dns)
    site.pages["/"] = (200, {}, b"here")
    assert await call("web_fetch", url=f"http://site.test:{site.server_port}/") == "here"
    assert asked.count(b"site.test") + asked.count("site.test") == 1
    assert site.seen == [(f"site.test:{site.server_port}", "/")]


async def test_html_becomes_markdown(call, site):
    page = """<meta charset=iso-8859-1><title>Café</title><script>evil()</script><nav>menu</nav>
        <h1>Use</h1><p>See <a href="../api">my_api</a>.<pre>x = 1\n  y</pre>"""
    site.pages["/docs/a"] = (200, HTML, page.encode("latin-1"))
    assert await call("web_fetch", url=f"{site.url}/docs/a") == (
        f"Café\n\n# Use\n\nSee [my_api]({site.url}/api).\n\n```\nx = 1\n  y\n```"
    )


async def test_only_a_redirect_within_the_host_is_followed(call, site):
    elsewhere = f"http://localhost:{site.server_port}/end"
    site.pages["/end"] = (200, {}, b"arrived")
    for path, target in {"/near": "end", "/far": elsewhere, "/loop": "/loop"}.items():
        site.pages[path] = (302, {"Location": target}, b"")
    assert f"redirects to {elsewhere}" in await call("web_fetch", url=f"{site.url}/far")
    assert [path for _, path in site.seen] == ["/far"]
    assert await call("web_fetch", url=f"{site.url}/near") == "arrived"
    assert "more than 10 times" in await call.error("web_fetch", url=f"{site.url}/loop")


async def test_big_and_unreadable_answers(call, site):
    site.pages = {
        "/bomb": (200, {"Content-Encoding": "gzip"}, gzip.compress(b"x" * 1_000_000) * 1000),
        "/zip": (200, {"Content-Type": "application/zip"}, b"PK\0"),
        "/png": (200, {}, PNG),
        "/deep": (200, HTML, b"<div>" * 5000 + b"bottom"),
        "/codec": (200, {"Content-Type": "text/plain; charset=hex"}, b"zz"),
        "/corrupt": (200, {"Content-Encoding": "gzip"}, b"plain"),
    }
    assert (await call("web_fetch", url=f"{site.url}/bomb")).endswith("Continue with offset=30000.]")
    end = await call("web_fetch", url=f"{site.url}/bomb", offset=(4 << 20) - 2)
    assert end == "xx\n[Only the first 4 MiB were downloaded.]" and len(site.seen) == 1
    assert (await call.output("web_fetch", url=f"{site.url}/png")).images[0].media_type == "image/png"
    causes = {
        "zip": "application/zip",
        "none": "HTTP 404",
        "codec": "charset",
        "corrupt": "failed",
        "deep": "nested",
    }
    for path, cause in causes.items():
        assert cause in await call.error("web_fetch", url=f"{site.url}/{path}")


async def test_search_through_searxng(children, site):
    hits = [{"title": "A\ntitle", "url": "https://a.example/", "content": "About a."}]
    site.pages["/search"] = (200, {}, json.dumps({"results": hits}).encode())
    async with toolbox(children, web={"searxng_url": f"{site.url}/"}) as box:
        call = Caller(children, box)
        assert await call("web_search", query="a&b=c") == "A title\nhttps://a.example/\nAbout a."
        assert site.seen[0][1] == "/search?q=a%26b%3Dc&format=json"
        site.pages["/search"] = (403, HTML, b"<p>Forbidden")
        assert "search.formats" in await call.error("web_search", query="a")
