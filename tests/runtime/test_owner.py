"""A turn has one owner, whoever started it and however it ends."""

import asyncio
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import anyio
import pytest

from tests.queue.support import until as eventually
from tests.runtime.steps import COUNT, counter, run, until
from veil.app import open_runtime
from veil.core.asking import Decision
from veil.core.events import ToolStarted, TurnEnded
from veil.core.tasks import TurnOptions
from veil.testing import Call

WRITE = Call("write_file", path="made.txt", content="x")


class Person:
    """Never answers, unless given an answer."""

    def __init__(self, answer=None):
        self.answer, self.asked = answer, []

    async def approve(self, approval):
        self.asked.append(approval.call.name)
        return Decision(self.answer) if self.answer else await anyio.sleep_forever()


async def test_a_timeout_while_a_result_waits_for_the_lock_leaves_one_result(chain, home):
    chain([COUNT, "Done."])
    async with open_runtime() as runtime, runtime.session() as session:
        await session.save()
        with closing(sqlite3.connect(home / ".veil" / "veil.db", isolation_level=None)) as other:
            session.subscribe(lambda e: isinstance(e, ToolStarted) and other.execute("BEGIN IMMEDIATE"))

            async def expire(timeout):
                await until(counter)
                await anyio.sleep(0.3)
                timeout.reschedule(0)
                await anyio.sleep(0.1)
                other.execute("ROLLBACK")

            with pytest.raises(TimeoutError):
                async with asyncio.timeout(None) as timeout:
                    expiring = asyncio.create_task(expire(timeout))
                    await session.run("go")
            await expiring
        stored = await runtime.sessions.messages(session.id)
        assert [message.role for message in stored] == ["user", "assistant", "tool"]
        assert list(session.messages) == list(stored)
        assert (await session.resume(stored[0].task_id).result()).output == "Done."
    assert counter() == 1


async def test_a_cancelled_caller_still_hears_that_the_turn_ended(chain):
    chain([Call("sleep", seconds=60)])
    async with open_runtime() as runtime, runtime.session() as session:
        events = []
        session.subscribe(events.append)
        with anyio.CancelScope() as scope:
            session.subscribe(lambda event: isinstance(event, ToolStarted) and scope.cancel())
            await session.run("go")
        assert isinstance(events[-1], TurnEnded) and events[-1].task.status == "interrupted"


async def test_messages_know_their_task_so_a_rewind_takes_back_a_steered_turn(chain):
    chain(["First.", COUNT, "Second."])
    async with open_runtime() as runtime, runtime.session() as session:
        first = await session.run("one")
        session.subscribe(lambda event: isinstance(event, ToolStarted) and session.steer("and this"))
        second = await session.run("two")
        assert [m.text for m in session.messages if m.role == "user"] == ["one", "two", "and this"]
        assert [m.task_id for m in session.messages] == [first.task_id] * 2 + [second.task_id] * 5
        await runtime.sessions.rewind(session.id)
        assert [m.text for m in await runtime.sessions.messages(session.id)] == ["one", "First."]


async def test_plan_mode_outlives_a_reload_and_a_fork(chain):
    chain(lambda seen: WRITE if seen.items[-1].kind == "user" else "Tried.")
    async with open_runtime() as runtime, runtime.session() as session:
        await session.choose(permission_mode="plan")
        await session.run("plan it")
        fork = await runtime.sessions.fork(session.id)
    for session_id in session.id, fork.session_id:
        assert len((await run("go on", session_id))[0].denied) == 1
    assert not Path("made.txt").exists()


@pytest.mark.parametrize("elsewhere", [False, True])
async def test_a_tighter_mode_holds_from_the_next_call(chain, elsewhere):
    chain([[Call("bash", command="touch began; until [ -e go ]; do sleep 0.02; done"), WRITE], "Done."])
    async with open_runtime() as runtime, open_runtime() as other, runtime.session() as session:
        handle = session.start("go", TurnOptions(permission_mode="bypassPermissions"))
        await until(Path("began").exists)
        await (other if elsewhere else runtime).choose(session.id, permission_mode="plan")
        Path("go").touch()
        task = await handle.result()
    assert [denial.call.name for denial in task.denied] == ["write_file"]
    assert not Path("made.txt").exists()


@pytest.mark.parametrize("engine", ["openai", "claude-cli", "codex-cli"])
async def test_an_approval_that_was_open_when_veil_stopped_is_asked_again(chain, engine):
    (model,) = chain([COUNT, "Done."], engines=[engine], mode="default")
    away, back = Person(), Person("once")
    async with open_runtime() as runtime:
        session = await runtime.open_session(mode="chat")
        task = await session.start("go", asker=away).started()
        await until(lambda: away.asked)
    async with open_runtime() as runtime:
        assert (await runtime.resume(task.task_id, asker=back)).output == "Done."
    assert (back.asked, counter(), model.requests[-1].results[0].strip()) == (["bash"], 1, "counted")


async def test_a_task_that_was_stored_and_never_queued_is_run(chain):
    chain(["Done."])
    killed = """
import os, anyio
from veil.app import open_runtime
async def main():
    async with open_runtime() as runtime:
        runtime.queue.put = lambda *_: os._exit(0)
        await runtime.queue.submit("go")
anyio.run(main)
"""
    await anyio.run_process([sys.executable, "-c", killed])
    async with open_runtime() as runtime, runtime.queue.serving():
        (task,) = await eventually(runtime.tasks.list)
        assert (await runtime.tasks.wait(task.task_id)).output == "Done."


@pytest.mark.slow
def test_a_first_turn_imports_no_library_on_the_event_loop(chain):
    calls = [
        COUNT,
        Call("read_file", path="counter"),
        Call("grep", pattern="ran"),
        Call("mcp__small__echo", text="x"),
    ]
    server = {
        "command": sys.executable,
        "args": [str(Path(__file__).parents[1] / "tools" / "small_server.py")],
    }
    replies = [calls, '{"ok": true}']
    engines, servers = ["openai", "claude-cli", "codex-cli"], {"small": server}
    chain(
        replies, replies, replies, engines=engines, mcp_servers=servers, permissions={"deny": ["bash(rm *)"]}
    )
    watched = """
import sys, threading, anyio
from veil.app import open_runtime
from veil.core.tasks import TurnOptions

def watch(event, arguments):
    if event == "import" and threading.current_thread() is threading.main_thread():
        loaded.append(arguments[0])

async def main():
    async with open_runtime() as runtime:
        sys.addaudithook(watch)
        for name in "abc":
            async with runtime.session() as session:
                task = await session.run("go", TurnOptions(provider=name, output_schema={"type": "object"}))
                assert task.status == "completed", task
loaded = []
anyio.run(main)
cheap = {"veil", "veil_engines", "codex_cli_bin", *sys.stdlib_module_names}
print(*(name for name in loaded if "." not in name and name in sys.modules and name not in cheap))
"""
    done = subprocess.run([sys.executable, "-c", watched], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, []), done.stderr
