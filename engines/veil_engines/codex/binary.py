"""Finding the `codex` binary."""

from pathlib import Path

from veil.core.errors import EngineError
from veil.settings import programs


def find(path: str | None = None) -> Path:
    """The provider's `path`, else the binary of the `codex` extra, else the one on PATH.

    Raises an `unavailable` `EngineError` that says how to get one.
    """
    if path is not None:
        if found := programs.find(path):
            return found
        raise EngineError("unavailable", f"There is no program at {path}. Correct the provider's path.")
    if found := programs.codex():
        return found
    raise EngineError(
        "unavailable", "Codex is not installed. Install Veil with its `codex` extra, or put codex on PATH."
    )


def version(printed: bytes) -> str:
    """The number in what `codex --version` printed."""
    return printed.decode(errors="replace").strip().rpartition(" ")[2]
