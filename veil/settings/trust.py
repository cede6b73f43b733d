"""Which projects the user trusts, and what the files of any other project may still set."""

import hashlib
import json
import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from veil.core.encoding import DAMAGED
from veil.core.errors import SettingsError
from veil.core.messages import JsonObject
from veil.settings.mistakes import spell
from veil.settings.places import project_of

_INHERITED = b"\0inherited\n"
"""Ends a record that also covers the CLIs' files. Those of release 0.1.0 lack it."""
_SANDBOX = "sandbox.mode = "


def _record(home: Path, root: Path) -> Path:
    # A file for each project, so that processes never race over a shared list.
    return home / "trusted" / hashlib.sha256(os.fsencode(project_of(root.resolve()))).hexdigest()


def is_trusted(home: Path, root: Path) -> bool:
    """Trust is for exactly this folder: it does not extend to projects inside it."""
    return os.access(_record(home, root), os.F_OK)


def covers_inherited(home: Path, root: Path) -> bool:
    """Whether the trust was given by a Veil that reads the project's files for Claude Code and Codex."""
    try:
        return _record(home, root).read_bytes().endswith(_INHERITED)
    except OSError:
        return False


def grant(home: Path, root: Path) -> None:
    record = _record(home, root)
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        record.parent.mkdir(exist_ok=True)
        record.write_bytes(os.fsencode(project_of(root.resolve())) + b"\n" + _INHERITED)
    except OSError as error:
        raise SettingsError(f"Cannot record the trust in {record.parent}: {error.strerror}.") from None


def revoke(home: Path, root: Path) -> None:
    record = _record(home, root)
    try:
        record.unlink(missing_ok=True)
        record.with_suffix(".rules").unlink(missing_ok=True)
    except OSError as error:
        raise SettingsError(f"Cannot remove {record}: {error.strerror}.") from None


def approve(home: Path, root: Path, rules: Iterable[str]) -> None:
    """Let these allow rules apply wherever the project's files have them, though it is not trusted."""
    record = _record(home, root).with_suffix(".rules")
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        record.parent.mkdir(exist_ok=True)
        with record.open("a") as file:
            file.write("".join(f"{json.dumps(rule)}\n" for rule in rules))
    except OSError as error:
        raise SettingsError(f"Cannot record the rule in {record.parent}: {error.strerror}.") from None


def sandbox_choice(mode: str) -> str:
    """What `approve` takes for a mode of the sandbox. No rule has this form."""
    return f"{_SANDBOX}{mode}"


def approved(home: Path, root: Path) -> set[str]:
    """Of the choices of a sandbox, only the last. A damaged line takes back all that came before it."""
    lines: list[str] = []
    with suppress(OSError):
        for line in _record(home, root).with_suffix(".rules").read_bytes().splitlines():
            try:
                lines.append(str(json.loads(line)))
            except DAMAGED:
                lines.clear()  # it may have been a stricter choice of sandbox
    choices = [line for line in lines if line.startswith(_SANDBOX)]
    return set(lines).difference(choices).union(choices[-1:])


_SPLIT = ("permissions", "sandbox", "limits", "budget", "compaction", "web")
"""The sections that are judged key by key."""


def restrict(
    data: JsonObject, current: JsonObject, rules: Collection[str] = ()
) -> tuple[JsonObject, list[str]]:
    """What an untrusted layer may set on top of `current`, and the keys of the rest.

    Both hold validated values, and `current` includes the defaults. `rules` are the `approved` ones.
    """
    kept: JsonObject = {}
    withheld: list[str] = []
    for name, section in data.items():
        if name not in _SPLIT:
            if _harmless((name,), section, current.get(name)):
                kept[name] = section
            elif section not in ({}, [], current.get(name)):
                withheld.append(name)
            continue
        for key, value in section.items():
            now = current.get(name, {}).get(key)
            chosen = (name, key) == ("sandbox", "mode") and sandbox_choice(value) in rules
            if chosen or _harmless((name, key), value, now):
                kept.setdefault(name, {})[key] = value
            elif (name, key) == ("permissions", "allow") and rules:
                kept.setdefault(name, {})[key] = [rule for rule in value if rule in rules]
                withheld += [spell((name, key))] * any(rule not in rules for rule in value)
            elif value not in ([], now):
                withheld.append(spell((name, key)))
    return kept, withheld


def _harmless(path: tuple[str, ...], value: Any, now: Any) -> bool:
    """What is not named here needs trust, so a new setting is safe by default."""
    match path:
        case ("permissions", "deny" | "ask") | ("description" | "prompt" | "model" | "models" | "effort",):
            return True
        case ("compaction", "at_percent" | "oldest_percent" | "prompt") | ("limits", "remind_every"):
            return True
        case ("permissions", "mode") | ("permission_mode",):
            return bool(value == "plan")
        case ("limits", _) | ("budget", "daily_usd"):
            return value is not None and (now is None or value <= now)
        case ("sandbox", "mode"):
            # Turning a sandbox on is no tightening: sandboxed commands run unasked.
            return bool(value == "read-only" and now == "workspace")
        case ("sandbox", "network") | ("web", "allow_private"):
            return value is False
        case ("tools",):
            return value is not None and (now is None or set(value) <= set(now))
    return False
