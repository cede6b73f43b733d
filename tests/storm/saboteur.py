"""Makes the faults of a plan happen, one at a time, and counts those that really did."""

import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

from tests.storm.world import PATIENCE
from veil.store.database import BUSY_SECONDS
from veil.testing import Fail, Pause

STARTING = "start-up"
"""Stands for the engine where a fault strikes before there is one."""

_BREAKS = {"cut": Fail.cut(), "stall": Fail.stall(), "malformed": Fail.malformed()}
_ENGINES = {"claude": "claude-cli", "codex": "codex-cli"}


class Saboteur:
    def __init__(self, world, disk, faults, log):
        self.fired = []
        """Each as its fault and the engine that had the turn."""
        self._world, self._disk, self._log = world, disk, log
        self._pending = list(faults)
        self._thread = ThreadPoolExecutor(1)
        self._work = []
        self._run, self._step = None, 0
        self._doomed = None
        """A CLI whose reply was broken. Claude Code asks again by itself until Veil has stopped it."""

    def watch(self, run):
        """A process has just been started."""
        self._run = run
        if fault := self._take(lambda fault: fault.moment == "start-up"):
            self._begin(fault, STARTING, threading.Event())

    def spoil(self, engine, step, reply):
        """The model's reply as it goes out."""
        self._step = step
        has_calls = len(reply) > 3

        def fits(fault):
            if fault.kind == "kill-cli" and engine == "openai":
                return False
            return fault.moment != "start-up" and (has_calls or fault.moment != "tool")

        if (self._doomed and self._doomed.is_running()) or not (fault := self._take(fits)):
            return reply
        cut = int(fault.dial * (len(reply) + 1))
        if fault.moment == "request":
            self._count(fault, engine)
            limit = fault.kind == "429" and fault.dial < 0.5
            return Fail.usage_limit() if limit else Fail(int(fault.kind))
        if fault.kind in _BREAKS:
            self._count(fault, engine)
            self._doomed = self._run.cli()
            return [*reply[:cut], _BREAKS[fault.kind]]
        self._begin(fault, engine, struck := threading.Event())
        return [*reply[:cut], Pause(struck), *reply[cut:]] if fault.moment == "reply" else reply

    def stand_down(self):
        """The process has ended. On return, the database is free and the disk has room."""
        while self._work:
            self._work.pop().result()

    def _take(self, fits):
        if not self._run.alive or not all(work.done() for work in self._work):
            return None
        fault = next((fault for fault in self._pending if fault.step <= self._step and fits(fault)), None)
        if fault:
            self._pending.remove(fault)
        return fault

    def _count(self, fault, engine):
        self.fired.append((fault, engine))
        self._log(f"fault: {fault.kind} at {fault.moment}, on {engine}, dial {fault.dial:.2f}")

    def _begin(self, fault, engine, struck):
        run, since = self._run, len(self._run.events)
        strike = {"kill-veil": self._kill_veil, "kill-cli": self._kill_cli, "full-disk": self._fill}

        def work():
            try:
                if self._await_moment(run, fault, since) and (
                    hit := strike.get(fault.kind, self._lock)(run, fault, struck)
                ):
                    self._count(fault, _ENGINES.get(hit, engine))
            finally:
                struck.set()

        self._work.append(self._thread.submit(work))

    def _await_moment(self, run, fault, since):
        """False if the process ended first."""
        match fault.moment:
            case "start-up" if fault.kind == "kill-veil":
                stages = [
                    lambda: True,
                    lambda: any(self._world.database.parent.glob("run/*")),
                    lambda: run.of_type("turn_started"),
                    lambda: run.of_type("attempt_started"),
                ]
                stage, late = divmod(fault.dial * len(stages), 1)
                return run.until(stages[int(stage)]) and run.lasts(late * 0.3)
            case "start-up" if fault.kind == "kill-cli":
                run.until(lambda: run.cli() or run.of_type("used"))
                return not run.of_type("used") and run.lasts(fault.dial * 0.3)
            case "reply":
                return run.lasts(0.03)  # for the first part to arrive
            case "tool":
                return run.until(lambda: run.of_type("tool_started", since)) and run.lasts(fault.dial * 0.05)
            case "commit":
                run.lasts(fault.dial * 0.05)
                with self._world.connect("rw") as connection:
                    return run.until(lambda: not _seize(connection) or connection.rollback())
        return True

    def _kill_veil(self, run, fault, struck):
        run.kill()
        return run.process.wait() == -signal.SIGKILL

    def _kill_cli(self, run, fault, struck):
        with suppress(psutil.NoSuchProcess):
            if cli := run.cli():
                name = cli.name()
                cli.kill()
                return name
        return None

    def _lock(self, run, fault, struck):
        """A long one ends just after Veil has given up, or lasts until Veil has gone."""
        if not self._world.database.exists():
            return False
        with self._world.connect("rw") as connection:
            if not run.until(lambda: _seize(connection)):
                return False
            struck.set()
            if fault.kind == "brief-lock":
                return run.lasts(0.2 + fault.dial / 2)
            run.lasts(BUSY_SECONDS + 2 if fault.dial < 0.5 else PATIENCE)
        return _complains(run, "locked")

    def _fill(self, run, fault, struck):
        room = int(fault.dial**2 * 200_000)
        with self._disk.full(run.process.pid, room):
            struck.set()
            run.lasts(PATIENCE)
        return _complains(run, "disk is full", "disk I/O error", "No space left", "File too large")


def _seize(connection):
    """Take the database's write lock. False if Veil is in the middle of a write."""
    try:
        connection.execute("BEGIN IMMEDIATE")
    except sqlite3.OperationalError:
        return False
    return True


def _complains(run, *words):
    """Whether Veil met the fault, by its own account."""
    run.lasts(PATIENCE)
    time.sleep(0.05)  # for the last of its output
    return any(word in run.stderr + str(run.events) for word in words)
