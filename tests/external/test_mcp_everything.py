"""The MCP client against the protocol's reference server.

Needs: npm install --prefix .venv/node @modelcontextprotocol/server-everything
"""

import shutil
import sys
from pathlib import Path

from tests.tools.calling import Caller, toolbox

NODE = shutil.which("node")  # looked up before the tests' PATH is cut down
SERVER = Path(sys.prefix, "node/node_modules/@modelcontextprotocol/server-everything/dist/index.js")


async def test_the_reference_server(children, monkeypatch):
    monkeypatch.setenv("STRAY_KEY", "dummy")
    entry = {"command": NODE, "args": [str(SERVER), "stdio"], "env": {"GIVEN": "yes"}}
    async with toolbox(children, mcp_servers={"all": entry}) as box:
        call = Caller(children, box)
        assert await call("mcp__all__echo", message="héllo") == "Echo: héllo"
        assert "5" in await call("mcp__all__get-sum", a=2, b=3)
        assert "'b' is a required property" in await call.error("mcp__all__get-sum", a=2)
        assert (await call.output("mcp__all__get-tiny-image")).images[0].media_type == "image/png"
        assert "temperature" in await call("mcp__all__get-structured-content", location="Chicago")
        assert "[A link to demo://" in await call("mcp__all__get-resource-links", count=1)
        assert "plaintext resource" in await call("mcp__all__get-resource-reference")
        assert "completed" in await call("mcp__all__trigger-long-running-operation", duration=0.1, steps=2)
        environment = await call("mcp__all__get-env")
        assert "GIVEN" in environment and "STRAY_KEY" not in environment

        await box.reconnect("all")
        assert await call("mcp__all__echo", message="again") == "Echo: again"
