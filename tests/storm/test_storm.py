"""A short storm finds nothing in Veil. tests/external/test_storm.py has the other parts, and planted bugs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.storm import plan, record


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_a_short_storm_violates_nothing(tmp_path):
    """This case has two tasks, both CLIs, both forms of the API, and nine kinds of fault."""
    arguments = "--case", "tasks.21722.1", "--per-case", "10", "--record", tmp_path / "record"
    command = [sys.executable, "-m", "tests.storm", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    entry = json.loads((tmp_path / "record").read_text())
    assert entry["tasks"] == 2
    assert sum(entry["fired"].values()) >= 6, done.stdout
    assert all(f"({engine})" in done.stdout for engine in plan.ENGINES), done.stdout


def test_a_case_counts_once_and_only_if_its_last_run_has_passed():
    def entry(case, faults, *violations):
        counts = {"tasks": 1, "runs": 1, "summaries": 0, "fired": {"cut chat": faults}}
        return {"case": case, "per_case": 40, "commit": "abc", "violations": violations} | counts

    runs = [("tasks.1.1", 1, "hang"), ("tasks.1.1", 2), ("tasks.1.1", 4), ("tasks.1.2", 8, "hang")]
    text = record.add_up([entry(*run) for run in runs])
    assert "| All | 4 | 0 | 0 | 0 | 0 | 4 |" in text
    assert "run again: 1." in text and "fail: tasks.1.2." in text
