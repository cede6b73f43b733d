"""A model that works through numbered steps, and repeats any that it cannot see has been done."""

import re
from pathlib import Path

from veil.testing import Call

_ASKS_FOR_SUMMARY = re.compile(r"create a detailed summary|CONTEXT CHECKPOINT COMPACTION")  # Claude, Codex


def write_output(tokens, word="text"):
    """What each step prints."""
    Path("output").write_text((word * 20 + "\n") * (tokens // 20))


def step(number):
    return Call("bash", command=f"echo step-{number} >> effects; cat output")


def seen_steps(seen):
    text = " ".join(str(item.call.arguments) if item.call else item.text for item in seen.items)
    return {int(number) for number in re.findall(r"step-(\d+)\b", text)}


def wants_summary(seen):
    """Veil asks with no tools, and a CLI in words of its own."""
    return not seen.tools or bool(_ASKS_FOR_SUMMARY.search(seen.prompt))


def summary(seen):
    text = "Done so far: " + " ".join(f"step-{number}" for number in sorted(seen_steps(seen))) + "."
    return f"<summary>{text}</summary>" if "<summary>" in seen.prompt else text  # or Claude Code asks again


def worker(steps, then="Done."):
    def reply(seen):
        if wants_summary(seen):
            return summary(seen)
        left = set(range(1, steps + 1)) - seen_steps(seen)
        return step(min(left)) if left else then

    return reply


def effects():
    return [int(line[5:]) for line in Path("effects").read_text().split()] if Path("effects").exists() else []


def once_each(steps):
    return effects() == list(range(1, steps + 1))
