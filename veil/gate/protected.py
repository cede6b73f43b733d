"""The files that decide what an agent may do, and the logins that it may never see."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from veil.gate.paths import Location, below, locate
from veil.settings.agent import Agent
from veil.settings.places import project_of

_OPEN = ("memory", "worktrees")
"""The parts of a `.veil` folder that hold an agent's work."""
_BY_NAME = re.compile(
    rf"(^|/)(\.veil(?!/({'|'.join(_OPEN)})(/|$))|\.git/hooks|\.git/config)(/|$)|(^|/)\.git$", re.IGNORECASE
)
_SCRIPT = re.compile(r"\.(sh|bash|zsh|py|[cm]?[jt]s|rb|pl|php|lua|jq|awk)$")


def logins() -> frozenset[str]:
    """Where the CLIs keep their tokens."""
    places = (
        ("CLAUDE_CONFIG_DIR", "~/.claude", ".credentials.json"),
        ("CODEX_HOME", "~/.codex", "auth.json"),
    )
    return frozenset(
        spelling
        for variable, usual, name in places
        for folder in (usual, os.environ.get(variable) or usual)
        for spelling in locate(f"{folder}/{name}", "/")
    )


def _scripts(command: str, root: str) -> Iterator[str]:
    """The words of a hook's command that name a program or a script."""
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        words = list(lexer)
    except ValueError:
        words = command.split()
    for before, word in zip([";", *words], words, strict=False):
        path = re.sub(r"\$\{?(CLAUDE|VEIL)_PROJECT_DIR\}?", lambda _: str(project_of(Path(root))), word)
        path = re.sub(r"^\$\{?HOME\}?", "~", path)
        is_program = before in (";", "&&", "||", "|", "(", "sh", "bash", "source", ".") and "/" in path
        real = locate(path, root).real
        if is_program or _SCRIPT.search(path) or (Path(real).is_file() and os.access(real, os.X_OK)):
            yield path


class Protected:
    """Veil's settings and agents, the code that they name, and the hooks of Git."""

    def __init__(self, root: str, home: str, settings_files: Iterable[Path], agent: Agent) -> None:
        self._root, self._home = root, home
        commands = [
            hook.command for groups in agent.hooks.values() for group in groups for hook in group.hooks
        ]
        named = [
            *map(str, settings_files),
            *(script for command in commands for script in _scripts(command, root)),
            *(file for entry in agent.python_tools if (file := entry.partition(":")[0]).endswith(".py")),
            # Any of these may be a link that leads out of its folder.
            *(f".veil/{name}" for name in ("settings.json", "settings.local.json", "agents")),
            ".git/hooks",
            ".git/config",
        ]
        self._named = {spelling for path in named for spelling in locate(path, root)}

    def __contains__(self, location: Location) -> bool:
        return any(map(self._holds, set(location)))

    def _holds(self, path: str) -> bool:
        if any(below(path, named) is not None for named in self._named):
            return True
        in_project, in_home = below(path, self._root), below(path, self._home)
        # A worktree may lie inside Veil's own folder.
        if in_home is not None and (in_project is None or len(in_home) <= len(in_project)):
            return in_home.partition("/")[0] not in _OPEN
        return _BY_NAME.search(path if in_project is None else in_project) is not None

    def paths(self) -> tuple[Path, ...]:
        """What a sandbox keeps read-only: those that exist, and the project's `.veil` in any case."""
        home = [self._home] if below(self._root, self._home) is None else []
        existing = {path.resolve() for path in map(Path, (*home, *self._named)) if path.exists()}
        return tuple(sorted({Path(self._root, ".veil").resolve(), *existing}))
