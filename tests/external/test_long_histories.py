"""Histories of several windows on the real `claude` and `codex`. They are here because they are slow."""

import pytest

from tests.runtime.long_work import effects, once_each, wants_summary, worker, write_output
from tests.runtime.steps import kinds, run
from tests.runtime.test_context import pieces, serve, summaries, walk  # noqa: F401 - `serve` is a fixture
from veil.app import open_runtime
from veil.testing import Fail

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


@pytest.mark.parametrize(("engine", "window"), [("claude-cli", 200_000), ("codex-cli", 272_000)])
async def test_a_clis_own_summaries_outlive_a_retry_and_a_hand_over(serve, engine, window):  # noqa: F811
    faults, work = [Fail(500)], worker(60, then=Fail.usage_limit())

    def reply(seen):
        return faults.pop() if faults and len(effects()) == 50 and not wants_summary(seen) else work(seen)

    write_output(BIG_STEP)
    a, b = serve(
        a=(reply, window, {"type": engine, "max_retries": 1}), b=(worker(62), 200_000, {"type": "claude-cli"})
    )
    task, messages = await run("Work.")
    assert kinds(task) == [("a", "quota"), ("b", None)] and once_each(62) and not faults
    assert len(pieces(a)) == len(summaries(messages)) > 0
    assert all(seen.tools for seen in (*a.requests, *b.requests) if seen.engine == "claude-cli")


@pytest.mark.parametrize("seed", [2, 3])
async def test_more_random_chains(serve, seed):  # noqa: F811
    await walk(serve, seed)
