"""Races: each provider in a copy of the folder, and one result in the folder itself."""

import signal
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

import veil
from tests.runtime.test_crashes import alive
from tests.server.running import served
from tests.support import VEIL, wait_for
from tests.workspace.support import bash, paths, repository, sh, tree
from veil.runtime.workspace.verify import tests_among as changed_tests
from veil.testing import ENGINES, Call, Fail, Pause

CHECK = "sh test_answer.sh"


@pytest.fixture(autouse=True)
def work(project):
    """A repository with staged, unstaged, untracked and ignored work in it."""
    sh("""git init; echo 'grep -q right answer' > test_answer.sh; echo old | tee answer notes
          echo deps > .gitignore; git add .; git commit -m first; echo staged > notes; git add notes
          echo uncommitted > notes; echo new > untracked; echo library > deps""")
    return tree(), repository()


def writes(command, answer="Done."):
    return [bash(command), answer]


def racers(task):
    return {racer["name"]: (racer["status"], racer["verified"]) for racer in task["race"]}


@contextmanager
def racing(*flags):
    with subprocess.Popen([*VEIL, "task", "Fix it", "--verify", CHECK, *flags]) as process:
        try:
            yield process
        except BaseException:
            process.kill()
            raise


@pytest.mark.parametrize("engines", [ENGINES, (ENGINES[0], ENGINES[2], ENGINES[1])], ids="-".join)
def test_three_real_engines_with_one_killed_and_one_wrong(chain, cli, work, engines, home, tmp_path):
    """`a` is wrong, `b`'s CLI is killed in the middle of a command, and `c` is right."""
    others_lost = threading.Event()
    chain(
        [bash("echo wrong > answer; touch litter"), *["Done."] * 3],
        [bash(f"echo half > answer; touch {tmp_path}/b; sleep 600")],
        [[Pause(others_lost), bash("cat notes untracked deps ready; echo right > answer")], "Fixed.", "Yes."],
        engines=engines,
        worktree={"copy_files": ["deps"], "setup": "echo prepared > ready"},
    )
    with racing("--race", "a,b,c") as process:
        wait_for((tmp_path / "b").exists)
        seen_processes = psutil.Process(process.pid).children(recursive=True)
        for each in psutil.Process(process.pid).children():
            with suppress(psutil.NoSuchProcess):
                if each.name() == engines[1].removesuffix("-cli"):
                    each.kill()

        def race():
            return next(task for task in cli("tasks", "list", "--json").json if task["race"])

        wait_for(lambda: [racer["status"] for racer in race()["race"]] == ["failed", "failed", "running"])
        others_lost.set()
    task = race()
    assert (process.returncode, task["provider"], task["verified"], task["output"]) == (
        0,
        "c",
        True,
        "Fixed.",
    )
    assert racers(task) == {"a": ("failed", False), "b": ("failed", False), "c": ("completed", True)}
    assert [racer["error"] and racer["error"]["kind"] for racer in task["race"]] == [
        "verify",
        "crashed",
        None,
    ]
    assert task["usage"]["output_tokens"] == sum(r["usage"]["output_tokens"] for r in task["race"]) > 0

    assert (tree(), repository()) == (work[0] | {"answer": (work[0]["answer"][0], b"right\n")}, work[1])
    assert not alive(seen_processes) and not tree(home.parent / "tmp")
    assert (
        not list(home.glob(".veil/snapshots/*/sessions/worktree-*")) and not Path(".git/worktrees").exists()
    )

    messages = cli("sessions", "show", task["session_id"], "--json").json["messages"]
    (result,) = (m["parts"][0]["text"] for m in messages if m["role"] == "tool")
    assert result.split() == ["uncommitted", "new", "library", "prepared"]
    assert cli("task", "Sure?", "--session", task["session_id"], "--provider", "c").out == "Yes.\n"
    cli("sessions", "undo", task["session_id"])
    assert tree() == work[0]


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


def test_without_a_check_the_user_compares_and_picks(chain, cli, work):
    prices = {"prices": {"input": 1, "output": 2}}
    a, _ = chain(
        [*writes("echo a > answer; touch from-a", "By a."), "Next."],
        writes("seq 3 > answer", "By b."),
        a=prices,
    )
    lines = cli("task", "Fix it", "--race", "a,b").out.splitlines()
    assert "a  completed; 2 files +1 -1;" in lines[0] and "$" in lines[0] and "1 file +3 -1" in lines[1]
    assert (tree(), repository()) == work
    task = cli("tasks", "list", "--json").json[-1]
    id = task["task_id"]
    assert (task["provider"], task["verified"]) == (None, None)
    assert "+3" in cli("tasks", "diff", id, "b").out
    assert "racers: a, b" in cli("tasks", "pick", id, "c", status=2).err

    cli("tasks", "pick", id, "a")
    assert sh("cat answer from-a") == b"a\n"
    assert paths(cli("tasks", "pick", id, "b", "--json").json) == ["answer", "from-a"]
    assert sh("cat answer") == b"1\n2\n3\n" and not Path("from-a").exists()
    task = cli("tasks", "show", id, "--json").json
    assert (task["provider"], task["output"]) == ("b", "By b.")
    cli("task", "More", "--session", task["session_id"])
    assert a.requests[-1].texts("assistant")[-1] == "By b." and "in place of any before it" in a.requests[-1]
    cli("sessions", "undo", task["session_id"])
    assert tree() == work[0]
    cli("sessions", "delete", task["session_id"])
    assert cli("sessions", "list", "--json").json == []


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


def test_racers_share_one_policy(chain, cli, project):
    """A rule holds for a file and for its copies, however either is spelled."""
    reads = [Call("read_file", path=path) for path in ("notes", "../../../notes", "untracked")]
    calls = [Call("write_file", path="made", content="x"), bash("touch ran"), *reads]
    wide = {"permission_mode": "bypassPermissions"}
    rules = {"deny": ["read_file(./notes)", f"read_file(/{project}/untracked)"], "allow": ["read_file"]}
    a, b = chain([calls, "Done."], [calls, "Done."], mode="acceptEdits", a=wide, permissions=rules)
    id = cli("task", "go", "--race", "a,b", "--json").json["task_id"]
    for name, model in ("a", a), ("b", b):
        assert [text.startswith("Denied") for text in model.requests[-1].results] == [False] + [True] * 4
        assert paths(cli("tasks", "diff", id, name, "--json").json) == ["made"]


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


def test_a_clone_cannot_aim_the_clean_up(cli):
    sh("mkdir -p .veil/worktrees/kept; touch .veil/worktrees/{kept/file,..racing,...racing}")
    sh("ln -s ../../notes .veil/worktrees/kept.racing")
    before = tree()
    cli("tasks", "list")
    assert tree() == before


def test_what_counts_as_a_changed_test():
    tests = [
        "tests/data.json",
        "a/b_test.go",
        "x.spec.ts",
        "conftest.py",
        "AppTest.java",
        "ci/run",
        "Makefile",
    ]
    others = ["src/app.py", "latest.py", "contest/inspect.c", "package.json"]
    check = "ruff check src/app.py && CI=1 bash ./ci/run; make lint"
    assert changed_tests(tests + others, check) == tuple(tests)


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
