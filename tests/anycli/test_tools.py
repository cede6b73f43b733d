"""A CLI's own tools under a policy, and Veil's tools through the loopback server."""

import json
import socket
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.anycli.support import COUNT, ask, call, failure, opened
from veil.core.events import ToolStarted

DENY = {"permissions": {"deny": ["bash(touch *)"]}}
MCP = {"bundle_mcp": True, "native_tool_mode": "none"}


@pytest.mark.parametrize(
    ("settings", "fields", "reason"),
    [
        (DENY, {}, "the rule bash(touch *)"),
        ({"permissions": {"mode": "plan"}}, {"bundle_mcp": True}, "plan mode"),
        ({"hooks": {"PreToolUse": [{"hooks": [{"type": "command", "command": "true"}]}]}}, {}, "hooks"),
        (DENY, {"native_tool_mode": "selectable"}, "the rule"),
        ({}, {"native_tools": False}, "needs its own tools off"),
    ],
)
async def test_it_never_runs_unguarded(acme, settings, fields, reason):
    acme.declare("ok", settings=settings, **fields)
    error = failure(await ask())
    assert (error.kind, reason in error.message, acme.runs) == ("unsupported", True, [])


async def test_an_agent_with_few_tools_gets_no_more(acme, home):
    acme.declare("ok")
    (home / ".veil/agents/reader").mkdir(parents=True)
    (home / ".veil/agents/reader/agent.json").write_text('{"tools": ["read_file"]}')
    async with opened(agent="reader") as session:
        assert "the tools of the agent reader" in failure(await session.run("hi")).message


@pytest.mark.parametrize(
    ("settings", "fields", "off"),
    [({}, {}, False), (DENY, {"native_tools": True}, True), ({}, {"native_tools": False}, True)],
)
async def test_selectable_tools_go_off_when_they_must(acme, settings, fields, off):
    acme.declare(
        "ok", settings=settings, native_tool_mode="selectable", native_tools_off_args=["-x"], **fields
    )
    assert (await ask()).output == "ok"
    assert acme.runs[0].argv == ["-x"] * off


async def test_calls_are_gated_and_stored(acme, caplog):
    steps = [
        ("rpc", "tools/list", {}),
        (*call("bash", COUNT), "Bearer wrong"),
        (*call("bash", COUNT), ""),
        ("out", "Counting."),
        call("bash", {"command": "sleep 3.2; " + COUNT["command"]}),
        call("bash", {"command": "touch marker"}),
        call("nonsense", {}),
        ("out", "Done."),
    ]
    acme.declare(steps, "Again.", settings=DENY, watchdog=3, **MCP)
    async with opened() as session:
        task = await session.run("Count.")
        stored = [(m.text, [c.name for c in m.calls]) for m in session.messages if m.role == "assistant"]
        await session.run("Again.")
    assert (task.output, task.steps, len(task.denied)) == ("Done.", 4, 1)
    assert stored == [("Counting.", ["bash"]), ("", ["bash"]), ("", ["nonsense"]), ("Done.", [])]
    assert (Path("counter").read_text(), Path("marker").exists()) == ("ran\n", False)
    listed, wrong, missing, *results = acme.logged("replies")
    assert ("read_file" in [tool["name"] for tool in listed["tools"]], wrong, missing) == (True, 401, 401)
    assert [result["isError"] for result in results] == [False, True, True]
    first, second = (json.loads(*run.files.values())["mcpServers"]["veil"] for run in acme.runs)
    assert first["headers"] != second["headers"]
    assert first["headers"]["Authorization"].split()[1] not in str(acme.runs[0].argv)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", urlsplit(second["url"]).port))
    assert caplog.records == []


async def test_limits_hold_between_calls(acme, caplog):
    acme.declare([call("bash", COUNT)] * 5, bundle_mcp_mode="gemini-system-settings", **MCP)
    assert (await ask(max_steps=2)).status == "limit"
    assert Path("counter").read_text() == "ran\n" * 2
    assert caplog.records == []


async def test_steering_and_interrupts_reach_a_call(acme):
    acme.declare([call("bash", COUNT), call("bash", {"command": "sleep 600"})], **MCP)
    async with opened() as session:
        acts = iter([lambda: session.steer("Make it blue."), session.interrupt])
        session.subscribe(lambda event: isinstance(event, ToolStarted) and next(acts)())
        assert (await session.run("Paint.")).status == "interrupted"
        assert [result.is_error for m in session.messages for result in m.results] == [False, True]
    assert "<user_message>\nMake it blue." in acme.logged("replies")[0]["content"][0]["text"]


async def test_overlapping_calls_and_one_left_behind(acme):
    both = [
        call("bash", {"command": f"until [ -e go ]; do sleep 0.02; done; echo {word}"})[1:] for word in "ab"
    ]
    endless = call("bash", {"command": "touch started; sleep 600"})[1:]
    steps = [("side_by_side", *both), ("wait_for", str(acme.folder / "replies"), 2)]
    steps += [("side_by_side", endless), ("wait_for", "started"), ("out", "Leaving.")]
    acme.declare(steps, "Done.", session_arg="-s", **MCP)
    async with opened() as session:
        session.subscribe(lambda _: sum(len(m.calls) for m in session.messages) == 2 and Path("go").touch())
        task = await session.run("Go.")
    assert (task.status, task.steps) == ("completed", 4)
    assert acme.runs[0].argv[1] != acme.runs[1].argv[1]
    assert "was interrupted while it ran" in acme.runs[1].stdin


async def test_a_serialized_cli_can_be_summarised_for_in_mid_run(acme):
    big = call("bash", {"command": "yes word | head -4000"})
    runs = [big, big, big, ("out", "Done.")], "Summary."
    no_clearing = {"permissions": {"deny": ["history_read"]}}
    acme.declare(*runs, settings=no_clearing, serialize=True, context_window=4000, **MCP)
    assert (await ask()).output == "Done."
    assert "Write the summary now" in acme.runs[1].stdin


async def test_a_serialized_cli_does_not_wait_for_its_own_subagent(acme):
    acme.declare(
        [call("agent_spawn", {"prompt": "Help."}), ("out", "Done.")], "Helped.", serialize=True, **MCP
    )
    assert (await ask()).output == "Done."
    assert "Helped." in acme.logged("replies")[0]["content"][0]["text"]
