"""Claude Code's names for Veil's tools, which rules and hooks may use instead."""

CLAUDE_NAMES = {
    "bash": ("Bash",),
    "read_file": ("Read",),
    "write_file": ("Write",),
    "edit_file": ("Edit", "MultiEdit"),
    "delete_file": ("Edit", "Write"),
    "list_dir": ("LS",),
    "glob": ("Glob",),
    "grep": ("Grep",),
    "web_fetch": ("WebFetch",),
    "web_search": ("WebSearch",),
    "todo_write": ("TodoWrite",),
    "ask_user": ("AskUserQuestion",),
    "agent_spawn": ("Task", "Agent"),
}

FILE_WRITERS = frozenset({"write_file", "edit_file", "delete_file"})


def veil_name(name: str) -> str:
    """Veil's spelling of a tool's name, in lower case."""
    name = name.lower().replace("notebookedit", "edit")
    twins = (ours for ours, theirs in CLAUDE_NAMES.items() if name in map(str.lower, theirs))
    return next(twins, name)
