"""The tools that need no settings."""

from veil.core.tools import Tool
from veil.tools import reading, search, shell, todos, writing

TOOLS: tuple[Tool, ...] = (
    reading.read_file,
    writing.write_file,
    writing.edit_file,
    writing.delete_file,
    search.list_dir,
    search.glob,
    search.grep,
    shell.bash,
    todos.todo_write,
    todos.todo_read,
)
