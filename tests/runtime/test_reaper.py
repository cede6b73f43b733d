"""The reaper finds a child that its first look misses."""

import io
import signal
import subprocess
import uuid

import pytest

from veil.process import reaper


@pytest.fixture
def latecomer():
    """A mark, a function that starts one process with it, and a list that then holds that process."""
    mark, started = f"_TEST_{uuid.uuid4().hex}", []

    def start(*_):
        if not started:
            command = ["/bin/sh", "-c", "echo; read line"]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            started.append(subprocess.Popen(command, env={mark: "1"}, **pipes))
            started[0].stdout.readline()

    yield mark, start, started
    for process in started:
        process.communicate()


def test_a_child_that_was_starting_when_veil_died(latecomer, tmp_path, monkeypatch):
    mark, start, started = latecomer
    with monkeypatch.context() as patch:
        patch.setattr("sys.stdin", io.StringIO("starting +1\n"))
        patch.setattr("time.sleep", start)
        reaper.main(mark, str(tmp_path / "presence"))
    assert started[0].wait(10) == -signal.SIGKILL


def test_a_child_that_was_forked_after_the_processes_were_listed(latecomer, monkeypatch):
    mark, start, started = latecomer
    is_ours = reaper._is_ours
    monkeypatch.setattr(reaper, "_is_ours", lambda *given: start() or is_ours(*given))
    reaper.kill(set(), mark.encode())
    assert started[0].wait(10) == -signal.SIGKILL
