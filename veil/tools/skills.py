"""skill: loads a SKILL.md when it is needed. The system prompt has only the names and descriptions."""

from veil.core.errors import ToolError
from veil.core.tools import Tool, ToolContext
from veil.settings.loading import Configuration
from veil.settings.skills import discover
from veil.tools.disk import is_hidden
from veil.tools.function import Arguments, tool

SKILL_CHARACTERS = 48_000


class Name(Arguments):
    name: str


def skill_tools(config: Configuration) -> tuple[Tool, ...]:
    """Nothing, if there is no skill to load."""

    @tool(Name, "internal", parallel=True)
    async def skill(arguments: Name, context: ToolContext) -> str:
        """Load the instructions of a skill that the system prompt lists, before work that it covers."""
        skills = {name: each for name, each in discover(config).items() if not is_hidden(each.path, context)}
        if (found := skills.get(arguments.name)) is None:
            raise ToolError(f"There is no such skill. There are: {', '.join(skills) or 'none'}.")
        text = f"[Paths in this skill are relative to {found.path.parent}]\n{found.body}"
        if len(text) > SKILL_CHARACTERS:
            return f"{text[:SKILL_CHARACTERS]}\n[Cut here. read_file shows the rest of {found.path}.]"
        return text

    return (skill,) if discover(config) else ()
