"""A server's prompt as a command, and the reading of the arguments that a user types after it."""

import re
from dataclasses import dataclass

from veil.core.errors import UsageError

_VALUE = r""" "([^"]*)"(?!\S) | '([^']*)'(?!\S) | \u201c([^\u201d]*)\u201d(?!\S) | (\S+) """
_WORD = re.compile(rf"\s*(?:{_VALUE})", re.VERBOSE)


@dataclass(frozen=True, slots=True)
class McpPrompt:
    name: str
    """`mcp__server__prompt`, as Claude Code has it."""
    description: str
    parameters: tuple[str, ...]
    required: frozenset[str]
    listed_as: str
    """The server's own name for it."""

    @property
    def argument_hint(self) -> str:
        return " ".join(
            each.upper() if each in self.required else f"[{each.upper()}]" for each in self.parameters
        )

    def arguments(self, typed: str) -> dict[str, str]:
        """Words go to the parameters in order, or by `name=value`. The last parameter takes all that is left.

        Raises `UsageError` if a required one is missing, or there is text that none takes.
        """
        given: dict[str, str] = {}
        by_name = {name.casefold(): name for name in self.parameters}
        rest = typed.strip()
        while rest and (unfilled := [name for name in self.parameters if name not in given]):
            head, equals, tail = rest.partition("=")
            name = by_name.get(head.casefold()) if equals else None
            name, rest = (name, tail) if name else (unfilled[0], rest)
            word = _WORD.match(rest)
            if word is None or (unfilled == [name] and rest[word.end() :]):
                given[name], rest = rest, ""
            else:
                given[name], rest = word[word.lastindex or 0], rest[word.end() :].lstrip()
        if rest or not self.required <= given.keys():
            raise UsageError(f"Give /{self.name} {self.argument_hint or 'with no arguments'}.")
        return given
