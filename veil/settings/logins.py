"""The file of the user's logins to MCP servers, which only the user can read."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from veil.core.encoding import DAMAGED
from veil.process.locks import exclusively

_SECRET = ("access_token", "refresh_token", "id_token", "client_secret", "registration_access_token")


def logins_folder(home: Path) -> Path:
    """No agent may touch it."""
    return home / "logins"


def _file(home: Path) -> Path:
    return logins_folder(home) / "mcp.json"


def _entries(home: Path) -> dict[str, Any]:
    """Each has a `value`, which is the `mcp` package's, and an `expires_at`. A damaged file holds none."""
    try:
        stored = json.loads(_file(home).read_bytes())
        return {key: entry for key, entry in stored.items() if time.time() < (entry["expires_at"] or 1e18)}
    except (FileNotFoundError, NotADirectoryError, *DAMAGED):
        return {}


def get(home: Path, key: str) -> str | None:
    value: str | None = _entries(home).get(key, {}).get("value")
    return value


def swap(home: Path, key: str, expected: str | None, value: str | None, seconds: int | None) -> bool:
    """Store `value`, or remove the key for None, if it holds `expected`. Atomic over all processes."""
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    logins_folder(home).mkdir(mode=0o700, exist_ok=True)
    with exclusively(logins_folder(home)):
        entries = _entries(home)
        if entries.pop(key, {}).get("value") != expected:
            return False
        if value is not None:
            entries[key] = {"value": value, "expires_at": None if seconds is None else time.time() + seconds}
        draft = _file(home).with_suffix(".new")
        draft.touch(mode=0o600)
        draft.write_text(json.dumps(entries))
        draft.replace(_file(home))
    return True


class TokenWatch:
    """Called, it gives the stored tokens if they have changed since: any process may refresh them."""

    def __init__(self, home: Path) -> None:
        self._home, self._file = home, _file(home)
        self._seen: tuple[int, int, int] | None = None

    def __call__(self) -> list[str]:
        with suppress(OSError):
            stat = self._file.stat()
            if (version := (stat.st_ino, stat.st_mtime_ns, stat.st_size)) != self._seen:
                tokens = [token for entry in _entries(self._home).values() for token in _tokens(entry)]
                self._seen = version
                return tokens
        return []


def _tokens(entry: Any) -> list[str]:
    found: list[str] = []

    def note(fields: dict[str, Any]) -> None:
        found.extend(token for key in _SECRET if isinstance(token := fields.get(key), str))

    with suppress(*DAMAGED):
        json.loads(entry["value"], object_hook=note)
    return found
