import re
import sys
from dataclasses import replace
from pathlib import Path

from tests.chat.seat import CTRL_C, DOWN, chat
from tests.support import configure
from veil.app import open_runtime
from veil.cli.chat.commands import COMMANDS
from veil.core.sessions import SessionInfo


async def test_choices_reach_the_model(model):
    configure("default", providers={"local": model.provider(), "other": model.provider(model="second")})
    async with chat() as seat:
        seat.type("/prov")
        await seat.see("List the providers")
        seat.type("\t o")
        await seat.see("other openai")
        await seat.do("\t", "Next: other (second), then local (scripted).")
        await seat.do("/model big", "other (big)")
        await seat.do("/effort high", "Effort: high.")
        await seat.do("/mode PLAN", "Mode: plan.")
        await seat.do("/provider lokal", "Did you mean 'local'?")
        await seat.do("/mode plna", "Did you mean 'plan'?")
        await seat.do("/rewnid", "Did you mean /rewind?")
        assert seat.status_line.startswith("default · other · big · high · plan mode")
        await seat.do("/usr/bin/x fails", "Heard /usr/bin/x fails.")
        await seat.do("/provider local only", "Next: local (scripted).")
        await seat.do("/usage", "default on other")
        await seat.send("/exit", "Resume with")
    [seen] = model.requests
    assert (seen.model, seen.effort) == ("big", "high") and "# Plan mode" in seen.system


async def test_rewind_fork_new_resume_and_compact(model):
    async with chat() as seat:
        await seat.do("/rewind", "There is no message to take back.")
        await seat.do("one", "Heard one.")
        await seat.do("two", "Heard two.")
        await seat.do("/rewind 3", "from 1 to 2.")
        await seat.do("/rewind", "Rewound to before “two”.")
        await seat.do(" again", "Heard two again.")
        assert model.requests[-1].texts("user") == ["one", "two again"]
        await seat.do("/rename The first", "Renamed")
        await seat.do("/fork 1", "goes back.")
        first = re.search(r"/resume\s+(\w{16})", seat.text)[1]
        await seat.do("forked", "Heard forked.")
        assert model.requests[-1].texts("user") == ["one", "forked"]
        await seat.do("/new nobody", "nobody'")
        await seat.do("/new", "A new session.")
        await seat.do("/resume zzzz", "no session")
        await seat.send("/resume", f"2 {first[:8]}")
        await seat.do(DOWN, f"Session {first}: The first")
        await seat.do("/resume 1", "Heard forked.")
        await seat.do("/resume 1", f"Session {first}: The first")
        model.reply = lambda seen: "In short."
        await seat.do("/compact", "Compacted")
        await seat.do("three", "In short.")
        assert "Heard one." not in model.requests[-1]
    assert seat.text.endswith(first)


async def test_resume_lists_the_users_sessions_however_many_a_batch_has_added(model):
    async with open_runtime() as runtime:
        own = SessionInfo(session_id="", title="Mine", cwd=runtime.place.cwd)
        for info in [own, *[replace(own, title="An item", origin="batch:1")] * 61]:
            await runtime.sessions.add(info, [])
    async with chat() as seat:
        await seat.send("/resume", "Mine")
        assert "An item" not in seat.text
        seat.type(CTRL_C)
        await seat.until(lambda: "Mine" not in seat.text)


async def test_mcp_servers_are_listed_and_switched(model):
    small = {
        "command": sys.executable,
        "args": ["-S", str(Path(__file__).parents[1] / "tools/small_server.py")],
    }
    configure(providers={"local": model.provider()}, mcp_servers={"small": small})
    async with chat() as seat:
        await seat.do("/mcp", "small connected: 8 tools")
        await seat.do("/mcp off small", "small off")
        await seat.do("without", "Heard without.")
        await seat.do("/mcp reconnect small", "connected")
        await seat.do("with", "Heard with.")
        await seat.do("/mcp on big", "no MCP server named big")
        seat.type_bytes(b"caf\xe9\r")
        await seat.see("That is not UTF-8.")
        seat.type(CTRL_C + CTRL_C)
        await seat.see("Ctrl-D leaves.")
    assert ["mcp__small__echo" in seen.tools for seen in model.requests] == [False, True]


def test_every_command_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "chat.md").read_text()
    assert set(re.findall(r"^\| `(/\w+)", page, re.MULTILINE)) == set(COMMANDS)
