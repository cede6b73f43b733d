"""AGENTS.md, CLAUDE.md, their imports and `.claude/rules`: which of them apply where, each text once."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from veil.core.errors import SettingsError
from veil.settings.files import files_in, is_excluded, read_document, read_text
from veil.settings.inherited.setup import Note, Sources, leaving_out
from veil.settings.places import KEY_FILE, absolute, expand_user

MOST_HOPS = 4
"""Of imports that import, as in Claude Code 2.1."""
MOST_CHARACTERS = 2 << 20

_FENCE = r"^[ \t]*(?P<fence>```|~~~)(?s:.*?)(?:^[ \t]*(?P=fence)|\Z)"
_MENTION = re.compile(rf"{_FENCE}|`[^`\n]*`|(?<!\S)@(?P<path>(?:\\ |[^\s`]){{1,1024}})", re.MULTILINE)
_COMMENT = re.compile(
    rf"{_FENCE}|(?P<comment>^[ ]{{0,3}}<!--(?s:.*?)(?:-->[ \t]*\n?|(?P<open>\Z)))", re.MULTILINE
)


@dataclass(frozen=True, slots=True)
class Instruction:
    path: Path
    text: str


def mentions(text: str, folder: Path) -> Iterator[Path]:
    """The files that `@path` names outside code. A word that names no file is just a word."""
    for found in _MENTION.finditer(text) if "@" in text else ():
        written = (found["path"] or "").partition("#")[0].replace("\\ ", " ")
        for name in dict.fromkeys((written, written.rstrip(".,;:!?)"))):
            if name and "\0" not in name and os.path.isfile(path := folder / expand_user(name)):  # noqa: PTH113
                yield Path(os.path.normpath(path))
                break


class Instructions:
    """Hands out each file once. `refusal` says why the policy keeps a file from the model, if it does."""

    def __init__(
        self, sources: Sources, refusal: Callable[[Path], str | None], note: Callable[[Note], None]
    ) -> None:
        self._sources, self._refusal, self._note = sources, refusal, note
        self._clis = sources.setup.clis
        self._paths: set[Path] = set()
        self._texts: set[str] = set()
        self._room = MOST_CHARACTERS
        self._folders = set(sources.descent)
        self._scoped: list[tuple[Path, Path, list[str]]] = []
        """Rules that wait for a path: the file, the folder that its globs start at, and the globs."""

    def at_start(self) -> list[Instruction]:
        """The user's, then those of each folder from the top down to the working folder."""
        sources, found = self._sources, list[Instruction]()
        for path, text in sources.setup.instructions.items():
            if not self._refusal(path):
                found.append(Instruction(path, text.strip()))
        if "codex" in self._clis:
            found += self._read(_first(sources.codex_home, "AGENTS.override.md", "AGENTS.md"), None)
        if "claude" in self._clis:
            found += self._read([sources.claude_home / "CLAUDE.md"], None)
            found += self._rules(sources.claude_home / "rules", sources.cwd, None)
        found += self._read([sources.home / "AGENTS.md"], None)
        for folder in reversed(sources.project.parents):
            if "codex" in self._clis and sources.repository and folder.is_relative_to(sources.repository):
                found += self._read(_first(folder, "AGENTS.override.md", "AGENTS.md"), folder)
            found += self._claudes(folder, folder)
        for folder in sources.descent:
            found += self._of_folder(folder)
        if "claude" in self._clis:  # git leaves it out of a task's worktree
            found += self._read([sources.project / "CLAUDE.local.md"], sources.project)
        return found

    def may_have_more(self, path: Path) -> bool:
        """Whether work on this file or folder can bring anything new. It reads no file."""
        if not path.is_relative_to(self._sources.root):
            return False
        return bool(self._scoped) or (path if os.path.isdir(path) else path.parent) not in self._folders  # noqa: PTH112

    def enter(self, path: Path) -> list[Path]:
        """The folders of the project, down to this file or folder, that have not been entered yet."""
        root = self._sources.root
        inside = [folder for folder in reversed((path, *path.parents)) if folder.is_relative_to(root)]
        new = [folder for folder in inside if folder not in self._folders and os.path.isdir(folder)]  # noqa: PTH112
        self._folders.update(new)
        return new

    def for_work(self, path: Path, entered: Iterable[Path]) -> list[Instruction]:
        """Those of the folders just entered, and the rules whose globs match the path."""
        found = [instruction for folder in entered for instruction in self._of_folder(folder)]
        for rule in list(self._scoped):
            file, folder, globs = rule
            if path.is_relative_to(folder) and _matches(globs, path.relative_to(folder)):
                self._scoped.remove(rule)
                found += self._read(
                    [file], None if file.is_relative_to(self._sources.claude_home) else folder
                )
        return found

    def _of_folder(self, folder: Path) -> list[Instruction]:
        names = ["AGENTS.md"]
        if "codex" in self._clis:
            names = ["AGENTS.override.md", *names, *self._sources.setup.instruction_names]
        project = self._sources.project
        return self._read(_first(folder, *names), project) + self._claudes(folder, project)

    def _claudes(self, folder: Path, bound: Path) -> list[Instruction]:
        if "claude" not in self._clis:
            return []
        found = self._read([folder / "CLAUDE.md"], bound)
        if folder != Path.home():
            found += self._read([folder / ".claude" / "CLAUDE.md"], bound)
            found += self._rules(folder / ".claude" / "rules", folder, bound)
        return found + self._read([folder / "CLAUDE.local.md"], bound)

    def _rules(self, rules: Path, folder: Path, bound: Path | None) -> list[Instruction]:
        found = []
        for path in files_in(rules, ".md", leaving_out(self._note)):
            try:
                globs = [] if self._refusal(path) else _globs(read_document(path)[0].get("paths"))
            except SettingsError:
                globs = []  # reading it again says why
            if globs and "**" not in globs:
                self._scoped.append((path, folder, globs))
                self._note(Note(path, "taken", f"instructions for {', '.join(globs)}"))
            else:
                found += self._read([path], bound)
        return found

    def _read(self, paths: Iterable[Path], bound: Path | None, hops: int = 0) -> list[Instruction]:
        """Each file, then what it imports. Without trust, nothing outside `bound` is read."""
        found = []
        for path in filter(os.path.lexists, paths):
            real = absolute(path)
            if real in self._paths or is_excluded(path, self._sources.setup.excluded):
                continue
            try:
                self._check(path, real, bound, imported=hops > 0)
                self._paths.add(real)
                text = read_document(path)[1] if "rules" in path.parts[:-1] else read_text(path).strip()
                if len(text) > self._room:
                    raise SettingsError(f"with it, instructions pass {MOST_CHARACTERS:,} characters.")
            except SettingsError as error:
                why = str(error).removeprefix(str(path)).lstrip(":, ")
                self._note(Note(path, "left out", f"{why} It is left out of the prompt."))
                continue
            is_new = text not in self._texts
            self._texts.add(text)
            if not path.name.startswith("AGENTS.") and "<!--" in text:
                text = _COMMENT.sub(lambda at: "" if at["comment"] and at["open"] is None else at[0], text)
            if is_new and text.strip():
                self._room -= len(text)
                found.append(Instruction(path, text.strip()))
            if hops < MOST_HOPS and "claude" in self._clis:
                found += self._read(dict.fromkeys(mentions(text, real.parent)), bound, hops + 1)
        return found

    def _check(self, path: Path, real: Path, bound: Path | None, *, imported: bool) -> None:
        sources = self._sources
        if why := self._refusal(path):
            raise SettingsError(why)
        if bound is None or (sources.setup.trusted if imported else sources.trusted):
            return
        if not real.is_relative_to(bound):
            how = "is imported from" if imported else "links to"
            raise SettingsError(f"{how} outside the project. Run `veil trust` to allow that.")
        if KEY_FILE.search(str(real)):
            raise SettingsError("is a file of keys. Run `veil trust` to allow that.")


def _first(folder: Path, *names: str) -> list[Path]:
    return [folder / name for name in names if os.path.lexists(folder / name)][:1]


def _globs(value: Any) -> list[str]:
    """A list, or a text with commas. Those between braces belong to their glob."""
    texts = map(str, value if isinstance(value, list) else [value or ""])
    parts = (part for text in texts for part in re.findall(r"(?:\{[^{}]*\}|[^,])+", text))
    return [glob for part in parts if (glob := part.strip(" \"'").removeprefix("./"))]


def _matches(globs: list[str], path: Path) -> bool:
    """As in .gitignore, and with braces."""
    from wcmatch import glob

    flags = glob.GLOBSTAR | glob.BRACE | glob.DOTGLOB | glob.MATCHBASE | glob.NEGATE
    patterns = [pattern.strip("/") for pattern in globs]
    try:
        return any(glob.globmatch(str(each), patterns, flags=flags) for each in (path, *path.parents[:-1]))
    except Exception:  # noqa: BLE001 - too many alternatives, for which wcmatch has no public error
        return True
