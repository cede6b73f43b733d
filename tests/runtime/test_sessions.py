"""Steering, interrupting, waiting, and reshaping stored sessions."""

import threading

import anyio
import pytest

from tests.runtime.steps import COUNT, counter, run, until
from veil.app import open_runtime
from veil.core.errors import NotFound, SessionBusy, UsageError
from veil.core.events import ToolStarted
from veil.runtime import asides
from veil.runtime.askers import Postponing, decision
from veil.testing import ENGINES, Call, Pause


@pytest.mark.parametrize("engine", ENGINES)
async def test_fork_rewind_and_reset_change_what_the_model_sees(chain, engine):
    (model,) = chain(lambda seen: f"re: {seen.prompt}", engines=[engine])

    async def sees(session, prompt):
        assert (await session.run(prompt)).output == f"re: {prompt}"
        return model.requests[-1].texts("user")

    async with open_runtime() as runtime, runtime.session() as session:
        await sees(session, "one")
        await sees(session, "two")
        await runtime.sessions.rewind(session.id)
        assert await sees(session, "three") == ["one", "three"]
        fork = await runtime.sessions.fork(session.id, 2)
        async with runtime.session(fork.session_id) as forked:
            assert await sees(forked, "four") == ["one", "four"]
        await runtime.sessions.reset(session.id)
        assert await sees(session, "five") == ["five"]


async def test_sessions_are_found_renamed_and_deleted(chain, project):
    chain([Call("bash", command="echo naïve-$((6*7))"), "Done.", "Hello."])
    first, _ = await run('Fix the "parser" (NOT the lexer)')
    second, _ = await run("Greet me")
    async with open_runtime() as runtime:
        sessions = runtime.sessions

        async def found(text):
            return [match.session_id for match in await sessions.search(text)]

        for text in "PARSER fix", "naïve-42", '"parser" (NOT', "lexer\0":
            assert await found(text) == [first.session_id]
        assert await found("parser greet") == await found("*") == await found(" ") == []
        assert (await sessions.latest(str(project))).session_id == second.session_id
        assert (await sessions.rename(first.session_id[:6], " A  name ")).title == "A name"
        assert [info.title for info in await sessions.list()] == ["Greet me", "A name"]
        with pytest.raises(UsageError, match="no message 99"):
            await sessions.fork(first.session_id, 99)
        await sessions.delete(first.session_id)
        assert await found("parser") == [] and len(await runtime.tasks.list()) == 1
        assert sum(spend.steps for spend in await runtime.usage()) == 3
        with pytest.raises(NotFound, match="veil sessions list"):
            await sessions.get(first.session_id)


async def test_an_interrupt_answers_every_call_and_keeps_the_session(chain):
    calls = [COUNT, Call("bash", command="sleep 600"), COUNT]
    (model,) = chain([calls, "Going on."])
    async with open_runtime() as runtime, runtime.session() as session:
        session.subscribe(
            lambda e: isinstance(e, ToolStarted) and "sleep" in str(e.call) and session.interrupt()
        )
        assert (await session.run("go")).status == "interrupted"
        assert (await session.run("again")).output == "Going on."
    done, cut, unstarted = model.requests[1].results
    assert "counted" in done and "check before repeating" in cut and "did not run" in unstarted
    assert counter() == 1


async def test_text_that_arrives_during_the_answer_gets_an_answer_and_a_note_does_not(chain):
    holds = [threading.Event(), threading.Event()]
    (model,) = chain([["One.", Pause(holds[0])], ["Two.", Pause(holds[1])], "Three."])
    async with open_runtime() as runtime, runtime.session() as session:

        async def speak():
            await until(lambda: model.requests)
            assert session.steer("also this")
            holds[0].set()
            await until(lambda: len(model.requests) == 2)
            await session.note("for later")
            holds[1].set()

        async with anyio.create_task_group() as group:
            group.start_soon(speak)
            assert (await session.run("go")).output == "Two."
        assert not session.steer("too late")
        await session.run("next")
    assert model.requests[-1].texts("user") == ["go", "also this", "for later", "next"]


async def test_another_process_can_steer_and_cancel_but_not_write(chain):
    wait = Call("bash", command="touch waiting; until [ -e go ]; do sleep 0.05; done; sleep 0.05")

    def reply(seen):
        return Call("bash", command="sleep 600") if "look here" in seen else Call("sleep", seconds=0.05)

    (model,) = chain(lambda seen: reply(seen) if seen.results else wait)
    async with open_runtime() as one, one.session() as session, open_runtime() as two:

        async def meddle():
            await until(lambda: model.requests)
            async with two.session(session.id) as same:
                with pytest.raises(SessionBusy):
                    await same.run("me too")
            await two.sessions.post(session.id, "look here")
            await anyio.Path("go").touch()
            await until(lambda: "look here" in model.requests[-1])
            (running,) = await two.tasks.list()
            assert running.status == "running"
            assert (await two.tasks.stop(running.task_id)).status == "cancelled"

        async with anyio.create_task_group() as group:
            group.start_soon(meddle)
            assert (await session.run("go")).status == "cancelled"


@pytest.mark.parametrize("engine", ENGINES)
async def test_a_task_waits_for_an_approval_across_restarts(chain, engine):
    (model,) = chain([COUNT, Call("ask_user", question="Which?"), "Done."], engines=[engine], mode="default")
    async with open_runtime() as runtime, runtime.session() as session:
        task = await session.run("go", asker=Postponing())
    assert (task.status, task.pending.call.name, counter()) == ("waiting", "bash", 0)
    async with open_runtime() as runtime:
        task = await runtime.resume(task.task_id, answer="Yes")
        assert (task.status, task.pending.text, counter()) == ("waiting", "Which?", 1)
        task = await runtime.resume(task.task_id, answer="the blue one")
    assert (task.output, counter()) == ("Done.", 1) and "the blue one" in model.requests[-1].results[1]


async def test_a_task_cannot_be_resumed_once_its_session_has_moved_on(chain):
    chain([COUNT, "Later."])
    stopped, _ = await run(max_steps=1)
    await run("something else", stopped.session_id)
    async with open_runtime() as runtime:
        with pytest.raises(UsageError, match="moved on"):
            await runtime.resume(stopped.task_id)


async def test_a_turn_that_cannot_start_stores_nothing(chain):
    chain([])
    for prompt, options in ("  ", {}), ("go", {"provider": "nobody"}), ("go", {"output_schema": {"type": 3}}):
        with pytest.raises(UsageError):
            await run(prompt, **options)
    async with open_runtime() as runtime:
        assert await runtime.sessions.list() == []


async def test_any_text_survives_the_store(chain):
    chain(["Done."])
    text = "nul \0, half a pair \ud83d, emoji 🎈"
    task, _ = await run(text)
    async with open_runtime() as runtime:
        assert task.output == "Done." and (await runtime.sessions.messages(task.session_id))[0].text == text


@pytest.mark.parametrize("engine", ENGINES)
async def test_a_side_question_leaves_no_trace(chain, engine):
    (model,) = chain(["The word is plum.", "It was plum.", "Fine."], engines=[engine])
    async with open_runtime() as runtime, runtime.session() as session:
        await session.run("Pick a word")
        assert await asides.ask(session, "Which word?") == "It was plum."
        await session.run("Thanks")
        assert len(session.messages) == 4
    _, side, after = model.requests
    assert "The word is plum." in side and side.tools == [] and "Which word?" not in after


def test_the_released_answer_always_saves_no_rule():
    assert [decision(word).answer for word in ("Always", "session", "save")] == [
        "session",
        "session",
        "always",
    ]
