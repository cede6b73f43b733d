"""Nothing half-written or temporary is left behind, not even by a kill."""

import asyncio
import signal

import psutil
import pytest

from tests.runtime.steps import COUNT, kinds, run
from tests.support import veil, wait_for
from veil.app import open_runtime
from veil.core.events import ToolStarted
from veil.testing import Call

WRITE = Call("write_file", path="[a]/notes.txt", content="new\n")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("has_reaper", [True, False])
async def test_the_draft_of_a_killed_veil_is_removed(chain, project, tmp_path, monkeypatch, has_reaper):
    read = Call("read_file", path="[a]/notes.txt")
    chain([COUNT, read, WRITE] if has_reaper else [read, WRITE])
    (folder := project / "[a]").mkdir()
    (folder / "notes.txt").write_text("old\n")
    (tmp_path / "sitecustomize.py").write_text("import os\nos.fsync = lambda _: os.kill(os.getpid(), 9)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert veil("task", "go").returncode == -signal.SIGKILL
    if not has_reaper:  # it starts with the first child, and until then the next Veil does its work
        async with open_runtime():
            pass
    wait_for(lambda: names(folder) == ["notes.txt"], 10)
    assert (folder / "notes.txt").read_text() == "old\n"


async def test_the_draft_of_a_killed_claude_is_removed(chain, project):
    (folder := project / "[a]").mkdir()
    (folder / "notes.txt.tmp.1.0123456789ab").write_text("another Claude's")

    def die_writing(seen):
        (cli,) = (child for child in psutil.Process().children() if child.name() == "claude")
        (folder / f"notes.txt.tmp.{cli.pid}.0123456789ab").write_text("ha")
        cli.kill()
        return "Too late."

    chain([WRITE, die_writing], engines=["claude-cli"])
    task, _ = await run()
    assert kinds(task) == [("a", "crashed")]
    assert names(folder) == ["notes.txt", "notes.txt.tmp.1.0123456789ab"]


async def test_a_patch_of_codex_leaves_no_temporary_folder(chain, project, tmp_path):
    chain([Call.patch("*** Add File: new/deep/a.txt", "+new"), "Done."], engines=["codex-cli"])
    await run()
    assert (names(project / "new" / "deep"), names(tmp_path / "tmp")) == (["a.txt"], [])


async def test_the_mount_points_of_a_killed_codex_are_removed(chain, project):
    def die_patching(event):
        if isinstance(event, ToolStarted):
            (cli,) = (child for child in psutil.Process().children() if child.name() == "codex")
            cli.kill()
            asyncio.get_running_loop().call_soon((project / ".git").mkdir)  # as its sandbox would have

    (project / ".agents").mkdir()
    chain([Call.patch("*** Add File: a.txt", "+new")], engines=["codex-cli"])
    async with open_runtime() as runtime, runtime.session() as session:
        session.subscribe(die_patching)
        assert kinds(await session.run("go")) == [("a", "crashed")]
    assert names(project) == [".agents"]
