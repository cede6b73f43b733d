"""Makes the faults of a plan happen, and counts those that really did."""

import signal
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil

from tests.storm.world import Patience
from veil.store.database import BUSY_SECONDS
from veil.testing import Call, Fail, Pause

NO_ENGINE = "none"
"""Stands for the engine where a fault strikes outside a turn."""

_BREAKS = {"cut": Fail.cut(), "stall": Fail.stall(), "malformed": Fail.malformed()}
_CLIS = {"claude": "claude-cli", "codex": "codex-cli"}


class Saboteur:
    """It does one thing at a time to processes, the database or the disk. The model fails meanwhile too."""

    def __init__(self, world, disk, faults, log):
        self.fired = []
        """Each as its fault and the engine that had the turn."""
        self.step = 0
        self._world, self._disk, self._log = world, disk, log
        self._pending, self._choosing = list(faults), threading.Lock()
        self._thread, self._work = ThreadPoolExecutor(1), []
        self._truce = False
        self._doomed = set()
        """Conversations with a broken reply. Claude Code asks again until Veil has stopped it."""

    def watch(self, run, moment="start-up"):
        """A process has just been started."""
        with self._choosing:
            if self._is_free() and (fault := self._take(lambda fault: fault.moment == moment)):
                self._begin(run, fault, NO_ENGINE, threading.Event())

    def spoil(self, run, conversation, engine, impatient, reply):
        """The model's reply as it goes out. Only a provider that is `impatient` gets a stall."""
        has_calls = any(isinstance(action, Call) for action in reply)

        def fits(fault):
            if fault.moment == "request" or fault.kind in _BREAKS:
                return fault.kind != "stall" or impatient
            if not self._is_free() or (fault.kind == "kill-cli" and engine not in _CLIS.values()):
                return False
            return fault.moment in ("reply", "commit", "tool" if has_calls else "landing")

        with self._choosing:
            doomed = conversation in self._doomed and engine == "claude-cli"
            self._doomed.discard(conversation)
            if doomed or not run.alive or not (fault := self._take(fits)):
                return reply
            cut = int(fault.dial * (len(reply) + 1))
            if fault.moment == "request":
                self._count(fault, engine)
                limit = fault.kind == "429" and fault.dial < 0.5
                return Fail.usage_limit() if limit else Fail(int(fault.kind))
            if fault.kind in _BREAKS:
                self._count(fault, engine)
                self._doomed.add(conversation if engine == "claude-cli" else None)
                return [*reply[:cut], _BREAKS[fault.kind]]
            self._begin(run, fault, engine, struck := threading.Event())
        return [*reply[:cut], Pause(struck), *reply[cut:]] if fault.moment == "reply" else reply

    @contextmanager
    def truce(self):
        """Inside the block, only the model fails. The database is free and the disk has room."""
        with self._choosing:
            self._truce = True
        try:
            while self._work:
                self._work.pop().result()
            yield
        finally:
            self._truce = False

    def _is_free(self):
        return not self._truce and all(work.done() for work in self._work)

    def _take(self, fits):
        fault = next((fault for fault in self._pending if fault.step <= self.step and fits(fault)), None)
        if fault:
            self._pending.remove(fault)
        return fault

    def _count(self, fault, engine):
        self.fired.append((fault, engine))
        self._log(f"fault: {fault.kind} at {fault.moment}, on {engine}, dial {fault.dial:.2f}")

    def _begin(self, run, fault, engine, struck):
        since, marks = len(run.events), self._marks()
        strike = getattr(self, "_" + fault.kind.replace("-", "_"))

        def work():
            try:
                if self._await_moment(run, fault, since, marks) and (hit := strike(run, fault, struck)):
                    self._count(fault, _CLIS.get(hit, engine))
            finally:
                struck.set()

        self._work.append(self._thread.submit(work))

    def _marks(self):
        return self._world.marks.stat().st_mtime_ns

    def _await_moment(self, run, fault, since, marks):
        """False if it did not come."""

        def until(condition):
            return run.until(lambda: self._truce or condition()) and not self._truce

        match fault.moment:
            case "start-up" if fault.kind == "kill-veil":
                stages = [
                    lambda: True,
                    lambda: any(run.machine.veil.glob("run/*")),
                    lambda: run.of_type("turn_started") or run.stderr,
                    lambda: run.of_type("attempt_started") or run.stderr or self._marks() != marks,
                ]
                stage, late = divmod(fault.dial * len(stages), 1)
                return until(stages[int(stage)]) and run.lasts(late * 0.3)
            case "start-up" if fault.kind == "kill-cli":
                until(lambda: run.clis() or run.of_type("used") or self._marks() != marks)
                return not run.of_type("used") and self._marks() == marks and run.lasts(fault.dial * 0.3)
            case "undo" | "landing":
                project = self._world.project
                before = project.stat().st_mtime_ns
                until(lambda: any(run.machine.veil.glob("run/*")))
                if fault.dial < 0.25:  # while it finds out what to write
                    return run.lasts(fault.dial)
                return (
                    run.until(lambda: self._truce or project.stat().st_mtime_ns != before, 0.0005)
                    and run.alive
                )
            case "reply":
                return run.lasts(0.03)  # for the first part to arrive
            case "tool":
                begun = until(lambda: run.of_type("tool_started", since) or self._marks() != marks)
                return begun and run.lasts(fault.dial * 0.04)
            case "commit" if self._world.postgres:
                return until(self._world.postgres.is_writing)
            case "commit":
                run.lasts(fault.dial * 0.05)
                with self._world.connect("rw") as connection:
                    return until(lambda: not _seize(connection) or connection.rollback())
        return True

    def _kill_veil(self, run, fault, struck):
        run.kill()
        return run.process.wait() == -signal.SIGKILL

    _kill_undo = _kill_winner = _kill_veil

    def _signal(self, run, fault, struck):
        """As Ctrl-C, `kill` or a closed terminal would. It counts unless the work was over anyway."""
        run.signalled = True
        run.process.send_signal((signal.SIGINT, signal.SIGTERM, signal.SIGHUP)[int(fault.dial * 100) % 3])
        struck.set()
        run.until(lambda: False)
        return run.process.poll() == 130 or "worker" in run.command

    def _cancel(self, run, fault, struck):
        """The program in caller.py says whether it had a call to cancel."""
        since = len(run.events)
        run.process.send_signal(signal.SIGUSR1)
        return run.until(lambda: run.of_type("cancelling", since)) and run.of_type("cancelling")[-1]["how"]

    def _kill_cli(self, run, fault, struck):
        with suppress(psutil.NoSuchProcess):
            if clis := run.clis():
                name = (cli := clis[int(fault.dial * len(clis))]).name()
                cli.kill()
                return name
        return None

    def _stop_worker(self, run, fault, struck):
        """Most stay stopped until the others have taken their tasks over, and gone on with them."""
        held = f"""
            SELECT holder FROM sessions JOIN tasks USING (session_id) JOIN holders ON holder = holders.id
            WHERE status = 'running' AND folder LIKE '{run.machine.veil}/%'
        """
        run.process.send_signal(signal.SIGSTOP)
        struck.set()
        if run.lasts(1) and fault.dial > 0.25:
            run.until(lambda: self._truce or not self._world.rows(held), 0.2)
            self._let_work(run)
        stopped = run.alive
        run.process.send_signal(signal.SIGCONT)
        self._let_work(run)  # for it to act on what it knew
        return stopped

    def _let_work(self, run):
        patience = Patience(
            lambda: [each for machine in self._world.machines for each in machine.processes()], 3
        )
        while patience.lasts() and run.lasts(0.2):
            pass

    def _restart_db(self, run, fault, struck):
        self._world.postgres.stop("immediate" if fault.dial < 0.5 else "fast")
        struck.set()
        run.lasts(fault.dial / 2)
        self._world.postgres.start()
        return True

    def _brief_lock(self, run, fault, struck):
        with self._locked(run) as seized:
            struck.set()
            return seized and run.lasts(0.2 + fault.dial / 2)

    def _long_lock(self, run, fault, struck):
        """It ends just after Veil has given up, or lasts until a task's own process has gone."""
        heard = len(run.stderr)
        with self._locked(run) as seized:
            struck.set()
            if not seized:
                return False
            run.lasts(BUSY_SECONDS + 2)
            if fault.dial > 0.5 and _has_one_task(run):
                run.until(lambda: False)
        return _complains(run, heard, "locked")

    def _full_disk(self, run, fault, struck):
        heard = len(run.stderr)
        with self._disk.full(run.process.pid, int(fault.dial**2 * 200_000)):
            self._log("the disk is full")
            struck.set()
            run.until(lambda: False) if _has_one_task(run) else run.lasts(3)
        return _complains(run, heard, "disk is full", "disk I/O error", "No space left", "File too large")

    @contextmanager
    def _locked(self, run):
        if not self._world.database.exists():
            yield False
            return
        with self._world.connect("rw") as connection:
            yield run.until(lambda: _seize(connection))


def _has_one_task(run):
    """A process that serves a queue waits for the database, where this one gives up."""
    return "--stream-json" in run.command


def _seize(connection):
    """Take the database's write lock. False if Veil is in the middle of a write."""
    try:
        connection.execute("BEGIN IMMEDIATE")
    except sqlite3.OperationalError:
        return False
    return True


def _complains(run, heard, *words):
    """Whether Veil met the fault, by its own account."""
    if _has_one_task(run):
        run.lasts(3)
    if not run.alive:
        run.drain()
    return any(word in run.stderr[heard:] + str(run.events) for word in words)
