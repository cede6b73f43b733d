"""The folders of one case, the `veil` processes that run there, and their database, seen from outside."""

import json
import os
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

PATIENCE = 90
"""Seconds without progress after which something counts as hung."""


class Patience:
    """A clock that stands still while the processes wait for a CPU, so that a slow machine fails nothing.

    It counts the time in which all of them sleep, and the CPU time that they use.
    """

    def __init__(self, processes, seconds=None):
        self._processes, self._left = processes, seconds or PATIENCE
        self._looked, self._used = time.monotonic(), {}

    def lasts(self):
        if (passed := time.monotonic() - self._looked) >= 1:
            working, used = False, {}
            for process in self._processes():
                with suppress(psutil.Error, OSError):
                    used[process] = sum(process.cpu_times()[:2])
                    threads = Path(f"/proc/{process.pid}/task").glob("*/stat")
                    working |= any(stat.read_text().rpartition(") ")[2][0] in "RD" for stat in threads)
            spent = sum(now - self._used.get(process, now) for process, now in used.items())
            self._left -= spent if working else min(passed, 2)
            self._looked, self._used = time.monotonic(), used
        return self._left > 0


class Machine:
    """A home folder and a temporary one. Machines share the project, and only PostgreSQL besides."""

    def __init__(self, folder):
        self.home, self.tmp = folder / "home", folder / "tmp"
        self.veil = self.home / ".veil"

    def furnish(self, settings, marks):
        self.tmp.mkdir(parents=True)
        self.veil.mkdir(parents=True)
        (self.home / "marks").symlink_to(marks)
        (self.veil / "settings.json").write_text(json.dumps(settings))

    def environment(self):
        """Nothing of the user's, but for the way to the code under test."""
        code = [str(Path(entry).resolve()) for entry in os.environ.get("PYTHONPATH", "").split(":") if entry]
        return {
            "HOME": str(self.home),
            "TMPDIR": str(self.tmp),
            "PATH": f"{Path(sys.executable).parent}:{os.defpath}",
            "LANG": "C.UTF-8",
            "PYTHONPATH": ":".join(code),
            "PYTHONDONTWRITEBYTECODE": "1",  # under a file-size limit, Python 3.11 leaves half a .pyc
        }

    def processes(self):
        """Those that have this home, or name it, as the reaper does."""
        home, found = str(self.home), []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("HOME") == home or any(home in word for word in process.cmdline()):
                    found.append(process)
        return found


class World:
    """All that Veil and the CLIs keep is on `disk`. The project is not, so that its files stay evidence."""

    def __init__(self, folder):
        self.folder, self.project, self.disk = folder, folder / "project", folder / "disk"
        self.marks = folder / "marks"
        """Each of the agent's commands leaves a file here as it begins."""
        self.machines = [Machine(self.disk), Machine(self.disk / "1"), Machine(self.disk / "2")]
        self.database = self.machines[0].veil / "veil.db"
        self.postgres = None
        """The cluster that holds the database, if that is not SQLite."""
        for each in self.project, self.project / ".veil", self.disk, self.marks:
            each.mkdir()

    def files(self):
        """Of the project, with what they hold."""
        return {path.name: path.read_text() for path in self.project.iterdir() if path.is_file()}

    def connect(self, mode):
        return closing(sqlite3.connect(f"file:{self.database}?mode={mode}", uri=True, timeout=0))

    def rows(self, query):
        """Read-only, so that it is Veil that recovers the log after a crash."""
        if self.postgres:
            return self.postgres.rows(query)
        while True:
            try:
                with self.connect("ro") as connection:
                    return connection.execute(query).fetchall()
            except sqlite3.OperationalError as error:
                if not self.database.exists() or any(word in str(error) for word in ("no such", "readonly")):
                    return []  # Veil was stopped before it had made its tables
                if "locked" not in str(error):
                    raise
                time.sleep(0.05)

    def messages(self):
        """By session."""
        found = {}
        for session, body in self.rows("SELECT session_id, body FROM messages ORDER BY seq"):
            found.setdefault(session, []).append(json.loads(body))
        return found

    def tasks(self):
        """Those that the user asked for."""
        query = "SELECT state FROM tasks WHERE parent_id IS NULL ORDER BY created_at"
        return [json.loads(state) for (state,) in self.rows(query)]


class Run:
    """One process of Veil's."""

    def __init__(self, world, machine, command):
        self.machine, self.command = machine, command
        self.events, self.stdout, self.stderr = [], "", ""
        self.killed = self.signalled = self.hung = False
        self.process = subprocess.Popen(
            command,
            cwd=world.project,
            env=machine.environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        with suppress(OSError):  # Linux weighs sessions against each other, whatever `nice` says
            Path(f"/proc/{self.process.pid}/autogroup").write_text(str(os.nice(0)))
        self._readers = [threading.Thread(target=read) for read in (self._read_events, self._read_stderr)]
        for reader in self._readers:
            reader.start()

    def _read_events(self):
        for line in self.process.stdout:
            if not line.startswith('{"'):
                self.stdout += line
            elif line.endswith("\n"):  # else a kill cut it short
                self.events.append(json.loads(line))

    def _read_stderr(self):
        for line in self.process.stderr:
            self.stderr += line

    @property
    def alive(self):
        return self.process.poll() is None

    def of_type(self, type, since=0):
        return [event for event in self.events[since:] if event.get("type") == type]

    def until(self, condition, pause=0.005):
        """Whether the condition came true while the process lived, and before it had hung."""
        patience = Patience(self.machine.processes)
        while self.alive and patience.lasts():
            if condition():
                return True
            time.sleep(pause)
        return False

    def lasts(self, seconds):
        """Wait that long, or for the end of the process. Returns whether it still lives."""
        deadline = time.monotonic() + seconds
        while self.alive and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, 0.05))
        return self.alive

    def clis(self):
        """The `claude` and `codex` processes that it is running."""
        found = []
        with suppress(psutil.Error):
            for child in psutil.Process(self.process.pid).children():
                if child.name() in ("claude", "codex") and child.status() != psutil.STATUS_ZOMBIE:
                    found.append(child)
        return found

    def kill(self):
        self.killed = True
        self.process.kill()

    def drain(self):
        """Once it has ended: take in the last of its output."""
        for reader in self._readers:
            reader.join()
        self.process.stdout.close()
        self.process.stderr.close()
