"""A throwaway place to run a program in, and what the run cost."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

PROGRAMS = Path(__file__).with_name("programs")
VEIL = str(Path(sys.executable).with_name("veil"))
PATIENCE = 1200
"""Seconds after which a run counts as hung."""


class Invalid(Exception):
    """A run did not do the work, so it has no figure."""


@dataclass(frozen=True, slots=True)
class Cost:
    output: str
    seconds: float
    cpu_seconds: float
    """Of the process, and of the children that it waited for."""


@dataclass(frozen=True, slots=True)
class Room:
    home: Path
    project: Path
    environment: dict[str, str]

    def write(self, name: str, value: Any) -> None:
        """A JSON file under HOME."""
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(value))

    def configure(self, **providers: dict[str, Any]) -> None:
        """Veil's settings: these providers as a chain, and all else as it comes."""
        first, *rest = providers
        routing = {"default": first, "fallback": rest}
        self.write(".veil/settings.json", {"providers": providers, "routing": routing})

    @contextmanager
    def start(self, command: Sequence[str | Path], **streams: Any) -> Iterator[subprocess.Popen[bytes]]:
        with subprocess.Popen(command, cwd=self.project, env=self.environment, **streams) as process:
            try:
                yield process
            finally:
                process.kill()

    def run(self, command: Sequence[str | Path], started: Callable[[int], None] = lambda pid: None) -> Cost:
        """Raises `Invalid` unless the command succeeds."""
        with tempfile.TemporaryFile() as errors:
            streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": errors}
            cpu, began = _children_cpu(), time.perf_counter()
            with self.start(command, **streams) as process:
                started(process.pid)
                try:
                    output, _ = process.communicate(timeout=PATIENCE)
                except subprocess.TimeoutExpired as error:
                    raise Invalid(str(error)) from None
                seconds = time.perf_counter() - began
            if process.returncode:
                errors.seek(0)
                said = errors.read()[-2000:].decode(errors="replace")
                raise Invalid(f"{' '.join(map(str, command))} ended with {process.returncode}:\n{said}")
        return Cost(output.decode(), seconds, _children_cpu() - cpu)

    def ask(self, program: str, *arguments: str | int) -> Any:
        """Run one of `programs` with Veil's own Python, and read the JSON that it prints."""
        return json.loads(self.run([sys.executable, PROGRAMS / program, *map(str, arguments)]).output)


@contextmanager
def open_room() -> Iterator[Room]:
    """Nothing of the caller's environment gets in: no key, login or setting."""
    with tempfile.TemporaryDirectory(prefix="veil-benchmark-") as name:
        home, project, temporary = (Path(name).resolve() / part for part in ("home", "project", "tmp"))
        for folder in (home, project, temporary):
            folder.mkdir()
        environment = {"HOME": str(home), "TMPDIR": str(temporary), "PATH": os.defpath, "LANG": "C.UTF-8"}
        yield Room(home, project, environment | {"TERM": "xterm-256color"})


def cpu_seconds(pid: int) -> float:
    """So far, of all the threads of a running process."""
    times = psutil.Process(pid).cpu_times()
    return times.user + times.system


def resident_bytes(pid: int) -> int:
    """Now, of a process and its descendants. 0 once it has ended."""
    total = 0
    with suppress(psutil.Error):
        for process in (root := psutil.Process(pid), *root.children(recursive=True)):
            total += process.memory_info().rss
    return total


def _children_cpu() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime
