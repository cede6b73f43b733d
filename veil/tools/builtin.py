"""The tools that need no settings."""

from veil.core.tools import Tool
from veil.tools import memory, reading, search, session, shell, todos, writing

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
    memory.memory_write,
    memory.memory_read,
    memory.memory_search,
    session.ask_user,
    session.sleep,
    session.log_write,
)
