"""What Codex reports in a run, and what Veil makes of it."""

import pytest

from veil.core.errors import EngineError
from veil.core.messages import Notice
from veil.core.tasks import TurnOptions
from veil.runtime import asides
from veil.testing import Call, Fail, Raw, script
from veil.testing.actions import End
from veil.tools.python import from_function


def notices(events, kind):
    return [event.text for event in events if isinstance(event, Notice) and event.kind == kind]


async def test_an_error_that_codex_retries_is_not_a_failure(model, chat, wrapper):
    model.reply = script(Fail.cut(), "You have hit your usage limit, said the error.")
    retrying = wrapper("args.append('--config=model_providers.veil.stream_max_retries=1')")
    events = []
    async with chat(provider={"path": retrying}) as session:
        session.subscribe(events.append)
        task = await session.run("Explain")
    assert (task.status, task.output) == ("completed", "You have hit your usage limit, said the error.")
    assert len(notices(events, "retry")) == 1


async def test_huge_prompts_and_lines(model, chat, project):
    rules, answer = "Be kind. " * 23_000, "word " * 1_000_000 + "end"
    (project / ".veil/agents/wordy").mkdir(parents=True)
    (project / ".veil/agents/wordy/AGENT.md").write_text(rules)
    small = End(input_tokens=10)
    model.reply = script([answer, small], ["Next.", small])
    async with chat(agent="wordy", provider={"context_window": 872_000}) as session:
        assert (await session.run("x" * 2_000_000)).output == answer
        assert (await session.run("And now?")).output == "Next."
    assert model.requests[0].prompt == "x" * 2_000_000
    assert rules.strip() in model.requests[1].system


async def test_compaction_is_recorded_and_charged_but_is_no_step(model, chat):
    full, small = End(input_tokens=250_000), End(input_tokens=100)
    model.reply = script([Call("bash", command="true"), full], ["The summary", small], ["Done.", small])
    async with chat() as session:
        task = await session.run("Work")
        parts = [part for message in session.messages for part in message.parts]
    assert (task.output, task.steps, task.usage.input_tokens) == ("Done.", 2, 250_200)
    assert len(notices(parts, "compaction")) == 1
    assert [part.type for part in parts if "The summary" in str(part)] == ["summary"]


async def test_calls_that_codex_turns_down_itself_are_stored_and_count_as_steps(model, chat):
    cut_off = {
        "type": "function_call",
        "call_id": "c",
        "namespace": "veil",
        "name": "exec_command",
        "arguments": "[]",
    }
    unmetered = Raw(
        [
            {"type": "response.output_item.done", "item": cut_off},
            {"type": "response.completed", "response": {"id": "r"}},
        ]
    )
    misfit = Call.patch("*** Update File: missing.txt", "@@", "-a", "+b")
    model.reply = script(["Trying.", Call("no_such_tool")], misfit, unmetered)
    async with chat() as session:
        task = await session.run("Work", TurnOptions(max_steps=3))
        calls = [call for message in session.messages for call in message.calls]
        results = [result for message in session.messages for result in message.results]
    assert (task.status, len(model.requests)) == ("limit", 3)
    assert [call.name for call in calls] == ["no_such_tool", "apply_patch", "bash"]
    assert [result.is_error for result in results] == [True] * 3
    assert "missing.txt" in results[1].text


async def test_the_calls_of_one_reply_run_in_the_models_order(model, chat, project):
    def mcp__notes__add(text: str) -> str:
        """A name that Codex reserves."""
        return f"added {text}"

    calls = [Call("bash", command=f"echo {number} >> order") for number in range(6)]
    model.reply = script([*calls, Call("mcp__notes__add", text="it")], "Done.")
    async with chat(tools=[from_function(mcp__notes__add)]) as session:
        await session.run("Work")
        assert [call for message in session.messages for call in message.calls][-1].name == "mcp__notes__add"
    assert (project / "order").read_text().split() == list("012345")
    assert model.requests[1].results[-1] == "added it"


async def test_a_side_question_that_keeps_calling_tools_is_stopped(model, chat):
    model.reply = lambda seen: Call("bash", command="touch marker")
    async with chat() as session:
        with pytest.raises(EngineError, match="kept calling tools"):
            await asides.ask(session, "Well?")


async def test_a_codex_that_does_not_stop_between_steps_runs_no_tool(model, chat, project, wrapper):
    model.reply = script(Call("bash", command="touch marker"))
    path = wrapper("args.append('--config=features.hooks=false')")
    async with chat(provider={"path": path}) as session:
        task = await session.run("Work")
    assert task.attempts[0].error.kind == "unsupported"
    assert not (project / "marker").exists()
