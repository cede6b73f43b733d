"""Snapshots and the undo log, on real folders with the real git."""

import os
import random
import shutil
import stat
import time
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest

from tests.workspace.support import sh, tree
from veil.core.changes import Conflict
from veil.core.errors import UsageError
from veil.runtime.workspace import patches, snapshots, undo
from veil.runtime.workspace.snapshots import Folder, TooLarge
from veil.runtime.workspace.undo import UndoLog
from veil.settings.loading import load

NAMES = ["a", "b.txt", "c d", "é\n", "-x", "*", os.fsdecode(b"\xff")]
CONTENTS = [b"", b"one\n", b"two\n", b"one\r\ntwo\r\n", b"$Id$\n", b"\0\xff binary", b"no end"]


@pytest.fixture
def log(children, project):
    return UndoLog(Folder.of(children, load(project)), "session")


@asynccontextmanager
async def turn(log, task_id="task"):
    await log.begin(task_id)
    yield
    await log.end()


def change_something(rng):
    everything = sorted(path for path in Path().rglob("*") if not str(path).startswith(".git"))
    folders = [Path(), *(path for path in everything if path.is_dir() and not path.is_symlink())]
    files = [path for path in everything if path.is_file() and not path.is_symlink()]
    path = rng.choice(folders) / rng.choice(NAMES)
    action = rng.choice(["write", "write", "write", "edit", "chmod", "link", "folder", "delete", "move"])
    if action in ("edit", "chmod"):
        if files and action == "edit":
            rng.choice(files).write_bytes(rng.choice(CONTENTS))
        elif files:
            rng.choice(files).chmod(rng.choice([0o600, 0o644, 0o664, 0o700, 0o755]))
        return
    if action == "move" and everything and not os.path.lexists(path):
        with suppress(OSError):  # into itself
            rng.choice(everything).rename(path)
        return
    if action == "folder" and path in folders:
        return
    shutil.rmtree(path) if path in folders else path.unlink(missing_ok=True)
    if action == "write":
        path.write_bytes(rng.choice(CONTENTS))
    elif action == "link":
        path.symlink_to(rng.choice(["nowhere", "a", "b.txt"]))
    elif action == "folder":
        path.mkdir()
        for name in rng.sample(NAMES, rng.randrange(3)):
            (path / name).write_bytes(rng.choice(CONTENTS))


@pytest.mark.parametrize("seed", range(int(os.environ.get("UNDO_SEEDS", 4))))
async def test_undo_and_redo_restore_random_changes_exactly(seed, log):
    rng = random.Random(seed)
    for _ in range(15):
        change_something(rng)
    if seed % 2:
        sh("echo '* text=auto eol=crlf ident' > .gitattributes; git init; git add -A; git commit -m first")
    states = [tree()]
    for number in range(4):
        async with turn(log, f"task{number}"):
            while tree() == states[-1]:
                for _ in range(rng.randint(1, 12)):
                    change_something(rng)
        states.append(tree())
    at = 4
    for step in [-1] * 4 + [1, 1, -1, 1, 1, 1]:
        await (log.undo() if step < 0 else log.redo())
        assert tree() == states[at := at + step]
    await log.undo(["task1", "task2", "task3"])
    assert tree() == states[1]
    await log.redo()
    assert tree() == states[4]


async def test_an_undo_keeps_later_changes_and_stops_at_a_conflict(log):
    sh("seq 20 > merged; echo old > fought; echo old > other; mkdir -m 700 private; echo key > private/key")
    async with turn(log):
        sh("(echo agent; seq 2 20) > merged; mkdir new; echo agent | tee fought new/made; rm -r private")
    sh("echo user >> merged; chmod 600 merged; echo user | tee fought other new/mine")
    users = tree()
    with pytest.raises(Conflict, match="fought") as raised:
        await log.undo()
    assert raised.value.paths == ("fought",)
    assert tree() == users
    changes = await log.undo(force=True)
    assert [(file.path, file.status) for file in changes.files] == [
        ("fought", "modified"),
        ("merged", "modified"),
        ("new/made", "deleted"),
        ("private/key", "added"),
    ]
    assert sh("echo $(head -1 merged; tail -1 merged; cat fought other new/*)") == b"1 user old user user\n"
    assert [tree()[name][0] for name in ("merged", "private")] == ["0o100600", "0o40700"]
    await log.redo()
    assert tree() == users
    with pytest.raises(UsageError, match="no changes to files to redo"):
        await log.redo()


async def test_an_undo_never_writes_through_a_link_or_over_what_has_no_copy(log, tmp_path):
    sh("echo '*.log' > .gitignore; mkdir src; echo code > src/a; echo x > thing")
    async with turn(log):
        sh("rm -r src thing")
    sh(f"mkdir {tmp_path}/outside thing; ln -s {tmp_path}/outside src; echo precious > thing/run.log")
    with pytest.raises(Conflict) as raised:
        await log.undo(force=True)
    assert raised.value.paths == ("src/a", "thing")
    assert not tree(tmp_path / "outside")


@pytest.mark.parametrize("next_command", ["undo", "redo"])
async def test_an_undo_that_broke_off_can_be_finished_or_taken_back(next_command, log, monkeypatch):
    sh("for name in a b c; do echo old > $name; done")
    before = tree()
    async with turn(log):
        sh("for name in a b c d; do echo new > $name; done")
    after, replace = tree(), Path.replace

    def die(self, target):
        if Path(target).name == "b":
            raise SystemExit
        return replace(self, target)

    with monkeypatch.context() as patched, pytest.raises(SystemExit):
        patched.setattr(Path, "replace", die)
        await log.undo()
    Path(patches.DRAFT).write_text("half")
    assert sh("cat a b") == b"old\nnew\n"
    await getattr(log, next_command)()
    assert tree() == (before if next_command == "undo" else after)
    await (log.redo() if next_command == "undo" else log.undo())
    assert tree() == (after if next_command == "undo" else before)


async def test_what_was_not_saved_is_named_and_never_deleted(log, monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_FILE", 100)
    sh("""printf '.env\\nkeys\\nbuild/\\n*.lock\\n' > .gitignore; mkdir build; seq 100 > big
          echo small > grows; echo x | tee .env keys build/out tracked.lock; git init; git add -A
          git add -f tracked.lock; git commit -m first""")
    time.sleep(0.02)  # files' times come from a coarser clock
    async with turn(log):
        sh("""rm .gitignore tracked.lock; echo more >> .env; mv keys keys.old; echo shrunk > big
              seq 100 > grows; git commit --allow-empty -m second""")
    changes = await log.undo()
    assert [file.path for file in changes.files] == [".gitignore", "tracked.lock"]
    assert ".env, big, build/out, grows, keys, keys.old" in changes.warnings[0]
    assert "HEAD moved" in changes.warnings[1]
    assert sh("cat .env keys.old build/out big tracked.lock").split() == b"x more x x shrunk x".split()


@pytest.mark.parametrize(("move", "stays"), [("mv app src", "src/data/x"), ("mv app/data sets", "sets/x")])
async def test_an_ignored_folder_that_was_moved_is_never_deleted(move, stays, log):
    sh("echo /app/data/ > .gitignore; mkdir -p app/data; echo code > app/main; echo only > app/data/x")
    time.sleep(0.02)  # files' times come from a coarser clock
    async with turn(log):
        sh(f"{move}; echo new > $(dirname {stays})/made")
    assert stays in (await log.undo()).warnings[0]
    assert sorted(sh("find * -type f").decode().split()) == ["app/main", stays]


async def test_an_undo_warns_when_it_deletes_what_was_moved_in(log, tmp_path):
    sh(f"echo only > {tmp_path}/report; echo known > old; touch -d 2020-01-01 {tmp_path}/report old")
    async with turn(log):
        sh(f"mv {tmp_path}/report .; mv old renamed; echo new > made")
    (warning,) = (await log.undo()).warnings
    assert "older than the turn: report." in warning
    assert not (await log.redo()).warnings and Path("report").read_text() == "only\n"


async def test_a_snapshot_runs_nothing_and_leaves_the_users_repository_alone(log, tmp_path, home):
    sh(f"""git init ../library; (cd ../library; echo library > code; git add .; git commit -m first)
           git init; git submodule add ../library sub; git init nested; echo n > nested/file; echo one > a
           git add a; git commit -m first; echo two > a; git stash; echo staged > a; git add a
           printf '#!/bin/sh\\ntouch {tmp_path}/ran; cat' > ../spy; chmod +x ../spy
           echo '* filter=spy diff=spy merge=spy' | tee .gitattributes sub/.gitattributes
           cp ../spy .git/hooks/post-index-change
           for where in "--global" "--local" "--file .git/modules/sub/config"; do
             for key in core.fsmonitor filter.spy.clean filter.spy.smudge diff.spy.textconv diff.external \\
               merge.spy.driver; do git config $where $key {tmp_path}/spy; done; done""")
    before, repository = tree(), sh("find .git -type f -exec cksum {} +")
    async with turn(log):
        sh("echo agent | tee a sub/code nested/file nested/new")
    assert [file.path for file in (await log.diff()).files] == ["a", "nested/file", "nested/new", "sub/code"]
    await log.undo()
    assert tree() == before
    assert sh("find .git -type f -exec cksum {} +") == repository
    async with turn(log):
        sh("rm -rf .git sub a")
    await log.undo()
    assert tree() == before
    assert not (tmp_path / "ran").exists()
    assert stat.S_IMODE((home / ".veil/snapshots").stat().st_mode) == 0o700


async def test_a_diff_applies_with_git_and_obeys_rules_and_redaction(log, monkeypatch):
    sh("seq 9 > a; echo gone > b; echo hunter2 > secret; cp -r . ../copy")
    async with turn(log):
        sh("seq 9 | sed s/5/five/ > a; chmod +x a; rm b; printf new > c")
    Path("../patch").write_text((await log.diff()).diff)
    sh("cd ../copy; git apply ../patch; diff -r . ../project; test -x a")
    async with turn(log, "second"):
        sh("mv secret moved; echo sk-12345678 > c; printf '\\0' > binary; seq 100000 > long; echo x > z")
    monkeypatch.setattr(patches, "MAX_DIFF", 10_000)
    careful = UndoLog(
        log.folder, "session", lambda p: p.name == "secret", lambda t: t.replace("sk-12345678", "_")
    )
    changes = await careful.diff()
    assert "hunter2" not in changes.diff
    assert "sk-" not in changes.diff
    assert {file.path: (file.added, file.diff.splitlines()[-1]) for file in changes.files} == {
        "binary": (0, "[A binary file.]"),
        "c": (1, "+_"),
        "long": (100_000, "[The diff is too long to show this file.]"),
        "moved": (0, "[A rule hides this file.]"),
        "secret": (0, "[A rule hides this file.]"),
        "z": (1, "[The diff is too long to show this file.]"),
    }


async def test_a_login_is_never_saved(log, project, monkeypatch):
    monkeypatch.setenv("CODEX_HOME", str(project / "codex"))
    sh("mkdir codex; echo dummy > codex/auth.json; echo x > codex/config.toml")
    await log.begin("task")
    assert b"dummy" not in await log.folder.repository.git.run("cat-file", "--batch", "--batch-all-objects")


async def test_a_home_folder_and_a_huge_tree_get_no_snapshots(log, children, home, monkeypatch):
    with pytest.raises(TooLarge, match="home folder"):
        await UndoLog(Folder.of(children, load(home)), "session").begin("task")
    monkeypatch.setattr(snapshots, "MAX_FILES", 5)
    sh("echo old > a")
    async with turn(log):
        sh("echo new > a; mkdir flood; touch flood/{1..9}")
    assert [file.path for file in (await log.undo()).files] == ["a"]
    log.folder.forget()
    with pytest.raises(TooLarge, match=r"more than 5 files.*\.gitignore"):
        await log.begin("task")


async def test_snapshots_go_with_their_session_and_by_age_and_size(log, children, home, monkeypatch):
    own, logs = home / ".veil", {name: UndoLog(log.folder, name) for name in ("a", "b", "c", "d")}
    for name, each in logs.items():
        async with turn(each):
            sh(f"echo text-of-{name} > {name}")
        Path(name).unlink()

    async def stored():
        everything = await log.folder.repository.git.run("cat-file", "--batch", "--batch-all-objects")
        return "".join(name for name in logs if f"text-of-{name}".encode() in everything)

    await undo.forget(children, own, ["d"])
    assert await stored() == "abc"
    sh("touch -t 202001010000 ~/.veil/snapshots/pruned ~/.veil/snapshots/*/sessions/a")
    await undo.prune(children, own)
    assert await stored() == "bc"
    assert "+text-of-b" in (await logs["b"].diff()).diff
    monkeypatch.setattr(undo, "MAX_STORED", 1000)
    await undo.prune(children, own)
    assert await stored() == "bc"
    sh("touch -t 202001010000 ~/.veil/snapshots/pruned")
    await undo.prune(children, own)
    assert not list(own.glob("snapshots/*/objects"))


async def test_files_too_many_folders_deep_are_left_alone(log):
    near, far = (Path(*"d" * levels, "file") for levels in (100, 101))
    async with turn(log):
        far.parent.mkdir(parents=True)
        near.write_text("covered")
        far.write_text("not covered")
    await log.undo()
    assert (near.exists(), far.exists()) == (False, True)


async def test_an_undo_holds_few_files_in_memory_at_once(log, monkeypatch):
    sh("for n in 1 2 3 4 5 6; do seq $n 999 > $n; done")
    before, held, put = tree(), [], patches._put
    async with turn(log):
        sh("rm ?")
    monkeypatch.setattr(patches, "_AT_ONCE", 10_000)
    monkeypatch.setattr(patches, "_put", lambda *given: held.append(len(given[2])) or put(*given))
    await log.undo()
    assert (tree(), held) == (before, [2, 3, 1])
