"""Run cases until enough faults have fired. The exit status is 1 if any invariant was violated."""

import argparse
import itertools
import json
import sys
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from pathlib import Path

from tests.storm import disk, parts, plan, record


def parse():
    parser = argparse.ArgumentParser("python -m tests.storm", description=__doc__)
    add = parser.add_argument
    add("--faults", type=int, default=100, help="how many must fire (default: 100)")
    add("--seed", type=int, default=1)
    add("--case", nargs="+", metavar="PART.SEED.N", help="replay these cases alone, and tell their stories")
    add("--parts", nargs="+", choices=plan.PARTS, default=list(plan.PARTS), metavar="PART")
    add("--kinds", nargs="+", choices=plan.KINDS, metavar="KIND")
    add("--engines", nargs="+", choices=plan.ENGINES, metavar="ENGINE")
    add("--per-case", type=int, default=40, metavar="N", help="faults planned for each case (default: 40)")
    add("--jobs", type=int, default=1, help="cases at once (default: 1)")
    add("--no-tmpfs", action="store_true", help="fill the disk by a file-size limit")
    add("--record", type=Path, metavar="FILE", help="add each case to this file, and add up all that it has")
    return parser.parse_args()


def storm(options, disk_type):
    """Yields a report per case."""
    seeds = options.case or (
        f"{part}.{options.seed}.{n}" for n in itertools.count(1) for part in options.parts
    )
    plans = (
        plan.draw(seed, options.per_case, options.kinds or plan.KINDS, options.engines) for seed in seeds
    )
    fired, playing = 0, set()
    with ThreadPoolExecutor(options.jobs) as pool:
        while True:
            wanted = options.jobs - len(playing) if options.case or fired < options.faults else 0
            playing |= {pool.submit(parts.play, each, disk_type) for each in itertools.islice(plans, wanted)}
            if not playing:
                return
            over, playing = wait(playing, return_when=FIRST_COMPLETED)
            for report in (future.result() for future in over):
                fired += max(len(report.fired), 1)  # a Veil that cannot even start must not loop for ever
                yield report


def only(options):
    return {flag: chosen for flag in ("kinds", "engines") if (chosen := getattr(options, flag))}


def tell(report, options):
    print(f"case {report.seed}: {len(report.fired)} faults, {report.runs} runs")
    if report.violations or options.case:
        print(*(f"    {line}" for line in report.story), sep="\n")
    if report.violations:
        print(*(f"VIOLATION {violation}" for violation in report.violations), sep="\n")
        replay = f"--case {report.seed} --per-case {options.per_case}" + " --no-tmpfs" * options.no_tmpfs
        replay += "".join(f" --{flag} {' '.join(chosen)}" for flag, chosen in only(options).items())
        print(f"Its files are in {report.evidence}. Replay it: python -m tests.storm {replay}")
    sys.stdout.flush()


def main():
    options = parse()
    disk_type = disk.SizeLimit if options.no_tmpfs else disk.best()
    commit, entries = record.commit(), []
    for report in storm(options, disk_type):
        tell(report, options)
        entries.append(record.entry(report, commit, options.per_case, only(options)))
        if options.record:
            with options.record.open("a") as file:
                print(json.dumps(entries[-1], separators=(",", ":")), file=file)
    print(f"The full disk was {disk_type.name}.\n")
    print(record.add_up(record.read(options.record) if options.record else entries))
    return 1 if any(entry["violations"] for entry in entries) else 0


if __name__ == "__main__":
    sys.exit(main())
