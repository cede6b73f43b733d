"""Each part of the storm catches a bug that is planted for it, and short cases find nothing without one."""

from dataclasses import replace

import pytest

from tests.storm import disk, parts, world
from tests.storm.agent import Effect, Job
from tests.storm.plan import Fault, Plan

pytestmark = pytest.mark.timeout(600)


def job(*tools, number=100, fenced=False):
    effects = (Effect(number + n, tool, fenced or tool == "process") for n, tool in enumerate(tools, 1))
    return Job(number, [[effect] for effect in effects])


def plan(part, kind, step, *jobs, times=1, engine="chat"):
    """One kind of fault, and one provider."""
    faults = [Fault(kind, "request" if kind == "401" else "reply", step, 0.3)] * times if kind else []
    return Plan(
        f"{part}.0.0", part, [engine], 0, [[each] for each in jobs or [job("count", "count")]], faults
    )


PLANTED = {
    "a resume forgets the steps so far": (
        plan("tasks", "401", 1),
        """
        from veil.runtime.conversation.log import Log
        refresh = Log.refresh
        async def forgetful(self):
            await refresh(self)
            self.messages = [message for message in self.messages if message.role == "user"]
        Log.refresh = forgetful
        """,
        "history lost",
    ),
    "a failure exits with 0": (
        plan("tasks", "401", 1),
        """
        from veil.cli.running import EXIT_STATUS
        del EXIT_STATUS["failed"]
        """,
        "failure with exit 0",
    ),
    "the Responses form leaves a result out": (
        plan("tasks", None, 0, engine="responses"),
        """
        from veil_engines.openai.responses import ResponsesEncoder
        add = ResponsesEncoder._add
        ResponsesEncoder._add = lambda self, item, *more: "output" in item or add(self, item, *more)
        """,
        "history refused",
    ),
    "a summary is written from the calls alone": (
        plan("summaries", None, 0, job(*["loud"] * 16)),
        """
        from veil.runtime.conversation import summaries
        quote = summaries.quote
        summaries.quote = lambda messages: quote([message for message in messages if message.role != "tool"])
        """,
        "history lost",
    ),
    "a resumed parent starts its child again": (
        plan("subagents", "kill-veil", 2, Job(1, [[job("count", "count")]])),
        """
        from veil.core.sessions import new_id
        from veil.runtime.team.team import AgentTeam
        AgentTeam._id_for = lambda self, context: new_id()
        """,
        "history lost",
    ),
    "a background process escapes the reaper": (
        plan("processes", "kill-veil", 3, job("count", "process", "count")),
        """
        import os
        from veil.tools.processes import Processes
        argv, escape = Processes._argv, ["setsid", "-w", "env", "-i", f"HOME={os.environ['HOME']}", "nohup"]
        Processes._argv = lambda self, text, at: escape * text.endswith("600") + argv(self, text, at)
        """,
        "process left",
    ),
    "a cancelled caller leaves its turn running": (
        plan("callers", "cancel", 1, job(*["count"] * 8)),
        """
        from veil.runtime.supervisor import TurnHandle
        async def close(self): pass
        TurnHandle.close = close
        """,
        "turn left running",
    ),
    "an undo forgets what a killed run had changed": (
        plan("undo", "kill-veil", 1),
        """
        from veil.runtime.workspace.undo import UndoLog
        settle = UndoLog._settle
        async def forgetful(self, journal, written=(), *warnings):
            if "did not see" not in str(warnings):
                await settle(self, journal, written, *warnings)
        UndoLog._settle = forgetful
        """,
        "undo not exact",
    ),
    "a racer's work is lost with a killed Veil": (
        replace(plan("races", "kill-veil", 1), chain=["chat", "responses"]),
        """
        from veil.runtime.workspace.undo import UndoLog
        async def lend(self, offer, folder): pass
        UndoLog.lend = lend
        """,
        "user text",
    ),
    "nobody takes over from a dead worker": (
        plan("background", "kill-veil", 1),
        """
        from veil.runtime.queue.executor import Executor
        Executor.recover = lambda self, executors: None
        """,
        "hang",
    ),
    "the same command begins a new batch": (
        plan("batches", "signal", 1),
        """
        from veil.store import batches
        begin_run = batches.begin_run
        batches.begin_run = lambda connection, key, *more: begin_run(connection, None, *more)
        """,
        "history lost",
    ),
    "a worker that was stopped writes without its lease": (
        plan("pg-tasks", "stop-worker", 1, job("count", "count", fenced=True)),
        """
        from sqlalchemy import select
        from veil.store import messages, tables
        append = messages.append
        def unfenced(connection, session_id, holder, *more):
            lease = tables.sessions.update().filter_by(session_id=session_id).values(holder=holder)
            connection.execute(lease)
            return append(connection, session_id, holder, *more)
        messages.append = unfenced
        """,
        "effect repeated",
    ),
    "a batch does not outlast a restart of the database": (
        plan("pg-batches", "restart-db", 1, job(*["count"] * 4, fenced=True)),
        """
        from veil.runtime.batch import batches
        from veil.store.database import Database
        Database._persist, batches._OUTAGE_SECONDS = Database._transact, 0
        """,
        "batch stopped",
    ),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_bug_is_caught(name, tmp_path, monkeypatch):
    case, bug, violation = PLANTED[name]
    guard = "import sys\nif sys.orig_argv[1:3] == ['-m', 'veil'] or sys.orig_argv[1].endswith('caller.py'):"
    (tmp_path / "sitecustomize.py").write_text(guard + bug)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    if violation == "hang":
        monkeypatch.setattr(world, "PATIENCE", 10)
    report = parts.play(case, disk.SizeLimit)
    assert any(found.startswith(violation) for found in report.violations), "\n".join(
        report.story + report.violations
    )


SOUND = [
    plan("callers", "cancel", 1, job(*["count"] * 12), times=4),
    plan("pg-batches", "restart-db", 1, *(job(*["count"] * 3, number=n, fenced=True) for n in (10, 20, 30))),
]


@pytest.mark.parametrize("case", SOUND, ids=lambda case: case.part)
def test_without_a_bug_nothing_is_violated(case):
    report = parts.play(case, disk.SizeLimit)
    assert not report.violations, "\n".join(report.story)
    assert report.fired and report.tasks == len(case.jobs)
