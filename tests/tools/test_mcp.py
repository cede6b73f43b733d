"""The MCP client, against a small server on stdio and the SDK's own server over HTTP."""

import json
import re
import socket
import sys
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import anyio
import psutil
import pytest
import uvicorn
from hypothesis import given
from hypothesis import strategies as st
from mcp.server.mcpserver import Context, MCPServer

from tests.support import wait_for
from tests.tools.calling import Caller, names, toolbox
from veil.core.errors import NotFound
from veil.tools.mcp.remote import offered_schema, tool_name

SMALL = {"command": sys.executable, "args": ["-S", str(Path(__file__).with_name("small_server.py"))]}


async def until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.01)


async def test_a_stdio_server(children, monkeypatch):
    monkeypatch.setenv("GIVEN", "for the server")
    monkeypatch.setenv("STRAY", "not for it")
    async with toolbox(children, mcp_servers={"s": SMALL | {"env": {"TOKEN": "${GIVEN}"}}}) as box:
        call, before = Caller(children, box), box.offered([])
        assert await call("mcp__s__echo", text="é" * 1_000_000) == "é" * 1_000_000
        assert await call.error("mcp__s__echo", text="fail") == "fail"
        assert "$.text: 1 is not of type 'string'" in await call.error("mcp__s__echo", text=1)
        assert await call("mcp__s__a_b") == "a_b"
        odd = [name for name in box.servers()[0].tools if re.search("_[0-9a-f]{8}$", name)]
        assert [await call(name) for name in odd] == ["a.b", "x" * 80]
        about = json.loads(await call("mcp__s__about"))
        assert about["TOKEN"] == "for the server" and not {"STRAY", "GIVEN"} & set(about)

        await call("mcp__s__grow")
        await until(lambda: box.get("mcp__s__grown"))
        assert set(before) < set(box.offered([]))
    assert not psutil.pid_exists(about["pid"])


async def test_switching_dying_and_reconnecting(children):
    warnings, servers = [], {"s": SMALL | {"enabled": False, "timeout": 1}}
    async with toolbox(children, warnings, mcp_servers=servers, agent={"tools": ["mcp__s"]}) as box:
        call = Caller(children, box)
        assert (box.servers()[0].state, box.offered([])) == ("off", ())
        await box.switch("s", True)
        assert "No answer within 1 seconds" in await call.error("mcp__s__hang")
        pid = json.loads(await call("mcp__s__about"))["pid"]
        await box.switch("s", False)
        assert not psutil.pid_exists(pid) and box.offered([]) == () and warnings == []

        await box.switch("s", True)
        assert "unknown; check before repeating" in await call.error("mcp__s__die")
        await until(lambda: not box.offered([]))
        assert warnings == ["The MCP server s is not available: it ended, after printing: out of luck"]
        assert box.servers()[0].state == "failed"
        await box.reconnect("s")
        assert await call("mcp__s__echo", text="back") == "back"
        with pytest.raises(NotFound, match="has: s"):
            await box.reconnect("t")


async def test_a_server_that_cannot_start_costs_one_warning(children, monkeypatch, capfd):
    monkeypatch.setattr("veil.tools.mcp.server.START_SECONDS", 2)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        broken = {
            "absent": ({"command": "no-such-program"}, "no-such-program"),
            "unset": ({"command": "${NOT_SET}"}, "NOT_SET"),
            "quits": ({"command": "sh", "args": ["-c", "echo bad token >&2"]}, "bad token"),
            "silent": ({"command": "sleep", "args": ["600"]}, "did not answer"),
            "down": ({"url": f"http://127.0.0.1:{unheard.getsockname()[1]}/mcp"}, "onnect"),
        }
        warnings, servers = [], {name: entry for name, (entry, _) in broken.items()}
        async with toolbox(children, warnings, mcp_servers=servers | {"good": SMALL}) as box:
            assert await Caller(children, box)("mcp__good__echo", text="fine") == "fine"
            errors = {server.name: server.error for server in box.servers()}
    assert [name for name, (_, cause) in broken.items() if cause not in errors[name]] == [], errors
    assert len(warnings) == len(broken) and capfd.readouterr() == ("", "")


async def test_an_error_in_the_block_comes_out_as_itself(children):
    with pytest.raises(NotFound):
        async with toolbox(children, mcp_servers={"s": SMALL}):
            raise NotFound("mine")


@contextmanager
def serving(app, port=0):
    with socket.create_server(("127.0.0.1", port)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            wait_for(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        finally:
            server.should_exit = True
            thread.join()


async def test_an_http_server(children, monkeypatch):
    server = MCPServer("web")

    def later() -> str:
        return "added"

    @server.tool()
    async def whoami(context: Context) -> str:
        server.add_tool(later)
        await context.notify_tools_changed()
        return context.request_context.request.headers["authorization"]

    monkeypatch.setenv("TOKEN", "dummy")
    with serving(server.streamable_http_app()) as url:
        entry = {"url": url, "headers": {"Authorization": "Bearer ${TOKEN}"}}
        async with toolbox(children, mcp_servers={"web": entry}, agent={"tools": ["mcp__*"]}) as box:
            assert names(box.offered([])) == ["mcp__web__whoami"]
            assert await Caller(children, box)("mcp__web__whoami") == "Bearer dummy"
            await until(lambda: box.get("mcp__web__later"))


async def test_an_http_server_that_goes_away(children):
    def app():
        server = MCPServer("web")
        server.add_tool(lambda: "pong", name="ping")
        return server.streamable_http_app()

    warnings = []
    with ExitStack() as running:
        url = running.enter_context(serving(app()))
        async with toolbox(children, warnings, mcp_servers={"web": {"url": url}}) as box:
            call = Caller(children, box)
            running.close()
            assert "was lost" in await call.error("mcp__web__ping")
            with serving(app(), urlsplit(url).port):
                assert await call("mcp__web__ping") == "pong" and warnings == []
            assert "was lost" in await call.error("mcp__web__ping")
            assert "not connected" in await call.error("mcp__web__ping")
            assert len(warnings) == 1 and box.servers()[0].state == "failed"


@given(st.text(), st.text())
def test_any_name_becomes_valid_for_every_provider(server, tool):
    first = tool_name(server, tool)
    for name in (first, tool_name(server, tool, {first})):
        assert re.fullmatch("[A-Za-z0-9_-]{1,64}", f"mcp__veil__{name}")


def test_a_schema_is_offered_as_a_plain_object():
    either = {"oneOf": [{"properties": {"a": {}}, "required": ["a"]}, {"properties": {"b": {}}}]}
    assert offered_schema(either) == {"type": "object", "properties": {"a": {}, "b": {}}}
