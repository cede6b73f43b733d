"""What the user does in each part of the product: start the work, and carry it on after every failure."""

import json
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tests.storm import invariants
from tests.storm.case import Case
from tests.storm.world import World


def play(plan, disk_type):
    folder = Path(tempfile.mkdtemp(prefix="veil-storm-")).resolve()
    world = World(folder)
    disk = disk_type(world.disk)
    with disk.mounted():
        report = _CASES.get(plan.part, Tasks)(plan, world, disk).play()
        if report.violations:
            shutil.copytree(world.database.parent, folder / "veil-home", ignore=shutil.ignore_patterns("run"))
            (folder / "story").write_text("\n".join([*report.story, *report.violations]))
            report.evidence = folder
    if not report.violations:
        shutil.rmtree(folder)
    return report


class Tasks(Case):
    """`veil task`, one after the other in a session."""

    def flags(self, job):
        return []

    def work(self):
        for index, job in enumerate(self.plan.jobs):
            self.complete(index, job)

    def complete(self, index, job):
        """Resume the task if it got as far as being stored, and else ask again."""
        while True:
            tasks = self.world.tasks()
            if len(tasks) > index:
                arguments = ["tasks", "resume", tasks[-1]["task_id"]]
            else:
                arguments = [
                    "task",
                    job.prompt,
                    *self.flags(job),
                    *(["--session", tasks[0]["session_id"]] if tasks else []),
                ]
            if self.finish(run := self.start(*arguments, "--stream-json"), (1, 3)):
                reported = [run.events[-1].get("task", {}), self.world.tasks()[-1]]
                return self.check(invariants.completed(reported, [job, job]))
            self.try_again(run.stderr)


class Undo(Tasks):
    """After the tasks, `veil sessions undo` takes each of them back, and `redo` brings it again."""

    def work(self):
        states = [self.world.files()]
        for index, job in enumerate(self.plan.jobs):
            self.complete(index, job)
            states.append(self.world.files())
        self._killed = False
        for state in reversed(states[:-1]):
            self._reach(state, "undo")
        for state in states[1:]:
            self._reach(state, "redo")

    def _reach(self, wanted, verb):
        """After a kill, the same command finishes the step. It may find nothing left to write."""
        session = self.world.tasks()[0]["session_id"]
        while (before := self.world.files()) != wanted:
            run = self.start("sessions", verb, session, moment="undo")
            if self.finish(run, ()) and (now := self.world.files()) not in (wanted, self._killed and before):
                wrong = sorted(name for name in now | wanted if now.get(name) != wanted.get(name))
                self.check([f"{verb} not exact: {wrong}"])
            self._killed = run.killed


class Races(Tasks):
    """`veil task --race` in a git repository. All providers race, and the check wants every effect once."""

    def work(self):
        git = "git", "-c", "user.name=Storm", "-c", "user.email=storm@example.invalid"
        for words in ["init", "-q"], ["commit", "-q", "--allow-empty", "-m", "Start"]:
            subprocess.run(
                [*git, *words], cwd=self.world.project, env=self.world.machines[0].environment(), check=True
            )
        super().work()

    def flags(self, job):
        check = " && ".join(f'test "$(grep -c done {effect.file})" = 1' for effect in job.effects)
        return ["--race", ",".join(f"p{index}" for index in range(len(self.plan.chain))), "--verify", check]

    def conversation(self, jobs, machine, provider):
        return jobs[-1].number, provider


class Callers(Case):
    """One program runs the tasks through the Python API, and cancels its own calls."""

    def work(self):
        program = [sys.executable, str(Path(__file__).with_name("caller.py"))]
        run = self.start(*(job.prompt for job in self.plan.jobs), program=program)
        self.finish(run, ())
        self.check(invariants.completed(self.world.tasks(), self.plan.jobs))


class Queued(Case):
    """Keeps a `veil worker` running on some machines."""

    workers_on = ()

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._workers = {}

    def tend_workers(self):
        for machine in self.workers_on:
            if (worker := self._workers.get(machine)) and not worker.alive:
                worker.drain()
                if "ready" in worker.stderr and not (worker.killed or worker.signalled):
                    self.check([f"worker left: {worker.stderr}"])
                if not self.finish(self._workers.pop(machine), (1,)):  # it may have found no database
                    self.try_again(worker.stderr)
            if machine not in self._workers:
                moment = "start-up" if worker else "first start"
                self._workers[machine] = self.start("worker", machine=machine, moment=moment)

    def await_workers(self):
        """Or else Veil would start one of its own."""

        def ready():
            self.tend_workers()
            return all("ready" in worker.stderr for worker in self._workers.values())

        self.check(() if self.wait(ready) else ["hang: a worker does not start"])

    def dismiss_workers(self):
        with self.saboteur.truce():
            self.await_workers()
            for worker in self._workers.values():
                worker.signalled = True
                worker.process.send_signal(signal.SIGTERM)
        for worker in self._workers.values():
            self.finish(worker, ())


class Background(Queued):
    """`veil task --background`, and a worker on SQLite."""

    workers_on = (0,)

    def work(self):
        self._order(*(["task", job.prompt] for job in self.plan.jobs))
        while failed := self._failed():
            self.try_again(failed[0]["error"])
            self._order(*(["tasks", "resume", task["task_id"]] for task in failed))
        self.dismiss_workers()
        self.check(invariants.completed(self.world.tasks(), self.plan.jobs))

    def _order(self, *commands):
        with self.saboteur.truce():
            self.await_workers()
            for command in commands:
                run = self.start(*command, "--background", moment=None)
                ended = self.wait(lambda run=run: not run.alive)
                self.check(() if ended and not run.process.returncode else [f"not queued: {run.stderr}"])
                run.drain()

    def _failed(self):
        """Once no task is under way."""

        def settled():
            self.tend_workers()
            time.sleep(0.3)
            with suppress(sqlite3.OperationalError):  # the disk may be full
                self._tasks = self.world.tasks()
                return self._tasks and all(task["status"] in _ENDED for task in self._tasks)
            return False

        if not self.wait(settled):
            self.check([f"hang: the tasks stay {[task['status'] for task in self._tasks]}"])
        return [task for task in self._tasks if task["status"] != "completed"]


class Batches(Queued):
    """`veil task --batch`: the same command, until its output is whole."""

    def work(self):
        items, output = self.world.folder / "items.txt", self.world.folder / "results.jsonl"
        items.write_text("".join(f"{job.prompt}\n" for job in self.plan.jobs))
        command = (
            "task",
            "--batch",
            str(items),
            "--output",
            str(output),
            "--concurrency",
            "3",
            "--retry-failed",
        )
        self.await_workers()
        while not self.finish(run := self.start(*command), (1, 3), self.tend_workers):
            if self.world.postgres and run in self.at_work and "veil: The " in run.stderr:
                self.check([f"batch stopped: {run.stderr}"])
            self.try_again(run.stderr)
        lines = [json.loads(line) for line in output.read_text().splitlines()]
        self.dismiss_workers()
        self.check(invariants.completed(lines, self.plan.jobs))


class OnPostgres(Queued):
    """Two workers, and the user's commands, each on a machine of their own."""

    machines, workers_on = 3, (1, 2)

    def play(self):
        from tests.storm.database import Postgres

        with Postgres() as self.world.postgres:
            return super().play()

    def settings(self):
        return super().settings() | {"database_url": f"{self.world.postgres.url}/postgres"}


class SharedTasks(OnPostgres, Background):
    pass


class SharedBatch(OnPostgres, Batches):
    pass


_ENDED = ("completed", "failed", "limit", "cancelled")
_CASES = {
    "undo": Undo,
    "races": Races,
    "callers": Callers,
    "background": Background,
    "batches": Batches,
    "pg-tasks": SharedTasks,
    "pg-batches": SharedBatch,
}
