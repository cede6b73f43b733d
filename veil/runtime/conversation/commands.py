"""`/name arguments`: a prompt that stands for one of the user's commands or skills."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from veil.core.errors import UsageError
from veil.core.messages import ToolCall
from veil.core.tools import Tool, Verdict
from veil.gate.pipeline import Gate
from veil.runtime.conversation.guidance import Guidance
from veil.settings import skills, templates
from veil.settings.instructions import mentions
from veil.settings.loading import Configuration
from veil.settings.skills import Skill

MOST_MENTIONS = 20
"""Files that one command brings along with `@path`."""

_INVOCATION = re.compile(r"\s*/(\S{1,200})(?:\s+(.*))?", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Invocation:
    skill: Skill
    arguments: str


def offered(config: Configuration) -> dict[str, Skill]:
    """What `/` can start, by name. Reads files."""
    return {name: skill for name, skill in skills.discover(config).items() if skill.for_user}


def find(config: Configuration, prompt: str) -> Invocation | None:
    """None if the prompt is just text, as it is with an unknown name. Reads files if it starts with `/`."""
    if not (written := _INVOCATION.fullmatch(prompt)):
        return None
    known = offered(config)
    by_alias = [skill for skill in known.values() if skill.alias == written[1]]
    skill = known.get(written[1]) or (by_alias[0] if len(by_alias) == 1 else None)
    return Invocation(skill, (written[2] or "").strip()) if skill else None


async def expand(
    invocation: Invocation,
    config: Configuration,
    guidance: Guidance,
    gate: Gate,
    tool: Callable[[str], Tool | None],
    *,
    session_id: str,
    task_id: str,
    refused: Callable[[ToolCall, Verdict], None],
) -> str:
    """The text for the model. Its shell lines and `@` files are calls that pass the gate.

    All are approved before any runs, so a task that is put off for an approval repeats none. The reason
    for a refusal takes the place of the output. Raises `UsageError` if a rule hides the file.
    """
    skill = invocation.skill
    if why := guidance.refusal(skill.path):
        raise UsageError(f"/{skill.name} cannot be read from {skill.path}. {why}")
    pieces = templates.expand(skill, invocation.arguments, config.project, session_id)
    prose = "\n".join(piece.text for piece in pieces if not piece.is_command)
    files = list(dict.fromkeys(islice(mentions(prose, config.cwd), MOST_MENTIONS)))
    wanted = [("bash", {"command": piece.text}) for piece in pieces if piece.is_command]
    wanted += [("read_file", {"path": str(path)}) for path in files]
    calls = [ToolCall(f"{task_id}-{index}", *call) for index, call in enumerate(wanted)]
    verdicts = [await gate.authorize(call, tool(call.name)) for call in calls]
    outputs = []
    for call, verdict in zip(calls, verdicts, strict=True):
        if verdict.allowed and (runner := tool(call.name)):
            outputs.append((await gate.run(call, runner, verdict)).text.rstrip("\n"))
        else:
            refused(call, verdict)
            outputs.append(f"[Not run: {verdict.reason}]")
    remaining = iter(outputs)
    text = "".join(next(remaining) if piece.is_command else piece.text for piece in pieces)
    text += "".join(f"\n\n[{path}]\n{output}" for path, output in zip(files, remaining, strict=True))
    return f"[What /{skill.name} stands for, from {skill.path}]\n{text}"
