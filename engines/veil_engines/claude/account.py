"""How Claude Code reaches a model, and who pays for it.

Veil looks only at which settings and variables there are. Claude Code reads their values, and its login.
"""

import os
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from veil.core.errors import SettingsError
from veil.core.messages import JsonObject
from veil.settings.files import read_foreign_object
from veil.settings.places import absolute
from veil.settings.providers import ClaudeProvider

_CLOUD = r"CLAUDE_CODE_USE_(BEDROCK|VERTEX|FOUNDRY|MANTLE|GATEWAY|ANTHROPIC_\w+)"
_CREDENTIAL = r"ANTHROPIC_(API_KEY|AUTH_TOKEN)|CLAUDE_CODE_OAUTH_TOKEN"
_ROUTE = rf"{_CLOUD}|ANTHROPIC_(BASE_URL|AUTH_TOKEN)"
_SAVED_ROUTE = rf"{_ROUTE}|{_CREDENTIAL}|apiKeyHelper"
_CONNECTION = r"(?i:https?_proxy)|NODE_EXTRA_CA_CERTS|CLAUDE_CODE_CLIENT_\w+|ANTHROPIC_CUSTOM_HEADERS"
_NEEDED_BY_A_ROUTE = (
    rf"{_CLOUD}|CLAUDE_CODE_(SKIP_\w+_AUTH|CLIENT_\w+|API_KEY_HELPER_TTL_MS|DISABLE_EXPERIMENTAL_BETAS)"
    r"|(ANTHROPIC|AWS|GOOGLE|GCLOUD|CLOUDSDK|CLOUD_ML|VERTEX_REGION|AZURE)_\w+"
)


@dataclass(frozen=True, slots=True)
class Access:
    """What Claude Code is given of the user's own way to a model: a gateway, a key helper or a cloud."""

    settings_file: Path | None = None
    """The user's settings, if Claude Code must load them to find that way."""
    variables: tuple[str, ...] = ()
    """The exported ones that it inherits."""
    passed_over: Path | None = None
    """A project's settings that name another way. A clone must not choose where the login is sent."""

    @property
    def warning(self) -> str:
        return (
            f"{self.passed_over} names another way to reach Claude, but Veil does not follow a project's: "
            "your own login pays. Move those settings to the provider's `env`, or to your own settings.json."
        )


def find_access(settings: ClaudeProvider, cwd: Path) -> Access:
    """A provider that has a key or a token of its own takes nothing from the user's set-up."""
    if settings.api_key or _matching(_CREDENTIAL, (name for name, value in settings.env.items() if value)):
        return Access()
    folder = settings.env.get("CLAUDE_CONFIG_DIR") or os.environ.get("CLAUDE_CONFIG_DIR") or "~/.claude"
    own = absolute(folder, cwd) / "settings.json"
    saved = _names_in(own)
    exported = [name for name, value in os.environ.items() if value]
    # An exported key alone does not count: it is as often meant for another program.
    routed = (
        _matching(_SAVED_ROUTE, saved)
        or _matching(_CLOUD, settings.env)
        or (not settings.base_url and _matching(_ROUTE, exported))
    )
    projects = (cwd / ".claude" / name for name in ("settings.local.json", "settings.json"))
    return Access(
        own if saved and (routed or _matching(_CONNECTION, saved)) else None,
        _matching(_NEEDED_BY_A_ROUTE, exported) if routed else (),
        next((path for path in projects if path != own and _matching(_SAVED_ROUTE, _names_in(path))), None),
    )


def _matching(pattern: str, names: Iterable[str]) -> tuple[str, ...]:
    return tuple(name for name in names if re.fullmatch(pattern, name))


def _names_in(path: Path) -> list[str]:
    """The keys and variables that a settings file sets. Claude Code too passes over one that is broken."""
    try:
        saved = read_foreign_object(path)
    except SettingsError:
        return []
    env = saved["env"] if isinstance(saved.get("env"), dict) else {}
    return [name for name, value in (saved | env).items() if value]


def pays_by_token(account: JsonObject) -> bool:
    """`account` is Claude Code's own description of it, which holds no token."""
    if account.get("apiProvider", "firstParty") != "firstParty" or account.get("apiKeySource"):
        return True
    if "OAUTH_TOKEN" in str(account.get("tokenSource")):  # from `claude setup-token`, which names no plan
        return False
    return account.get("subscriptionType") in (None, "Claude API")


@dataclass(slots=True)
class Billing:
    """What an engine has learned of who pays. It outlives a process."""

    by_token: bool
    paid_until: float | None = None
    """While paid extra usage stands in for the plan."""

    @property
    def metered(self) -> bool:
        return self.by_token or time.time() < (self.paid_until or 0)
