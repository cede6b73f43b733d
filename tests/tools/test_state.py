"""Memory, todos, the log, questions and skills."""

import json
from pathlib import Path

import anyio
import pytest

from tests.tools.calling import Caller, names, toolbox, write
from veil.core.asking import Postponed, Question
from veil.tools import todos

SHARED = Path(".veil/memory/MEMORY.md")


async def test_memory(call):
    write({SHARED: b"\xef\xbb\xbf# Notes\r\ncaf\xe9"})
    await call("memory_write", scope="shared", content="Deploy on Fridays.\nTests use port 80.")
    await call("memory_write", scope="agent", content="The deploy script is slow.")
    await call("memory_write", scope="shared", content="Mondays", replace="Fridays")
    assert (
        SHARED.read_bytes()
        == b"\xef\xbb\xbf# Notes\r\ncaf\xe9\r\n\r\nDeploy on Mondays.\r\nTests use port 80.\r\n"
    )
    assert Path(".veil/memory/agents/coder/MEMORY.md").read_text() == "The deploy script is slow.\n"
    assert await call("memory_search", query="DEPLOY script") == (
        "[agent] The deploy script is slow.\n[shared] Deploy on Mondays."
    )
    assert (await call("memory_read")).startswith("[shared]\n# Notes\ncaf")
    assert await call("memory_read", scope="agent") == "[agent]\nThe deploy script is slow."
    assert "exactly once" in await call.error("memory_write", scope="shared", content="x", replace="Fridays")


async def test_memory_loses_no_note_among_several_writers(children):
    def writer(number):
        async def notes():
            for note in range(5):
                await Caller(children)("memory_write", scope="shared", content=f"{number}.{note}")

        anyio.run(notes)

    async with anyio.create_task_group() as group:
        for number in range(6):
            group.start_soon(anyio.to_thread.run_sync, writer, number)
    assert sorted(SHARED.read_text().split()) == [
        f"{number}.{note}" for number in range(6) for note in range(5)
    ]


async def test_memory_follows_no_symlink(call, home):
    write({home / "profile": "private"})
    SHARED.parent.mkdir(parents=True)
    SHARED.symlink_to(home / "profile")
    assert "symlink" in await call.error("memory_write", scope="shared", content="x")
    assert "symlink" in await call.error("memory_read")
    assert (home / "profile").read_text() == "private"


async def test_todos_are_the_last_write_that_worked(call):
    assert await call("todo_read") == "The todo list is empty."
    await call("todo_write", todos=[{"content": "plan"}])
    earlier = list(call.messages)
    await call("todo_write", todos=[{"content": "plan", "status": "completed"}, {"content": "build"}])
    await call.error("todo_write", todos=[{"content": "plan", "status": "finished"}])
    assert await call("todo_read") == "[x] plan\n[ ] build"
    assert [(todo.content, todo.status) for todo in todos.current(earlier)] == [("plan", "pending")]
    assert todos.current(earlier[:-1]) == ()


async def test_log_and_sleep(call, home):
    await call("log_write", message="two\nlines \x1b[2J", level="warning")
    (line,) = (home / ".veil/logs/coder.jsonl").read_text().splitlines()
    assert json.loads(line).items() >= {"message": "two\nlines \x1b[2J", "session_id": "s1"}.items()
    assert await call("sleep", seconds=0.01) == "Waited 0.01 seconds."
    assert "3600" in await call.error("sleep", seconds=1e9)


async def test_ask_user(call, children):
    class Person:
        async def ask(self, question):
            if not question.options:
                raise Postponed(question)
            return question.options[1]

    assert "Nobody is there" in await call.error("ask_user", question="Which?")
    call = Caller(children, asker=Person(), call_id="c1")
    assert await call("ask_user", question="Which?", options=["a", "b"]) == "b"
    with pytest.raises(Postponed) as postponed:
        await call("ask_user", question="Which?")
    assert postponed.value.request == Question("c1", "Which?")


async def test_a_skill_is_loaded_on_demand(children, project):
    async with toolbox(children) as box:
        assert "skill" not in names(box.offered([]))
    write({".veil/skills/release/SKILL.md": "---\ndescription: Ship it\n---\nRun ./tag.sh"})
    async with toolbox(children) as box:
        call = Caller(children, box)
        text = await call("skill", name="release")
        assert text == f"[Paths in this skill are relative to {project}/.veil/skills/release]\nRun ./tag.sh"
        assert "There are: release" in await call.error("skill", name="../release")
