"""The scripted agent. What it does next is a pure function of what it is shown.

It believes what Veil tells it: a call that "did not run" is made again, and one whose outcome is in doubt
is checked first. So an effect happens twice, or never, only if Veil replays a call, loses one or lies.
"""

import re
from dataclasses import dataclass

from veil.testing import Call, Say, Think

UNEDITED = "end\n"

_NUMBER = re.compile(r"(?:effect-|Do job )(\d+)")
_PROMPT = re.compile(r"Do job (\d+)\.")
_SUCCESS = re.compile(r"^(did effect|Edited|Wrote|Created|Job \d+ is done)|[Ss]uccess")
_SUMMARY = re.compile(r"SO FAR\[([^\]]*)\]")
_ASKS_FOR_SUMMARY = re.compile(r"Write the summary now|detailed summary of|CONTEXT CHECKPOINT COMPACTION")


@dataclass(frozen=True)
class Effect:
    number: int
    tool: str
    """`count` adds a line from the shell, `loud` prints much as well, and `process` is in the background.

    `edit` and `write` go to the CLI's own tools, where it has them.
    """
    fenced: bool = False
    """Its command may still finish after it has been checked, and must then do nothing."""

    @property
    def effects(self):
        return [self]

    @property
    def file(self):
        return f"effect-{self.number}.txt"

    @property
    def outcome(self):
        """What the file holds if this has happened once."""
        return "done\n" + UNEDITED * (self.tool == "edit")

    def calls(self, seen):
        if self.tool in ("edit", "write") and seen.offered("apply_patch") and self.number % 2:
            if self.tool == "write":
                return [Call.patch(f"*** Add File: {self.file}", "+done")]
            return [Call.patch(f"*** Update File: {self.file}", "@@", "+done", " end")]
        if self.tool == "write":
            return [Call("write_file", path=self.file, content=self.outcome)]
        if self.tool == "edit":
            edit = Call("edit_file", path=self.file, old_string="end", new_string="done\nend")
            return [Call("read_file", path=self.file), edit]
        count = f"echo done >> {self.file}"
        count = f": > ~/marks/{self.number}; " + self._guarded(f"[ -s $FENCE ] || {count}", count)
        if self.tool == "process":  # some end while the turn runs, which the model is told
            return [
                Call("bash", command=f"{count}; sleep {0.5 if self.number % 2 else 600}", background=True)
            ]
        if self.tool == "loud":  # Veil can clear a result, but only a summary makes a call smaller
            return [Call("bash", command=f"{count}; {_did(self)}; seq 600; : {'and so on ' * 200}")]
        # It leaves a daemon for Veil to find, and takes long enough to be killed before or after its effect.
        daemon = "set -m; sleep 600 >/dev/null 2>&1 &"
        return [Call("bash", command=f"{daemon} sleep 0.02; {count}; sleep 0.02; {_did(self)}")]

    def repair(self):
        """A command that brings it about unless it has happened."""
        command = f"grep -qs done {self.file} || printf {self.outcome!r} > {self.file}"
        return self._guarded(f"{command}; echo > $FENCE", command)

    def _guarded(self, fenced, plain):
        lock = f'FENCE=~/marks/fence-{self.number}; (flock 9; {fenced}) 9>> "$FENCE"'
        return lock if self.fenced else plain


@dataclass(frozen=True)
class Job:
    """A task. Inside a batch of effects, it is a sub-agent's."""

    number: int
    batches: list
    """The effects of a batch are asked for in one reply."""

    @property
    def prompt(self):
        return f"Do job {self.number}."

    @property
    def answer(self):
        return f"Job {self.number} is done."

    @property
    def effects(self):
        return [effect for batch in self.batches for part in batch for effect in part.effects]

    @property
    def family(self):
        """Itself and its sub-agents' jobs."""
        children = (part for batch in self.batches for part in batch if isinstance(part, Job))
        return [self, *(job for child in children for job in child.family)]

    def calls(self, seen):
        return [Call("agent_spawn", prompt=self.prompt)]

    def repair(self):
        """Whoever doubts a sub-agent finishes its work alone."""
        return "; ".join(effect.repair() for effect in self.effects)


def _did(part):
    """Only the command's output has these words, not the command."""
    return f"echo did effect-$(({part.number}))"


def _verdict(result):
    return "done" if _SUCCESS.search(result) else "not run" if "It did not run" in result else "in doubt"


def summary(seen):
    """The latest that it is shown in place of messages."""
    return ["", *_SUMMARY.findall("\n".join(item.text for item in seen.items))][-1]


def tries(seen):
    """Each call that could change something, as the number of its effect and what came of it."""
    results = {item.call_id: item.text for item in seen.items if item.kind == "result"}
    summarised = re.findall(r"(did|tried) effect-(\d+)", summary(seen))
    return [(int(number), "done" if word == "did" else "in doubt") for word, number in summarised] + [
        (int(_NUMBER.search(str(call.arguments))[1]), _verdict(results[call.id]))
        for call in seen.calls
        if call.name != "read_file"
    ]


def asked(seen):
    """The numbers of the jobs that the conversation has asked for."""
    return [int(number) for number in _PROMPT.findall("\n".join([summary(seen), *seen.texts("user")]))]


def wants_summary(seen):
    """Veil asks in one way, and each CLI in its own."""
    return bool(_ASKS_FOR_SUMMARY.search(seen.prompt))


def summarise(seen):
    text = "\n".join(f"{item.text} {item.call or ''}" for item in seen.items)
    done = set(re.findall(r"did effect-(\d+)", text))
    effects = sorted(set(re.findall(r"effect-(\d+)", text)), key=int)
    words = [f"Do job {number}." for number in sorted(set(_PROMPT.findall(text)), key=int)]
    words += [f"{'did' if number in done else 'tried'} effect-{number}" for number in effects]
    return [Say("SO FAR["), Say(" ".join(words)), Say("]")]


def act(job, seen):
    """How many of the job's steps are behind the agent, and its reply."""
    latest = {number: verdict for number, verdict in tries(seen) if verdict != "not run"}
    for step, batch in enumerate(job.batches):
        calls = []
        for part in batch:
            match latest.get(part.number, "not run"):
                case "not run":
                    calls += part.calls(seen)
                case "in doubt":
                    calls.append(
                        Call("bash", command=f": effect-{part.number}; {part.repair()}; {_did(part)}")
                    )
        if calls:
            return step, [Think("What is left?"), Say("Now "), Say(f"step {step}."), *calls]
    return len(job.batches), [Think("Nothing is left."), Say(job.answer[:4]), Say(job.answer[4:])]
