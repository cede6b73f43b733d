"""Streams as servers really send them, through the whole runtime."""

import json

import anyio
import pytest

from tests.support import configure
from veil.app import open_runtime
from veil.core.tools import Output
from veil.testing import Call, End, Fail, Raw, chunk, script
from veil.tools.function import Arguments, FunctionTool

DONE = "data: [DONE]\n\n"
COUNT = json.dumps({"command": "echo ran >> counter"})


def call(name, arguments, **more):
    return chunk({"tool_calls": [{"function": {"name": name, "arguments": arguments}, **more}]})


async def test_calls_with_ids_and_no_index_and_finish_reason_stop(model, run, project):
    first, second = call("bash", COUNT, id="x"), call("bash", '{"command": "echo', id="y")
    model.reply = script(Raw([first, second, call(None, ' joined"}'), chunk(finish="stop"), DONE]), "Done.")
    task, _ = await run()
    assert (task.output, (project / "counter").read_text()) == ("Done.", "ran\n")
    assert [each.id for each in model.requests[1].calls] == ["x", "y"]
    assert "joined" in model.requests[1].results[1]


async def test_three_calls_with_one_index_and_no_ids_run_in_order(model, run, project):
    calls = [
        call("bash", json.dumps({"command": f"sleep 0.0{3 - n}; echo {n} >> log"}), index=0) for n in range(3)
    ]
    model.reply = script(Raw([*calls, chunk(finish="tool_calls"), DONE]), "Done.")
    await run()
    assert (project / "log").read_text() == "0\n1\n2\n"
    assert len({each.id for each in model.requests[1].calls}) == 3


async def test_a_server_that_reuses_an_id_in_each_step(model, run, project):
    step = Call("bash", json.loads(COUNT)).with_id("call_0")
    model.reply = script(step, step, "Done.")
    task, _ = await run()
    assert (task.output, (project / "counter").read_text()) == ("Done.", "ran\nran\n")


async def test_a_call_that_is_sent_twice_runs_once(model, run, project):
    twice = [call("bash", COUNT, id="x", index=index) for index in (0, 1)]
    model.reply = script(Raw([*twice, chunk(finish="tool_calls"), DONE]), "Done.")
    task, _ = await run()
    assert (task.output, (project / "counter").read_text()) == ("Done.", "ran\n")


async def test_a_call_written_as_text_is_no_silent_success(model, run, notices, project):
    model.reply = script(json.dumps({"name": "write_file", "arguments": {"path": "a", "content": ""}}))
    task, _ = await run()
    assert "does not parse this model's calls" in notices[0]
    assert task.output.startswith('{"name"') and not (project / "a").exists()


async def test_empty_choices_and_no_delta(model, run):
    usage = chunk(choices=[], usage={"prompt_tokens": 7, "completion_tokens": 2, "cost": 0.25})
    texts = [chunk({"content": "Whole "}), chunk(choices=[{"index": 0}]), chunk({"content": "text."})]
    model.reply = script(Raw([chunk(choices=[]), *texts, chunk(finish="stop"), usage, usage, DONE]))
    task, _ = await run()
    assert (task.output, task.usage.input_tokens, task.usage.cost_usd) == ("Whole text.", 7, 0.25)


@pytest.mark.parametrize(
    "ending",
    [
        pytest.param([{"error": {"message": "Upstream failed"}}], id="error chunk"),
        pytest.param(["event: error\ndata: Upstream failed\n\n", DONE], id="error event"),
        pytest.param([chunk(finish="error"), DONE], id="finish_reason error"),
        pytest.param([Fail.cut()], id="cut"),
        pytest.param([], id="closed"),
        pytest.param([DONE], id="no finish_reason"),
        pytest.param([Fail.malformed()], id="malformed"),
    ],
)
async def test_a_call_of_a_failed_stream_never_runs(model, run, project, ending):
    model.reply = script(Raw([call("bash", COUNT, id="x"), call("bash", '{"comm', id="y"), *ending]))
    task, messages = await run()
    assert (task.status, task.attempts[0].error.kind) == ("failed", "transient")
    assert not any(message.calls for message in messages)
    assert not (project / "counter").exists()


@pytest.mark.parametrize("ending", [[], [Fail.cut()]], ids=["closed", "cut"])
async def test_a_finish_reason_is_enough(model, run, ending):
    model.reply = script(Raw([chunk({"content": "Done."}, "stop"), *ending]))
    task, _ = await run()
    assert (task.status, task.output, task.usage.cost_usd) == ("completed", "Done.", None)


async def test_cut_off_arguments_fail_and_empty_ones_run(model, run, project):
    (project / "a.txt").touch()
    calls = [call("list_dir", "", id="x"), call("bash", COUNT[:-2], id="y")]
    model.reply = script(Raw([*calls, chunk(finish="length"), DONE]), "Done.")
    task, messages = await run()
    assert task.output == "Done."
    assert [result.is_error for message in messages for result in message.results] == [False, True]
    assert model.requests[1].calls == [Call("list_dir"), Call("bash")]
    assert "a.txt" in model.requests[1].results[0]
    assert not (project / "counter").exists()


async def test_a_character_split_over_two_reads(model, run):
    text = "世界\N{LINE SEPARATOR}."
    data = "data: " + json.dumps(chunk({"content": text}, "stop"), ensure_ascii=False) + "\r\n\r\n"
    head, tail = data.encode().split("界".encode()[1:])
    model.reply = script(Raw([head, 0.02, "界".encode()[1:] + tail]))
    assert (await run())[0].output == text


async def test_pings_do_not_keep_the_turn_from_the_next_provider(model, run):
    configure(providers={"a": model.provider(idle_timeout=0.3), "b": model.provider()})
    model.reply = script(["One", Fail.stall()], "You have hit your usage limit, the error 429 would say.")
    task, _ = await run()
    assert [attempt.error and attempt.error.kind for attempt in task.attempts] == ["silent", None]
    assert task.output.startswith("You have hit")


async def test_data_does_reset_the_watchdog(model, run):
    configure(providers={"a": model.provider(idle_timeout=1)})
    model.reply = script(Raw([*[0.1, chunk({"content": "."})] * 12, chunk(finish="stop")]))
    assert (await run())[0].output == "." * 12


@pytest.mark.parametrize(
    ("refusal", "asked_again"),
    [
        (Fail(402), False),
        (Fail(403, "insufficient_quota"), False),
        (Fail(429, retry_after=3600), False),
        (Fail(402, message="This request requires more credits, or fewer max_tokens."), True),
    ],
)
async def test_what_cools_a_provider_down(model, run, refusal, asked_again):
    configure(providers={"a": model.provider(model="a", max_retries=2), "b": model.provider(model="b")})
    model.reply = script(refusal, "First.", "Second.")
    await run()
    await run()
    assert [seen.model for seen in model.requests] == ["a", "b", "a" if asked_again else "b"]


async def test_reading_calls_overlap(model, run):
    both, arrived = anyio.Event(), []

    async def meet(arguments: Arguments, context) -> Output:
        """Wait for the other call."""
        arrived.append(context.call_id)
        if len(arrived) == 2:
            both.set()
        with anyio.fail_after(30):
            await both.wait()
        return Output("met")

    model.reply = script([Call("meet").with_id("x"), Call("meet").with_id("y")], "Done.")
    await run(tools=[FunctionTool(meet, Arguments, "internal", parallel=True)])
    assert (arrived, model.requests[1].results) == (["x", "y"], ["met", "met"])


async def test_only_sixteen_calls_run_at_once(model, run):
    full, running, counts = anyio.Event(), set(), []

    async def crowd(arguments: Arguments, context) -> Output:
        """Stay until no other call can come in."""
        running.add(context.call_id)
        counts.append(len(running))
        if len(counts) == 16:
            await anyio.wait_all_tasks_blocked()
            full.set()
        await full.wait()
        running.remove(context.call_id)
        return Output(context.call_id)

    model.reply = script([Call("crowd").with_id(f"c{number}") for number in range(20)], "Done.")
    await run(tools=[FunctionTool(crowd, Arguments, "internal", parallel=True)])
    assert (max(counts), len(counts)) == (16, 20)


async def test_an_interrupt_during_the_second_of_two_calls(model, project):
    model.reply = script([Call("bash", command="echo first"), Call("bash", command="sleep 600")], "Fresh.")
    async with open_runtime() as runtime, runtime.session() as session:

        def listen(event):
            if event.type == "tool_started" and "sleep" in event.call.arguments["command"]:
                session.interrupt()

        session.subscribe(listen)
        assert (await session.run("Work.")).status == "interrupted"
        assert (await session.run("Something else.")).output == "Fresh."
    first, second = model.requests[1].results
    assert "first" in first
    assert "interrupted" in second


async def test_a_large_prompt_and_the_turn_after_it(model, run):
    prompt, answer = "é" * 2**20, "a" * 5 * 2**20
    model.reply = script([answer, End(input_tokens=1)], "Second.")
    task, _ = await run(prompt)
    assert (await run("More.", after=task))[0].output == "Second."
    assert (model.requests[1].texts("user"), model.requests[1].texts("assistant")) == (
        [prompt, "More."],
        [answer],
    )
