"""Limits, nudges and compaction."""

import itertools

import pytest

from tests.runtime.steps import COUNT, counter, kinds, run
from veil.app import open_runtime
from veil.core.errors import LimitReached
from veil.core.events import Sleeping
from veil.core.messages import Summary, ToolCall, ToolResult
from veil.core.tasks import TurnOptions
from veil.runtime import asides
from veil.runtime.turn.limits import FAILURES, REPEATS, LoopDetector
from veil.testing import ENGINES, Call, End, Fail

NO_REREADING = {"deny": ["history_read"]}  # so that old output is summarised rather than cleared
DOLLAR_A_STEP = {"prices": {"input": 0, "output": 100_000}}


def summaries(messages):
    return [part for message in messages for part in message.parts if isinstance(part, Summary)]


def is_summary_request(seen):
    return not seen.tools


@pytest.mark.parametrize("engine", ENGINES)
async def test_a_step_limit_spans_attempts_and_the_task_can_be_resumed(chain, engine):
    _, b = chain([COUNT, Fail(402)], [COUNT, COUNT, "Done."], engines=["openai", engine])
    task, _ = await run(max_steps=2)
    assert (task.status, task.steps, counter(), len(b.requests)) == ("limit", 2, 2, 1)
    async with open_runtime() as runtime:
        task = await runtime.resume(task.task_id)
    assert (task.output, task.steps, counter()) == ("Done.", 4, 3)


@pytest.mark.parametrize("limit", [{"max_usd": 1.5}, {"max_tokens": 200}])
async def test_dollars_and_tokens_are_limited(chain, limit):
    chain(lambda seen: [COUNT, End(input_tokens=100)], a=DOLLAR_A_STEP)
    task, _ = await run(**limit)
    assert (task.status, task.steps, task.usage.cost_usd) == ("limit", 2, pytest.approx(2))


async def test_a_time_limit_ends_a_running_tool(chain):
    chain([Call("bash", command="sleep 600")])
    task, _ = await run(timeout=0.5)
    assert task.status == "limit" and "time limit" in task.error.message


async def test_the_daily_cap_holds_across_runtimes(chain):
    (a,) = chain(lambda seen: "Done.", a=DOLLAR_A_STEP, budget={"daily_usd": 1.5})
    assert [(await run())[0].status for _ in range(3)] == ["completed", "completed", "limit"]
    async with open_runtime() as runtime, runtime.session() as session:
        session.subscribe(lambda event: isinstance(event, Sleeping) and session.interrupt())
        assert (await session.run("go", TurnOptions(wait=True))).status == "interrupted"
        (spend,) = await runtime.usage()
    assert (spend.provider, spend.metered, spend.usage.cost_usd, len(a.requests)) == ("a", True, 2, 2)


@pytest.mark.parametrize("engine", ENGINES)
async def test_a_looping_agent_is_nudged_then_stopped(chain, engine):
    (model,) = chain(lambda seen: Call("todo_read"), engines=[engine])
    task, _ = await run()
    assert (task.status, task.steps) == ("limit", 2 * REPEATS)
    assert ["Try another way" in seen for seen in model.requests] == [False] * REPEATS + [True] * REPEATS


def steps_until_stopped(steps):
    progress = LoopDetector(None, 50)
    for count, (name, text, failed) in enumerate(itertools.islice(steps, 200), 1):
        progress.saw(ToolCall("id", name, {}), ToolResult("id", text, failed))
        try:
            progress.advice()
        except LimitReached:
            return count
    return None


def test_cycles_and_failures_are_stopped_but_progress_and_waiting_are_not():
    assert steps_until_stopped(itertools.cycle([("a", "", False), ("b", "", False)])) == 4 * REPEATS
    assert steps_until_stopped(("a", str(n), True) for n in itertools.count()) == 2 * FAILURES
    assert steps_until_stopped(("a", str(n), False) for n in itertools.count()) is None
    assert steps_until_stopped(itertools.cycle([("a", "", False), ("sleep", "", False)])) is None


async def test_a_long_task_is_reminded_and_a_silent_one_asked_again(chain):
    (model,) = chain([COUNT, Call("todo_read"), [End()], "Done."], limits={"remind_every": 2})
    task, _ = await run("Count things")
    _, reminder, nudge = model.requests[-1].texts("user")
    assert task.output == "Done." and reminder.endswith("Count things") and "without an answer" in nudge


async def test_the_loop_rolls_its_oldest_messages_into_a_summary(chain):
    steps, written = itertools.count(), itertools.count(1)

    def reply(seen):
        step = next(steps)
        return Call("bash", command=f"seq {step}000 {step}999") if step < 12 else "Done."

    compaction = {"model": "b", "prompt": "Be brief."}
    a, b = chain(
        reply,
        lambda seen: f"summary {next(written)}",
        a={"context_window": 9000},
        compaction=compaction,
        permissions=NO_REREADING,
    )
    task, messages = await run("Count")
    assert task.output == "Done." and len(summaries(messages)) > 1 and not a.flaws
    assert sum(message.role == "tool" for message in messages) == 12
    assert b.requests[-1].system == "Be brief." and f"summary {len(b.requests) - 1}" in b.requests[-1]
    assert f"summary {len(b.requests)}" in a.requests[-1].prompt and a.requests[-1].prompt.endswith("Count")


async def test_an_overflow_compacts_once_and_moves_on_without_a_cooldown(chain):
    refusing = True

    def small(seen):
        if is_summary_request(seen):
            return "It counted."
        return "Fits now." if not refusing else Fail.overflow() if "counted" in seen else COUNT

    a, _ = chain(small, ["Done."])
    task, messages = await run()
    assert kinds(task) == [("a", "overflow"), ("b", None)] and len(summaries(messages)) == 1
    refusing = False
    task, _ = await run("again", task.session_id)
    assert task.output == "Fits now." and "It counted." in a.requests[-1] and counter() == 1


@pytest.mark.parametrize("engine", ENGINES)
async def test_a_history_is_fitted_before_a_hand_over_and_compact_works(chain, engine):
    big = [Call("bash", command=f"seq {n}0000 {n}6000") for n in range(1, 5)]
    _, b = chain(
        [*big, Fail(402)],
        lambda seen: "In short." if is_summary_request(seen) else "Done.",
        engines=["openai", engine],
        b={"context_window": 30_000},
        permissions=NO_REREADING,
    )
    async with open_runtime() as runtime, runtime.session() as session:
        assert (await session.run("Count")).output == "Done."
        assert "In short." in b.requests[-1] and 0 < len(b.requests[-1].results) < 4
        assert await asides.compact(session)
        await session.run("Next")
    assert b.requests[-1].results == [] and "In short." in b.requests[-1] and b.requests[-1].prompt == "Next"


async def test_a_failing_summary_model_costs_the_provider_nothing(chain):
    chain([COUNT, Fail.overflow(), "It counted.", "Done."], [Fail(401)], compaction={"model": "b"})
    task, messages = await run()
    assert kinds(task) == [("a", None)] and [summary.text for summary in summaries(messages)] == [
        "It counted."
    ]
