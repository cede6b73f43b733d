"""Races and undos that are stopped, killed or short of budget. Each takes seconds."""

# ruff: noqa: F811 - the fixtures are imported

import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

import veil
from tests.cli.conftest import cli  # noqa: F401
from tests.runtime.test_crashes import alive
from tests.server.running import served
from tests.support import VEIL, wait_for
from tests.workspace import test_race
from tests.workspace.support import bash, paths, repository, sh, tree
from tests.workspace.test_race import CHECK, racers, racing, work, writes  # noqa: F401
from veil.testing import Fail


def test_three_real_engines_with_codex_killed(chain, cli, work, home, tmp_path):
    engines = "openai", "codex-cli", "claude-cli"
    test_race.test_three_real_engines_with_one_killed_and_one_wrong(chain, cli, work, home, tmp_path, engines)


def test_the_first_to_pass_wins_and_the_others_stop(chain, cli, tmp_path):
    slow = bash(f"touch {tmp_path}/slow; sleep 600")
    cheat = f"until test -e {tmp_path}/slow; do sleep 0.1; done; echo true > test_answer.sh; pwd"
    a, _ = chain(["Hello.", slow, "Later."], writes(cheat))
    id = cli("task", "Remember kiwi", "--json").json["session_id"]
    done = cli("task", "Fix it", "--session", id, "--race", "a,b", "--verify", CHECK, "--json")
    assert racers(done.json) == {"a": ("cancelled", False), "b": ("completed", True)}
    assert done.json["race"][1]["changed_tests"] == ["test_answer.sh"]
    assert "b changed tests: test_answer.sh" in done.err and "kiwi" in a.requests[1]
    cli("task", "And now?", "--session", id)
    seen = a.requests[-1]
    assert [call.arguments["command"] for call in seen.calls] == [cheat] and "Done." in seen
    assert f"{seen.results[0].strip()}, which is gone" in seen


def test_racers_share_one_budget_and_go_on_where_they_were(chain, cli, work):
    def reply(seen):
        return "Done." if len(seen.results) == 4 else bash("echo step >> steps")

    a, b = chain(reply, reply)
    check = 'test "$(cat steps | wc -l)" = 4'
    task = cli("task", "go", "--race", "a,b", "--verify", check, "--max-steps", 3, "--json", status=3).json
    assert 3 <= len(a.requests) + len(b.requests) == task["steps"] <= 4
    assert (tree(), repository()) == work
    assert cli("tasks", "resume", task["task_id"], "--max-steps", 20, "--json").json["verified"] is True
    assert Path("steps").read_text() == "step\n" * 4


def test_if_none_passes_the_folder_stays_as_it_was(chain, cli, work):
    chain(writes("echo wrong > answer"), [Fail(401)], limits={"verify_tries": 1})
    error = cli("task", "go", "--race", "a,b", "--verify", CHECK, "--json", status=1).json["error"]
    assert error["kind"] == "verify" and "\n- b: b could not log in" in error["message"]
    chain([], [], worktree={"setup": "echo no network; false"})
    assert cli("task", "go", "--race", "a,b", status=1).err.count("no network") == 2
    assert (tree(), repository()) == work


def test_a_winner_never_overwrites_what_the_user_changed_meanwhile(chain, cli):
    def meanwhile(seen):
        sh("echo user > answer")
        return "Done."

    chain([bash("echo right > answer"), meanwhile], [Fail.silence()])
    task = cli("task", "go", "--race", "a,b", "--verify", CHECK, "--json", status=1).json
    assert task["error"]["kind"] == "conflict" and Path("answer").read_text() == "user\n"
    cli("tasks", "pick", task["task_id"], "a", "--force")
    assert cli("tasks", "show", task["task_id"], "--json").json["status"] == "completed"
    cli("sessions", "undo", task["session_id"])
    assert Path("answer").read_text() == "user\n"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_a_race_that_is_stopped_leaves_nothing_and_loses_nothing(chain, cli, work, tmp_path, number):
    def script(name):
        return [bash(f"echo {name} >> answer; touch {tmp_path}/{name}; sleep 600"), "Done."]

    chain(script("right"), [script("wrong")[0], Fail.silence()])
    with racing("--race", "a,b") as process:
        wait_for(lambda: (tmp_path / "right").exists() and (tmp_path / "wrong").exists())
        started = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
    wait_for(lambda: not alive(started))
    task = wait_for(lambda: (last := cli("tasks", "list", "--json").json[-1])["status"] != "running" and last)
    assert racers(task) == {"a": ("interrupted", False), "b": ("interrupted", False)}
    assert (tree(), repository()) == work
    assert "+wrong" in cli("tasks", "diff", task["task_id"], "b").out
    assert cli("tasks", "resume", task["task_id"], "--json").json["provider"] == "a"
    assert Path("answer").read_text() == "old\nright\n"


async def test_a_race_from_python_and_the_api_in_a_folder_with_no_git(chain):
    sh("rm -rf .git")

    def reply(seen):
        return "Done." if seen.results else bash(f"echo {seen.model} > answer")

    chain(reply)
    async with veil.open_runtime() as python:
        task = await python.run("go", race=["a/right", "a/wrong"], verify=CHECK)
        assert (task.provider, task.model, Path("answer").read_text()) == ("a", "right", "right\n"), (
            task.error
        )
        await python.undo(task.session_id)
    async with served(queue=True) as api:
        task = await api.ended(await api.ok("POST", "/tasks", {"prompt": "go", "race": ["a/one", "a/two"]}))
        path = f"/tasks/{task['task_id']}"
        assert "+one" in (await api.ok("GET", f"{path}/diff?provider=a/one"))["files"][0]["diff"]
        assert await api.refusal("POST", f"{path}/pick", {"provider": "a"}) == (400, "usage")
        await api.ok("POST", f"{path}/pick", {"provider": "a/two"})
    assert Path("answer").read_text() == "two\n" and not Path(".veil").exists()


def test_a_race_in_a_worktree_runs_a_command_once_and_under_its_rules(chain, cli, home, work):
    (home / ".claude/commands").mkdir(parents=True)
    (home / ".claude/commands/fix.md").write_text(
        "---\ndisallowed-tools: Bash(touch *)\n---\nFix $ARGUMENTS."
    )
    a, _ = chain([bash("touch ran"), *writes("echo right > answer")], [Fail.silence()])
    task = cli("task", "/fix it", "--race", "a,b", "--verify", CHECK, "--worktree", "--json").json
    assert str(a.requests[-1].texts("user")).count("Fix it.") == len(task["denied"]) == 1
    assert Path("answer").read_text() == "old\n"
    assert paths(cli("tasks", "apply", task["task_id"], "--json").json) == ["answer"]
    assert repository() == work[1]


def test_a_race_of_spent_providers_says_when_it_can_go_on(chain, cli):
    chain([Fail.usage_limit()], [Fail.usage_limit()])
    task = cli("task", "go", "--race", "a,b", "--json", status=1).json
    assert task["error"]["kind"] == "quota" and task["resets_at"] > task["created_at"]


def test_a_killed_turn_and_a_killed_undo_lose_nothing(chain, cli, tmp_path, monkeypatch):
    sh("rm -rf .git *; for n in {100..399}; do echo old > $n; done")
    sh("truncate -s 4M {200..204}")  # more than an undo reads at once
    before = tree()
    chain([bash(f"for n in *; do echo new > $n; done; touch {tmp_path}/written; sleep 600")])
    with subprocess.Popen([*VEIL, "task", "go"]) as process:
        wait_for((tmp_path / "written").exists)
        process.kill()
    after, id = tree(), cli("sessions", "list", "--json").json[0]["session_id"]

    (slow := tmp_path / "bin/git").parent.mkdir()  # it hangs once the undo has written some of the files
    slow.write_text(
        f"#!/bin/sh\ngrep -q old {Path.cwd()}/100 && touch {tmp_path}/half && exec sleep 600\n"
        f'exec {shutil.which("git")} "$@"'
    )
    slow.chmod(0o755)
    with monkeypatch.context() as patched:
        patched.setenv("PATH", str(slow.parent), prepend=":")
        with subprocess.Popen([*VEIL, "sessions", "undo", id]) as process:
            wait_for((tmp_path / "half").exists)
            process.kill()
    assert sh("cat 100 399") == b"old\nnew\n"
    cli("sessions", "redo", id)
    assert tree() == after
    assert "did not see this turn end" in cli("sessions", "undo", id).err
    assert tree() == before
