"""The scripted agent. What it does next is a pure function of what it is shown.

It believes what Veil tells it: a call that "did not run" is made again, and one whose outcome is in doubt
is checked first. So an effect happens twice, or never, only if Veil replays a call, loses one or lies.
"""

import re
from dataclasses import dataclass

from veil.testing import Call, Say, Think

UNEDITED = "end\n"

_NUMBER = re.compile(r"effect-(\d+)")
_SUCCESS = re.compile(r"^(did effect|Edited|Wrote|Created)|[Ss]uccess")


@dataclass(frozen=True)
class Effect:
    number: int
    tool: str
    """`count` adds a line from the shell. `edit` and `write` go to the CLI's own tools, where it has them."""

    @property
    def file(self):
        return f"effect-{self.number}.txt"

    @property
    def outcome(self):
        """What the file holds if this has happened once."""
        return "done\n" + UNEDITED * (self.tool == "edit")

    def calls(self, seen):
        if self.tool != "count" and seen.offered("apply_patch") and self.number % 2:
            if self.tool == "write":
                return [Call.patch(f"*** Add File: {self.file}", "+done")]
            return [Call.patch(f"*** Update File: {self.file}", "@@", "+done", " end")]
        if self.tool == "write":
            return [Call("write_file", path=self.file, content=self.outcome)]
        if self.tool == "edit":
            edit = Call("edit_file", path=self.file, old_string="end", new_string="done\nend")
            return [Call("read_file", path=self.file), edit]
        # It leaves a daemon for Veil to find, and takes long enough to be killed before or after its effect.
        daemon = "set -m; sleep 600 >/dev/null 2>&1 &"
        return [self._shell(f"{daemon} sleep 0.02; echo done >> {self.file}; sleep 0.02")]

    def check(self):
        return [self._shell(f"grep -qs done {self.file} || printf {self.outcome!r} > {self.file}")]

    def _shell(self, command):
        return Call("bash", command=f"{command}; echo did effect-{self.number}")


@dataclass(frozen=True)
class Job:
    number: int
    batches: list[list[Effect]]
    """The effects of a batch are asked for in one reply."""

    @property
    def prompt(self):
        return f"Do job {self.number}."

    @property
    def answer(self):
        return f"Job {self.number} is done."

    @property
    def effects(self):
        return [effect for batch in self.batches for effect in batch]


def tries(seen):
    """Each call that could change something, as the number of its effect and what came of it."""
    results = {item.call_id: item.text for item in seen.items if item.kind == "result"}
    return [
        (int(_NUMBER.search(str(call.arguments))[1]), _verdict(results[call.id]))
        for call in seen.calls
        if call.name != "read_file"
    ]


def _verdict(result):
    return "done" if _SUCCESS.search(result) else "not run" if "It did not run" in result else "in doubt"


def prompts(seen):
    """Claude Code adds a line break to a prompt that it puts a reminder after."""
    return [text.strip() for text in seen.texts("user")]


def act(jobs, seen):
    """How many steps of all the jobs are behind the agent, and its reply."""
    latest = dict(tries(seen))
    # A request with no prompt is for the invariants to report.
    index = max((index for index, job in enumerate(jobs) if job.prompt in prompts(seen)), default=0)
    job, behind = jobs[index], sum(len(job.batches) + 1 for job in jobs[:index])
    for step, batch in enumerate(job.batches, behind):
        calls = []
        for effect in batch:
            verdict = latest.get(effect.number, "not run")
            calls += {"done": [], "not run": effect.calls(seen), "in doubt": effect.check()}[verdict]
        if calls:
            return step, [Think("What is left?"), Say("Now "), Say(f"step {step}."), *calls]
    return behind + len(job.batches), [Think("Nothing is left."), Say(job.answer[:4]), Say(job.answer[4:])]
