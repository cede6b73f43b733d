"""Making, filling and removing worktrees, with the real git."""

from pathlib import Path

import pytest

from tests.support import configure, veil_json
from tests.workspace.support import COMMIT, bash, paths, repository, sh, tree
from veil.core.errors import UsageError
from veil.core.tasks import Place
from veil.runtime.workspace.recording import Recording
from veil.runtime.workspace.snapshots import Folder
from veil.runtime.workspace.undo import UndoLog
from veil.runtime.workspace.worktrees import Worktrees
from veil.settings.loading import load
from veil.testing import Call

WITH_SUBMODULE = """git init ../library; (cd ../library; echo library > code; git add .; git commit -m first)
    git init; git submodule add ../library sub; echo old | tee edited gone
    printf '.env\\ndeps\\n' > .gitignore; git add .; git commit -m first; echo KEY=1 > .env"""


def in_worktree(worktrees, project, commit=None):
    return load(Path(worktrees.place(load(project), Place(str(project)), "one", commit).cwd))


@pytest.mark.parametrize("start", [WITH_SUBMODULE, "git init", "true"], ids=["commits", "empty", "no git"])
async def test_a_racers_worktree_is_a_copy_of_uncommitted_work_and_leaves_nothing(start, children, project):
    sh(start)
    sh("echo new | tee edited untracked; rm -f gone; chmod 600 edited; ln -s edited link; mkdir empty")
    in_git = (project / ".git").exists()
    before = tree(), in_git and repository()
    worktrees, log = Worktrees(children, print), UndoLog(Folder.of(children, load(project)), "session")
    async with log.folder.repository.locked():
        snapshot = await log.folder.snapshot()
    config = in_worktree(worktrees, project)
    async with worktrees.temporary(config, log.folder, snapshot, log, "racer"):
        assert tree(config.cwd) == {path: each for path, each in before[0].items() if path != ".env"}
        if snapshot.head:
            assert sh(f"git -C {config.cwd} status --short") == sh("git status --short")
        sh(f"cd {config.cwd}; echo racer >> edited; {'git add -A' if in_git else 'true'}")
    assert (tree(), in_git and repository()) == before
    assert [file.path for file in (await log.take("racer", "task")).files] == ["edited"]
    assert Path("edited").read_text() == "new\nracer\n"
    await log.undo()
    assert tree() == before[0]


async def test_a_new_worktree_gets_what_the_settings_name_or_says_what_it_lacks(children, project):
    sh(WITH_SUBMODULE)
    told, before = [], repository()
    worktrees, commit = Worktrees(children, told.append), sh("git rev-parse HEAD").decode().strip()

    async def make(**settings):
        configure(providers={"a": {"type": "claude-cli"}}, worktree=settings)
        await worktrees.ensure(config := in_worktree(worktrees, project, commit), commit)
        return config.cwd

    with pytest.raises(UsageError, match=r"(?s)worktree.setup failed.*no network.*Exit status 3"):
        await make(setup="echo no network; exit 3")
    assert repository() == before
    assert not Path(".veil").exists()
    setup = "git -c protocol.file.allow=always submodule update --init; cat .env > deps"
    worktree = await make(copy_files=[".env*", "missing"], setup=setup)
    assert sh(f"cd {worktree}; cat sub/code deps") == b"library\nKEY=1\n"
    assert not told
    sh(f"rm -rf {worktree}")
    await make()
    assert "these submodules are empty: sub." in told[0]


async def test_turns_that_overlap_in_one_folder_say_so(children, project):
    logs = [UndoLog(Folder.of(children, load(project)), name) for name in "abc"]
    first, second, alone = (Recording(log, "task", pytest.fail) for log in logs)
    await first.before_change()
    await second.before_change()
    sh("touch one")
    await second.finish()
    await first.finish()
    await alone.before_change()
    sh("touch two")
    await alone.finish()
    assert ["same time" in "".join((await log.diff()).warnings) for log in logs] == [True, True, False]


def test_plan_mode_makes_no_worktree(chain):
    sh("git init; git commit --allow-empty -m first; echo 'touch ~/ran' > .git/hooks/post-checkout")
    sh("chmod +x .git/hooks/post-checkout")
    before = repository()
    calls = [Call(name, prompt="look", worktree=True) for name in ("task_spawn", "task_create")]
    chain([calls, "A plan."], mode="plan")
    assert len(veil_json("task", "Plan it")["denied"]) == 2
    assert repository() == before
    assert not Path("~/ran").expanduser().exists()


def test_a_worktrees_result_is_applied_or_discarded(chain, cli):
    sh(WITH_SUBMODULE)
    before = tree(), repository()
    (model,) = chain([bash("echo agent > edited; rm gone"), "Done.", bash("touch litter"), "Done.", "Yes."])
    done = cli("task", "Change it", "--worktree", "--json")
    assert "these submodules are empty: sub." in done.err
    task, other = done.json, cli("task", "Litter", "--worktree", "--json").json
    assert paths(cli("tasks", "diff", task["task_id"], "--json").json) == ["edited", "gone"]
    assert cli("tasks", "discard", other["task_id"], "--json").json["worktree"] is None

    sh("echo user > edited")
    assert "edited" in cli("tasks", "apply", task["task_id"], status=1).err
    sh("echo old > edited")
    cli("tasks", "apply", task["task_id"])
    assert sh("cat edited; ls") == b"agent\nedited\nsub\n"
    assert "has no worktree" in cli("tasks", "apply", task["task_id"], status=2).err
    cli("sessions", "undo", task["session_id"])
    assert (tree(), repository()) == before
    cli("task", "Still there?", "--session", task["session_id"])
    assert "copied from the worktree" in model.requests[-1]


def test_a_worktree_stays_while_it_holds_what_could_not_be_applied(chain, cli):
    sh(WITH_SUBMODULE)
    chain([bash(f"echo agent > edited; {COMMIT}"), "Done."])
    task = cli("task", "Commit it", "--worktree", "--json").json
    assert "the worktree stays" in cli("tasks", "apply", task["task_id"]).err
    assert sh("cat edited") == b"agent\n" == sh(f"git show {task['branch']}:edited")
    cli("sessions", "undo", task["session_id"])
    assert sh(f"cat edited {task['worktree']}/edited") == b"old\nagent\n"


def test_a_projects_set_up_command_needs_trust(chain, cli):
    sh("""git init; git commit --allow-empty -m first
          mkdir .veil; echo '{"worktree": {"setup": "touch ~/ran"}}' > .veil/settings.json""")
    chain(["Done.", "Done."])
    assert "not trusted" in cli("task", "go", "--worktree").err
    assert not Path("~/ran").expanduser().exists()
    cli("task", "go", "--worktree", "--trust")
    assert Path("~/ran").expanduser().exists()


def test_a_worktree_with_no_snapshot_is_never_shown_as_unchanged(chain, cli, home):
    sh("git init; git commit --allow-empty -m first")
    chain([bash("echo work > made"), "Done."])
    id = cli("task", "go", "--worktree", "--json").json["task_id"]
    sh(f"rm -r {home}/.veil/snapshots")
    for command in ("diff", "apply"):
        assert "commit what you want" in cli("tasks", command, id, status=2).err
