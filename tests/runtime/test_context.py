"""Each model gets the most of a long history that fits it, and no work is done or paid for twice."""

import itertools
import random
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.runtime.long_work import effects, once_each, summary, wants_summary, worker, write_output
from tests.runtime.steps import kinds, notices, run
from tests.support import configure
from veil.app import open_runtime
from veil.core.messages import Message, Summary, Text, user_message
from veil.core.sessions import SessionInfo
from veil.core.tasks import TurnOptions
from veil.core.tokens import tokens
from veil.runtime import asides
from veil.testing import ENGINES, Call, End, Fail, ScriptedModel, script
from veil.testing.vendors import count_tokens

A_CENT_EACH = {"input": 0, "output": 1000}


@pytest.fixture
def serve():
    """`serve(a=(reply, window, settings), ...)`. Veil knows a window only if the settings name it."""
    with ExitStack() as stack:

        def serve(more={}, /, **entries):  # noqa: B006 - it is only read
            models, providers = [], {}
            for name, (reply, window, settings) in entries.items():
                models.append(stack.enter_context(ScriptedModel(reply, context_window=window)))
                providers[name] = models[-1].provider(settings.pop("type", "openai"), **settings)
            configure(providers=providers, **more)
            return models

        yield serve


async def talk(size, word="text"):
    """A stored session of that many tokens, all of it words, so that clearing saves nothing."""
    said = [
        message
        for number in range(1, size // 1000 + 1)
        for message in (user_message(f"step-{number}"), Message("assistant", (Text(word * 990),), "old"))
    ]
    async with open_runtime() as runtime:
        return (await runtime.sessions.add(SessionInfo(session_id="", cwd=str(Path.cwd())), said)).session_id


def summaries(messages):
    return [part for message in messages for part in message.parts if isinstance(part, Summary)]


def pieces(model):
    return [seen for seen in model.requests if wants_summary(seen)]


async def test_old_output_is_cleared_before_a_summary_is_paid_for_and_can_be_read_again(serve):
    Path("output").write_text("a" * 6000 + " The Needle " + "z" * 6000)
    work = worker(12, then=None)
    looks = script(
        Call("history_read", query="needle"), Call("history_read", message=3, offset=6000), "Done."
    )
    (a,) = serve(a=(lambda seen: work(seen) or looks(seen), 24_000, {"context_window": 24_000}))
    task, messages = await run()
    assert task.output == "Done." and once_each(12) and not pieces(a) and len(a.requests) == 15
    first, *_, found, page = a.requests[-1].results
    assert "stored as message 3" in first and "Needle" not in first
    assert found.startswith("message 3 (tool)") and page.startswith(" The Needle z")
    assert (
        notices(messages)[0] == "a goes on with old tool output cleared, to fit its window of 24,000 tokens."
    )


@pytest.mark.parametrize("api", ["chat", "responses"], ids=["stated", "not stated"])
async def test_an_unknown_window_is_found_and_remembered(serve, api):
    (a,) = serve(a=(worker(291), 128_000, {"api": api}))
    task, _ = await run(session_id=await talk(291_000))
    assert task.output == "Done." and not effects()
    assert count_tokens(a.requests[0]) > 291_000 and count_tokens(a.requests[-1]) > 30_000
    a.requests.clear()
    assert (await run(session_id=await talk(291_000)))[0].output == "Done."
    assert count_tokens(a.requests[0]) < 128_000


async def test_a_piece_that_is_refused_is_made_smaller(serve):
    _, b = serve(
        {"compaction": {"model": "b"}},
        a=(worker(60), 32_000, {"context_window": 32_000}),
        b=(summary, 9000, {"api": "responses"}),
    )
    task, _ = await run(session_id=await talk(60_000))
    assert task.output == "Done." and not effects()
    assert count_tokens(b.requests[0]) > 9000 > count_tokens(b.requests[-1])


async def test_pieces_of_chinese_fit(serve):
    (a,) = serve(a=(worker(100), 32_000, {"context_window": 32_000}))
    task, _ = await run(session_id=await talk(100_000, "字"))
    assert task.output == "Done." and not effects() and max(map(count_tokens, a.requests)) < 32_000


async def test_a_summary_waits_out_a_rate_limit_and_goes_on_from_that_piece(serve):
    requests, work = itertools.count(1), worker(150)

    def reply(seen):
        return Fail(429, retry_after=0) if next(requests) % 4 == 0 else work(seen)

    (a,) = serve(a=(reply, 16_000, {"context_window": 16_000, "max_retries": 1, "prices": A_CENT_EACH}))
    task, messages = await run(session_id=await talk(150_000))
    assert task.output == "Done." and not effects()
    assert len({seen.prompt for seen in pieces(a)}) == len(summaries(messages)) >= 19
    assert (task.steps, task.usage.cost_usd) == (1, pytest.approx(0.01 * (len(summaries(messages)) + 1)))


async def test_a_summary_obeys_the_limits_and_resumes(serve):
    (a,) = serve(a=(worker(100), 16_000, {"context_window": 16_000, "prices": A_CENT_EACH}))
    task, _ = await run(session_id=await talk(100_000), max_usd=0.095)
    assert (task.status, task.usage.cost_usd, len(a.requests)) == ("limit", pytest.approx(0.1), 10)
    async with open_runtime() as runtime:
        assert (await runtime.resume(task.task_id)).output == "Done."
    assert len({seen.prompt for seen in pieces(a)}) == len(pieces(a)) and not effects()


async def test_the_next_provider_finishes_a_summary(serve):
    small = {"context_window": 16_000}
    _, b = serve(
        a=(script(summary, summary, Fail(402)), 16_000, {**small}), b=(worker(50), 16_000, {**small})
    )
    task, messages = await run(session_id=await talk(50_000))
    assert kinds(task) == [("a", "quota"), ("b", None)] and not effects()
    assert b.requests[0].prompt.startswith("[earlier summary]\nDone so far: step-1 ")
    through = summaries(messages)[-1].through
    assert notices(messages)[-1].endswith(f"goes on with a summary in place of messages 1 to {through}.")


async def test_a_large_model_gets_its_history_back_and_a_small_one_keeps_its_summary(serve):
    a, b = serve(
        a=(worker(147), 1_000_000, {"context_window": 1_000_000}),
        b=(worker(147), 32_000, {"context_window": 32_000}),
    )
    session_id = await talk(147_000)
    for provider in "bab":
        paid = len(pieces(b))
        await run(session_id=session_id, provider=provider)
    assert count_tokens(a.requests[0]) > 147_000 and "Done so far" not in a.requests[0]
    assert len(pieces(b)) == paid > 0 and not effects()


@pytest.mark.parametrize("engine", ["claude-cli", "codex-cli"])
async def test_a_cli_gets_all_of_a_history_that_fits(serve, engine):
    (a,) = serve(a=(worker(130), 200_000, {"type": engine}))
    await run(session_id=await talk(130_000))
    assert len(a.requests) == 1 and count_tokens(a.requests[0]) > 130_000


async def test_a_window_that_was_raised_is_used(serve):
    session_id = await talk(100_000)
    sizes = []
    for window in 16_000, 64_000, 200_000:
        (a,) = serve(a=(worker(100), window, {"context_window": window}))
        _, messages = await run(session_id=session_id)
        sizes.append((bool(pieces(a)), count_tokens(a.requests[-1]) > window / 3))
    assert sizes == [(True, True), (False, True), (False, True)]
    assert notices(messages)[-1] == "a gets the whole history again."


async def test_the_request_and_its_calls_outlive_a_summary_that_says_nothing(serve):
    prompt, work = "Do all of this: " + "and that, " * 900, worker(12)
    (a,) = serve(
        a=(
            lambda seen: "Hm." if wants_summary(seen) else ["text" * 3000, work(seen)],
            20_000,
            {"context_window": 20_000},
        )
    )
    write_output(20)
    await run(prompt)
    assert once_each(12) and len(pieces(a)) > 1
    assert all(prompt.strip() in seen for seen in a.requests if seen.tools)


async def test_a_summary_that_was_cut_off_is_not_kept(serve):
    cut = ["The user wants", End("length")]
    a, _ = serve(a=(script(cut, cut, "Done."), None, {"context_window": 64_000}), b=(summary, None, {}))
    task, messages = await run(session_id=await talk(60_000))
    assert kinds(task) == [("a", None)] and "Done so far" in a.requests[-1]
    assert not any("The user wants" in each.text for each in summaries(messages))


@pytest.mark.parametrize("line", ["a line of ordinary length", "这一行是用中文写的，长度很普通"])  # noqa: RUF001
async def test_a_small_window_gets_a_short_prompt_and_pages_that_fit(serve, line):
    Path("long.txt").write_text(f"{line}\n" * 1500)
    reads = (Call("read_file", path="long.txt", offset=offset) for offset in (1, 100, 200))
    (a,) = serve(a=(script(*reads, "Done."), 8000, {"context_window": 8000}))
    assert (await run())[0].output == "Done."
    assert count_tokens(a.requests[0]) < 1700 and "todo_write" not in a.requests[0].tools
    page = a.requests[-1].results[-1]
    assert page.count(line) > 50 and "offset=" in page and "Cleared" not in page


async def test_the_prompt_and_tools_follow_the_window_in_use(serve):
    a, b = serve(a=(script(Fail(402)), None, {"context_window": 8000}), b=(worker(0), None, {}))
    await run()
    small, large = a.requests[0], b.requests[0]
    assert len(small.system) < len(large.system)
    assert set(small.tools) == {
        "read_file",
        "write_file",
        "edit_file",
        "glob",
        "grep",
        "bash",
        "history_read",
    }
    assert set(large.tools) > {*small.tools, "todo_write", "web_fetch"}


async def test_a_refusal_that_shows_a_small_window_brings_the_short_prompt(serve):
    (a,) = serve(a=(worker(0), 2500, {"api": "chat"}))
    assert (await run())[0].output == "Done."
    assert ["todo_write" in seen.tools for seen in a.requests] == [True, False]


async def test_ollamas_default_window_carries_a_long_task():
    write_output(2000)
    with ScriptedModel(worker(30), vendor="ollama") as model:
        configure(providers={"a": model.provider()})
        task, _ = await run("Work.")
    assert task.output == "Done." and once_each(30)
    assert all("Work." in seen for seen in model.requests if seen.tools)


async def test_a_prompt_that_no_model_could_take_does_not_end_the_session(serve):
    serve(a=(worker(0), 16_000, {}))
    task, _ = await run("text" * 40_000)
    assert task.error.kind == "overflow"
    assert (await run("Never mind.", task.session_id))[0].output == "Done."


async def test_a_commands_output_is_sized_in_tokens_whatever_its_script(serve):
    write_output(20_000, "字")
    (a,) = serve(a=(worker(1), 8000, {"context_window": 8000}))
    await run()
    assert 1500 < a.requests[1].results[0].count("字") <= 2000 and len(a.requests) == 2


async def test_a_fork_keeps_the_summary_and_a_rewind_takes_it_back(serve):
    (a,) = serve(a=(worker(30), 16_000, {"context_window": 16_000}))
    task, _ = await run(session_id=await talk(30_000))
    paid = len(pieces(a))
    async with open_runtime() as runtime:
        fork = await runtime.sessions.fork(task.session_id)
        await runtime.sessions.rewind(task.session_id, 10)
    await run(session_id=fork.session_id)
    assert len(pieces(a)) == paid > 0 and "Done so far" in a.requests[-1]
    a.reply = worker(5)
    await run(session_id=task.session_id)
    assert "Done so far" not in a.requests[-1] and not effects()


async def test_compact_holds_for_every_model(serve):
    _, b = serve(a=(worker(9), None, {}), b=(worker(9), None, {}))
    async with open_runtime() as runtime, runtime.session(await talk(9000)) as session:
        assert await asides.compact(session) and not await asides.compact(session)
        await session.run("Next.", TurnOptions(provider="b"))
    assert [len(b.requests[0].items), effects()] == [2, []]


WINDOWS = {"openai": 8000, "claude-cli": 100_000, "codex-cli": 40_000}
FAULTS = Fail(500), ["Half", Fail.cut()], ["Half", End("length")], Fail(429, retry_after=0)


async def walk(serve, seed, steps=50):
    """Providers take random shifts at one turn, and about a third of the requests for a summary fail."""
    chance, work, faults = random.Random(seed), worker(steps), []
    engines = chance.sample(ENGINES, 3)
    shifts, name = [], "a"
    while len(shifts) <= steps:
        name = chance.choice([other for other in "abc" if other != name])
        shifts += name * chance.randint(*((2, 5) if engines["abc".index(name)] == "openai" else (8, 25)))

    def model(name):
        def reply(seen):
            if shifts[min(len(effects()), steps)] != name:
                return Fail.usage_limit()
            if not wants_summary(seen):
                return ["text" * 1200, work(seen)] if len(effects()) < steps else "Done."
            if chance.random() < 0.3 or not faults:
                faults.append(chance.choice(FAULTS))
                return faults[-1]
            return summary(seen)

        return reply

    write_output(1200)
    settings = ({"type": e, "context_window": WINDOWS[e], "max_retries": 2} for e in engines)
    entries = {
        name: (model(name), each["context_window"], each) for name, each in zip("abc", settings, strict=True)
    }
    models = serve({"limits": {"remind_every": 1000}}, **entries)
    task, _ = await run("Work.")
    for _ in range(steps):
        if task.status != "completed":
            async with open_runtime() as runtime:
                task = await runtime.resume(task.task_id)
    assert task.output == "Done." and once_each(steps), (task.error, effects())
    assert faults and not any(each.flaws for each in models)
    async with open_runtime() as runtime:
        assert tokens((await runtime.sessions.record(task.session_id)).messages) > 10 * min(WINDOWS.values())


@pytest.mark.slow
async def test_a_long_turn_through_a_random_chain_does_each_step_once(serve):
    await walk(serve, 1)
