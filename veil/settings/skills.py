"""Skills: folders with a SKILL.md, listed in the prompt and loaded on demand."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from veil.core.errors import SettingsError
from veil.settings.files import front_matter, misnamed, present, read_text, subfolders
from veil.settings.places import Places

MAX_DESCRIPTION = 1024


@dataclass(frozen=True, slots=True)
class Skill:
    name: str
    description: str
    path: Path
    """Its SKILL.md. The files that the instructions mention lie beside it."""
    body: str = field(repr=False)
    """The instructions, with no front matter."""


def discover(config: Places, warn: Callable[[str], None] = lambda _: None) -> dict[str, Skill]:
    """By name, in alphabetical order. The project's come before the user's of the same name.

    A skill that cannot be read is left out, with a warning.
    """
    parents = [config.home, config.root / ".claude", config.root / ".agents", config.project_folder]
    skills = {}
    for folder in (folder for parent in parents if parent for folder in subfolders(parent / "skills")):
        path = folder / "SKILL.md"
        try:
            if not present(path):
                if hint := misnamed(path):
                    warn(hint)
                continue
            fields, body = front_matter(read_text(config.for_model(path)))
        except SettingsError as error:
            warn(f"{error} The skill is left out.")
            continue
        name = fields.get("name") or folder.name
        description = fields.get("description") or body.partition("\n")[0].lstrip("# ")
        skills[name] = Skill(name, description[:MAX_DESCRIPTION], path, body)
    return dict(sorted(skills.items()))
