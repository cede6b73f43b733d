"""What rules and hooks call Veil's tools, and which of a tool's arguments they speak of."""

from veil.core.claude_tools import CLAUDE_NAMES

FILE_WRITERS = frozenset({"write_file", "edit_file", "delete_file", "notebook_edit"})
AGENT_STARTERS = frozenset({"agent_spawn", "task_spawn", "task_create"})
NAMING = dict.fromkeys(AGENT_STARTERS, "agent") | {"skill": "name"}
"""The argument that the pattern in `Agent(reviewer)` or `Skill(deploy)` is matched against."""

_BY_CLAUDE_NAME = {name.lower(): ours for ours, names in reversed(CLAUDE_NAMES.items()) for name in names}


def veil_name(name: str) -> str:
    """Veil's spelling of a tool's name, in lower case."""
    return _BY_CLAUDE_NAME.get(name.lower(), name.lower())
