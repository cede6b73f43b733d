"""Finding the `codex` binary, and the versions of it that Veil is tested with."""

import re
from pathlib import Path

from veil.core.errors import EngineError
from veil.settings import programs

TESTED = ((0, 167), (0, 169))
"""The first and the last minor version. Keep it in step with the `codex` extra in pyproject.toml."""


def find(path: str | None = None) -> Path:
    """The provider's `path`, else the binary of the `codex` extra, else the one on PATH.

    Raises an `unavailable` `EngineError` that says how to get one.
    """
    if path is not None:
        if found := programs.find(path):
            return found
        raise EngineError("unavailable", f"There is no program at {path}. Correct the provider's path.")
    try:
        from codex_cli_bin import bundled_codex_path  # type: ignore[import-untyped]

        return Path(bundled_codex_path())
    except (ImportError, FileNotFoundError):
        if found := programs.find("codex"):
            return found
    raise EngineError(
        "unavailable", "Codex is not installed. Install Veil with its `codex` extra, or put codex on PATH."
    )


def is_tested(version: str) -> bool:
    match = re.match(r"(\d+)\.(\d+)", version)
    return match is not None and TESTED[0] <= (int(match[1]), int(match[2])) <= TESTED[1]


def tested_range() -> str:
    return " to ".join(f"{major}.{minor}" for major, minor in TESTED)
