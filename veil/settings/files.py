"""Reading the files that people write: JSON with comments, and Markdown with front matter."""

import json
import os
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import rapidjson

from veil.core.encoding import too_deep
from veil.core.errors import SettingsError
from veil.core.messages import JsonObject

MAX_JSON_BYTES = 256 << 10
MAX_TEXT_BYTES = 1 << 20
MAX_FRONT_MATTER = 16 << 10
MAX_DEPTH = 64

_FRONT_MATTER = re.compile(r"---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_HINTS = {
    **dict.fromkeys("'\u2018\u2019\u201c\u201d", 'Use straight double quotes (").'),
    "\\": "Write a backslash twice.",
    "#": "Start a comment with //.",
    "\xa0": "Replace the no-break space with a plain one.",
    "`": "Remove the Markdown fence.",
}


def present(path: Path) -> bool:
    """Whether there is something to read. A dangling link counts, so that it is reported, not skipped."""
    try:
        path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        raise SettingsError(f"{path}: cannot be read: {error.strerror}.") from None
    return True


def subfolders(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith(".") and path.is_dir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise SettingsError(f"{folder}: cannot be read: {error.strerror}.") from None


def misnamed(path: Path) -> str | None:
    """If `path` is absent and a file beside it has nearly its name, what to tell the user."""
    if os.path.lexists(path):
        return None
    near = re.compile(rf"{re.escape(path.stem)}s?{re.escape(path.suffix)}(c|\.txt)?", re.IGNORECASE)
    with suppress(OSError):
        for other in path.parent.iterdir():
            if near.fullmatch(other.name):
                return f"{other} is not read. Rename it to {path.name}."
    return None


def read_text(path: Path, limit: int = MAX_TEXT_BYTES, *, pipe: bool = False) -> str:
    """The text with no BOM, and with \\n for its line ends.

    `pipe` is for a file that the user names and that is read only once: any other pipe could hang Veil.
    """
    try:
        if not (path.is_file() or (pipe and path.is_fifo())):
            raise SettingsError(f"{path}: {'is not a file' if path.exists() else 'no such file'}.")
        with path.open("rb") as file:
            data = file.read(limit + 1)
        if len(data) > limit:
            raise SettingsError(f"{path}: is larger than the limit of {limit >> 10} KiB. Shorten it.")
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise SettingsError(f"{path}: cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SettingsError(f"{path}, line {line}: is not UTF-8. Save the file as UTF-8.") from None


def read_object(path: Path, *, pipe: bool = False) -> JsonObject:
    """A JSON object, in which comments and trailing commas are allowed, and a repeated key is not."""
    text = read_text(path, MAX_JSON_BYTES, pipe=pipe)
    nested = SettingsError(f"{path}: is nested more than {MAX_DEPTH} levels deep.")
    if not text.strip():
        raise SettingsError(f"{path}: is empty. Write {{}} in it, or remove it.")
    decode = _Decoder(
        number_mode=rapidjson.NM_NONE, parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS
    )
    try:
        value = decode(text)
    except RecursionError:
        raise nested from None
    except ValueError as error:
        raise SettingsError(f"{path}{_locate(str(error), text)}") from None
    if not isinstance(value, dict):
        raise SettingsError(f"{path}: must hold one JSON object, as in {{}}.")
    if too_deep(value, MAX_DEPTH):
        raise nested
    return value


class _Decoder(rapidjson.Decoder):
    def start_object(self) -> list[tuple[str, Any]]:
        return []

    def end_object(self, pairs: list[tuple[str, Any]]) -> JsonObject:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise ValueError(f"the key {key!r} appears twice in one object. Keep one.")
        return dict(pairs)


def _locate(problem: str, text: str) -> str:
    """The parser's message, with a line and column for its byte offset."""
    found = re.match(r"Parse error at offset (\d+): (.*)", problem)
    if not found:
        return f": {problem}"
    before = text.encode()[: int(found[1])].decode(errors="ignore")
    line, column = before.count("\n") + 1, len(before) - before.rfind("\n")
    hint = _HINTS.get(text[len(before) : len(before) + 1], "")
    return f", line {line}, column {column}: not valid JSON. {found[2]} {hint}".rstrip()


def front_matter(text: str) -> tuple[dict[str, str], str]:
    """The fields of a leading YAML block, and the text after it. A field that is no text comes as ""."""
    text = text.strip()
    found = _FRONT_MATTER.match(text[:MAX_FRONT_MATTER])
    if not found:
        return {}, text
    import yaml

    block = found[1].replace("\xa0", " ")
    try:
        fields = yaml.load(block, yaml.BaseLoader) or {}
    except (yaml.YAMLError, RecursionError):
        # `description: Use when: ...` is no YAML, but it is common and other agents accept it.
        fields = dict(re.findall(r"^([\w-]+):(.*)$", block, re.MULTILINE))
    if not isinstance(fields, dict):
        return {}, text
    texts = {key: " ".join(value.split()) if isinstance(value, str) else "" for key, value in fields.items()}
    return texts, text[found.end() :].strip()
