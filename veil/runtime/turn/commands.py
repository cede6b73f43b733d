"""`/name arguments`: the user's commands and skills, and the prompts of MCP servers.

The prompt is stored as it was typed. What it stands for follows it, as a message of Veil's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, islice

from anyio.to_thread import run_sync

from veil.core.asking import Postponed
from veil.core.messages import MAX_IMAGES, Image, JsonObject, ToolCall, ToolResult, user_message
from veil.core.sessions import derived_id
from veil.gate.policy import Policy
from veil.runtime.turn.harness import Harness
from veil.runtime.turn.limits import LoopDetector
from veil.runtime.turn.state import TurnState
from veil.runtime.turn.tool_calls import ToolCalls
from veil.settings import templates
from veil.settings.agent import Agent
from veil.settings.instructions import mentions
from veil.settings.loading import Configuration
from veil.settings.templates import Invocation
from veil.tools.mcp.prompts import McpPrompt

MOST_FILES = 20
"""That one command attaches. The model can read the rest."""
_OPENING = "[The user's command /"
_MAY_HAVE_RUN = "Veil was stopped, so it may have run. Check before you run it."
_NOT_APPROVED = "It needs approval, and has not run. Call the tool yourself, and the user will be asked."


@dataclass(frozen=True, slots=True)
class Command:
    """What a user can type after `/`."""

    name: str
    description: str
    argument_hint: str = ""
    alias: str | None = None
    """A shorter name that also works."""


def listing(config: Configuration, agent: Agent, prompts: Sequence[McpPrompt]) -> list[Command]:
    """By name. It reads files."""
    policy, known = Policy.of(config, agent, "default"), templates.by_name(config)
    aliases = {skill.name: name for name, skill in known.items() if name != skill.name}
    found = [
        Command(name, skill.description, skill.argument_hint, aliases.get(name))
        for name, skill in known.items()
        if name == skill.name and not policy.keeps_from_model(skill.path)
    ]
    found += (Command(prompt.name, prompt.description, prompt.argument_hint) for prompt in prompts)
    return sorted(found, key=lambda command: command.name)


class Expansion:
    """Raises `UsageError` if the arguments do not suit an MCP prompt."""

    def __init__(self, state: TurnState, harness: Harness, loops: LoopDetector) -> None:
        self._state, self._harness, self._loops = state, harness, loops
        self._name, self._arguments = templates.split(state.request.prompt if state.request.expand else "")
        self._prompt = next((each for each in harness.toolbox.prompts() if each.name == self._name), None)
        if self._prompt is not None:
            self._prompt.arguments(self._arguments)
        self._numbers = count()

    async def store(self, *, resumed: bool) -> None:
        """Once, if the prompt is a command. A turn that is `resumed` repeats no shell line."""
        state, command = self._state, self._harness.command
        ids = state.task.task_id, state.task.parent_id or ""  # a racer has its race's messages
        own = (message for message in state.log.messages if message.task_id in ids)
        if not (command or self._prompt) or any(m.automatic and m.text.startswith(_OPENING) for m in own):
            return
        if command is not None:
            text, images = await self._fill(command, resumed)
        else:
            output = await self._harness.toolbox.expand_prompt(self._name, self._arguments)
            text, images = output.text, list(output.images)
        text = state.redact(f"{_OPENING}{self._name} stands for this request of theirs.]\n\n{text}")
        self._harness.toolbox.mention(text)
        await state.log.commit(user_message(text, *images[:MAX_IMAGES], automatic=True))

    async def _fill(self, command: Invocation, resumed: bool) -> tuple[str, list[Image]]:
        config, skill = self._harness.config, command.skill
        pieces = templates.expand(skill, command.arguments, config.project, self._state.log.session_id)
        text = ""
        for piece in pieces:
            if not piece.is_command:
                text += piece.text
            elif resumed:
                text += f"[`{piece.text}`: {_MAY_HAVE_RUN}]"
            else:
                result = await self._call("bash", {"command": piece.text})
                text += f"[`{piece.text}`: {result.text}]" if result.is_error else result.text.strip()
        if skill.path.name == "SKILL.md":
            text += f"\n\n[Paths in this skill are relative to {skill.path.parent}]"
        # What a shell line printed is not the user's, so it names no file.
        written = "\n".join(piece.text for piece in pieces if not piece.is_command)
        paths = await run_sync(lambda: dict.fromkeys(mentions(written, config.cwd)))
        images: list[Image] = []
        for path in islice(paths, MOST_FILES):
            result = await self._call("read_file", {"path": str(path)})
            text += f"\n\n[read_file of {path}]\n{result.text}"
            images += result.images
        return text, images

    async def _call(self, tool: str, arguments: JsonObject) -> ToolResult:
        state = self._state
        call = ToolCall(derived_id(state.task.task_id, next(self._numbers), "command"), tool, arguments)
        calls = ToolCalls(state, self._harness, self._loops, recorded=False)
        calls.stored([call])
        try:
            return await calls.run(call)
        except Postponed:  # only a call that is in the conversation can wait for an answer
            state.change(pending=None)
            await state.save()
            return ToolResult(call.id, _NOT_APPROVED, is_error=True)
        finally:
            await calls.close()
