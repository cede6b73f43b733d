"""`veil mcp` as another agent meets it. A process costs seconds, so each test is a whole sitting."""

import json
import os
from contextlib import asynccontextmanager

import anyio
import psutil
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client

from tests.support import VEIL, configure, wait_for
from veil.app import open_runtime
from veil.core.tasks import TurnOptions
from veil.mcp_server.jobs import MOST_RUNNING
from veil.runtime.askers import Postponing
from veil.testing import Call, Fail, ScriptedModel, script


class Caller:
    def __init__(self, client):
        self.client, self.progress = client, []

    async def __call__(self, tool, **arguments):
        async def note(progress, total, message):
            self.progress.append(message)

        self.result = await self.client.call_tool(tool, arguments, progress_callback=note)
        assert not self.result.is_error, self.result.content
        assert json.loads(self.result.content[0].text) == self.result.structured_content
        return self.result.structured_content

    async def refused(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert result.is_error, result.content
        return result.content[0].text


@pytest.fixture
def connect(tmp_path):
    @asynccontextmanager
    async def connect(*flags, **options):
        server = StdioServerParameters(command=VEIL[0], args=[*VEIL[1:], "mcp", *flags], env=dict(os.environ))
        with (tmp_path / "stderr").open("w") as stderr:
            async with Client(stdio_client(server, stderr), **options) as client:
                yield Caller(client)
        assert "Traceback" not in (log := (tmp_path / "stderr").read_text()), log

    return connect


async def until(condition):
    return await anyio.to_thread.run_sync(wait_for, condition)


def hang(name):
    return Call("bash", command=f"echo $$ > {name}.tmp; mv {name}.tmp {name}; sleep 600")


async def test_tasks_are_started_followed_answered_cancelled_and_left(chain, connect, project):
    a, b = chain([Call("list_dir"), Fail.usage_limit(3600)], [Call("sleep", seconds=0.3), "Empty."])
    async with connect() as call:
        tools = {tool.name: tool for tool in (await call.client.list_tools()).tools}
        assert tools["start_task"].input_schema["properties"]["wait"]["default"] < 60
        assert all(tool.description and tool.output_schema for tool in tools.values())
        offer = await call("list_agents")
        assert [(agent["name"], agent["chain"]) for agent in offer["agents"]] == [("default", ["a", "b"])]

        task = await call("start_task", prompt="What is here?")
        assert (task["status"], task["output"], task["provider"]) == ("completed", "Empty.", "b")
        assert [attempt["error"] and attempt["error"]["kind"] for attempt in task["attempts"]] == [
            "quota",
            None,
        ]
        assert {"list_dir()", "sleep(0.3)"} <= set(call.progress)
        session = task["session_id"]

        b.reply = script(Call("ask_user", question="How many?"), lambda seen: f'{{"n": {seen.results[-1]}}}')
        number = {"type": "object", "properties": {"n": {"type": "integer"}}}
        task = await call("continue_session", session_id=session, prompt="Count", output_schema=number)
        assert (task["status"], task["pending"]["text"]) == ("waiting", "How many?")
        assert "What is here?" in b.requests[-1]
        assert "waits for an answer" in await call.refused("continue_session", session_id=session, prompt="x")
        assert (await call("answer_question", task_id=task["task_id"], answer="7"))["output"] == {"n": 7}
        assert "no question" in await call.refused("answer_question", task_id=task["task_id"], answer="8")
        assert (await call("resume_task", task_id=task["task_id"]))["output"] == {"n": 7}

        b.reply = script(hang("first"), "Resumed.")
        task = await call("continue_session", session_id=session, prompt="Wait", wait=0)
        await until((project / "first").exists)
        assert (await call("wait_task", task_id=task["task_id"], wait=0.05))["status"] == "running"
        assert "bash(echo" in call.result.content[1].text
        assert "is running" in await call.refused("continue_session", session_id=session, prompt="x")
        assert (await call("cancel_task", task_id=task["task_id"]))["status"] == "cancelled"
        assert not psutil.pid_exists(int((project / "first").read_text()))
        await call("resume_task", task_id=task["task_id"], wait=0)
        assert (await call("wait_task", task_id=task["task_id"]))["output"] == "Resumed."

        # A call that is given up takes its task with it.
        b.reply = script(hang("second"))
        async with anyio.create_task_group() as group:
            group.create_task(call("start_task", prompt="Wait"))
            await until((project / "second").exists)
            group.cancel_scope.cancel()
        await until(lambda: not psutil.pid_exists(int((project / "second").read_text())))

        assert "empty" in await call.refused("start_task", prompt=" ")
        assert "nobody" in await call.refused("start_task", prompt="x", agent="nobody")
        assert "no provider" in await call.refused("start_task", prompt="x", provider="z")
        assert "wait" in await call.refused("start_task", prompt="x", wait=-1)
        assert "permissionMode" in await call.refused("start_task", prompt="x", permissionMode="plan")
        assert "ffff" in await call.refused("wait_task", task_id="f" * 16)

        b.reply = lambda seen: hang("third") if seen.prompt == "Stay" else Call("sleep", seconds=600)
        left = await call("start_task", prompt="Stay", wait=0)
        for _ in range(MOST_RUNNING - 1):
            await call("start_task", prompt="Sleep", wait=0)
        assert "tasks are running" in await call.refused("start_task", prompt="One too many")
        await until((project / "third").exists)
    await until(lambda: not psutil.pid_exists(int((project / "third").read_text())))
    b.reply = script("Finished.")
    async with open_runtime() as runtime:
        assert (await runtime.tasks.get(left["task_id"])).status == "interrupted"
        assert (await runtime.resume(left["task_id"])).output == "Finished."
    assert len(a.requests) == 2


async def test_the_caller_gets_no_more_than_the_person_chose(chain, connect, project, home, tmp_path):
    def work(seen):
        return "Tried." if seen.results else Call("bash", command="touch made")

    chain(work, work, mode="default", b={"permission_mode": "bypassPermissions"})
    (home / ".veil/agents/bold").mkdir(parents=True)
    (home / ".veil/agents/bold/agent.json").write_text('{"permissions": {"mode": "bypassPermissions"}}')
    (tmp_path / "other").mkdir()
    async with open_runtime(tmp_path / "other") as runtime, runtime.session() as session:
        foreign = await session.run("Elsewhere")
    async with open_runtime() as runtime, runtime.session() as one, runtime.session() as two:
        waiting = await one.run("Ask a person", asker=Postponing())
        two.subscribe(lambda event: event.type == "attempt_started" and two.interrupt())
        bypassing = await two.run("Unasked", TurnOptions(permission_mode="bypassPermissions"))
    assert (waiting.status, bypassing.status) == ("waiting", "interrupted")

    async with connect("--max-steps", "2", mode="legacy") as call:
        assert (await call("list_agents"))["permission_mode"] == "default"
        assert "Only the person" in await call.refused(
            "start_task", prompt="x", permission_mode="acceptEdits"
        )
        for task in (
            await call("start_task", prompt="x"),
            await call("start_task", prompt="x", agent="bold"),
            await call("start_task", prompt="x", provider="b"),
            await call("resume_task", task_id=bypassing.task_id),
        ):
            assert task["status"] == "completed" and "only another agent" in task["denied"][0]["reason"]
        task = await call("start_task", prompt="x", permission_mode="plan", max_steps=1)
        assert task["status"] == "limit" and "Plan mode" in task["denied"][0]["reason"]
        assert "approval" in await call.refused("answer_question", task_id=waiting.task_id, answer="yes")
        assert "approval" in await call.refused("resume_task", task_id=waiting.task_id)
        assert "another folder" in await call.refused("wait_task", task_id=foreign.task_id)
        assert "another folder" in await call.refused(
            "continue_session", session_id=foreign.session_id, prompt="x"
        )
    assert not (project / "made").exists()


async def test_veil_is_a_client_of_veil(project, tmp_path):
    inner = ScriptedModel(script(Call("write_file", path="inner.txt", content="x"), "Inner answer."))
    outer = ScriptedModel(
        script(
            Call("mcp__team__start_task", prompt="Write it"),
            lambda seen: json.loads(seen.results[0])["output"],
        )
    )
    with inner, outer:
        flags = ["--provider", "inner", "--permission-mode", "acceptEdits"]
        team = {"command": VEIL[0], "args": [*VEIL[1:], "mcp", *flags]}
        configure("default", providers={"outer": outer.provider("openai"), "inner": inner.provider("openai")})
        settings = tmp_path / "outer.json"
        settings.write_text(
            json.dumps({"mcp_servers": {"team": team}, "permissions": {"allow": ["mcp__team"]}})
        )
        async with open_runtime(settings_file=settings) as runtime, runtime.session() as session:
            assert (await session.run("Delegate")).output == "Inner answer."
    assert (project / "inner.txt").exists()


BUGGY = """
from veil.plugin import Capabilities, Said, Text

class Engine:
    capabilities, prompt = Capabilities(), ""

    def __init__(self, settings, site): ...

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        if self.prompt == "exit":
            raise RuntimeError("on the way out")

    async def run(self, turn):
        self.prompt = turn.history()[-1].text
        await turn.emit(Said((Text({"exit": "Left.", "fine": "Fine."}[self.prompt]),)))
        return "done"
"""


async def test_a_bug_in_a_plugin_fails_its_own_task_and_no_other(connect, tmp_path, monkeypatch):
    site = tmp_path / "site"
    (site / "buggy-1.dist-info").mkdir(parents=True)
    (site / "buggy-1.dist-info" / "METADATA").write_text("Name: buggy\nVersion: 1\n")
    (site / "buggy-1.dist-info" / "entry_points.txt").write_text("[veil.engines]\nbuggy = buggy:Engine\n")
    (site / "buggy.py").write_text(BUGGY)
    monkeypatch.setenv("PYTHONPATH", str(site))
    configure(providers={"p": {"type": "buggy"}})
    async with connect() as call:
        for prompt, error in ("run", "KeyError('run')"), ("exit", "on the way out"):
            task = (await call.client.call_tool("start_task", {"prompt": prompt})).structured_content
            assert task["status"] == "failed" and error in task["error"]["message"]
        assert (await call("start_task", prompt="fine"))["output"] == "Fine."
