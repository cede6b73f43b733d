"""When the runtime retries, moves on, rests a provider, or gives up."""

import threading
import time

import anyio
import pytest

from tests.core.histories import PIXEL
from tests.runtime.steps import COUNT, counter, kinds, notices, run, until
from veil.app import open_runtime
from veil.core.errors import SettingsError
from veil.core.events import Sleeping
from veil.core.tasks import TurnOptions
from veil.testing import End, Fail, Pause


async def cooldowns():
    async with open_runtime() as runtime:
        return {status.name: status.cooldown for status in await runtime.providers() if status.cooldown}


async def test_a_stated_reset_time_is_shared_until_it_is_cleared(chain):
    a, _ = chain([Fail(429, retry_after=7200), "Back."], ["One.", "Two."])
    task, _ = await run()
    assert kinds(task) == [("a", "rate_limit"), ("b", None)]
    assert (await cooldowns())["a"].until == pytest.approx(time.time() + 7200, abs=600)

    task, messages = await run()
    assert kinds(task) == [("b", None)] and len(a.requests) == 1
    assert "a hit a rate limit and is in cooldown until" in notices(messages)[0]

    async with open_runtime() as runtime:
        await runtime.clear_cooldowns("a")
    task, messages = await run(session_id=task.session_id)
    assert task.output == "Back." and notices(messages)[-1] == "a (scripted) goes on."


async def test_a_new_key_is_not_held_to_the_old_one_s_cooldown(chain, monkeypatch):
    chain([Fail(401), "Mended."], ["Other."], a={"api_key": "${KEY}"})
    monkeypatch.setenv("KEY", "the-wrong-key")
    assert kinds((await run())[0]) == [("a", "auth"), ("b", None)]
    monkeypatch.setenv("KEY", "the-right-key")
    assert (await run())[0].output == "Mended."


async def test_a_passing_failure_is_retried_and_runs_no_tool_again(chain):
    again = Fail(500, retry_after=0)
    a, _ = chain([COUNT, again, again, again], ["Done."], a={"max_retries": 2})
    task, _ = await run()
    assert kinds(task) == [("a", "transient"), ("b", None)] and len(a.requests) == 4 and counter() == 1


async def test_a_reply_that_broke_off_is_kept_but_not_handed_over(chain):
    _, b = chain([["Half a", Fail.stall()]], ["Whole."], a={"idle_timeout": 0.5})
    task, messages = await run()
    assert (task.output, kinds(task)) == ("Whole.", [("a", "silent"), ("b", None)])
    assert [message.text for message in messages if message.partial] == ["Half a"]
    assert "Half a" not in b.requests[0] and "the reply that broke off" in notices(messages)[0]


async def test_an_image_that_cannot_go_across_is_named(chain):
    _, b = chain([Fail(402)], ["Done."], b={"images": False})
    _, messages = await run(images=[PIXEL])
    assert not b.requests[0].images and "1 image (it reads only text)" in notices(messages)[0]
    assert PIXEL in messages[0].parts


@pytest.mark.parametrize(
    ("reply", "status"),
    [
        ("You have hit your usage limit. Error 429: quota exceeded.", "completed"),
        (["I will not.", End("refusal")], "failed"),
        (["Cut o", End("length")], "limit"),
    ],
)
async def test_what_the_model_says_never_fails_over(chain, reply, status):
    _, b = chain([reply], [])
    task, _ = await run()
    assert task.status == status and not b.requests and not await cooldowns()


async def test_only_a_fault_of_the_account_rests_a_provider(chain):
    fewer = "This request requires more credits, or fewer max_tokens."
    chain([Fail(402, message=fewer), Fail(403, "insufficient_quota")], lambda seen: "Done.")
    assert (await run())[0].provider == "b" and not await cooldowns()
    assert (await run())[0].provider == "b"
    assert (await cooldowns())["a"].until > time.time() + 1800


async def test_when_all_fail_each_reason_is_given_and_the_first_due_goes_first(chain):
    chain([Fail.usage_limit(9000)], [Fail(401), "Back."], b={"api_key": "a-secret-key"})
    task, _ = await run()
    assert task.status == "failed"
    heading, first, second = task.error.message.splitlines()
    assert heading == "Every provider failed." and "--wait" in first and "veil doctor" in second

    async with open_runtime() as runtime:
        task = await runtime.resume(task.task_id)
        messages = await runtime.sessions.messages(task.session_id)
    assert task.output == "Back." and kinds(task)[2:] == [("b", None)]
    assert [message.role for message in messages if message.role != "note"] == ["user", "assistant"]
    assert list(await cooldowns()) == ["a"]


async def test_wait_sleeps_until_a_provider_is_due(chain):
    chain([COUNT, Fail(429, retry_after=1), "Done."], [Fail.usage_limit()], a={"max_retries": 0})
    events = []
    async with open_runtime() as runtime, runtime.session() as session:
        session.subscribe(events.append)
        task = await session.run("go", TurnOptions(wait=True))
    assert kinds(task) == [("a", "rate_limit"), ("b", "quota"), ("a", None)] and counter() == 1
    assert all("a hit a rate limit" in event.reason for event in events if isinstance(event, Sleeping))


async def test_a_provider_whose_variable_is_unset_is_skipped_with_the_reason(chain):
    chain([], ["Done."], a={"api_key": "${MISSING}"})
    task, _ = await run()
    assert task.output == "Done." and "MISSING" in task.attempts[0].error.message
    with pytest.raises(SettingsError, match="MISSING"):
        await run(provider="a")


async def test_a_route_may_name_another_model_of_the_same_provider(chain):
    (a,) = chain([Fail.usage_limit(), "Done."], routing={"default": "a", "fallback": ["a/small/one"]})
    task, _ = await run()
    assert [seen.model for seen in a.requests] == ["scripted", "small/one"] and task.model == "small/one"


async def test_the_permission_mode_belongs_to_the_turn(chain):
    modes = {"a": {"permission_mode": "plan"}, "b": {"permission_mode": "bypassPermissions"}}
    chain([Fail(402)], [COUNT, "Refused."], **modes)
    task, _ = await run()
    assert counter() == 0 and [denial.call.name for denial in task.denied] == ["bash"]


async def test_turns_queue_for_a_slot_and_learn_of_a_limit_there(chain):
    release = threading.Event()

    def limited(seen):
        release.wait()
        return Fail.usage_limit()

    a, _ = chain(limited, lambda seen: [Pause(0), "Done."], a={"max_concurrency": 1})
    done = {}

    async def turn(session):
        done[session] = await session.run("go")

    async with open_runtime() as runtime, anyio.create_task_group() as group:
        first, patient, impatient = [await runtime.open_session() for _ in range(3)]
        group.start_soon(turn, first)
        await until(lambda: a.requests)
        for session in patient, impatient:
            group.start_soon(turn, session)
        await until(lambda: patient.messages and impatient.messages)
        impatient.interrupt()
        await until(lambda: impatient in done)
        release.set()
    assert done[impatient].status == "interrupted" and len(a.requests) == 1
    assert kinds(done[patient]) == [("b", None)]


async def test_a_change_is_announced_once_though_the_first_turn_after_it_fails(chain):
    chain(["One"], [Fail(400), "Three"])
    task, _ = await run()
    await run(session_id=task.session_id, provider="b")
    task, messages = await run(session_id=task.session_id, provider="b")
    assert (task.output, notices(messages)) == ("Three", ["b (scripted) goes on."])
