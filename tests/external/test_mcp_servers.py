"""The MCP client against the protocol's reference servers, which .ci/install-programs installs."""

import shutil
import sys
from pathlib import Path

from tests.cli.samples import PNG
from tests.support import veil_json
from tests.tools.calling import Caller, toolbox, write
from tests.tools.test_mcp import Answering
from veil.testing import Call

NODE = shutil.which("node")  # looked up before the tests' PATH is cut down
SERVER = Path(sys.prefix, "node/node_modules/@modelcontextprotocol/server-everything/dist/index.js")
FILESYSTEM = SERVER.parents[2] / "server-filesystem/dist/index.js"


async def test_the_reference_server(children, monkeypatch, project):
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

        first = (await call("mcp__all__list_resources")).split()[0]
        assert (await call("mcp__all__read_resource", uri=first)).startswith(f"[{first}]\n#")
        assert "Paris" in (await box.expand_prompt("mcp__all__args-prompt", "Paris")).text
        assert project.as_uri() in await call("mcp__all__get-roots-list")
        assert "declined" in await call("mcp__all__trigger-elicitation-request")
        user = Answering("Ann", "yes", *[""] * 20)
        assert "Name: Ann" in await Caller(children, box, asker=user)("mcp__all__trigger-elicitation-request")

        await box.reconnect("all")
        assert await call("mcp__all__echo", message="again") == "Echo: again"


async def test_the_filesystem_server(children, project, home):
    write({"a.txt": "one\ntwo\n", "a.png": PNG})
    bare = {"command": NODE, "args": [str(FILESYSTEM)]}
    servers = {"bare": bare, "chosen": bare | {"args": [str(FILESYSTEM), str(home)]}}
    async with toolbox(children, mcp_servers=servers) as box:
        call = Caller(children, box)
        assert await call("mcp__bare__list_allowed_directories") == f"Allowed directories:\n{project}"
        assert await call("mcp__chosen__list_allowed_directories") == f"Allowed directories:\n{home}"
        image = await call.output("mcp__bare__read_media_file", path="a.png")
        assert (image.text, len(image.images)) == ("[An image]", 1)
        await box.reconnect("bare")
        assert await call("mcp__bare__read_text_file", path="a.txt") == "one\ntwo\n"


def test_a_denied_file_is_denied_through_the_filesystem_server(chain):
    write({".env": "the-marker", "uv.lock": "pinned"})
    calls = [
        Call("mcp__fs__read_text_file", path=".env"),
        Call("mcp__fs__read_multiple_files", paths=["uv.lock", "./.env"]),
        Call("mcp__fs__move_file", source=".env", destination="open.txt"),
        Call("mcp__fs__write_file", path="uv.lock", content=""),
    ]
    (model,) = chain(
        [*calls, Call("mcp__fs__read_text_file", path="uv.lock"), "Done."],
        mcp_servers={"fs": {"command": NODE, "args": [str(FILESYSTEM)]}},
        permissions={"deny": ["read_file(.env)", "edit_file(*.lock)"]},
    )
    assert len(veil_json("task", "Go")["denied"]) == len(calls)
    assert "pinned" in repr(model.requests) and "the-marker" not in repr(model.requests)
