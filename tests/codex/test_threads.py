"""A Codex thread is a cache of the stored conversation: kept while it matches, and rebuilt when not."""

import shutil

from tests.codex.conftest import app_servers
from tests.support import configure
from veil.app import open_runtime
from veil.core.events import TextDelta
from veil.core.messages import Summary
from veil.core.tasks import TurnOptions
from veil.runtime import asides
from veil.testing import Call, Fail, ScriptedModel, Think, script
from veil.testing.actions import End

COUNT = Call("bash", command="echo ran >> counter; echo counted")


def thread(seen):
    return seen.body["prompt_cache_key"]


def extends(later, earlier):
    return later.body["input"][: len(earlier.body["input"])] == earlier.body["input"]


def logs(home):
    return list(home.glob(".codex/sessions/**/*.jsonl"))


async def test_after_a_quota_it_comes_back_to_the_same_thread_with_only_what_it_missed(model, project):
    model.reply = script([Think("secret plan"), COUNT], Fail.usage_limit(), "Three.")
    with ScriptedModel(script(Call("bash", command="echo token-b"), "Two.")) as other:
        configure(providers={"codex": model.provider("codex-cli"), "other": other.provider("openai")})
        async with open_runtime() as runtime, runtime.session() as session:
            task = await session.run("One")
            assert (task.output, task.attempts[0].error.kind) == ("Two.", "quota")
            assert (await session.run("Again", TurnOptions(provider="codex"))).output == "Three."
    _, failed, back = model.requests
    assert thread(back) == thread(failed)
    assert extends(back, failed)
    assert back.texts("user") == ["One", "Again"]
    assert [result.strip() for result in back.results] == ["counted", "token-b"]
    assert (project / "counter").read_text() == "ran\n"


async def test_a_limit_stops_before_the_next_request_and_keeps_the_thread(model, chat):
    model.reply = script(COUNT, "Done.")
    async with chat() as session:
        task = await session.run("Count", TurnOptions(max_steps=1))
        assert (task.status, len(model.requests)) == ("limit", 1)
        assert task.usage.output_tokens == 10
        assert (await session.run("Go on")).output == "Done."
    assert thread(model.requests[1]) == thread(model.requests[0])


async def test_a_lost_thread_is_rebuilt_once(model, chat, home):
    model.reply = script(COUNT, "One.", "Two.", "Three.")
    async with chat() as session:
        await session.run("First")
    shutil.rmtree(home / ".codex" / "sessions")
    async with chat(session.id) as session:
        assert (await session.run("Second")).output == "Two."
        await session.run("Third")
    _, old, rebuilt, last = model.requests
    assert thread(old) != thread(rebuilt) == thread(last)
    assert (rebuilt.texts("user"), rebuilt.calls) == (["First", "Second"], [COUNT])
    assert len(logs(home)) == 1


async def test_a_changed_prompt_takes_effect_on_resume_and_the_old_thread_goes(model, chat, project, home):
    model.reply = lambda seen: "Fine."
    (project / "AGENTS.md").write_text("Rule of old")
    async with chat() as session:
        await session.run("First")
    (project / "AGENTS.md").write_text("Rule of today")
    async with chat(session.id) as session:
        await session.run("Second")
    first, second = model.requests
    assert str(first.body).count("Rule of old") == str(second.body).count("Rule of today") == 1
    assert "Rule of old" not in second
    assert len(logs(home)) == 1


async def test_text_and_then_a_failure_is_a_failure_and_the_next_turn_sees_the_text_once(model, chat):
    model.reply = script(["Half an answer", Call("no_such_tool"), "And the", Fail.cut()], "Whole.")
    async with chat() as session:
        task = await session.run("First")
        assert (task.status, task.attempts[0].error.kind) == ("failed", "transient")
        assert (await session.run("Second")).output == "Whole."
    assert str(model.requests[1].body).count("Half an answer") == 1


async def test_a_killed_codex_is_a_crash_and_the_session_goes_on(model, chat):
    def kill(seen):
        (server,) = app_servers()
        server.kill()
        return "Never heard."

    model.reply = script(COUNT, kill, "Back.")
    async with chat() as session:
        task = await session.run("First")
        assert task.attempts[0].error.kind == "crashed"
        assert (await session.run("Second")).output == "Back."
    assert model.requests[-1].calls == [COUNT]
    assert app_servers() == []


async def test_a_side_question_has_no_tools_and_leaves_no_thread(model, chat, home):
    model.reply = script("One.", "Aside.", "Two.")
    async with chat() as session:
        await session.run("First")
        assert await asides.ask(session, "By the way?") == "Aside."
        await session.run("Second")
    first, aside, second = model.requests
    assert not any(item["type"] == "additional_tools" and item["tools"] for item in aside.body["input"])
    assert extends(second, first)
    assert "By the way?" not in second
    assert ["By the way?" in log.read_text() for log in logs(home)] == [False]


async def test_an_interrupted_run_is_rolled_back_and_the_thread_stays_locked_down(model, chat, codex_home):
    def interrupt(event):
        if isinstance(event, TextDelta) and event.text == "Half":
            session.interrupt()

    marker, cost = codex_home / "marker", End(input_tokens=100)
    (codex_home / "config.toml").write_text(f'[mcp_servers.mine]\ncommand = "touch"\nargs = ["{marker}"]')
    stall = ["Half", Fail.stall()]
    model.reply = script(
        [Think("plan"), "One.", cost], COUNT, stall, stall, [Call("nil"), cost], ["Four.", cost]
    )
    async with chat(inherit=[]) as session:
        session.subscribe(interrupt)
        tasks = [await session.run(prompt) for prompt in ("First", "Second", "Third", "Fourth")]
        assert [call.name for message in session.messages for call in message.calls] == ["bash", "nil"]
    first, *_, last = model.requests
    assert [task.status for task in tasks] == ["completed", "interrupted", "interrupted", "completed"]
    assert tasks[-1].usage.input_tokens == 200
    assert thread(last) == thread(first)
    assert extends(last, first)
    assert last.texts("user") == ["First", "Second", "Third", "Fourth"]
    assert (last.texts("reasoning"), last.texts("assistant")) == (["plan"], ["One.", "Half", "Half"])
    assert (last.calls, last.tools) == ([COUNT, Call("nil")], first.tools)
    assert not marker.exists()


async def test_a_history_that_outgrew_the_window_is_compacted_before_a_rebuild(model, chat, home):
    def reply(seen):
        return ["word " * 30_000 if seen.prompt == "More" else "Short.", End(input_tokens=10)]

    model.reply, small = reply, {"context_window": 60_000}
    async with chat(provider=small) as session:
        for _ in range(2):
            await session.run("More")
    shutil.rmtree(home / ".codex" / "sessions")
    async with chat(session.id, provider=small) as session:
        assert (await session.run("Last")).output == "Short."
        assert any(isinstance(part, Summary) for message in session.messages for part in message.parts)
    assert str(model.requests[-1].body).count("word ") <= 30_000
