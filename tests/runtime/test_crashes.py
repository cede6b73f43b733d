"""Veil is killed in the middle of a tool call."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.runtime.steps import counter, run
from tests.support import VEIL, veil_json, wait_for
from veil.testing import ENGINES, Call

STUBBORN = "trap '' TERM HUP; setsid sleep 600 & echo ran >> counter; sleep 600"


def alive(processes):
    def is_working(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if is_working(process)]


def start_and_signal(number):
    """Returns once Veil, its CLI and its tools are all gone."""
    with subprocess.Popen([*VEIL, "task", "go", "--json"], stdout=subprocess.PIPE) as process:
        wait_for(counter)
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        output = process.communicate()[0]
    assert len(descendants) >= 3
    wait_for(lambda: not alive(descendants))
    return process.returncode, output


@pytest.mark.parametrize(("before", "after"), list(zip(ENGINES, ENGINES[1:] + ENGINES[:1], strict=True)))
def test_a_killed_task_leaves_nothing_running_and_resumes_on_another_engine(chain, home, before, after):
    _, b = chain([Call("bash", command=STUBBORN)], ["Checked."], engines=[before, after])
    start_and_signal(signal.SIGKILL)
    assert list((home / ".veil" / "run").iterdir()) == [] == list((home.parent / "tmp").iterdir())

    (task,) = veil_json("tasks", "list")
    assert task["status"] == "interrupted"
    task = veil_json("tasks", "resume", task["task_id"], "--provider", "b")
    assert (task["status"], task["output"], counter()) == ("completed", "Checked.", 1)
    assert b.requests[0].texts("user") == ["go"] and "unknown" in b.requests[0].results[0]


@pytest.mark.parametrize("engine", ENGINES[1:])
@pytest.mark.slow
def test_a_killed_task_resumes_on_the_same_cli(chain, engine):
    def reply(seen):
        """A CLI that Veil has left may ask once more before the reaper gets to it."""
        return (
            "Checked."
            if seen.results
            else "Hello."
            if seen.prompt == "hi"
            else Call("bash", command=STUBBORN)
        )

    (model,) = chain(reply, engines=[engine])
    session = veil_json("task", "hi")["session_id"]
    with subprocess.Popen([*VEIL, "task", "go", "--session", session]) as process:
        wait_for(counter)
        process.kill()
    task = veil_json("tasks", "resume", veil_json("tasks", "list")[0]["task_id"])
    assert (task["output"], counter()) == ("Checked.", 1)
    seen = model.requests[-1]
    assert seen.texts("user") == ["hi", "go"] and len(seen.results) == 1 and "unknown" in seen.results[0]


def test_a_hang_up_ends_the_turn_in_good_order(chain):
    chain([Call("bash", command=STUBBORN)])
    status, output = start_and_signal(signal.SIGHUP)
    assert (status, json.loads(output)["status"]) == (130, "interrupted")


@pytest.mark.parametrize("engine", ENGINES[1:])
async def test_a_session_that_the_cli_has_lost_is_rebuilt(chain, home, engine):
    (model,) = chain(["One.", "Two."], engines=[engine])
    task, _ = await run("first")
    for path in home.iterdir():
        if path.name != ".veil":
            shutil.rmtree(path) if path.is_dir() else Path.unlink(path)
    task, _ = await run("second", task.session_id)
    assert task.output == "Two." and len(task.attempts) == 1
    assert model.requests[-1].texts("user") == ["first", "second"] and "One." in model.requests[-1]
