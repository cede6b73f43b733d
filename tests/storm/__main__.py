"""Run cases until enough faults have fired. The exit status is 1 if any invariant was violated."""

import argparse
import itertools
import sys
import time
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from functools import partial

from tests.storm import case, disk, plan
from tests.storm.saboteur import STARTING
from veil.testing import ENGINES


def parse():
    parser = argparse.ArgumentParser("python -m tests.storm", description=__doc__)
    add = parser.add_argument
    add("--faults", type=int, default=100, help="how many must fire (default: 100)")
    add("--seed", type=int, default=1)
    add("--case", metavar="SEED.N", help="replay this case alone, and tell its story")
    add("--kinds", nargs="+", choices=plan.KINDS, default=list(plan.KINDS), metavar="KIND")
    add("--per-case", type=int, default=20, metavar="N", help="faults planned for each case (default: 20)")
    add("--jobs", type=int, default=1, help="cases at once (default: 1)")
    add("--no-tmpfs", action="store_true", help="fill the disk by a file-size limit")
    return parser.parse_args()


def storm(options, disk_type):
    """Yields a report per case."""
    seeds = iter([options.case]) if options.case else (f"{options.seed}.{n}" for n in itertools.count(1))
    plans = (plan.draw(seed, options.kinds, options.per_case) for seed in seeds)
    play = partial(case.play, disk_type=disk_type, idle_timeout=3 + 2 * options.jobs)
    fired, playing = 0, set()
    with ThreadPoolExecutor(options.jobs) as pool:
        while True:
            wanted = options.jobs - len(playing) if fired < options.faults else 0
            playing |= {pool.submit(play, each) for each in itertools.islice(plans, wanted)}
            if not playing:
                return
            over, playing = wait(playing, return_when=FIRST_COMPLETED)
            for report in (future.result() for future in over):
                fired += max(len(report.fired), 1)  # a Veil that cannot even start must not loop for ever
                yield report


def tell(report, options):
    print(f"case {report.seed}: {len(report.fired)} faults, {report.runs} runs", flush=True)
    if report.violations or options.case:
        print(*(f"    {line}" for line in report.story), sep="\n")
    if report.violations:
        print(*(f"VIOLATION {violation}" for violation in report.violations), sep="\n")
        replay = f"--case {report.seed} --per-case {options.per_case}" + " --no-tmpfs" * options.no_tmpfs
        kinds = "" if options.kinds == list(plan.KINDS) else f" --kinds {' '.join(options.kinds)}"
        print(f"Its files are in {report.evidence}. Replay it: python -m tests.storm {replay}{kinds}")


def table(fired):
    columns = [*ENGINES, STARTING]
    counts = Counter((fault.kind, engine) for fault, engine in fired)
    rows = {kind: [counts[kind, column] for column in columns] for kind in plan.KINDS}
    rows["all"] = [sum(column) for column in zip(*rows.values(), strict=True)]
    for name, *cells in [("fault", *columns, "all"), *((name, *row, sum(row)) for name, row in rows.items())]:
        print(f"{name:<11}", *(f"{cell:>10}" for cell in cells))
    for kind in "kill-cli", "kill-veil":
        moments = Counter(fault.moment for fault, _ in fired if fault.kind == kind)
        print(f"{kind} during:", ", ".join(f"{moment} {moments[moment]}" for moment in plan.KINDS[kind][1]))


def main():
    options = parse()
    disk_type = disk.SizeLimit if options.no_tmpfs else disk.best()
    began, reports = time.monotonic(), []
    for report in storm(options, disk_type):
        tell(report, options)
        reports.append(report)
    table([fault for report in reports for fault in report.fired])
    violations = sum(len(report.violations) for report in reports)
    print(
        f"The full disk was {disk_type.name}.",
        f"{len(reports)} cases, {sum(report.tasks for report in reports)} tasks completed,",
        f"{sum(report.runs for report in reports)} runs of veil, {time.monotonic() - began:.0f} s,",
        f"{violations} violations.",
    )
    return 1 if violations else 0


if __name__ == "__main__":
    sys.exit(main())
