"""Finding what `/name arguments` means, and filling in its text as Claude Code and Codex do."""

import re
import shlex
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from veil.core.errors import UsageError
from veil.core.tasks import MAX_PROMPT
from veil.settings.files import words_of
from veil.settings.inherited.setup import Sources
from veil.settings.skills import Skill, discover

_QUOTABLE = 100_000
"""The characters of arguments in which quotes group words. shlex takes quadratic time for a long one."""
_MOST_WORDS = 1000

_INVOCATION = re.compile(r"/(\S{1,200})(?:\s+(.*))?", re.DOTALL)
_SHELL = re.compile(r"^```![ \t]*\n(?P<block>(?s:.*?))\n```|(?<!\S)!`(?P<line>[^`\n]+)`", re.MULTILINE)
_PLACEHOLDER = re.compile(r"\\[\\$]|\$(\$|\{\w+\}|ARGUMENTS(?:\[\d{1,3}\])?|\d+\.\d|\w+)")
"""What a backslash escapes, and an amount such as `$1.50`, match too, so that they stay as they are."""
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*+"|(?P<open>['"])""", re.DOTALL)


class Piece(NamedTuple):
    text: str
    is_command: bool = False
    """It is for the shell, and its output takes its place."""


class Invocation(NamedTuple):
    skill: Skill
    arguments: str


def split(prompt: str) -> tuple[str, str]:
    """The name after a leading `/`, and the rest. Both are empty for any other prompt."""
    written = _INVOCATION.fullmatch(prompt)
    return (written[1], (written[2] or "").strip()) if written else ("", "")


def find(sources: Sources, prompt: str) -> Invocation | None:
    """None if the prompt is just text, as it is with an unknown name. Reads files if it starts with `/`."""
    name, arguments = split(prompt)
    skill = by_name(sources).get(name) if name else None
    return Invocation(skill, arguments) if skill else None


def by_name(sources: Sources) -> dict[str, Skill]:
    """Those that a user can start, each under its name, and under its alias if no other has that."""
    known = {name: skill for name, skill in discover(sources).items() if skill.for_user}
    claims = Counter(skill.alias for skill in known.values())
    return {skill.alias: skill for skill in known.values() if claims[skill.alias] == 1} | known


def expand(skill: Skill, arguments: str, project: Path, session_id: str) -> list[Piece]:
    """Only the file can hold a command. In one, an argument is quoted, so that it stays text.

    Raises `UsageError` if it would be longer than a prompt may be.
    """
    given = _arguments(skill, arguments)
    fixed = {"CLAUDE_PROJECT_DIR": str(project), "CLAUDE_SESSION_ID": session_id, **skill.places}
    values = given | {f"{{{name}}}": value for name, value in fixed.items()}
    used, size = False, 0

    def fill(text: str, *, is_command: bool = False) -> Piece:
        quote, scanned = "", 0

        def one(found: re.Match[str]) -> str:
            nonlocal used, size, quote, scanned
            if found[1] == "$" and skill.codex_prompt:
                return "$"
            if found[1] not in values:
                return found[0]
            used, value = used or found[1] in given, values[found[1]]
            if is_command:
                quote, scanned = _open_quote(quote + text[scanned : found.start()]), found.start()
                value = _for_the_shell(found[1], value, quote)
            if (size := size + len(value)) > MAX_PROMPT:
                raise UsageError(
                    f"With these arguments, /{skill.name} has more than {MAX_PROMPT:,} characters. "
                    "Put them in a file, and name that."
                )
            return value

        return Piece(_PLACEHOLDER.sub(one, text), is_command)

    pieces, end = [], 0
    for found in () if skill.codex_prompt else _SHELL.finditer(skill.body):
        pieces.append(fill(skill.body[end : found.start()]))
        pieces.append(fill(found["block"] or found["line"] or "", is_command=True))
        end = found.end()
    pieces.append(fill(skill.body[end:]))
    return [*pieces, Piece(f"\n\nARGUMENTS: {arguments}")] if arguments and not used else pieces


def _arguments(skill: Skill, arguments: str) -> dict[str, str]:
    """By what follows the `$`. Claude Code counts from 0, and Codex from 1."""
    words = _words(arguments)
    values = {"ARGUMENTS": arguments}
    if skill.codex_prompt:
        values |= {str(index): word for index, word in enumerate([*words, *[""] * 9][:9], 1)}
        pairs = (word.partition("=") for word in words)
        return {name: value for name, sign, value in pairs if sign and name.isupper()} | values
    for index, word in enumerate(words):
        values[str(index)] = values[f"ARGUMENTS[{index}]"] = word
    names = words_of(skill.fields.get("arguments"))
    return dict.fromkeys(names, "") | dict(zip(names, words, strict=False)) | values


def _words(arguments: str) -> list[str]:
    if len(arguments) > _QUOTABLE:
        return arguments.split(maxsplit=_MOST_WORDS)
    try:
        return shlex.split(arguments)
    except ValueError:  # as in "what's new"
        return arguments.split()


def _open_quote(command: str) -> str:
    return next((found["open"] for found in _QUOTED.finditer(command) if found["open"]), "")


def _for_the_shell(name: str, value: str, quote: str) -> str:
    match quote:
        case "'":
            return value.replace("'", "'\\''")
        case '"':
            return re.sub(r'[\\"$`]', r"\\\g<0>", value)
    return shlex.join(_words(value) if name == "ARGUMENTS" else [value])
