"""skill: loads a SKILL.md when it is needed. The system prompt has only the names and descriptions."""

import anyio

from veil.core.errors import ToolError
from veil.core.tools import Tool, ToolContext
from veil.settings import templates
from veil.settings.loading import Configuration
from veil.settings.skills import discover, exist
from veil.tools.disk import is_hidden
from veil.tools.function import Arguments, tool

SKILL_CHARACTERS = 48_000


class Name(Arguments):
    name: str
    arguments: str = ""


def skill_tools(config: Configuration) -> tuple[Tool, ...]:
    """Nothing, if there is no skill to load."""

    @tool(Name, "internal", parallel=True)
    async def skill(arguments: Name, context: ToolContext) -> str:
        """Load the instructions of a skill that the system prompt lists, before work that it covers."""
        every = await anyio.to_thread.run_sync(discover, config)
        found = every.get(arguments.name)
        if found is None or not found.for_model or is_hidden(found.path, context):
            names = (
                name for name, each in every.items() if each.for_model and not is_hidden(each.path, context)
            )
            raise ToolError(f"There is no such skill. There are: {', '.join(names) or 'none'}.")
        pieces = templates.expand(found, arguments.arguments, config.project, context.session_id)
        text = f"[Paths in this skill are relative to {found.path.parent}]\n"
        if any(piece.is_command for piece in pieces):
            text += "[Each !`command` stands for its output. None has been run: run them first, with bash.]\n"
        text += "".join(f"!`{piece.text}`" if piece.is_command else piece.text for piece in pieces)
        if len(text) > (room := context.room(SKILL_CHARACTERS, text)):
            return f"{text[:room]}\n[Cut here. read_file shows the rest of {found.path}.]"
        return text

    return (skill,) if exist(config) else ()
