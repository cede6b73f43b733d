"""Nothing that a test starts outlives it, not even a detached worker."""

import subprocess
from contextlib import suppress

import psutil
import pytest

from tests.support import VEIL


def workers_of(home):
    """The `veil worker` processes that run with this test's own HOME."""
    found = []
    for process in psutil.process_iter(["cmdline"]):
        with suppress(psutil.Error):
            detached = {"worker", "results"}.intersection(process.info["cmdline"] or ())
            if detached and process.environ().get("HOME") == str(home):
                found.append(process)
    return found


@pytest.fixture
def start(home, tmp_path):
    """Starts `veil` without waiting. Its `log` is the file that it writes to."""
    started = []

    def start(*args, env=None):
        log = tmp_path / f"veil-{len(started)}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [*VEIL, *map(str, args)], stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env
            )
        process.log = log
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.wait()
    for worker in workers_of(home):
        with suppress(psutil.Error):
            worker.kill()
    for log in [*(process.log for process in started), *home.glob(".veil/logs/worker.log")]:
        assert "Traceback" not in log.read_text()
