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

from tests.support import VEIL

PATIENCE = 180
"""Seconds without an event after which a run counts as hung."""


class World:
    """All that Veil and the CLIs keep is on `disk`. The project is not, so that its files stay evidence."""

    def __init__(self, folder):
        self.folder, self.project, self.disk = folder, folder / "project", folder / "disk"
        self.home, self.tmp = self.disk / "home", self.disk / "tmp"
        self.database = self.home / ".veil" / "veil.db"
        self.project.mkdir()
        self.disk.mkdir()

    def furnish(self, settings):
        self.tmp.mkdir()
        self.database.parent.mkdir(parents=True)
        self.database.with_name("settings.json").write_text(json.dumps(settings))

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

    def connect(self, mode):
        return closing(sqlite3.connect(f"file:{self.database}?mode={mode}", uri=True, timeout=0))

    def rows(self, query):
        """Read-only, so that it is Veil that recovers the log after a crash."""
        try:
            with self.connect("ro") as connection:
                return connection.execute(query).fetchall()
        except sqlite3.OperationalError as error:
            if self.database.exists() and not any(word in str(error) for word in ("no such", "readonly")):
                raise
            return []  # Veil was stopped before it had made its tables

    def messages(self):
        return [json.loads(body) for (body,) in self.rows("SELECT body FROM messages ORDER BY seq")]

    def tasks(self):
        return [json.loads(state) for (state,) in self.rows("SELECT state FROM tasks ORDER BY created_at")]


class Run:
    """One `veil` process."""

    def __init__(self, world, arguments):
        self.events, self.stderr = [], ""
        self.killed = self.hung = False
        self.process = subprocess.Popen(
            [*VEIL, *arguments, "--stream-json"],
            cwd=world.project,
            env=world.environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self._readers = [threading.Thread(target=read) for read in (self._read_events, self._read_stderr)]
        for reader in self._readers:
            reader.start()

    def _read_events(self):
        for line in self.process.stdout:
            if line.endswith("\n"):  # else a kill cut it short
                self.events.append(json.loads(line))

    def _read_stderr(self):
        self.stderr = self.process.stderr.read()

    @property
    def alive(self):
        return self.process.poll() is None

    def of_type(self, type, since=0):
        return [event for event in self.events[since:] if event["type"] == type]

    def until(self, condition, seconds=PATIENCE):
        """Whether the condition came true in time, and while the process lived."""
        deadline = time.monotonic() + seconds
        while self.alive and time.monotonic() < deadline:
            if condition():
                return True
            time.sleep(0.005)
        return False

    def lasts(self, seconds):
        """Wait that long, or for the end of the process. Returns whether it still lives."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        return self.alive

    def cli(self):
        """The `claude` or `codex` process that it is running, if any."""
        with suppress(psutil.Error):
            for child in psutil.Process(self.process.pid).children():
                if child.name() in ("claude", "codex") and child.status() != psutil.STATUS_ZOMBIE:
                    return child
        return None

    def kill(self):
        self.killed = True
        self.process.kill()

    def finish(self):
        heard = 0
        while self.lasts(PATIENCE):
            if heard == len(self.events):
                self.hung = True
                self.kill()
            heard = len(self.events)
        with self.process:
            for reader in self._readers:
                reader.join()
