"""Background tasks, workers and daemons."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import anyio
import pytest

from tests.queue.conftest import workers_of
from tests.queue.support import arrives, define, until
from tests.support import configure, veil, veil_json, wait_for
from veil.app import open_runtime
from veil.core.errors import NotFound, UsageError
from veil.core.events import Recorded
from veil.core.tasks import TurnOptions
from veil.testing import Call, Fail, ScriptedModel, script

COUNT = Call("bash", command="echo x >> count")


async def followed(runtime, task_id):
    feed = runtime.events.follow((await runtime.tasks.get(task_id)).session_id, task_id=task_id)
    return [news.message.text async for news in feed if isinstance(news, Recorded)]


@pytest.mark.slow
def test_a_task_needs_no_set_up_and_waits_for_an_approval_across_workers(start, home, monkeypatch):
    Path("anyio.py").write_text("raise SystemExit('A module of the project was imported.')")
    monkeypatch.setattr("tests.support.VEIL", [sys.executable, "-P", "-m", "veil"])
    monkeypatch.setenv("MY_KEY", "key-of-this-shell")
    with ScriptedModel(script(COUNT, "counted")) as model:
        configure("default", providers={"api": model.provider(api_key="${MY_KEY}")})
        id = veil("task", "count", "--background").stdout.strip()
        waiting = veil_json("tasks", "follow", id, status=3)
        assert waiting["pending"]["call"]["name"] == "bash"
        wait_for(lambda: not workers_of(home))
        assert not Path("count").exists()
        assert veil_json("tasks", "respond", id[:6], "yes")["status"] == "queued"
        followed = veil("tasks", "follow", id)
    assert (followed.returncode, followed.stdout) == (0, "counted\n")
    assert "bash(echo x >> count)" in followed.stderr
    assert Path("count").read_text() == "x\n"
    assert model.requests[-1].headers["authorization"] == "Bearer key-of-this-shell"
    assert not any(b"key-of-this-shell" in path.read_bytes() for path in home.glob(".veil/veil.db*"))


@pytest.mark.slow
def test_a_detached_worker_leaves_when_its_database_is_removed(start, home):
    with ScriptedModel(script(Fail.stall())) as model:
        configure(providers={"api": model.provider()})
        veil("task", "wait", "--background")
        wait_for(lambda: model.requests)
        assert workers_of(home)
        for path in home.glob(".veil/veil.db*"):
            path.unlink()
        wait_for(lambda: not workers_of(home))
    assert not (home / ".veil" / "veil.db").exists()


async def test_each_environment_has_a_worker_of_its_own(start, monkeypatch):
    with ScriptedModel(lambda seen: seen.headers["authorization"][-1]) as model:
        configure(providers={"api": model.provider(api_key="${MY_KEY}")})
        async with open_runtime() as runtime:
            tasks = []
            for key in "AB":  # and both start DBOS at the same moment
                monkeypatch.setenv("MY_KEY", f"key-of-shell-{key}")
                tasks.append(await runtime.queue.submit("whose?"))
            assert [(await runtime.tasks.wait(task.task_id)).output for task in tasks] == ["A", "B"]


async def test_answering_cancelling_and_queueing_again():
    asked, hold = threading.Event(), threading.Event()

    def reply(seen):
        if seen.prompt == "hang" and not asked.is_set():
            asked.set()
            hold.wait(60)
        if seen.prompt == "ask" and not seen.results:
            return Call("ask_user", question="Which?")
        return (seen.results or [seen.prompt])[-1]

    with ScriptedModel(reply) as model:
        configure(providers={"api": model.provider()})
        async with open_runtime() as runtime, runtime.queue.serving(concurrency=1):
            queue, roster = runtime.queue, runtime.tasks
            with pytest.raises(NotFound):
                await queue.submit("x", TurnOptions(provider="nope"))
            asking, hanging, never = [(await queue.submit(p)).task_id for p in ("ask", "hang", "never")]
            await arrives(asked)
            assert (await roster.wait(asking)).pending.text == "Which?"
            for id in never, hanging:
                assert (await roster.stop(id)).status == "cancelled"
            await queue.respond(asking, "That one")
            with pytest.raises(UsageError, match="waits for no answer"):
                await queue.respond(asking, "Again")
            assert (await roster.wait(asking)).output == "That one"
            await queue.requeue(hanging)
            assert await followed(runtime, hanging) == ["hang", "hang"]
            assert "never" not in [seen.prompt for seen in model.requests]
        hold.set()


async def test_a_task_that_cannot_start_fails_with_the_reason(project, monkeypatch):
    (project / "gone").mkdir()
    with ScriptedModel(script()) as model:
        configure(providers={"api": model.provider()})
        async with open_runtime() as worker, open_runtime(project / "gone") as client, worker.queue.serving():
            (project / "gone").rmdir()
            task = await client.tasks.wait((await client.queue.submit("x")).task_id)
    assert task.status == "failed"
    assert "no such folder" in task.error.message


async def test_the_next_worker_goes_on_where_a_killed_one_was(start):
    counted, hold = threading.Event(), threading.Event()

    def hang(seen):
        counted.set()
        hold.wait(60)
        return "too late"

    with ScriptedModel(script(COUNT, hang, "finished")) as model:
        configure(providers={"api": model.provider()})
        first = start("worker")
        async with open_runtime() as runtime:
            await until(lambda: runtime.queue.is_served(None))
            task = await runtime.queue.submit("count")
            await arrives(counted)
            async with runtime.queue.serving():
                first.kill()

                async def output():
                    return (await runtime.tasks.get(task.task_id)).output

                assert await until(output) == "finished"
        hold.set()
    assert Path("count").read_text() == "x\n"


@pytest.mark.slow
async def test_a_tick_runs_once_on_two_workers_and_never_beside_the_last(start):
    busy, overlaps = [], []

    def reply(seen):
        overlaps.extend(busy)
        busy.append(seen)
        if len(model.requests) == 1:
            threading.Event().wait(2.5)  # over two more ticks
        busy.remove(seen)
        return "checked"

    define("watch", daemon={"schedule": "* * * * * *", "timezone": "Asia/Kathmandu", "goal": "Check"})
    with ScriptedModel(reply) as model:
        configure(providers={"api": model.provider()})
        other = start("worker")
        async with open_runtime() as runtime:
            await until(lambda: runtime.queue.is_served(None))
            async with runtime.queue.serving():
                with anyio.fail_after(60):
                    while len(model.requests) < 3:
                        await anyio.sleep(0.05)
                other.terminate()
            tasks = await runtime.tasks.list()
        assert other.wait(60) == 0
    assert "Asia/Kathmandu" in other.log.read_text()
    assert not overlaps
    assert all(seen.texts("user") == ["Check"] for seen in model.requests)
    assert {task.mode for task in tasks} == {"daemon"}
    assert len({task.session_id for task in tasks}) == len(tasks) >= 3


def test_a_foreground_team_does_not_import_dbos():
    with ScriptedModel(script(Call("agent_spawn", prompt="help"), "helped", "done")) as model:
        configure(providers={"api": model.provider()})
        command = [sys.executable, "-m", "veil", "task", "go"]
        done = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
        )
    assert done.stdout == "done\n"
    assert "veil.runtime.queue.queue" in done.stderr
    assert "dbos" not in done.stderr


async def test_following_a_task_shows_no_other_turn_of_its_session(chain):
    chain(["1", "2", "3"])
    async with open_runtime() as runtime, runtime.session() as session:
        _, second, _ = [await session.run(prompt) for prompt in ("one", "two", "three")]
        assert await followed(runtime, second.task_id) == ["two", "2"]


@pytest.mark.slow
def test_continue_can_leave_the_open_turn_to_a_worker(start):
    with ScriptedModel(script(COUNT, Fail(400), "counted")) as model:
        configure("bypassPermissions", providers={"api": model.provider()})
        failed = veil_json("task", "count", status=1)
        assert "an open turn has its prompt" in veil("continue", "--image=a.png").stderr
        id = veil("continue", "--background").stdout.strip()
        assert (id, veil_json("tasks", "follow", id)["output"]) == (failed["task_id"], "counted")
    assert Path("count").read_text() == "x\n"
