"""The files that `veil init` writes."""

from pathlib import Path

from veil.core.errors import SettingsError
from veil.settings.files import present
from veil.settings.loading import Configuration

_SETTINGS = """\
// The project's settings. Keep what is yours alone in settings.local.json, which git ignores.
{
  // With no providers here or in ~/.veil/settings.json, Veil uses the logins, keys and servers it finds.
  // "providers": {
  //   "claude": { "type": "claude-cli" },
  //   "codex": { "type": "codex-cli" },
  //   "openrouter": {
  //     "type": "openai",
  //     "base_url": "https://openrouter.ai/api/v1",
  //     "api_key": "${OPENROUTER_API_KEY}",
  //     "model": "openrouter/auto"
  //   }
  // },
  // "routing": { "default": "claude", "fallback": ["codex", "openrouter"] },
  "permissions": {
    // Commands that only read, such as `git status`, need no rule.
    // "allow": ["bash(npm test *)"],
    "ask": ["bash(git push *)"],
    "deny": ["read_file(.env)"]
  }
}
"""

_REVIEWER = """\
You review changes to this project. You change no file.

Read the diff, then the code around it. Look for wrong behaviour first, then missing tests, then
what is hard to read. Give each finding as path:line with a suggested fix, the most serious first.
"""

_REVIEWER_OPTIONS = """\
{
  "description": "Reviews changes, and edits nothing.",
  "tools": ["read_file", "list_dir", "glob", "grep", "bash"],
  "limits": { "max_steps": 50 }
}
"""


def write(root: Path, config: Configuration) -> list[Path]:
    """Write the starter files that are missing, and return those. Raises `SettingsError`."""
    folder = root / ".veil"
    files = {folder / "settings.json": _SETTINGS, folder / ".gitignore": "settings.local.json\n"}
    # These two files would change a reviewer that the user already has.
    if "reviewer" not in config.agent_names():
        reviewer = folder / "agents" / "reviewer"
        files |= {reviewer / "AGENT.md": _REVIEWER, reviewer / "agent.json": _REVIEWER_OPTIONS}
    missing = [path for path in files if not present(path)]
    for path in missing:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("x", encoding="utf-8") as file:
                file.write(files[path])
        except OSError as error:
            raise SettingsError(f"Cannot write {path}: {error.strerror}.") from None
    return missing
