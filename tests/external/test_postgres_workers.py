"""Workers with homes of their own, as on separate machines: only a heartbeat says which is alive."""

import os
import re
import shutil
import signal
import threading
from pathlib import Path

import pytest

from tests.external.postgres import cluster, database_url  # noqa: F401
from tests.queue.conftest import start  # noqa: F401
from tests.queue.drill import COMMAND, Drill
from tests.support import configure, veil, veil_json, wait_for
from veil.testing import Call, ScriptedModel, script


@pytest.fixture
def machines(start, home, tmp_path, database_url, monkeypatch):  # noqa: F811
    """`machines(name, ...)` starts a worker on each, at the same moment, with the user's settings."""
    monkeypatch.setenv("VEIL_DATABASE_URL", database_url)

    def machines(*names):
        workers = []
        for name in names:
            (tmp_path / name / ".veil").mkdir(parents=True)
            shutil.copy(home / ".veil" / "settings.json", tmp_path / name / ".veil")
            workers.append(start("worker", env=os.environ | {"HOME": str(tmp_path / name)}))
        wait_for(lambda: all("ready" in w.log.read_text() or w.poll() is not None for w in workers))
        assert [worker.poll() for worker in workers] == [None] * len(names), workers[0].log.read_text()
        return workers

    return machines


def at_work(worker):
    """The tasks that it has started and not ended."""
    return [
        id
        for id, status in dict(re.findall(r"(?m)^(\w{16}) (\w+):", worker.log.read_text())).items()
        if status == "running"
    ]


@pytest.mark.timeout(900)
def test_a_batch_on_two_workers_of_which_one_is_killed_for_good(machines):
    drill = Drill()
    drill.holds = {min(drill.holds)}
    with ScriptedModel(drill, record=False) as model:
        configure(providers=drill.providers(model))
        workers = machines("one", "two")
        batch = veil_json(*COMMAND, "--background")
        wait_for(lambda: drill.held, 400)
        held = next(
            t["task_id"] for t in veil_json("tasks", "list") if t["title"] == f"item {min(drill.held)}"
        )
        next(worker for worker in workers if held in at_work(worker)).kill()
        assert veil("batches", "results", batch["batch_id"], "--output", "out.jsonl").returncode == 0
        drill.released.set()
        drill.check("out.jsonl")
    assert all(f"{held} running" in worker.log.read_text() for worker in workers)


def test_a_worker_that_was_only_paused_can_neither_write_nor_start_a_tool(machines, tmp_path):
    asked, hold = threading.Event(), threading.Event()

    def late(seen):
        asked.set()
        hold.wait(100)
        return Call("bash", command="echo late >> ran")

    with ScriptedModel(
        script(Call("bash", command="echo first >> ran"), late, lambda seen: str(len(seen.results)))
    ) as model:
        configure(providers={"claude": model.provider("claude-cli")})
        [paused] = machines("one")
        id = veil_json("task", "count", "--background")["task_id"]
        wait_for(asked.is_set)
        paused.send_signal(signal.SIGSTOP)
        [other] = machines("two")
        wait_for(lambda: f"{id} completed" in other.log.read_text())
        hold.set()
        paused.send_signal(signal.SIGCONT)
        wait_for(lambda: "has taken session" in paused.log.read_text())
    task = veil_json("tasks", "show", id)
    assert (task["status"], task["output"]) == ("completed", "1")
    assert Path("ran").read_text() == "first\n"
    assert "late" not in veil("sessions", "show", task["session_id"], "--json").stdout
