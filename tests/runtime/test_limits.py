"""Limits are seen coming, and are a pause wherever they are met."""

import json
import subprocess
import time
from pathlib import Path

import anyio
import pytest

from tests.queue.support import lines_of, until
from tests.runtime.steps import COUNT, counter, kinds, notices, run
from tests.support import VEIL, veil, veil_json, wait_for
from veil.app import open_runtime
from veil.cli.chat.piped import converse
from veil.cli.chat.status import Status
from veil.cli.flags import SessionFlags
from veil.core.events import AttemptStarted, QuotaReported
from veil.core.messages import Notice
from veil.core.tasks import TurnOptions
from veil.core.usage import Quota
from veil.testing import Call, End, Fail, Plan


async def test_a_plan_is_shown_and_its_reserve_is_left_to_the_person(chain, capsys):
    plan, api = chain(
        [[COUNT, End(plan=Plan(50, 10))], [COUNT, End(plan=Plan(85, 12))], "For you."],
        lambda seen: "Taken over.",
        engines=["codex-cli", "openai"],
        a={"reserve_percent": 20},
    )
    task, messages = await run()
    assert (task.output, counter(), kinds(task)) == ("Taken over.", 2, [("a", "reserve"), ("b", None)])
    assert "85% of its plan is used" in notices(messages)[0]

    first, second = await anyio.to_thread.run_sync(veil_json, "providers")
    windows = [(window["window"], window["used_percent"]) for window in first["quota"]]
    assert (sorted(windows), first["cooldown"]) == ([("five_hour", 85), ("seven_day", 12)], None)
    assert first["quota"][0]["resets_at"] > time.time() > first["quota"][0]["reported_at"]
    assert second["quota"] == []

    assert kinds((await run())[0]) == [("b", None)]
    alone, _ = await run(provider="a")
    assert (alone.status, alone.error.kind, len(plan.requests)) == ("failed", "reserve", 2)
    assert alone.resets_at == pytest.approx(time.time() + 3600, abs=600)

    async with open_runtime() as runtime:
        assert await converse(runtime, SessionFlags(), TurnOptions(), iter(["hello", "/usage"])) == 0
    shown = capsys.readouterr().out
    assert "For you." in shown and "a, five hour: 85% used, resets" in shown and " ago)" in shown
    assert len(api.requests) == 2


def test_the_status_line_has_the_fullest_window_that_has_not_reset():
    now, status = time.time(), Status()
    windows = Quota("five_hour", 99, now - 1), Quota("seven_day", 91, now + 60, now - 310), Quota("day", 5)
    status.follow(QuotaReported(windows, "a"))
    assert "plan" not in str(status.fields(200))
    status.follow(AttemptStarted("a", None, None))
    (text,) = [text for text, _ in status.fields(60) if text.startswith("plan")]
    assert text.startswith("plan 91% until ") and text.endswith(", 5 min ago")


async def test_a_sleeper_says_until_when_and_wakes_when_its_cooldown_is_cleared(chain):
    chain([Fail.usage_limit(7200)], [Fail.usage_limit(9000), "Awake."])
    async with open_runtime() as runtime, runtime.session() as session:
        handle = session.start("go", TurnOptions(wait=True))
        task_id = (await handle.started()).task_id

        async def sleeping():
            return (await runtime.tasks.get(task_id)).sleeping_until

        assert await until(sleeping) == pytest.approx(time.time() + 7200, abs=600)
        assert "sleeping until" in (await anyio.to_thread.run_sync(veil, "tasks")).stdout
        await anyio.to_thread.run_sync(veil, "providers", "clear", "b")
        task = await handle.result()
    assert (task.output, task.provider, task.sleeping_until, task.resets_at) == ("Awake.", "b", None, None)


async def test_a_parent_says_until_when_its_child_sleeps(chain):
    chain([Call("agent_spawn", prompt="job"), Fail.usage_limit(7200)])
    events = []

    async def told():
        return [e.text for e in events if isinstance(e, Notice) and "Waiting until" in e.text]

    async with open_runtime() as runtime, runtime.session() as session:
        handle = session.start("go", TurnOptions(wait=True), listener=events.append)
        (text,) = await until(told)
        handle.stop()
        await handle.wait()
    assert text.startswith("default: a hit its usage limit. Waiting until ")


@pytest.mark.slow
def test_a_batch_says_until_when_it_sleeps(chain):
    chain([Fail.usage_limit(7200), "Awake."])
    Path("rows.txt").write_text("row\n")
    with subprocess.Popen([*VEIL, "task", "--batch", "rows.txt", "--wait", "--output", "out"]) as process:
        try:
            wait_for(lambda: "sleeping until" in veil("batches").stdout)
        finally:
            veil("providers", "clear")
    assert (process.returncode, veil_json("batches")[0]["sleeping_until"]) == (0, None)


async def test_chat_offers_to_go_on_at_the_reset(chain, capsys):
    chain([COUNT, Fail.usage_limit(3), "Done."])
    async with open_runtime() as runtime:
        assert await converse(runtime, SessionFlags(), TurnOptions(), iter(["go", "/wait"])) == 0
    shown = capsys.readouterr()
    assert "/wait goes on by itself at" in shown.err
    assert (shown.out, counter()) == ("Done.\n", 1)


@pytest.mark.parametrize(("engine", "resumed_on"), [("openai", "b"), ("claude-cli", "a"), ("codex-cli", "a")])
async def test_a_sub_agent_goes_on_where_it_stopped(chain, engine, resumed_on):
    spent = True

    def reply(seen):
        if "child's job" not in "".join(seen.texts("user")):
            return seen.results[-1] if seen.results else Call("agent_spawn", prompt="child's job")
        if not seen.results:
            return COUNT
        return Fail.usage_limit() if spent else "The child is done."

    chain(reply, reply, engines=[engine, "openai"])
    task, _ = await run(provider="a")
    assert (task.status, task.error.kind, counter()) == ("failed", "quota", 1)
    assert task.resets_at > time.time()
    spent = False
    async with open_runtime() as runtime:
        task = await runtime.resume(task.task_id, TurnOptions(provider=resumed_on))
        (child,) = await runtime.tasks.list(parent_id=task.task_id)
    assert (task.status, child.status, child.provider, counter()) == ("completed", "completed", resumed_on, 1)
    assert task.output.startswith("The child is done.")


def test_a_batch_pauses_with_its_rows_unspent(chain):
    left = 2

    def reply(seen):
        nonlocal left
        left -= 1
        return seen.prompt.upper() if left >= 0 else Fail.usage_limit()

    first, second = chain(reply, lambda seen: Fail.usage_limit())
    Path("rows.txt").write_text("".join(f"row {n}\n" for n in range(30)))
    command = "task", "--batch", "rows.txt", "--output", "out.jsonl", "--concurrency", 1, "--json"
    done = veil(*command)
    batch = json.loads(done.stdout)
    assert (done.returncode, batch["paused"], batch["done"]) == (3, True, 2)
    assert batch["counts"] == {"completed": 2, "interrupted": 1, "queued": 27}
    assert "usage limit" in done.stderr and "The same command goes on" in done.stderr
    assert (len(first.requests), len(second.requests), len(lines_of("out.jsonl"))) == (3, 1, 2)

    left = 28
    assert veil(*command).returncode == 0
    assert [line["output"] for line in lines_of("out.jsonl")] == [f"ROW {n}" for n in range(30)]
    # Each once. A row that had left the queue as the batch paused comes before the interrupted one.
    assert sorted(seen.prompt for seen in first.requests[3:]) == sorted(f"row {n}" for n in range(2, 30))
