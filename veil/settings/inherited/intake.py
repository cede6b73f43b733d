"""Taking rules, hooks and servers from one file. What cannot be used becomes a note, never an error."""

import re
import shlex
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from veil.core.errors import SettingsError
from veil.core.messages import JsonObject
from veil.core.tasks import PermissionMode
from veil.settings.files import present
from veil.settings.inherited.setup import Action, Fate, InheritedHook, InheritedRule, Note, Setup
from veil.settings.mistakes import explain, spell
from veil.settings.places import Cli
from veil.settings.sections import HookEvent, HookGroup, McpServer

_GUARDING_EVENTS = ("PreToolUse", "PermissionRequest", "UserPromptSubmit")
_EVENTS = get_args(HookEvent)
_HOOK_SECONDS = 600


def table(value: Any) -> JsonObject:
    """An object, or nothing. Raises `ValueError` for any other value."""
    if value and not isinstance(value, dict):
        raise ValueError("it must be an object")
    return value or {}


def items(value: Any) -> list[Any]:
    """A list. One value stands for a list of it."""
    return value if isinstance(value, list) else [value] if value else []


def is_on(value: Any) -> bool:
    """Front matter has only texts."""
    return str(value).lower() in ("true", "yes", "on")


@dataclass(slots=True)
class Intake:
    setup: Setup
    cli: Cli
    path: Path
    trusted: bool
    variables: Mapping[str, str] = field(default_factory=dict)
    """A plugin's, or those that the settings give to hooks."""
    _taken: Counter[str] = field(default_factory=Counter)

    def read(self, reader: Callable[[Path], JsonObject], *, guards: bool = True) -> JsonObject:
        """Nothing if the file is absent or broken. `guards` is whether it may hold any."""
        try:
            if not present(self.path):
                return {}
            self.setup.files.append(self.path)
            return reader(self.path)
        except SettingsError as error:
            why = str(error).removeprefix(str(self.path)).lstrip(":, ")
            if guards:
                self.note("unenforced", f"{why} Its rules and hooks are not enforced.")
            else:
                self.note("left out", why)
            return {}

    def note(self, fate: Fate, text: str) -> None:
        if (note := Note(self.path, fate, text)) not in self.setup.notes[-20:]:
            self.setup.notes.append(note)

    def leave(self, what: str, why: str, *, guard: bool = False) -> None:
        if guard:
            self.note("unenforced", f"{what} is not enforced: {why}.")
        else:
            self.note("left out", f"{what}: {why}.")

    def leave_keys(self, data: JsonObject, used: Collection[str], where: str = "") -> None:
        """By name only, since a value may be a key."""
        if unused := [where + spell((str(key),)) for key in data if key not in used]:
            self.leave(", ".join(unused), "Veil does not inherit " + ("these" if unused[1:] else "this"))

    @contextmanager
    def part(self, what: str, *, guard: bool = False) -> Iterator[None]:
        """A `ValueError` in the block leaves out this part of the file, and no more."""
        try:
            yield
        except ValidationError as error:
            location, text = next(explain(error.errors()[0]))
            self.leave(what, f"{spell(location)} {text}".strip(" ."), guard=guard)
        except ValueError as error:
            self.leave(what, str(error), guard=guard)

    def admits(self, key: str) -> bool:
        """Whether something that grants or runs may be taken from this file."""
        if not self.trusted:
            self.note("withheld", key)
        return self.trusted

    def took(self, what: str) -> None:
        self._taken[what] += 1

    def close(self) -> None:
        if self._taken:
            counts = (f"{count} {what}{'s' * (count > 1)}" for what, count in self._taken.items())
            self.note("taken", ", ".join(counts))

    def rule(self, action: Action, text: str) -> None:
        if action != "allow" or self.admits("permissions.allow"):
            self.setup.rules.append(InheritedRule(action, text, self.path))
            self.took(f"{action} rule")

    def mode(self, key: str, mode: PermissionMode) -> None:
        if mode == "plan" or self.admits(key):
            self.setup.mode = mode
            self.took("mode")

    def hooks(self, events: Any, off: Callable[[str, int, int], bool] = lambda *_: False) -> None:
        """Both CLIs use one format. `off` gets a hook's event, its group's index and its own."""
        if not events or not self.admits("hooks"):
            return
        with self.part("hooks", guard=True):
            for event, groups in table(events).items():
                what, guard = f"a {spell((event,))} hook", event in _GUARDING_EVENTS
                for at, group in enumerate(items(groups)):
                    with self.part(what, guard=guard):
                        if "hooks" not in table(group):
                            raise ValueError("its group has no `hooks`")
                        for index, hook in enumerate(items(group["hooks"])):
                            with self.part(what, guard=guard):
                                if not off(event, at, index):
                                    self._hook(event, group.get("matcher") or "", table(hook))

    def _hook(self, event: Any, matcher: Any, given: JsonObject) -> None:
        if event not in _EVENTS:
            raise ValueError("Veil has no such event")
        if is_on(given.get("async")) or is_on(given.get("asyncRewake")):
            self.leave(f"a {event} hook", "Veil runs no hook in the background")
            return
        if given.get("type", "command") != "command" or given.get("shell", "bash") != "bash":
            raise ValueError("Veil runs only hooks that are bash commands")
        command = given.get("command")
        if "args" in given:
            command = " ".join(_word(str(word)) for word in (command, *items(given["args"])))
        hook = InheritedHook.model_validate(
            {
                "command": command,
                "timeout": given.get("timeout") or _HOOK_SECONDS,
                "cli": self.cli,
                "env": self.variables,
                "only_if": given.get("if"),
                "blocks_on_failure": given.get("onFailure") == "block",
            }
        )
        self.setup.hooks.append((event, HookGroup(matcher=matcher, hooks=(hook,))))
        self.took("hook")

    def server(self, name: str, entry: JsonObject) -> None:
        """`entry` has Veil's keys, and None for what is not set. Raises `ValueError`."""
        given = {key: value for key, value in entry.items() if value is not None}
        server = McpServer.model_validate(given).model_dump(mode="json", exclude_unset=True)
        if "\\x00" in repr(server):
            raise ValueError("it has a NUL character")
        self.setup.servers[name] = server
        self.took("MCP server")


def _word(text: str) -> str:
    """One argument for the shell, in which only Claude Code's own variables are expanded."""
    parts = re.split(r"(\$\{CLAUDE_\w+\})", text)
    quoted = (f'"{part}"' if index % 2 else shlex.quote(part) for index, part in enumerate(parts) if part)
    return "".join(quoted) or "''"
