"""Interrupts, failures and lost sessions."""

import sqlite3
import time
from contextlib import closing

import anyio
import pytest

from tests.claude.support import running
from veil.core.tasks import TurnOptions
from veil.testing import Call, End, Fail, script

COUNTER = Call("bash", command="echo x >> counter")


async def test_an_interrupt_keeps_finished_results_and_the_next_question_gets_its_own_answer(
    chat, model, project
):
    (project / "a.txt").write_text("alpha")
    model.reply = script(
        "One.",
        [Call("read_file", path="a.txt"), Call("bash", command="sleep 60")],
        ["Half", Fail.stall()],
        "Four.",
    )

    def interrupt(event):
        if (event.type == "tool_started" and event.call.name == "bash") or getattr(
            event, "text", ""
        ) == "Half":
            session.interrupt()

    async with chat(fallback=["other"]) as session:
        session.subscribe(interrupt)
        await session.run("1")
        for prompt in "23":
            assert (await session.run(prompt)).status == "interrupted"
            assert not running()
        assert (await session.run("4")).output == "Four."
    last = model.requests[-1]
    assert last.texts("user") == ["1", "2", "3", "4"]
    assert "alpha" in last.results[0] and "interrupted" in last.results[1].lower()
    assert {seen.engine for seen in model.requests} == {"claude-cli"}


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (Fail(402), "quota"),
        (Fail(403, "insufficient_quota"), "quota"),
        (Fail(404), "unavailable"),
        (Fail(529), "transient"),
        ([COUNTER, "Half", Fail.cut()], "transient"),
        (["Half", Fail.error_event()], "transient"),
    ],
)
async def test_a_failure_is_classified_after_one_request_and_the_next_provider_goes_on(
    chat, model, project, reply, kind
):
    model.reply = script(COUNTER, reply, "You may hit your usage limit: API Error 429.")
    async with chat(fallback=["other"]) as session:
        task = await session.run("Go")
        assert not running()
    assert (task.status, task.attempts[0].error.kind) == ("completed", kind)
    assert [seen.engine for seen in model.requests] == ["claude-cli", "claude-cli", "openai"]
    assert (project / "counter").read_text() == "x\n"


async def test_the_error_flag_decides_whatever_the_words(chat, model):
    model.reply = lambda seen: "Taken over." if seen.engine == "openai" else Fail(400, message="Zorp.")
    async with chat(fallback=["other"]) as session:
        task = await session.run("Go")
    assert (task.output, task.attempts[0].error.kind) == ("Taken over.", "rejected")
    assert "Zorp." in task.attempts[0].error.message


async def test_claude_takes_over_after_a_result_with_no_added_text(chat, model, project):
    answer = "You've hit your usage limit. API Error: 429"
    model.reply = script(COUNTER.with_id("functions.Bash:0"), Fail.usage_limit(), answer)
    async with chat() as session:
        task = await session.run("Go", TurnOptions(prefer="other"))
    assert (task.output, task.provider) == (answer, "claude")
    assert [item.kind for item in model.requests[-1].items] == ["user", "call", "result"]


@pytest.mark.parametrize(
    ("subscribed", "reply", "kind"),
    [
        (True, Fail.usage_limit(9000), "quota"),
        (False, Fail.usage_limit(9000), "quota"),
        (False, Fail(429, retry_after=9000), "rate_limit"),
    ],
)
async def test_a_stated_reset_time_is_passed_on(chat, model, login, home, subscribed, reply, kind):
    model.reply = script(reply)
    async with chat(claude=login if subscribed else {"env": login["env"]}) as session:
        assert (await session.run("Go")).attempts[0].error.kind == kind
    assert len(model.requests) == 1
    with closing(sqlite3.connect(home / ".veil" / "veil.db")) as database:
        ((until,),) = database.execute("select until from cooldowns")
    jitter = 1.25 if kind == "rate_limit" else 1  # Claude Code's own, on top of Retry-After
    assert 9000 - 200 < until - time.time() <= 9000 * jitter + 1


@pytest.mark.slow
async def test_pings_are_no_sign_of_life_but_a_slow_tool_is(chat, model):
    model.reply = script(Call("bash", command="sleep 3.2"), ["Half", Fail.stall()], "Taken over.")
    async with chat(claude={"idle_timeout": 3}, fallback=["other"]) as session:
        task = await session.run("Go")
    assert (task.output, task.attempts[0].error.kind) == ("Taken over.", "silent")
    assert [seen.engine for seen in model.requests] == ["claude-cli", "claude-cli", "openai"]


@pytest.mark.parametrize("ending", [["Half", End("length")], ["No.", End("refusal")], ""])
async def test_a_short_reply_is_not_failed_over_and_adds_no_text_to_the_session(chat, model, ending):
    model.reply = lambda seen: "Two." if "second" in seen else ending
    async with chat(fallback=["other"]) as session:
        assert [attempt.error for attempt in (await session.run("first")).attempts] == [None]
        assert (await session.run("second")).output == "Two."
    last = model.requests[-1]
    assert last.texts("user") == [message.text for message in session.messages if message.role == "user"]
    assert not last.texts("reminder")


async def test_a_cli_that_died_or_whose_entries_are_gone_is_started_again(chat, model, home):
    model.reply = lambda seen: "Yes."
    async with chat() as session:
        await session.run("1")
        (cli,) = running()
        cli.kill()
        while running():
            await anyio.sleep(0.01)
        assert (await session.run("2")).status == "completed"
    with closing(sqlite3.connect(home / ".veil" / "veil.db")) as database, database:
        database.execute("delete from journal where id = (select min(id) from journal)")
    async with chat(session.id) as session:
        assert (await session.run("3")).status == "completed"
    assert model.requests[-1].texts("user") == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("code", "kind", "words"),
    [
        (
            "print('A banner'); sys.stderr.write('Out of cheese.')",
            "crashed",
            "status 0 before it had finished. Out of",
        ),
        ("print('{\"type\": ', flush=True); input()", "crashed", "broken event"),
        ("print('{\"a\":' + '[' * 100_000, flush=True); input()", "crashed", "broken event"),
        ("print('x' * (33 << 20), flush=True); input()", "crashed", "more than 32 MiB"),
        (
            "say(type='result', subtype='success', is_error=True, result='Zorp.'); input()",
            "transient",
            "Zorp.",
        ),
    ],
)
async def test_a_cli_that_misbehaves_fails_over(chat, model, impostor, code, kind, words):
    model.reply = script("Taken over.")
    async with chat(claude=impostor(code), fallback=["other"]) as session:
        task = await session.run("Go")
    assert (task.output, task.attempts[0].error.kind) == ("Taken over.", kind)
    assert words in task.attempts[0].error.message


@pytest.mark.parametrize(
    ("overrides", "kind", "fix"),
    [({"api_key": None}, "auth", "claude auth login"), ({"path": "nowhere"}, "unavailable", "`path`")],
)
async def test_a_missing_login_or_binary_says_what_to_do(chat, model, monkeypatch, overrides, kind, fix):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy-stray")
    async with chat(claude=overrides) as session:
        error = (await session.run("Go")).attempts[0].error
    assert error.kind == kind and fix in error.message and "\n" not in error.message
    assert not model.requests
