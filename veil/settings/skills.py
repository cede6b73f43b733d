"""Skills and commands: instructions that the model loads on demand, or the user with `/name`."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from veil.core.errors import SettingsError
from veil.settings.files import files_in, is_excluded, misnamed, one_text, read_document, subfolders
from veil.settings.inherited.intake import is_on
from veil.settings.inherited.setup import Note, Sources, leaving_out

MAX_DESCRIPTION = 1024
_DEEPEST = 4
"""Levels of folders that may group skills."""


@dataclass(frozen=True, slots=True)
class Skill:
    name: str
    description: str
    path: Path
    """Its SKILL.md, or a command's file. The files that the instructions mention lie beside it."""
    body: str = field(repr=False)
    """The instructions, with no front matter."""
    fields: Mapping[str, Any] = field(default_factory=dict, repr=False)
    alias: str = ""
    """What `/` also finds it by, unless that is another's name."""
    trusted: bool = False
    """Whether its `allowed-tools` may count."""
    codex_prompt: bool = False
    """Then `$1` is the first argument, not the second."""
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def for_model(self) -> bool:
        return not self.codex_prompt and not is_on(self.fields.get("disable-model-invocation"))

    @property
    def for_user(self) -> bool:
        return is_on(self.fields.get("user-invocable", True))

    @property
    def places(self) -> dict[str, str]:
        """The variables that its text and its rules may name."""
        return {"CLAUDE_SKILL_DIR": str(self.path.parent), **self.variables}

    @property
    def argument_hint(self) -> str:
        hint = self.fields.get("argument-hint")  # `[file]` is a list to YAML
        return f"[{', '.join(map(str, hint))}]" if isinstance(hint, list) else one_text(hint)


class _Shelf(NamedTuple):
    """A folder of skills or of commands."""

    folder: Path
    trusted: bool
    commands: bool = False
    prefix: str = ""
    variables: Mapping[str, str] = {}


def discover(sources: Sources, note: Callable[[Note], None] = lambda _: None) -> dict[str, Skill]:
    """By name, in alphabetical order. One that cannot be read is left out, with a note."""
    return _read(sources, _shelves(sources), note)


def left_out(sources: Sources, within: Sequence[Path]) -> list[Note]:
    """Those below these folders that cannot be read."""
    notes: list[Note] = []
    shelves = (shelf for shelf in _shelves(sources) if any(map(shelf.folder.is_relative_to, within)))
    _read(sources, shelves, notes.append)
    return [note for note in notes if note.fate == "left out"]


def exist(sources: Sources) -> bool:
    """It stops at the first."""
    return any(_each(sources, _shelves(sources), lambda _: None))


def nested(sources: Sources, folder: Path) -> dict[str, Skill]:
    """Those of a folder that is not above the working folder, and so not in `discover`."""
    return _read(sources, _project_shelves(sources, folder), lambda _: None)


def folders(sources: Sources) -> list[Path]:
    """Where the user's skills are. An agent may read the files that they mention."""
    shelves = [shelf.folder for shelf in _user_shelves(sources) if not shelf.commands]
    return shelves + [path.parent for shelf in shelves for path in _manifests(shelf, lambda _: None)]


def _shelves(sources: Sources) -> Iterator[_Shelf]:
    """Of two with one name, the later wins."""
    yield from _user_shelves(sources)
    for folder in sources.descent:
        yield from _project_shelves(sources, folder)
    if sources.project_folder:
        yield _Shelf(sources.project_folder / "commands", sources.setup.trusted, commands=True)
        yield _Shelf(sources.project_folder / "skills", sources.setup.trusted)


def _user_shelves(sources: Sources) -> Iterator[_Shelf]:
    clis = sources.setup.clis
    for plugin in sources.setup.plugins:
        for commands, places in ((True, plugin.commands), (False, plugin.skills)):
            yield from (_Shelf(at, True, commands, f"{plugin.name}:", plugin.variables) for at in places)
    if "codex" in clis:
        yield _Shelf(sources.codex_home / "prompts", True, True, "prompts:")
        yield _Shelf(sources.codex_home / "skills", True)
    if clis:
        yield _Shelf(Path.home() / ".agents" / "skills", True)
    for home in (sources.claude_home, sources.home) if "claude" in clis else (sources.home,):
        yield _Shelf(home / "commands", True, commands=True)
        yield _Shelf(home / "skills", True)


def _project_shelves(sources: Sources, folder: Path) -> Iterator[_Shelf]:
    clis, trusted = sources.setup.clis, sources.setup.trusted
    if folder == Path.home():  # these are the user's
        return
    if "codex" in clis:
        yield _Shelf(folder / ".codex" / "skills", trusted)
    if "claude" in clis:
        yield _Shelf(folder / ".claude" / "commands", trusted, commands=True)
        yield _Shelf(folder / ".claude" / "skills", trusted)
    yield _Shelf(folder / ".agents" / "skills", trusted)


def _read(sources: Sources, shelves: Iterator[_Shelf], note: Callable[[Note], None]) -> dict[str, Skill]:
    skills: dict[str, Skill] = {}
    for skill in _each(sources, shelves, note):
        if (earlier := skills.get(skill.name)) and earlier.body != skill.body:
            note(Note(earlier.path, "replaced", f"{skill.path} has the same name."))
        skills[skill.name] = skill
    return dict(sorted(skills.items()))


def _each(sources: Sources, shelves: Iterator[_Shelf], note: Callable[[Note], None]) -> Iterator[Skill]:
    for shelf in shelves:
        folder = shelf.folder
        paths = files_in(folder, ".md", leaving_out(note)) if shelf.commands else _manifests(folder, note)
        for path in paths:
            try:
                if not is_excluded(path, sources.setup.excluded):
                    yield _skill(shelf, path, *read_document(sources.for_model(path)))
            except SettingsError as error:
                why = str(error).removeprefix(str(path)).lstrip(":, ")
                kind = "command" if shelf.commands else "skill"
                note(Note(path, "left out", f"{why} The {kind} is left out."))


def _manifests(
    folder: Path, note: Callable[[Note], None], levels: int = _DEEPEST, seen: dict[str, int] | None = None
) -> Iterator[Path]:
    """Each SKILL.md at or below a folder. There is none inside another skill.

    `seen` says how deep each folder was searched, since links may lead to one again and again.
    """
    seen = {} if seen is None else seen
    path = folder / "SKILL.md"
    if os.path.lexists(path) and folder.name != "skills":
        yield path
    elif levels < _DEEPEST and (hint := misnamed(path)):
        note(Note(folder, "left out", hint))
    elif levels > seen.get(real := os.path.realpath(folder), 0):
        seen[real] = levels
        try:
            inner = subfolders(folder)
        except SettingsError:
            note(Note(folder, "left out", "it cannot be read."))
            return
        for each in inner:
            yield from _manifests(each, note, levels - 1, seen)


def _skill(shelf: _Shelf, path: Path, fields: Mapping[str, Any], body: str) -> Skill:
    if shelf.commands:
        inside = path.name if path == shelf.folder else str(path.relative_to(shelf.folder))
        name, alias = inside.removesuffix(".md").replace("/", ":"), path.stem
    else:
        folder = path.parent.name
        name = one_text(fields.get("name")) or folder
        alias = name if shelf.prefix else folder
    first_line = body[:MAX_DESCRIPTION].partition("\n")[0]
    description = one_text(fields.get("description")) or first_line.lstrip("# ")
    description = f"{description} {one_text(fields.get('when_to_use'))}".strip()[:MAX_DESCRIPTION]
    is_prompt = shelf.prefix == "prompts:"
    return Skill(
        shelf.prefix + name, description, path, body, fields, alias, shelf.trusted, is_prompt, shelf.variables
    )
