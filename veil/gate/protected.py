"""The files that decide what an agent may do, and the logins that it may never see."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from veil.gate.paths import Location, below, locate
from veil.settings.agent import Agent
from veil.settings.inherited.setup import InheritedHook, Sources
from veil.settings.places import project_of
from veil.settings.sections import Hook

_OPEN = ("memory", "worktrees")
"""The parts of a `.veil` folder that hold an agent's work."""
_BY_NAME = re.compile(
    rf"(^|/)(\.veil(?!/({'|'.join(_OPEN)})(/|$))|\.git/hooks|\.git/config)(/|$)|(^|/)\.git$", re.IGNORECASE
)
_BESIDE_A_SKILL = re.compile(r"(^|/)skills/[^/]+/(?!(.*/)?SKILL\.md$)", re.IGNORECASE)
"""Its scripts and notes grant nothing, and commands must be able to name them."""
_CLAUDE_FILES = ("settings.json", "settings.local.json", "hooks", "agents", "commands", "skills", "plugins")
_CODEX_FILES = ("config.toml", "hooks.json", "hooks", "rules", "agents", "prompts", "skills")
_OF_THE_CLIS = re.compile(
    r"(^|/)(\.mcp\.json|\.claude\.json|\.claude|\.codex|\.agents)$|(^|/)(\.agents/skills"
    rf"|\.claude/({'|'.join(_CLAUDE_FILES)})|\.codex/({'|'.join(_CODEX_FILES)}))(/|$)",
    re.IGNORECASE,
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


def inherited_files(sources: Sources) -> list[Path]:
    """The CLIs' files and folders that can grant or run something, whether or not they exist yet."""
    root, setup = sources.root, sources.setup
    return [
        *(home / name for home in (sources.claude_home, root / ".claude") for name in _CLAUDE_FILES),
        *(home / name for home in (sources.codex_home, root / ".codex") for name in _CODEX_FILES),
        *(home / ".agents" / "skills" for home in (Path.home(), root)),
        sources.claude_state,
        root / ".mcp.json",
        *setup.files,
        *(role.path for role in setup.roles),
        *(place for plugin in setup.plugins for place in (*plugin.skills, *plugin.commands, *plugin.agents)),
    ]


def _scripts(hook: Hook, root: str, cwd: str) -> Iterator[str]:
    """The words of a hook's command that name a program or a script."""
    project = str(project_of(Path(root)))
    variables = {"HOME": str(Path.home()), "CLAUDE_PROJECT_DIR": project, "VEIL_PROJECT_DIR": project}
    folders = {root}
    if isinstance(hook, InheritedHook):
        variables, folders = variables | dict(hook.env), {root, cwd}
    # Codex has no variable for the project, so its hooks ask git.
    command = re.sub(r"\$\(git rev-parse --show-toplevel[^)]*\)", "${VEIL_PROJECT_DIR}", hook.command)
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        words = list(lexer)
    except ValueError:
        words = command.split()
    for before, word in zip([";", *words], words, strict=False):
        path = re.sub(r"\$(\w+)|\$\{(\w+)(:-[^}]*)?\}", lambda at: variables.get(at[1] or at[2], at[0]), word)
        is_program = before in (";", "&&", "||", "|", "(", "sh", "bash", "source", ".") and "/" in path
        for written, real in (locate(path, folder) for folder in folders if "\0" not in path):
            if is_program or _SCRIPT.search(path) or (os.path.isfile(real) and os.access(real, os.X_OK)):  # noqa: PTH113
                yield written


class Protected:
    """Veil's settings and agents, those of the CLIs, the code that they name, and the hooks of Git."""

    def __init__(
        self,
        root: str,
        cwd: str,
        home: str,
        settings_files: Iterable[Path],
        agent: Agent,
        sources: Sources | None = None,
    ) -> None:
        self._root, self._home = root, home
        hooks = [hook for groups in agent.hooks.values() for group in groups for hook in group.hooks]
        inherited = inherited_files(sources) if sources else []
        self._inherited = {spelling for path in inherited for spelling in locate(str(path), root)}
        named = [
            *map(str, settings_files),
            *(script for hook in hooks for script in _scripts(hook, root, cwd)),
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
        name = path if in_project is None else in_project
        is_inherited = _OF_THE_CLIS.search(name) or any(below(path, at) is not None for at in self._inherited)
        if is_inherited and not _BESIDE_A_SKILL.search(name):
            return True
        # A worktree may lie inside Veil's own folder.
        if in_home is not None and (in_project is None or len(in_home) <= len(in_project)):
            return in_home.partition("/")[0] not in _OPEN
        return _BY_NAME.search(name) is not None

    def paths(self) -> tuple[Path, ...]:
        """What a sandbox keeps read-only: those that exist, and the project's `.veil` in any case."""
        home = [self._home] if below(self._root, self._home) is None else []
        # Whole, or a command could add the files that they do not have yet.
        folders = (f"{self._root}/{name}" for name in (".claude", ".codex"))
        named = map(Path, (*home, *folders, *self._named, *self._inherited))
        existing = {path.resolve() for path in named if os.path.exists(path)}  # noqa: PTH110
        return tuple(sorted({Path(self._root, ".veil").resolve(), *existing}))
