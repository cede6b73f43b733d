"""Histories of several windows on the real `claude` and `codex`. They are here because they are slow."""

import pytest

from tests.runtime.long_work import effects, once_each, summary, wants_summary, worker, write_output
from tests.runtime.steps import kinds, run
from tests.runtime.test_context import pieces, serve, summaries, walk  # noqa: F401 - `serve` is a fixture
from veil.app import open_runtime
from veil.testing import Fail
from veil.testing.vendors import count_tokens

BIG_STEP = 7000


async def test_codex_gets_back_what_a_larger_model_did(serve):  # noqa: F811
    def codex(seen):
        return Fail.usage_limit() if len(effects()) == 26 else worker(52)(seen)

    write_output(BIG_STEP)
    serve(
        a=(codex, 272_000, {"type": "codex-cli"}),
        b=(worker(52, then=Fail(402)), 1_000_000, {"context_window": 1_000_000}),
    )
    task, _ = await run("Work.")
    async with open_runtime() as runtime:
        task = await runtime.resume(task.task_id)
    assert (task.output, task.provider) == ("Done.", "a") and once_each(52)


@pytest.mark.parametrize(
    ("engine", "window", "steps"), [("claude-cli", 200_000, 140), ("codex-cli", 272_000, 60)]
)
async def test_a_clis_own_summaries_outlive_a_retry_and_a_hand_over(serve, engine, window, steps):  # noqa: F811
    faults, work = [Fail(500)], worker(steps, then=Fail.usage_limit())

    def reply(seen):
        due = faults and len(effects()) == steps - 10 and not wants_summary(seen)
        return faults.pop() if due else work(seen)

    write_output(BIG_STEP)
    a, b = serve(
        a=(reply, window, {"type": engine, "max_retries": 1}),
        b=(worker(steps + 2), 200_000, {"type": "claude-cli"}),
    )
    task, messages = await run("Work.")
    assert kinds(task) == [("a", "quota"), ("b", None)] and once_each(steps + 2) and not faults
    assert len(pieces(a)) == len(summaries(messages)) > 0 and not pieces(b)


@pytest.mark.parametrize("engine", ["claude-cli", "codex-cli"])
async def test_a_small_model_goes_on_from_what_a_cli_summarised(serve, engine):  # noqa: F811
    def reply(seen):
        if wants_summary(seen):
            return summary(seen)
        return Fail.usage_limit() if pieces(a) else ["text" * 4500, worker(99)(seen)]

    write_output(20)
    a, b = serve(
        a=(reply, 100_000, {"type": engine, "context_window": 100_000}),
        b=(worker(24), 32_000, {"context_window": 32_000}),
    )
    await run("Work.")
    assert once_each(24) and len(pieces(a)) == 1 and not pieces(b)


async def test_a_return_to_claude_counts_what_its_session_holds(serve):  # noqa: F811
    def claude(seen):
        return Fail.usage_limit() if len(effects()) == 16 else worker(32)(seen)

    write_output(BIG_STEP)
    a, _ = serve(
        a=(claude, 200_000, {"type": "claude-cli"}),
        b=(worker(32, then=Fail(402)), 1_000_000, {"context_window": 1_000_000}),
    )
    task, _ = await run("Work.")
    async with open_runtime() as runtime:
        task = await runtime.resume(task.task_id)
    assert (task.output, task.provider) == ("Done.", "a") and once_each(32)
    assert max(map(count_tokens, a.requests)) < 200_000 and not pieces(a)


async def test_another_random_chain(serve):  # noqa: F811
    await walk(serve, 2)
