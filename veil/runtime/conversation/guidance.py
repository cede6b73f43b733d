"""The user's instructions and skills as one turn may see them."""

import os
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import anyio

from veil.core.messages import JsonObject, Message
from veil.core.trimming import hidden_through
from veil.gate.paths import locate
from veil.gate.policy import Policy
from veil.settings import skills
from veil.settings.inherited.setup import Note
from veil.settings.instructions import Instruction, Instructions
from veil.settings.loading import Configuration
from veil.settings.skills import Skill

_MOST_WORDS = 100
"""Of a command, to look for paths in."""


class Guidance:
    """Making one reads files. No file gets past a rule of one of the policies."""

    def __init__(
        self,
        config: Configuration,
        policies: Sequence[Policy],
        messages: Callable[[], Sequence[Message]] = tuple,
        warn: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._config, self._policies, self._messages, self._warn = config, policies, messages, warn
        self.notes: list[Note] = []
        self._instructions = Instructions(config, self.refusal, self.notes.append)
        self.instructions = self._instructions.at_start()
        self._lock = anyio.Lock()
        self._checked = len(messages())

    @property
    def opening(self) -> str:
        """The instructions for the system prompt."""
        return "\n\n".join(map(self._section, self.instructions))

    @property
    def warnings(self) -> list[str]:
        """The guards that cannot be enforced, and the instructions that the model does not get."""
        left_out = [str(note) for note in self.notes if note.fate == "left out"]
        guarded = (
            f"{skill.path}: its {key} are not enforced when the model loads it, only with /{skill.name}."
            for skill in self.skills.values()
            for key in ("hooks", "disallowed-tools")
            if skill.for_model and skill.fields.get(key)
        )
        rules = (warning for policy in self._policies for warning in policy.unenforced)
        return list(dict.fromkeys((*self._config.unenforced, *rules, *guarded, *left_out)))

    @cached_property
    def skills(self) -> dict[str, Skill]:
        found = skills.discover(self._config)
        return {name: skill for name, skill in found.items() if not self.refusal(skill.path)}

    def refusal(self, path: Path) -> str | None:
        """Why a file may not enter a prompt, if it may not."""
        return next(filter(None, (policy.keeps_from_model(path) for policy in self._policies)), None)

    async def arrivals(self, tool: str, arguments: JsonObject) -> list[str]:
        """What a call that has run brings with it: the instructions and skills of the places it names.

        They follow its result, so the start of the prompt stays as the provider has cached it. Each comes
        once, and again after that result was cleared or summarised.
        """
        messages = self._messages()
        fresh, self._checked = messages[self._checked :], len(messages)
        if any(map(hidden_through, fresh)):
            async with self._lock:
                await anyio.to_thread.run_sync(self._start_again)
        if not (paths := list(filter(self._instructions.may_have_more, self._paths(tool, arguments)))):
            return []
        async with self._lock:
            known = len(self.notes)
            sections = await anyio.to_thread.run_sync(self._sections_for, paths, tuple(messages))
            for note in self.notes[known:]:
                if note.fate == "left out":
                    self._warn(str(note))
        return sections

    def _start_again(self) -> None:
        instructions = Instructions(self._config, self.refusal, self.notes.append)
        instructions.at_start()
        self._instructions = instructions

    def _paths(self, tool: str, arguments: JsonObject) -> list[Path]:
        """Of a command, each word that names a file or a folder: Codex reads with nothing else."""
        cwd = str(self._config.cwd)
        if tool == "bash":
            words = re.findall(r"[^\s\0'\"`;&|<>()=]+", str(arguments.get("command"))[:10_000])[:_MOST_WORDS]
            names = [word for word in dict.fromkeys(words) if os.path.lexists(Path(cwd, word))]
        else:
            path = arguments.get("path")
            names = [path] if isinstance(path, str) and "\0" not in path else []
        return [Path(locate(name, cwd).real) for name in names]

    def _sections_for(self, paths: list[Path], messages: Sequence[Message]) -> list[str]:
        sections: list[str] = []
        for path in paths:
            entered = self._instructions.enter(path)
            sections += map(self._section, self._instructions.for_work(path, entered))
            sections += filter(None, map(self._skills_of, entered))
        if not sections:
            return []
        start = max(map(hidden_through, messages), default=0)
        kept = [message for message in messages if message.seq > start]
        shown = [result.text for message in kept for result in message.results]
        shown += (message.text for message in kept if message.automatic)
        # A long one was cut, so it is known by its start.
        texts = map(self._config.redactor(), sections)
        return [text for text in texts if not any(text[:500] in result for result in shown)]

    def _skills_of(self, folder: Path) -> str:
        lines = [
            f"- {skill.path.relative_to(self._config.root)}: {skill.description}"
            for skill in skills.nested(self._config, folder).values()
            if skill.for_model and not self.refusal(skill.path)
        ]
        advice = "When one of these fits the work, first read its file, then follow it."
        title = f"# Skills for {folder.relative_to(self._config.root)}"
        return "\n".join([title, "", advice, *lines]) if lines else ""

    def _section(self, instruction: Instruction) -> str:
        path, root = instruction.path, self._config.root
        if path.is_relative_to(root):
            return f"# Project instructions ({path.relative_to(root)})\n\n{instruction.text}"
        return f"# The user's instructions ({path})\n\n{instruction.text}"
