"""Finding the programs that settings name, and the CLIs that come with Veil."""

import shutil
from importlib.util import find_spec
from pathlib import Path

from veil.settings.places import expand_user


def find(name: str, folders: str | None = None) -> Path | None:
    """A name is looked for in `folders`, or else on PATH. A path is taken as it is."""
    found = shutil.which(expand_user(name), path=folders)
    return None if found is None else Path(found).absolute()


def bundled_claude() -> Path | None:
    """None on a platform that the SDK has no wheel for."""
    sdk = find_spec("claude_agent_sdk")  # importing it would take a second
    return find("claude", str(Path(sdk.origin).with_name("_bundled"))) if sdk and sdk.origin else None


def claude() -> Path | None:
    return bundled_claude() or find("claude")


def bundled_codex() -> Path | None:
    """None without the `codex` extra."""
    try:
        from codex_cli_bin import bundled_codex_path  # type: ignore[import-untyped]

        return Path(bundled_codex_path())
    except (ImportError, FileNotFoundError):
        return None


def codex() -> Path | None:
    return bundled_codex() or find("codex")
