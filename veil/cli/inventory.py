"""For `veil doctor`: what was taken from the files of Claude Code and Codex, and what was left out."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from veil.core.engine import Finding
from veil.core.errors import VeilError
from veil.gate.policy import Policy
from veil.runtime.conversation.guidance import Guidance
from veil.settings import agents, skills
from veil.settings.inherited import agents as agent_files
from veil.settings.inherited.setup import Note
from veil.settings.loading import Configuration

_UNUSED = ("model", "effort", "context", "agent", "paths", "shell")
"""Keys of a skill or a command that change how Claude Code runs it."""


def findings(config: Configuration) -> Iterator[Finding]:
    try:
        agent = config.agent(mode="chat")
        guidance = Guidance(config, [Policy.of(config, agent, "default")])
    except VeilError:  # which is reported with the agents
        return
    notes = [*config.setup.notes, *guidance.notes, *_skills(config, guidance), *_agents(config)]
    notes += (Note(instruction.path, "taken", "instructions") for instruction in guidance.instructions)
    if taken := _lines(config, (note for note in notes if note.fate == "taken")):
        yield Finding("taken", "ok", taken)
    if left_out := _lines(config, (note for note in notes if note.fate in ("left out", "replaced"))):
        yield Finding("left out", "warning", left_out)
    listed = set(map(str, guidance.notes))
    yield from (Finding("guard", "warning", text) for text in guidance.warnings if text not in listed)
    grants = config.setup.mode or any(rule.action == "allow" for rule in config.setup.rules)
    if grants and config.settings.inherit is None:
        text = "Inherited allow rules and modes apply only in chat, an editor and the page."
        yield Finding("inherit", "ok", f"{text} Name `inherit` in the settings to have them in every run.")


def _lines(config: Configuration, notes: Iterable[Note]) -> str:
    def short(path: Path) -> str:
        if path.is_relative_to(config.root) and config.root != Path.home():
            return str(path.relative_to(config.root))
        return f"~/{path.relative_to(Path.home())}" if path.is_relative_to(Path.home()) else str(path)

    return "\n".join(sorted({f"{short(note.path)}: {note.text}" for note in notes}))


def _skills(config: Configuration, guidance: Guidance) -> list[Note]:
    notes: list[Note] = []
    by_folder = defaultdict[Path, list[str]](list)
    for skill in skills.discover(config, notes.append).values():
        if why := guidance.refusal(skill.path):
            notes.append(Note(skill.path, "left out", why))
            continue
        folder = skill.path.parents[skill.path.name == "SKILL.md"]
        by_folder[folder].append(f"/{skill.name}" if skill.for_user else skill.name)
        if unused := [key for key in _UNUSED if skill.fields.get(key)]:
            notes.append(Note(skill.path, "left out", f"{', '.join(unused)}: Veil does not inherit this."))
    return notes + [Note(folder, "taken", ", ".join(names)) for folder, names in by_folder.items()]


def _agents(config: Configuration) -> list[Note]:
    notes: list[Note] = []
    own = {agents.DEFAULT, *agents.own_names(config)}
    for name, file in agent_files.discover(config, notes.append).items():
        if name in own:
            notes.append(Note(file.path, "left out", "an agent of Veil's has the same name."))
            continue
        notes.append(Note(file.path, "taken", f"the agent {name}"))
        notes += agent_files.options(file, config.settings)[1].notes
    return notes
