"""Adds to the project's settings.local.json, and leaves the rest of it, comments included, as it is."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from veil.core.errors import SettingsError
from veil.process.locks import exclusively
from veil.settings import trust
from veil.settings.files import present, read_object
from veil.settings.places import Places

_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|//[^\n]*|/\*.*?\*/|[][{}:,]|[^][{}:,"/\s]+', re.DOTALL)


def allow(places: Places, rules: Sequence[str]) -> Path:
    """They apply even if the project is not trusted, since the user chose them. Raises `SettingsError`."""
    path = _add(places, ("permissions", "allow"), list(rules))
    trust.approve(places.home, places.project, rules)
    return path


def set_sandbox(places: Places, on: bool) -> Path:
    """That too applies even if the project is not trusted. Raises `SettingsError`."""
    mode = "workspace" if on else "off"
    path = _add(places, ("sandbox", "mode"), mode)
    trust.approve(places.home, places.project, [trust.sandbox_choice(mode)])
    return path


def _add(places: Places, keys: tuple[str, str], value: str | list[str]) -> Path:
    """A list is added to the one that is there, and a text takes the place of the one that is there."""
    folder = places.project_folder
    if folder is None:
        raise SettingsError(
            f"This folder is no project. Set {'.'.join(keys)} in {places.home}/settings.json."
        )
    path = folder / "settings.local.json"
    try:
        target = Path(os.path.realpath(places.for_model(path)))
        folder.mkdir(exist_ok=True)
        if not present(ignore := folder / ".gitignore"):
            ignore.write_text(f"{path.name}\n")
        with exclusively(folder):
            section = read_object(path).get(keys[0], {}) if present(path) else {}
            if not isinstance(section, dict) or not isinstance(
                now := section.get(keys[1], value), type(value)
            ):
                raise SettingsError(f"{path}: {'.'.join(keys)} is not as it should be. Correct it first.")
            if isinstance(value, list) and keys[1] in section:
                value = [item for item in value if item not in now]
            if value:
                data = target.read_bytes() if target.exists() else b"{\n}\n"
                encoding = json.detect_encoding(data)
                _replace(target, _inserted(data.decode(encoding), keys, value).encode(encoding))
    except OSError as error:
        raise SettingsError(f"Cannot write {path}: {error.strerror}.") from None
    return path


def _replace(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{path.name}.tmp")
    draft.unlink(missing_ok=True)
    draft.touch(path.stat().st_mode & 0o777 if path.exists() else 0o600, exist_ok=False)
    draft.write_bytes(data)
    draft.replace(path)


def _inserted(text: str, keys: Sequence[str], value: str | list[str]) -> str:
    tokens = [token for token in _TOKEN.finditer(text) if not token[0].startswith("/")]
    at, found = 0, 0
    while found < len(keys) and (inner := _value_of(tokens, at, keys[found])) is not None:
        at, found = inner, found + 1
    if found == len(keys) and isinstance(value, str):
        return text[: tokens[at].start()] + json.dumps(value) + text[tokens[at].end() :]
    nested: object = value
    for key in reversed(keys[found:]):
        nested = {key: nested}
    line_end, end = "\r\n" if "\r\n" in text else "\n", tokens[at].end()
    following, comma = tokens[at + 1], "" if tokens[at + 1][0] in "]}" else ","
    space = re.search(r"\r?\n[ \t]*\Z", text[end : following.start()])
    before, after = (space[0] if comma else f"{line_end}  ", "") if space else ("", " " * len(comma))
    return f"{text[:end]}{before}{json.dumps(nested, ensure_ascii=False)[1:-1]}{comma}{after}{text[end:]}"


def _value_of(tokens: Sequence[re.Match[str]], start: int, key: str) -> int | None:
    """Where the key's value starts, in the object that opens at `start`."""
    depth = 0
    for index in range(start, len(tokens)):
        text = tokens[index][0]
        depth += (text in "[{") - (text in "]}")
        if depth == 0:
            break
        if depth == 1 and text == ":" and json.loads(tokens[index - 1][0]) == key:
            return index + 1
    return None
