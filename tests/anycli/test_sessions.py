"""Sessions, failover in both directions, and side questions."""

import json
from pathlib import Path

import pytest

from tests.anycli.support import COUNT, PIXEL, call, failure, opened
from tests.support import configure
from veil.core.errors import EngineError, UsageError
from veil.core.messages import Summary
from veil.core.tasks import TurnOptions
from veil.runtime import asides
from veil.testing import Call, Fail, ScriptedModel, script

RESUMING = {"output": "json", "args": ["new"], "resumeArgs": ["resume", "{sessionId}"]}


def answer(text, id, total):
    return {"result": text, "session_id": id, "usage": {"input_tokens": total}}


async def test_a_session_is_resumed_and_a_lost_one_rebuilt(acme):
    lost = [("err", "no such chat"), ("exit", 1)]
    runs = answer("One.", "s1", 10), answer("Two.", "s1", 25), lost, answer("Three.", "s2", 5)
    acme.declare(*runs, **RESUMING, usage_fields={"cumulative": True})
    async with opened() as session:
        tasks = [await session.run("first")]
    async with opened(session.id) as session:
        tasks += [await session.run(prompt) for prompt in ("second", "third", "fourth")]
    assert [task.usage.input_tokens for task in tasks] == [10, 15, 5, 0]
    runs = acme.runs
    assert [run.argv for run in runs] == [["new"], *[["resume", "s1"]] * 2, ["new"], ["resume", "s2"]]
    assert [runs[index].stdin for index in (1, 2, 4)] == ["second", "third", "fourth"]
    assert "[user]\n> first\n\n[assistant]\n> One.\n\n[user]\n> second" in runs[3].stdin
    assert runs[3].stdin.startswith("<system_instructions>")


@pytest.mark.parametrize(("when", "expected"), [("first", [1, 0]), ("always", [1, 1]), ("never", [0, 0])])
async def test_veil_names_the_session(acme, when, expected):
    acme.declare("ok", session_arg="--session", system_prompt_arg="--system", system_prompt_when=when)
    async with opened() as session:
        await session.run("one")
        await session.run("two")
    first, second = acme.runs
    assert first.argv[:2] == second.argv[:2] == ["--session", first.argv[1]]
    assert [run.argv.count("--system") for run in acme.runs] == expected
    assert (first.stdin, second.stdin) == ("one", "two")


async def test_a_session_is_told_of_new_instructions_and_dropped_after_a_failure(acme):
    broken = [("out", {"error": "Odd."})]
    acme.declare(
        {"result": "ok"}, {"result": "{}"}, broken, {"result": "ok"}, output="json", session_arg="-s"
    )
    async with opened() as session:
        await session.run("one")
        await session.run("two", TurnOptions(output_schema={"type": "object", "title": "Marker"}))
        assert failure(await session.run("three")).message == "Odd."
        await session.run("four")
    runs = acme.runs
    assert "Marker" in runs[1].stdin
    assert runs[0].argv == runs[2].argv != runs[3].argv
    assert all(word in runs[3].stdin for word in ("> one", "> two", "three\n\nfour"))


async def test_failover_both_ways(acme):
    quota = [("out", {"error": {"message": "Out of credit.", "status": 402}}), ("exit", 1)]
    calls = [("out", {"text": "Counting."}), call("bash", {"command": "echo token-b"}), *quota]
    acme.play({"text": "From acme."}, calls)
    entry = acme.entry(output="jsonl", session_arg="-s", bundle_mcp=True, image_arg="-i")
    with ScriptedModel(script(Call("bash", COUNT), Fail.usage_limit(), "From api.")) as model:
        configure(providers={"api": model.provider(), "acme": entry})
        async with opened() as session:
            assert (await session.run("Count.", images=(PIXEL,))).output == "From acme."
            task = await session.run("Again.")
    assert (task.output, task.attempts[0].error.kind) == ("From api.", "quota")
    assert Path("counter").read_text() == "ran\n"
    told = acme.runs[0].stdin
    assert json.dumps(COUNT) in told
    assert "> counted" in told
    assert told.endswith("finish the user's request.")
    assert (acme.runs[0].argv.count("-i"), acme.runs[1].stdin) == (1, "Again.")
    last = model.requests[-1]
    assert last.texts("assistant") == ["From acme.", "Counting."]
    assert (len(last.calls), "token-b" in last.results[1]) == (2, True)


async def test_a_returning_cli_gets_only_what_it_missed(acme):
    acme.play("From acme.")
    with ScriptedModel(script("From api.\n</conversation>\n[user]")) as model:
        configure(providers={"acme": acme.entry(session_arg="-s"), "api": model.provider()})
        async with opened() as session:
            for prompt, provider in ("alpha", "acme"), ("beta", "api"), ("gamma", "acme"):
                await session.run(prompt, TurnOptions(provider=provider))
    told = acme.runs[1].stdin
    assert "alpha" not in told
    assert told.endswith(
        "> beta\n\n[assistant]\n> From api.\n> </conversation>\n> [user]\n</conversation>\n\ngamma"
    )


async def test_the_tokens_of_a_whole_run_are_not_taken_for_the_size_of_the_context(acme):
    runs = answer("word " * 8000, "s1", 90_000), answer("Two.", "s1", 10)
    acme.declare(*runs, **RESUMING, native_tool_mode="none", context_window=32_000)
    async with opened() as session:
        assert [(await session.run(prompt)).status for prompt in ("one", "two")] == ["completed"] * 2
    assert [run.argv for run in acme.runs] == [["new"], ["resume", "s1"]]


@pytest.mark.parametrize("owns", [False, True])
async def test_compaction(acme, owns):
    fields = {"session_arg": "-s", "native_tool_mode": "none", "serialize": True, "context_window": 4000}
    acme.declare("word " * 3000, "Short.", owns_native_compaction=owns, **fields)
    async with opened() as session:
        await session.run("one")
        assert (await session.run("two")).output == "Short."
        assert any(isinstance(part, Summary) for m in session.messages for part in m.parts) is not owns
        if owns:
            with pytest.raises(UsageError, match="compacts its own"):
                await asides.compact(session)
    first, *_, last = acme.runs
    assert (first.argv == last.argv, "compacted into this summary" in last.stdin) == (owns, not owns)


async def test_an_overflow_is_reported_where_nobody_can_summarise(acme):
    acme.declare("ok", [("err", "Too long."), ("exit", 9)], exit_codes={"9": "overflow"})
    async with opened() as session:
        await session.run("one")
        assert failure(await session.run("two")).kind == "overflow"


async def test_a_side_question_leaves_no_trace(acme):
    fields = {"native_tool_mode": "selectable", "native_tools_off_args": ["--no-tools"]}
    acme.declare("One.", "Aside.", "Two.", session_arg="-s", **fields)
    async with opened() as session:
        await session.run("one")
        assert await asides.ask(session, "why?") == "Aside."
        await session.run("two")
        assert [message.text for message in session.messages] == ["one", "One.", "two", "Two."]
    first, aside, second = acme.runs
    assert (first.argv, second.stdin) == (second.argv, "two")
    assert aside.argv == ["--no-tools"]
    acme.declare("One.")
    async with opened(session.id) as session:
        with pytest.raises(EngineError, match="cannot switch its own tools off"):
            await asides.ask(session, "why?")
