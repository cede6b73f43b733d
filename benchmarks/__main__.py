"""The command: run the benchmarks that are named, and print their ratios against the targets."""

import argparse
import os
import platform
import sys
import time
from importlib.metadata import version
from pathlib import Path

from benchmarks import archive, batches, drawing, engines, loop, page, relay, starting, workspace
from benchmarks.figures import Row, Setup, cells, table
from benchmarks.peers import Peers
from benchmarks.room import Invalid

BENCHMARKS = {
    run.__name__: run
    for run in (
        loop.steps,
        starting.start,
        starting.inherited,
        batches.batch,
        batches.scaling,
        engines.warm,
        engines.failover,
        relay.relay,
        engines.prewarm,
        engines.history,
        archive.sessions,
        drawing.draw,
        page.page,
        workspace.snapshot,
    )
}
_OWN = "veil", "openai", "claude-agent-sdk", "openai-codex-cli-bin"


def _arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {name:10}{run.__doc__}" for name, run in BENCHMARKS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description="Exit status: 0 every target is met, 1 one is missed, 2 a run did not do its work.",
        epilog=f"benchmarks:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "veil-benchmarks"
    parser.add_argument("names", nargs="*", metavar="NAME", help="the default is all of them")
    parser.add_argument("--rounds", type=int, default=3, help="runs behind each median (default: 3)")
    parser.add_argument("--cache", type=Path, default=cache, help="where the peers are installed")
    parser.add_argument("--node", help="a Node for pi, 22.19 or later")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {min(unknown)!r}; choose from {', '.join(BENCHMARKS)}")
    if arguments.rounds < 1:
        parser.error("give at least one round")
    return arguments


def main() -> int:
    arguments = _arguments()
    own = [f"Python {platform.python_version()}", *(f"{name} {version(name)}" for name in _OWN)]
    setup = Setup(Peers(arguments.cache.absolute(), arguments.node), arguments.rounds)
    rows: list[Row] = []
    loads, invalid = [os.getloadavg()[0]], False
    for name in arguments.names or BENCHMARKS:
        print(f"{name}: {BENCHMARKS[name].__doc__}", file=sys.stderr)
        began = time.monotonic()
        try:
            for row in BENCHMARKS[name](setup):
                rows.append(row)
                print(" ", *cells(row), sep="  ", file=sys.stderr)
        except Invalid as error:
            invalid = True
            print(f"{name} is incomplete. {error}", file=sys.stderr)
        print(f"  ({time.monotonic() - began:.0f} s)", file=sys.stderr)
        loads.append(os.getloadavg()[0])
    print(table(rows), end="\n\n")
    print(f"{', '.join(own + setup.peers.versions)}.")
    machine = f"{platform.system()} on {platform.machine()}, {os.cpu_count()} cores"
    print(f"{machine}, load average {min(loads):.1f} to {max(loads):.1f}, {setup.rounds} rounds.")
    return 2 if invalid else int(any(row.missed for row in rows))


if __name__ == "__main__":
    sys.exit(main())
