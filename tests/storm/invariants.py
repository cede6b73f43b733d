"""What must hold whatever goes wrong. Each check yields its violations, in words."""

import time
from collections import Counter
from contextlib import suppress

import psutil

from tests.storm import agent
from tests.storm.world import Patience

_VEILS_OWN = ("Background process ", "SO FAR[", "What follows was done in ", "For this turn you work in ")
"""By which to know the messages that Veil may write in the user's name."""


class Memory:
    """What the model has been shown so far of one conversation, on any engine."""

    def __init__(self):
        self._shown, self._done = Counter(), set()

    def check(self, seen, jobs):
        """`jobs` are those that have been asked for."""
        tries = agent.tries(seen)
        done = {number for number, verdict in tries if verdict == "done"}
        if missing := self._done - done:
            yield f"history lost: {seen.engine} was not told that effects {sorted(missing)} are done"
        self._done = done
        if agent.summary(seen):
            if set(agent.asked(seen)) != {job.number for job in jobs}:
                yield f"user text: {seen.engine} was shown {seen.texts('user')}"
            return
        if _typed(seen.texts("user")) != [job.prompt for job in jobs]:
            yield f"user text: {seen.engine} was shown {seen.texts('user')}"
        # Words that lead nowhere are those of a broken reply, which Claude Code may try to go on from.
        spoken = [item for item in seen.items if item.kind in ("user", "assistant", "call")]
        spoken = [item for item in spoken if item.kind != "user" or _typed([item.text])]
        shown = Counter(tries) + Counter(item.text for item in spoken[:-1] if item.kind == "assistant")
        if missing := self._shown - shown:
            yield f"history lost: {seen.engine} was not shown {list(missing)}"
        self._shown = shown


def _typed(texts):
    """Claude Code adds a line break to a prompt that it puts a reminder after."""
    return [text.strip() for text in texts if not any(words in text for words in _VEILS_OWN)]


def after_run(world, run, statuses):
    """`statuses` are those with which it may give up, having said why."""
    if run.hung:
        yield "hang: the run did not end"
    if "Traceback" in run.stderr or "Exception" in run.stderr or "a bug in" in run.stderr:
        yield f"traceback: {run.stderr}"
    yield from _nothing_runs_on(run.machine)
    if announced := [event["message"] for event in run.of_type("message")]:
        stored = [message for messages in world.messages().values() for message in messages]
        yield from (f"message lost: {message}" for message in announced if message not in stored)
    yield from (event["text"] for event in run.of_type("violation"))
    status = run.process.returncode
    explained = (status in statuses and run.stderr.strip()) or (run.signalled and status == 130)
    if status and not run.killed and not explained:
        yield f"unexplained exit: status {status}, {run.stderr!r}"
    if not run.killed:  # what a killed Veil leaves may stay until the next one has started
        for path in [*run.machine.tmp.iterdir(), *run.machine.veil.glob("run/*")]:
            yield f"folder left: {path}"


def completed(tasks, jobs):
    """For what a command has reported as a success."""
    if [(task.get("status"), task.get("output")) for task in tasks] != [
        ("completed", j.answer) for j in jobs
    ]:
        yield f"failure with exit 0: {[(task.get('status'), task.get('output')) for task in tasks]}"


def effects(folder, jobs):
    expected = [effect for job in jobs for effect in job.effects]
    for effect in expected:
        path = folder / effect.file
        text = path.read_text() if path.exists() else ""
        if text != effect.outcome:
            yield f"effect {'repeated' if text.count('done') > 1 else 'lost'}: {effect} left {text!r}"
    if (
        strays := {path.name for path in folder.iterdir()}
        - {effect.file for effect in expected}
        - {".git", ".veil"}
    ):
        yield f"file left: {sorted(strays)} in the project"
    for pattern in ".veil/worktrees/[!.]*", ".git/worktrees/*", ".git/refs/heads/veil/*":
        yield from (f"worktree left: {path}" for path in folder.glob(pattern))


def after_case(world, plan, runs):
    yield from effects(world.project, plan.jobs)
    calls = (event["call"] for run in runs for event in run.of_type("tool_started"))
    started = Counter(
        call["id"] for call in calls if call["name"] != "agent_spawn"
    )  # it finds its child again
    if twice := [id for id, count in started.items() if count > 1]:
        yield f"call started twice: {twice}"

    own, said = {task["session_id"] for task in world.tasks()}, []
    for session, messages in world.messages().items():
        parts = [part for message in messages for part in message["parts"]]
        calls = Counter(part["id"] for part in parts if part["type"] == "tool_call")
        results = Counter(part["call_id"] for part in parts if part["type"] == "tool_result")
        # A sub-agent that was given up on may keep a call open.
        if results - calls or (session in own and calls - results):
            yield "store: calls and results do not pair up"
        if [message["seq"] for message in messages] != list(range(1, len(messages) + 1)):
            yield "store: the messages are not numbered in a row"
        if session in own:
            said.append(
                [m["parts"][0]["text"] for m in messages if m["role"] == "user" and not m["automatic"]]
            )
    if sorted(said) != sorted([job.prompt for job in jobs] for jobs in plan.sessions):
        yield f"user text: the store has {said}"
    if not world.postgres and (verdict := world.rows("PRAGMA integrity_check")) != [("ok",)]:
        yield f"store: {verdict}"


def _nothing_runs_on(machine):
    patience = Patience(machine.processes, 10)
    while (left := machine.processes()) and patience.lasts():
        time.sleep(0.1)
    for process in left:
        with suppress(psutil.Error):
            yield f"process left: {process.cmdline()}"
            process.kill()
