"""One case: a session's tasks are run, and resumed after every failure, until they are complete."""

import json
import shutil
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from tests.storm import agent, invariants
from tests.storm.saboteur import Saboteur
from tests.storm.world import Run, World
from veil.testing import ScriptedModel

_CALM_RUNS = 4
"""A task that fails this often in a row, with no fault and no progress, will never complete."""


@dataclass
class Report:
    seed: str
    fired: list = field(default_factory=list)
    violations: list = field(default_factory=list)
    story: list = field(default_factory=list)
    tasks: int = 0
    runs: int = 0
    evidence: Path | None = None
    """The files of a case that failed."""


def play(plan, disk_type, idle_timeout):
    """A stall lasts `idle_timeout`. A slow machine may exceed it unprovoked, which is one more failover."""
    folder = Path(tempfile.mkdtemp(prefix="veil-storm-")).resolve()
    world = World(folder)
    disk = disk_type(world.disk)
    with disk.mounted():
        report = _Case(plan, world, disk).play(idle_timeout)
        if report.violations:
            shutil.copytree(world.database.parent, folder / "veil-home")
            report.evidence = folder
    if not report.violations:
        shutil.rmtree(folder)
    return report


class _Case:
    def __init__(self, plan, world, disk):
        self._plan, self._world = plan, world
        self._report, self._began = Report(plan.seed), time.monotonic()
        self._tell(f"chain: {', '.join(plan.chain)}; retries: {plan.retries}")
        self._saboteur = Saboteur(world, disk, plan.faults, self._tell)
        self._memory = invariants.Memory()
        self._prompts, self._runs = [], []
        self._last_seen, self._step = None, 0

    def play(self, idle_timeout):
        plan, report = self._plan, self._report
        with ScriptedModel(self._reply, record=False) as model:
            self._furnish(model, idle_timeout)
            for job in plan.jobs:
                self._complete(job, model)
        if report.tasks == len(plan.jobs):
            report.violations += invariants.after_case(self._world, plan.jobs, self._runs, self._last_seen)
        report.fired, report.runs = self._saboteur.fired, len(self._runs)
        return report

    def _tell(self, line):
        self._report.story.append(f"{time.monotonic() - self._began:6.2f} {line}")

    def _furnish(self, model, idle_timeout):
        plan = self._plan
        providers = {
            f"p{index}": model.provider(engine, idle_timeout=idle_timeout, max_retries=plan.retries)
            for index, engine in enumerate(plan.chain)
        }
        first, *rest = providers
        routing = {"default": first, "fallback": rest}
        permissions = {"mode": "bypassPermissions"}
        self._world.furnish({"providers": providers, "routing": routing, "permissions": permissions})
        for effect in (effect for job in plan.jobs for effect in job.effects if effect.tool == "edit"):
            (self._world.project / effect.file).write_text(agent.UNEDITED)

    def _reply(self, seen):
        self._last_seen = seen
        self._report.violations += self._memory.check(seen, self._prompts)
        self._step, reply = agent.act(self._plan.jobs, seen)
        self._tell(f"request: step {self._step}, on {seen.engine}")
        return self._saboteur.spoil(seen.engine, self._step, reply)

    def _complete(self, job, model):
        report, calm = self._report, 0
        self._prompts.append(job.prompt)
        while not report.violations:
            before = self._step, len(self._saboteur.fired)
            run = self._run(job)
            report.violations += invariants.after_run(self._world, run, job)
            report.violations += [f"history refused: {flaw}" for flaw in model.flaws]
            if run.process.returncode == 0:
                report.tasks += 1
                return
            calm = calm + 1 if (self._step, len(self._saboteur.fired)) == before else 0
            if calm == _CALM_RUNS:
                report.violations.append(f"never completes: {run.stderr}")

    def _run(self, job):
        """Do what a user would: resume the task if it got as far as being stored, and else ask again."""
        tasks = self._world.tasks()
        if len(tasks) == job.number:
            arguments = ["tasks", "resume", tasks[-1]["task_id"]]
        else:
            arguments = ["task", job.prompt, *(["--session", tasks[0]["session_id"]] if tasks else [])]
        self._tell(f"$ veil {' '.join(arguments)}")
        self._runs.append(run := Run(self._world, arguments))
        self._saboteur.watch(run)
        run.finish()
        self._saboteur.stand_down()
        self._tell(f"exit {run.process.returncode}: {run.stderr.strip()}")
        events = "".join(json.dumps(event) + "\n" for event in run.events)
        (self._world.folder / f"run-{len(self._runs)}.jsonl").write_text(events)
        return run
