"""What the user does in each part of the product: start the work, and carry it on after every failure."""

import json
import shutil
import signal
import sqlite3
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
                arguments = ["task", job.prompt, *(["--session", tasks[0]["session_id"]] if tasks else [])]
            if self.finish(run := self.start(*arguments, "--stream-json"), (1, 3)):
                reported = [run.events[-1].get("task", {}), self.world.tasks()[-1]]
                return self.check(invariants.completed(reported, [job, job]))
            self.try_again(run.stderr)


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
    "callers": Callers,
    "background": Background,
    "batches": Batches,
    "pg-tasks": SharedTasks,
    "pg-batches": SharedBatch,
}
