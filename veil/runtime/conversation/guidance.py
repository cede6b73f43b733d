"""The user's instructions and skills as one turn may see them."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from veil.gate.policy import Policy
from veil.settings import skills
from veil.settings.inherited.setup import Note
from veil.settings.instructions import Instruction, Instructions
from veil.settings.loading import Configuration
from veil.settings.skills import Skill


class Guidance:
    """Reads files, so it belongs in a thread. No file gets past a rule of one of the policies."""

    def __init__(self, config: Configuration, policies: Sequence[Policy]) -> None:
        self._config, self._policies = config, policies
        self.notes: list[Note] = []
        self._instructions = Instructions(config, self.refusal, self.notes.append)
        self.instructions = self._instructions.at_start()

    @property
    def opening(self) -> str:
        """The instructions for the system prompt."""
        return "\n\n".join(map(self._section, self.instructions))

    @property
    def warnings(self) -> list[str]:
        """The guards that cannot be enforced, and the instructions that the model does not get."""
        left_out = [str(note) for note in self.notes if note.fate == "left out"]
        return [*(warning for policy in self._policies for warning in policy.unenforced), *left_out]

    @cached_property
    def skills(self) -> dict[str, Skill]:
        found = skills.discover(self._config)
        return {name: skill for name, skill in found.items() if not self.refusal(skill.path)}

    def refusal(self, path: Path) -> str | None:
        """Why a file may not enter a prompt, if it may not."""
        return next(filter(None, (policy.keeps_from_model(path) for policy in self._policies)), None)

    def _section(self, instruction: Instruction) -> str:
        path, root = instruction.path, self._config.root
        if path.is_relative_to(root):
            return f"# Project instructions ({path.relative_to(root)})\n\n{instruction.text}"
        return f"# The user's instructions ({path})\n\n{instruction.text}"
