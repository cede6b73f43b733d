"""A short storm finds nothing in Veil, and finds the bugs that are planted for it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

FORGETS_THE_STEPS = """
from veil.runtime.conversation.log import Log

refresh = Log.refresh

async def forgetful(self):
    await refresh(self)
    self.messages = [message for message in self.messages if message.role == "user"]

Log.refresh = forgetful
"""

HIDES_A_FAILURE = """
from veil.cli.running import EXIT_STATUS

del EXIT_STATUS["failed"]
"""


def storm(*arguments, **environment):
    command = [sys.executable, "-m", "tests.storm", *arguments]
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.timeout(400)
def test_a_short_storm_violates_nothing():
    """This case has two tasks, all three engines, and every kind of fault but the long lock."""
    done = storm("--case", "57708.1", "--per-case", "12")
    assert done.returncode == 0, done.stdout + done.stderr
    openai, claude, codex, _, fired = map(int, re.search(r"^all +(.*)", done.stdout, re.MULTILINE)[1].split())
    assert openai and claude and codex and fired >= 9 and "2 tasks completed" in done.stdout, done.stdout


@pytest.mark.parametrize(
    ("bug", "violations"),
    [(FORGETS_THE_STEPS, ["history lost", "effect repeated"]), (HIDES_A_FAILURE, ["failure with exit 0"])],
    ids=["forgets-the-steps", "hides-a-failure"],
)
def test_the_storm_catches_a_planted_bug(tmp_path, bug, violations):
    """The case is one 401 after the first step, with no provider to take over."""
    planted = f"import sys\nif sys.orig_argv[1:3] == ['-m', 'veil']:\n    exec({bug!r})"
    (tmp_path / "sitecustomize.py").write_text(planted)
    done = storm("--case", "318.1", "--per-case", "1", "--kinds", "401", PYTHONPATH=str(tmp_path))
    assert done.returncode == 1, done.stdout + done.stderr
    assert all(f"VIOLATION {violation}" in done.stdout for violation in violations), done.stdout
    assert "python -m tests.storm --case 318.1 --per-case 1 --kinds 401" in done.stdout
