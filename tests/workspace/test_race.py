"""Races: each provider in a copy of the folder, and one result in the folder itself."""

import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.runtime.test_crashes import alive
from tests.support import VEIL, wait_for
from tests.workspace.support import bash, paths, repository, sh, tree
from veil.runtime.workspace.verify import tests_among as changed_tests
from veil.testing import ENGINES, Call, Pause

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


@pytest.mark.slow
def test_three_real_engines_with_one_killed_and_one_wrong(chain, cli, work, home, tmp_path, engines=ENGINES):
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
            time.sleep(0.3)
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
    assert f"veil tasks diff {id} a|b" in cli("tasks", "diff", id).err
    assert f"veil tasks pick {id}" in cli("tasks", "apply", id, status=2).err
    assert "racers: a, b" in cli("tasks", "pick", id, "c", status=2).err

    cli("tasks", "pick", id, "a")
    assert sh("cat answer from-a") == b"a\n"
    assert paths(cli("tasks", "pick", id, "b", "--json").json) == ["answer", "from-a"]
    assert sh("cat answer") == b"1\n2\n3\n" and not Path("from-a").exists()
    task = cli("tasks", "show", id, "--json").json
    assert (task["provider"], task["output"]) == ("b", "By b.")
    *racer_rows, race_row = cli("tasks", "list").out.splitlines()[1:]
    assert sorted(row.rpartition("  ")[2] for row in racer_rows) == ["Racer a: Fix it", "Racer b: Fix it"]
    assert "race, b chosen" in race_row
    cli("task", "More", "--session", task["session_id"])
    assert a.requests[-1].texts("assistant")[-1] == "By b." and "in place of any before it" in a.requests[-1]
    cli("sessions", "undo", task["session_id"])
    assert tree() == work[0]
    cli("sessions", "delete", task["session_id"])
    assert cli("sessions", "list", "--json").json == []


def test_racers_share_one_policy(chain, cli, project):
    """A rule holds for a file and for its copies, however either is spelled."""
    reads = [Call("read_file", path=path) for path in ("notes", "../../../notes", "untracked")]
    calls = [Call("write_file", path="made", content="x"), bash("touch ran"), *reads]
    wide = {"permission_mode": "bypassPermissions"}
    rules = {"deny": ["read_file(./notes)", f"read_file(/{project}/untracked)"], "allow": ["read_file"]}
    a, b = chain([calls, "Done."], [calls, "Done."], mode="acceptEdits", a=wide, permissions=rules)
    task = cli("task", "go", "--race", "a,b", "--json").json
    id = task["task_id"]
    assert len(task["subagent_denied"]) == 8 and "Denied   bash(touch ran)" in cli("tasks", "show", id).out
    for name, model in ("a", a), ("b", b):
        assert [text.startswith("Denied") for text in model.requests[-1].results] == [False] + [True] * 4
        assert paths(cli("tasks", "diff", id, name, "--json").json) == ["made"]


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


EDITABLE = {
    "a.pth": "{}/src\n",
    "__editable___a_finder.py": "MAPPING: dict[str, str] = {{'calc': '{}/src/calc'}}\n",
}


@pytest.mark.parametrize("file", EDITABLE)
def test_a_check_imports_the_racers_code_and_not_an_editable_install(file, chain, cli, project, monkeypatch):
    sh(f"{sys.executable} -m venv --without-pip .venv")
    sh("mkdir -p src/calc; echo 'x = 0' > src/calc/__init__.py")
    (next(project.glob(".venv/lib/*/site-packages")) / file).write_text(EDITABLE[file].format(project))
    monkeypatch.setenv("PATH", f"{project}/.venv/bin", prepend=":")
    chain(["Done."] * 3, writes("echo 'x = 11' > src/calc/__init__.py"))
    task = cli(
        "task", "Fix it", "--race", "a,b", "--verify", "python -c 'import calc; assert calc.x'", "--json"
    )
    assert (task.json["provider"], task.json["verified"]) == ("b", True)


def test_a_check_that_is_among_the_ignored_files_says_how_to_supply_it(chain, cli):
    sh("chmod +x deps")
    chain(["Done."] * 2, ["Done."] * 2)
    assert "worktree.copy_files" in cli("task", "Fix it", "--race", "a,b", "--verify", "./deps", status=1).err


def test_what_a_racer_changed_outside_its_worktree_is_named(chain, cli, project):
    chain(writes(f"echo stray > {project}/notes"), ["Done."])
    assert "undo does not cover them: notes." in cli("task", "Fix it", "--race", "a,b").err
