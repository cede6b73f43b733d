"""What all cases share: the model's side, the processes that are started, and the report."""

import json
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

from tests.storm import agent, invariants
from tests.storm.saboteur import Saboteur
from tests.storm.world import Patience, Run
from tests.support import VEIL
from veil.testing import Fail, ScriptedModel

_CALM_TRIES = 4
"""Work that fails this often in a row, with no fault and no progress, will never complete."""
_STALL_SECONDS = 3
"""The `idle_timeout` of every third provider. A slow machine may exceed it, which is one more failover."""
_WINDOWS = {"chat": 14_000, "responses": 20_000, "claude-cli": 60_000, "codex-cli": 50_000}


@dataclass
class Report:
    seed: str
    fired: list = field(default_factory=list)
    violations: list = field(default_factory=list)
    story: list = field(default_factory=list)
    tasks: int = 0
    runs: int = 0
    summaries: int = 0
    evidence: Path | None = None
    """The files of a case that failed."""


class Violated(Exception):
    """Ends a case."""


class Case:
    """A subclass does what a user would, in `work`, until the plan's jobs are complete."""

    machines = 1

    def __init__(self, plan, world, disk):
        self.plan, self.world, self.report = plan, world, Report(plan.seed)
        self._began = time.monotonic()
        self.tell(f"chain: {', '.join(plan.chain)}; retries: {plan.retries}")
        self.saboteur = Saboteur(world, disk, plan.faults, self.tell)
        self.runs = []
        self.at_work = set()
        """The processes that have sent a request."""
        self._targets = {}
        """By machine: the process that its requests come from."""
        sessions = [*plan.sessions, *([child] for job in plan.jobs for child in job.family[1:])]
        self._so_far = {jobs[n].number: jobs[: n + 1] for jobs in sessions for n in range(len(jobs))}
        self._memories, self._steps, self._thinking = {}, set(), threading.Lock()
        self._calm, self._progress_then = 0, None

    def work(self):
        raise NotImplementedError

    def play(self):
        report = self.report
        with ScriptedModel(self._reply, record=False) as self._model:
            self._furnish()
            try:
                self.work()
                report.tasks = len(self.plan.jobs)
                self.check(self.finally_holds())
            except Violated:
                for run in (run for run in self.runs if run.alive):
                    run.kill()
                    run.process.wait()
                    self._keep(run)
            with self.saboteur.truce():
                report.fired, report.runs = self.saboteur.fired, len(self.runs)
        return report

    def finally_holds(self):
        return invariants.after_case(self.world, self.plan, self.runs)

    def settings(self):
        return {"permissions": {"mode": "bypassPermissions"}, "limits": {"remind_every": 1000}}

    def tell(self, line):
        self.report.story.append(f"{time.monotonic() - self._began:6.2f} {' '.join(line.split())}")

    def check(self, violations=()):
        self.report.violations += [*violations, *(f"history refused: {flaw}" for flaw in self._model.flaws)]
        if self.report.violations:
            raise Violated

    def start(self, *arguments, machine=0, program=VEIL, moment="start-up"):
        """With no `moment`, it only gives orders, and no fault is aimed at it."""
        self.tell(f"{machine}$ {Path(program[-1]).name} {' '.join(arguments)[:200]}")
        self.runs.append(run := Run(self.world, self.world.machines[machine], [*program, *arguments]))
        if moment:
            self._targets[machine] = run
            self.saboteur.watch(run, moment)
        return run

    def wait(self, condition):
        """False if the work has hung first."""
        progress = None
        while not condition():
            self.check()
            if progress != self._progress():
                progress, patience = self._progress(), Patience(self._processes)
            if not patience.lasts():
                return False
            time.sleep(0.1)
        return True

    def finish(self, run, statuses=(1,), meanwhile=lambda: None):
        """Wait for its end, and check what it has left. Returns whether it has succeeded."""
        if not self.wait(lambda: meanwhile() or not run.alive):
            run.hung = True
            run.kill()
        run.process.wait()
        with self.saboteur.truce():
            self._keep(run)
            self.check(invariants.after_run(self.world, run, statuses))
        return run.process.returncode == 0

    def try_again(self, why):
        self._calm = self._calm + 1 if self._progress() == self._progress_then else 1
        self._progress_then = self._progress()
        if self._calm > _CALM_TRIES * len(self.plan.sessions):
            self.check([f"never completes: {why}"])

    def _keep(self, run):
        run.drain()
        self.tell(f"exit {run.process.returncode}: {run.stderr.strip()[-500:]}")
        events = "".join(json.dumps(event) + "\n" for event in run.events)
        (self.world.folder / f"run-{self.runs.index(run) + 1}.log").write_text(events + run.stderr)

    def _progress(self):
        return len(self._steps), len(self.saboteur.fired)

    def _processes(self):
        return [
            process for machine in self.world.machines[: self.machines] for process in machine.processes()
        ]

    def _furnish(self):
        for number, machine in enumerate(self.world.machines[: self.machines]):
            providers = {f"p{n}": self._provider(number, n) for n in range(len(self.plan.chain))}
            first, *rest = providers
            machine.furnish(
                {"providers": providers, "routing": {"default": first, "fallback": rest}} | self.settings(),
                self.world.marks,
            )
        for effect in (effect for job in self.plan.jobs for effect in job.effects if effect.tool == "edit"):
            (self.world.project / effect.file).write_text(agent.UNEDITED)

    def _provider(self, machine, index):
        """Its key tells the model whose request it has."""
        engine = self.plan.chain[index]
        entry = {"api_key": f"dummy-key-{machine}-{index}", "max_retries": self.plan.retries}
        entry["idle_timeout"] = _STALL_SECONDS if _is_impatient(index) else 3600
        if self.plan.part == "summaries":
            entry["context_window"] = _WINDOWS[engine]
        if engine.endswith("-cli"):
            return self._model.provider(engine, **entry)
        return self._model.provider("openai", api=engine, **entry)

    def _reply(self, seen):
        machine, index = map(
            int, (seen.headers.get("x-api-key") or seen.headers["authorization"]).split("-")[-2:]
        )
        engine, asked = self.plan.chain[index], agent.asked(seen)
        with self._thinking:
            self.at_work.add(self._targets[machine])
            if agent.wants_summary(seen):
                conversation, reply = "summary", agent.summarise(seen)
                self.report.summaries += 1
                self.tell(f"request: a summary, on p{index} ({engine})")
            elif not asked:
                self.report.violations.append(f"user text: {engine} was shown {seen.texts('user')}")
                return Fail(400)
            else:
                jobs = self._so_far[max(asked)]
                # By machine, since a worker that was stopped may still send what it knew then.
                conversation = self.conversation(jobs, machine, index)
                memory = self._memories.setdefault(conversation, invariants.Memory())
                self.report.violations += memory.check(seen, jobs)
                step, reply = agent.act(jobs[-1], seen)
                self._steps.add((jobs[-1].number, step))
                self.saboteur.step = len(self._steps) - 1
                self.tell(
                    f"request: job {jobs[-1].number}, step {step}, from {machine} on p{index} ({engine})"
                )
        return self.saboteur.spoil(self._targets[machine], conversation, engine, _is_impatient(index), reply)

    def conversation(self, jobs, machine, provider):
        return jobs[0].number, machine


def _is_impatient(index):
    return index % 3 == 1
