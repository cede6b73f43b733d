"""Reading the files that people write: JSON with comments, TOML, and Markdown with front matter."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache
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
MAX_FOLDERS = 1000

_FRONT_MATTER = re.compile(r"---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_PLAIN = re.compile(r"([\w-]+: +\w[^#\n]*\n)*")
_ENTRY = re.compile(r"^([\w-]+):(.*(?:\n(?:[ \t-].*|$))*)", re.MULTILINE)
_DOTTED = re.compile(
    rf"""(?:^|[\[{{,])(?:[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.){{{MAX_DEPTH}}}""",
    re.MULTILINE,
)
"""A TOML key of too many parts, on which tomllib spends quadratic time and memory."""
_LENIENT = rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS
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
        with os.scandir(folder) as entries:
            names = [entry.name for entry in entries if entry.name[0] != "." and os.path.isdir(entry)]  # noqa: PTH112
        return [folder / name for name in sorted(names)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise SettingsError(f"{folder}: cannot be read: {error.strerror}.") from None


def files_in(place: Path, suffix: str, left_out: Callable[[Path, str], None]) -> list[Path]:
    """The files of one kind at or below `place`, in order. Links are followed, each folder once.

    `left_out` is told of `place` if it has too many folders.
    """
    if place.suffix == suffix and not os.path.isdir(place):  # noqa: PTH112
        return [place]
    found, seen = list[Path](), set[str]()
    for folder, inner, names in os.walk(place, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            inner.clear()
            continue
        if len(seen) > MAX_FOLDERS:
            left_out(place, f"has more than {MAX_FOLDERS:,} folders. Those from {folder} on are not read.")
            break
        seen.add(real)
        inner[:] = sorted(name for name in inner if name[0] != ".")
        found += (Path(folder, name) for name in sorted(names) if name.endswith(suffix) and name[0] != ".")
    return found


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
            # Asking for the whole limit would allocate it, for every small file.
            data = file.read(min(limit, os.fstat(file.fileno()).st_size or limit) + 1)
        if len(data) > limit:
            raise SettingsError(f"{path}: is larger than the limit of {limit >> 10} KiB. Shorten it.")
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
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
    decode = _Decoder(number_mode=rapidjson.NM_NONE, parse_mode=_LENIENT)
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


def read_foreign_object(path: Path, limit: int = MAX_TEXT_BYTES) -> JsonObject:
    """Another program's JSON, which may be empty or repeat a key."""
    text = read_text(path, limit)
    try:
        value = rapidjson.loads(text if text.strip() else "{}", parse_mode=_LENIENT)
    except RecursionError:
        value = None
    except ValueError as error:
        raise SettingsError(f"{path}{_locate(str(error), text)}") from None
    return _shallow(path, value)


def read_toml(path: Path) -> JsonObject:
    import tomllib

    text = read_text(path)
    try:
        return _shallow(path, None if _DOTTED.search(text) else tomllib.loads(text))
    except RecursionError:
        return _shallow(path, None)
    except ValueError as error:
        raise SettingsError(f"{path}: is not valid TOML: {error}.") from None


def _shallow(path: Path, value: Any) -> JsonObject:
    if not isinstance(value, dict) or too_deep(value, MAX_DEPTH):
        raise SettingsError(f"{path}: must hold one object, at most {MAX_DEPTH} levels deep.")
    return value


def read_document(path: Path) -> tuple[Mapping[str, Any], str]:
    """A Markdown file's front matter and the rest. It is read again only once it has changed."""
    try:
        status = path.stat()
    except OSError:
        return front_matter(read_text(path))  # which says why
    return _document(str(path), status.st_ino, status.st_ctime_ns, status.st_size)


@lru_cache(maxsize=4096)
def _document(path: str, *stamp: int) -> tuple[Mapping[str, Any], str]:
    return front_matter(read_text(Path(path)))


def front_matter(text: str) -> tuple[dict[str, Any], str]:
    """The fields of a leading YAML block, and the text after it. Numbers and booleans stay text."""
    text = text.strip()
    found = _FRONT_MATTER.match(text[:MAX_FRONT_MATTER])
    if not found:
        return {}, text
    block = found[1].replace("\xa0", " ")
    # Lines of plain text need no parser, which takes longer to import than 200 skills take to read.
    if _PLAIN.fullmatch(block):
        fields: Any = {key: value.strip() for key, value in _ENTRY.findall(block)}
    elif (fields := _yaml(block)) is None:
        # `description: Use when: ...` is no YAML, but it is common and other agents accept it.
        entries = _ENTRY.findall(block)
        fields = {key: _field(value) for key, value in entries}
    return (fields, text[found.end() :].strip()) if isinstance(fields, dict) else ({}, text)


def _field(text: str) -> Any:
    entry = _yaml(f"key: {text}".expandtabs(2))
    return entry["key"] if entry else text.strip()


def _yaml(block: str) -> Any:
    import yaml

    # libyaml recurses in C, and an alias can make a short text stand for a huge value.
    if len(re.findall(r"[\[{]|[-?] ", block)) > 1000 or re.search(r"[\[,:-] *&\w+\s.*\*\w", block, re.DOTALL):
        return None
    try:
        return yaml.load(block, getattr(yaml, "CBaseLoader", yaml.BaseLoader)) or {}
    except (yaml.YAMLError, RecursionError):
        return None


def one_text(value: Any) -> str:
    """A field on one line. One that is no text comes as ""."""
    return " ".join(value.split()) if isinstance(value, str) else ""


def words_of(value: Any) -> list[str]:
    """A field that lists tools or rules: a YAML list, or a text with commas or spaces between them."""
    text = ",".join(map(str, value)) if isinstance(value, list) else one_text(value).strip("[]")
    return re.findall(r"""[^\s,()"']+(?:\((?:[^()]|\([^()]*\))*\))?""", text)


def is_excluded(path: Path, globs: Sequence[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs for name in (str(path), os.path.realpath(path)))
