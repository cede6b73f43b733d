"""A line of JSON for each case that has run, and what those lines add up to."""

import json
import subprocess
from collections import Counter
from pathlib import Path

from tests.storm import plan
from tests.storm.saboteur import NO_ENGINE


def commit():
    """Of this checkout, marked if that has changes."""
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    return subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True).stdout.strip()


def entry(report, commit, per_case, only):
    """`only` has the kinds and the engines that the case was kept to, if any."""
    fired = Counter(f"{fault.kind} {engine}" for fault, engine in report.fired)
    return {
        "case": report.seed,
        "per_case": per_case,
        **only,
        "commit": commit,
        "violations": sorted({violation.partition(":")[0] for violation in report.violations}),
        "tasks": report.tasks,
        "runs": report.runs,
        "summaries": report.summaries,
        "fired": dict(sorted(fired.items())),
    }


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def latest(entries):
    """A case counts once, by its last run."""
    return list({entry["case"]: entry for entry in entries}.values())


def add_up(entries):
    """As Markdown. The faults of a case that has failed do not count."""
    passed = [entry for entry in latest(entries) if not entry["violations"]]
    fired, columns = sum((Counter(entry["fired"]) for entry in passed), Counter()), [*plan.ENGINES, NO_ENGINE]
    rows = {f"`{kind}`": [fired[f"{kind} {column}"] for column in columns] for kind in plan.KINDS}
    rows["All"] = [sum(column) for column in zip(*rows.values(), strict=True)]
    lines = [["Fault", *columns, "All"], ["---"] * (len(columns) + 2)]
    lines += [[name, *row, sum(row)] for name, row in rows.items() if any(row) or name == "All"]
    parts, commits = Counter(), Counter()
    for entry in passed:
        parts[entry["case"].partition(".")[0]] += sum(entry["fired"].values())
        commits[entry["commit"]] += sum(entry["fired"].values())
    totals = {name: sum(entry[name] for entry in passed) for name in ("tasks", "runs", "summaries")}
    failed = [entry["case"] for entry in latest(entries) if entry["violations"]]
    mended = {entry["case"] for entry in entries if entry["violations"]} - set(failed)
    return "\n".join(
        [
            *(f"| {' | '.join(map(str, line))} |" for line in lines),
            "",
            f"- By part: {_listed(parts)}.",
            f"- By commit: {_listed(commits)}.",
            f"- {len(passed)} cases passed, with {_listed(totals)}.",
            f"- Cases that failed, and passed when run again: {len(mended)}.",
            f"- Cases that fail: {', '.join(failed) or 'none'}.",
        ]
    )


def _listed(counts):
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())
