"""A check says when a task is done, and when the next provider must take over."""

import json
from pathlib import Path

import pytest

from tests.runtime.steps import kinds, notices, run
from tests.workspace.support import bash, sh, tree
from veil.app import open_runtime
from veil.testing import ENGINES

CHECK = "grep -q right answer || { echo expected-right got-$(cat answer); exit 1; }"
WRONG, RIGHT = bash("echo wrong > answer"), bash("echo right > answer")


@pytest.mark.parametrize("engines", [ENGINES[1:], ENGINES[:0:-1], ENGINES[:1] * 2], ids="-to-".join)
async def test_the_next_provider_takes_over_with_the_history(chain, engines):
    a, b = chain([WRONG, "Done.", "Really.", "Trust me."], [RIGHT, "Fixed."], engines=engines)
    task, messages = await run("Solve it", verify=CHECK)
    assert (task.status, task.verified, task.output) == ("completed", True, "Fixed.")
    assert kinds(task) == [("a", "verify"), ("b", None)]
    assert "expected-right got-wrong" in a.requests[2].prompt
    told = b.requests[0]
    assert told.texts("assistant") == ["Done.", "Really.", "Trust me."] and "got-wrong" in told.prompt
    assert any(notice.startswith("a did not pass the check. b") for notice in notices(messages))


def test_the_strong_provider_is_not_paid_if_the_first_mends_its_work(chain, cli):
    _, b = chain([WRONG, "Done.", RIGHT, "Mended.", "Hello."], [])
    task = cli("task", "Solve it", "--verify", CHECK, "--json").json
    assert (task["verified"], task["output"], b.requests) == (True, "Mended.", [])
    assert cli("task", "hi", "--json").json["verified"] is None


def test_if_none_passes_the_task_fails_and_can_be_resumed(chain, cli):
    chain([WRONG, "Done.", RIGHT, "Now."], ["No idea."], limits={"verify_tries": 1})
    task = cli("task", "Solve it", "--verify", CHECK, "--json", status=1).json
    assert (task["status"], task["verified"], task["error"]["kind"]) == ("failed", False, "verify")
    assert task["error"]["message"].count("got-wrong") == 2
    assert not any(provider["cooldown"] for provider in cli("providers", "--json").json)
    assert cli("tasks", "resume", task["task_id"], "--json").json["verified"] is True


@pytest.mark.parametrize("check", ["grpe -q right answer", "bash chekc.sh", "true && ./answer"])
def test_a_mistyped_check_costs_one_step_and_can_be_corrected_for_free(chain, cli, check):
    a, b = chain([RIGHT, "Done.", "That looks mistyped."], [])
    task = cli("task", "Solve it", "--verify", check, "--json", status=1).json
    assert (task["verified"], task["error"]["kind"]) == (False, "verify")
    assert f"`{check}` cannot start" in task["error"]["message"] and "stand-in" in a.requests[2].prompt
    assert cli("tasks", "resume", task["task_id"], "--verify", CHECK, "--json").json["verified"] is True
    assert (len(a.requests), b.requests) == (3, [])


async def test_a_check_may_be_the_agents_to_write_and_its_own_typos_are_ordinary_failures(chain):
    written, runnable = bash("printf '#!/bin/bash\\ngrpe' > check"), bash("chmod +x check")
    chain(
        ["Done.", written, "Written.", runnable, "Runs."],
        ["Looks fine.", bash("echo true > check"), "Mended."],
    )
    task, _ = await run("Write the check", verify="./check")
    assert (task.verified, kinds(task)) == (True, [("a", "verify"), ("b", None)])


@pytest.mark.parametrize(
    ("flags", "check"),
    [(["--max-steps", 2], "false"), (["--timeout", 1], "sleep 600")],
    ids=["steps", "time"],
)
def test_the_tasks_limits_hold(chain, cli, flags, check):
    a, b = chain(lambda seen: "Done.", [])
    task = cli("task", "go", "--verify", check, *flags, "--json", status=3).json
    assert task["verified"] is False and len(a.requests) <= 2 and not b.requests


def test_each_item_of_a_batch_is_checked_in_its_own_worktree(chain, cli):
    sh("git init; git commit --allow-empty -m first; printf 'right\\nwrong\\n' > ../rows.txt")
    chain(lambda seen: "Done." if seen.results else bash(f"echo {seen.prompt} > answer"))
    done = cli("task", "--batch", "../rows.txt", "--worktree", "--verify", CHECK, status=1)
    rows = [json.loads(line) for line in done.out.splitlines()]
    assert [(row["status"], row["verified"]) for row in rows] == [("completed", True), ("failed", False)]


async def test_an_agents_check_needs_trust_and_spares_a_plan_and_a_chat_that_changed_nothing(chain, project):
    (folder := project / ".veil/agents/careful").mkdir(parents=True)
    (folder / "agent.json").write_text(json.dumps({"verify": "echo ran >> ../checks"}))
    chain(lambda seen: RIGHT if seen.prompt == "edit" and not seen.results else "Done.")

    async def verified(prompt, mode, trust=True, **choices):
        async with open_runtime(trust=trust) as runtime, runtime.session(None, "careful", mode) as session:
            await session.choose(**choices)
            return (await session.run(prompt)).verified

    assert await verified("edit", "task", trust=False) is None
    assert await verified("hello", "task", permission_mode="plan") is None
    assert await verified("hello", "chat") is None
    assert not Path("../checks").exists()
    assert await verified("edit", "chat") is await verified("hello", "task") is True


def test_what_a_check_writes_can_be_undone_and_its_output_is_redacted(chain, cli):
    key = "sk-dummy-0123456789abcdef"
    (model,) = chain(["Done.", "Again."], a={"api_key": key})
    sh(f"echo {key} > ../key")
    task = cli("task", "go", "--verify", "test -e made || { touch made; cat ../key; false; }", "--json").json
    assert "<output>" in model.requests[1].prompt and key not in model.requests[1]
    cli("sessions", "undo", task["session_id"])
    assert tree() == {}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--verify", " "], "empty"),
        (["--verify", "true", "--permission-mode", "plan"], "Plan mode"),
        (["--race", "a,b", "--permission-mode", "plan"], "Plan mode"),
        (["--race", "a"], "2 to 8 different"),
        (["--race", "a, a"], "2 to 8 different"),
        (["--race", "a,nope"], "nope"),
        (["--race", "a,b", "--provider", "a"], "its own providers"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(chain, cli, flags, words):
    chain([], [])
    assert words in cli("task", "go", *flags, status=2).err
    assert cli("tasks", "list", "--json").json == []
