"""What must hold whatever goes wrong. Each check yields its violations, in words."""

import time
from collections import Counter

from tests.storm import agent


class Memory:
    """What the model has been shown so far, on any engine."""

    def __init__(self):
        self._shown = Counter()

    def check(self, seen, prompts):
        if agent.prompts(seen) != prompts:
            yield f"user text: {seen.engine} was shown {seen.texts('user')}, not {prompts}"
        # Words that lead nowhere are those of a broken reply, which Claude Code may try to go on from.
        spoken = [item for item in seen.items if item.kind in ("user", "assistant", "call")]
        words = [item.text for item in spoken[:-1] if item.kind == "assistant"]
        shown = Counter(agent.tries(seen)) + Counter(words)
        if missing := self._shown - shown:
            yield f"history lost: {seen.engine} was not shown {list(missing)}"
        self._shown = shown


def after_run(world, run, job):
    if run.hung:
        yield "hang: the run did not end"
    if "Traceback" in run.stderr or "Exception" in run.stderr:
        yield f"traceback: {run.stderr}"
    yield from _nothing_runs_on(world)
    stored = {message["seq"]: message for message in world.messages()}
    for event in run.of_type("message"):
        if stored.get(event["message"]["seq"]) != event["message"]:
            yield f"message lost: {event['message']}"
    status = run.process.returncode
    if status == 0:
        for task in [run.events[-1].get("task", {}), world.tasks()[-1]]:
            if (task.get("status"), task.get("output")) != ("completed", job.answer):
                yield f"failure with exit 0: {task}"
    elif not run.killed and (status != 1 or not run.stderr.strip()):
        yield f"unexplained exit: status {status}, {run.stderr!r}"
    if not run.killed:
        yield from _nothing_lies_about(world)


def after_case(world, jobs, runs, last_seen):
    for effect in (effect for job in jobs for effect in job.effects):
        path = world.project / effect.file
        text = path.read_text() if path.exists() else ""
        if text != effect.outcome:
            yield f"effect {'repeated' if text.count('done') > 1 else 'lost'}: {effect} left {text!r}"
    started = Counter(event["call"]["id"] for run in runs for event in run.of_type("tool_started"))
    if twice := [id for id, count in started.items() if count > 1]:
        yield f"call started twice: {twice}"

    messages = world.messages()
    parts = [part for message in messages for part in message["parts"]]
    calls = [part["id"] for part in parts if part["type"] == "tool_call"]
    if Counter(calls) != Counter(part["call_id"] for part in parts if part["type"] == "tool_result"):
        yield "store: calls and results do not pair up"
    if len(calls) != len(last_seen.calls):
        yield f"store: it has {len(calls)} calls, and the model was shown {len(last_seen.calls)}"
    said = [message["parts"][0]["text"] for message in messages if message["role"] == "user"]
    if said != [job.prompt for job in jobs]:
        yield f"user text: the store has {said}"
    if [message["seq"] for message in messages] != list(range(1, len(messages) + 1)):
        yield "store: the messages are not numbered in a row"
    if (verdict := world.rows("PRAGMA integrity_check")) != [("ok",)]:
        yield f"store: {verdict}"

    expected = {effect.file for job in jobs for effect in job.effects}
    if strays := {path.name for path in world.project.iterdir()} - expected:
        yield f"file left: {sorted(strays)} in the project"


def _nothing_runs_on(world):
    deadline = time.monotonic() + 10
    while (left := world.processes()) and time.monotonic() < deadline:
        time.sleep(0.02)
    for process in left:
        yield f"process left: {process.cmdline()}"
        process.kill()


def _nothing_lies_about(world):
    """What a killed Veil leaves may stay until the next one has started."""
    for path in [*world.tmp.iterdir(), *world.database.parent.glob("run/*")]:
        yield f"folder left: {path}"
