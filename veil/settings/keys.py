"""Finding the secrets that tools, logs and the store must not see."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from veil.core.redaction import SHORTEST
from veil.settings.models import Settings
from veil.settings.variables import REFERENCE

WELL_KNOWN = frozenset(
    {
        *("OPENAI_API_KEY", "CODEX_API_KEY", "AZURE_OPENAI_API_KEY", "OPENROUTER_API_KEY"),
        *("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"),
        *("GEMINI_API_KEY", "MISTRAL_API_KEY", "GROQ_API_KEY", "DEEPSEEK_API_KEY", "XAI_API_KEY"),
        *("TOGETHER_API_KEY", "FIREWORKS_API_KEY", "VEIL_TOKEN"),
    }
)
_PLACEHOLDERS = frozenset({"postgres", "password", "not-needed", "lm-studio", "sk-no-key-required"})
_ORDINARY = frozenset({"PATH", "HOME", "PWD", "USER", "LOGNAME", "HOSTNAME", "LANG", "TMPDIR"})

_SECRET_NAME = re.compile(
    r"((?<!cache_)key|token|secret|password|auth(orization)?|credentials?|cookie)$", re.I
)
_URL_PASSWORD = re.compile(r"://[^/:@]*:([^@]+)@|[?&](?:password|key|api[_-]?key|token)=([^&]+)")


def secrets(settings: Settings, environ: Mapping[str, str]) -> frozenset[str]:
    names, literals = _find(settings, environ)
    # An MCP server's keys are blanked out, but stay in the environment: `gh` needs GITHUB_TOKEN too.
    for server in settings.mcp_servers.values():
        for key, text in _texts("", server.model_dump(include={"env", "headers", "url", "oauth"})):
            literals.update(_passwords(filled := _filled(text, environ)))
            if _SECRET_NAME.search(key) and not filled.startswith(("/", "~", ".")):
                literals.update(filled.split()[-1:])
    return _values(names, literals, environ)


def _values(names: set[str], literals: set[str], environ: Mapping[str, str]) -> frozenset[str]:
    values = {value.strip() for value in (*literals, *(environ.get(name, "") for name in names))}
    return frozenset(value for value in values if len(value) >= SHORTEST) - _PLACEHOLDERS


def tool_environment(settings: Settings, environ: Mapping[str, str]) -> dict[str, str]:
    """This process's environment, less each variable that is known to hold a secret or that contains one."""
    names, literals = _find(settings, environ)
    values = _values(names, literals, environ)
    # A password that is too short to blank out is still kept back with its URL.
    if _passwords(url := _filled(settings.database_url or "", environ)):
        values |= {url}
    return {
        name: value
        for name, value in environ.items()
        if name not in names
        and not name.startswith("VEIL_PROVIDERS")
        and (name in _ORDINARY or not any(secret in value for secret in values))
    }


def _find(settings: Settings, environ: Mapping[str, str]) -> tuple[set[str], set[str]]:
    """The names of the variables that hold secrets, and the secrets that are written out."""
    names, literals = set(WELL_KNOWN), set[str]()
    texts = [text for entry in settings.providers.values() for text in _texts("", dict(entry))]
    for entry in settings.providers.values():
        for _, header in _texts("", getattr(entry, "headers", None)):
            names.update(reference["name"] for reference in REFERENCE.finditer(header))
    if settings.database_url:
        texts.append(("database_url", settings.database_url))
        names.add("PGPASSWORD")
    for key, text in texts:
        named = {reference["name"] for reference in REFERENCE.finditer(text)}
        names.update(filter(_SECRET_NAME.search, named))
        if _SECRET_NAME.search(key):
            names.update(named)
            # The last word is the token of "Bearer TOKEN".
            literals.update(_filled(text, environ).split()[-1:])
        for password in _passwords(text):
            names.update(reference["name"] for reference in REFERENCE.finditer(password))
        for password in _passwords(_filled(text, environ)):
            literals.update((password, unquote(password)))
    return names - _ORDINARY, literals


def _texts(key: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _texts(str(name), item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(key, item)


def _passwords(url: str) -> list[str]:
    return [found[1] or found[2] for found in _URL_PASSWORD.finditer(url)]


def _filled(text: str, environ: Mapping[str, str]) -> str:
    return REFERENCE.sub(lambda found: environ.get(found["name"]) or found["default"] or "", text)
