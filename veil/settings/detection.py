"""Finding the providers that a user already has, when the settings name none."""

import dataclasses
import json
import os
import re
import subprocess
from collections.abc import Mapping
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from urllib.parse import urlsplit

import anyio

from veil.core.errors import SettingsError
from veil.process.children import Children
from veil.process.presence import present
from veil.settings import programs
from veil.settings.files import read_toml
from veil.settings.loading import Configuration, routes
from veil.settings.mistakes import spell
from veil.settings.providers import ClaudeProvider, CodexProvider, OpenAIProvider, Provider

OPENAI_MODEL = "gpt-6-sol"
OPENROUTER_MODEL = "openrouter/auto"
PROBE_SECONDS = 2.0
STATUS_SECONDS = 10.0
_TO_FIND_A_LOGIN = (
    *("PATH", "HOME", "USER", "CLAUDE_CONFIG_DIR", "CODEX_HOME"),
    *("DBUS_SESSION_BUS_ADDRESS", "XDG_RUNTIME_DIR"),
)

_Found = dict[str, tuple[Provider, str]]
"""By provider name: its entry, and how it was found."""


async def detect(
    config: Configuration, *, servers: Mapping[str, str] | None = None
) -> tuple[Configuration, str]:
    """The configuration with what was found as its providers, and a line that says what was chosen.

    The chain is the logins, else the API keys, else the local servers, so a spent subscription never falls
    back on a metered key unasked. `servers` replaces `local_servers()`. A configuration that has providers
    comes back as it is, with no line. Raises `SettingsError`, with how to get started, if nothing is found.
    """
    if config.settings.providers:
        return config, ""
    addresses = local_servers() if servers is None else servers
    groups = [await _logins(config), _keys(), await _serving(addresses)]
    found = {name: entry for group in groups for name, entry in group.items()}
    if not found:
        raise SettingsError(_getting_started(config))
    for location, route in routes(config.settings):
        if route.partition("/")[0] not in found:
            raise SettingsError(f"{spell(location)} names {route!r}, but Veil found only {', '.join(found)}.")

    routing = config.settings.routing
    if routing.default is None:
        first, *rest = next(filter(None, groups))
        fallback = tuple(rest) if routing.fallback is None else routing.fallback
        routing = routing.model_copy(update={"default": first, "fallback": fallback})
    providers = {name: provider for name, (provider, _) in found.items()}
    settings = config.settings.model_copy(update={"providers": providers, "routing": routing})
    chain = [route for route in (routing.default, *(routing.fallback or ())) if route]
    return dataclasses.replace(config, settings=settings), _choice(chain, found)


def local_servers() -> dict[str, str]:
    """The base URLs of Ollama, llama.cpp and LM Studio: their defaults, or what their variables say."""
    llama = os.environ.get("LLAMA_ARG_HOST") or "127.0.0.1"
    return {
        "ollama": _base_url(os.environ.get("OLLAMA_HOST", ""), "11434"),
        "llama-cpp": _base_url(llama, os.environ.get("LLAMA_ARG_PORT") or "8080"),
        "lm-studio": _base_url(os.environ.get("LM_STUDIO_API_BASE", ""), "1234"),
    }


def _base_url(address: str, port: str) -> str:
    address = address.strip().rstrip("/").removesuffix("/v1")
    if "://" not in address:
        host = "127.0.0.1" + address if address[:1] in ("", ":") else address
        address = f"http://{host}" if re.search(r":\d+$", host) else f"http://{host}:{port}"
    return address.replace("://0.0.0.0", "://127.0.0.1") + "/v1"


def _choice(chain: list[str], found: _Found) -> str:
    names = [route.partition("/")[0] for route in chain]
    shown = (route if "/" in route else f"{route} ({found[route][1]})" for route in chain)
    line = f"No providers are set up, so Veil uses {', then '.join(shown)}."
    if others := [name for name in found if name not in names]:
        line += f" Also found, for --provider: {', '.join(others)}."
    return line


async def _logins(config: Configuration) -> _Found:
    """Login files are only seen to exist. They are never opened."""
    found: _Found = {}
    claude, codex = _claude_folder(), _codex_folder()
    if os.access(claude / ".credentials.json", os.F_OK) or (
        os.access(claude, os.F_OK) and await _is_logged_in(config, programs.claude(), "auth", "status")
    ):
        found["claude"] = ClaudeProvider(), "your Claude Code login"
    if os.access(codex, os.F_OK) and (binary := programs.codex()):
        if _has_codex_login() or await _is_logged_in(config, binary, "login", "status"):
            found["codex"] = CodexProvider(), "your Codex login"
        elif _has_own_provider(codex / "config.toml"):
            found["codex"] = CodexProvider(), "the model_provider in Codex's config.toml"
    return found


def _claude_folder() -> Path:
    return Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")


def _codex_folder() -> Path:
    return Path(os.environ.get("CODEX_HOME") or Path.home() / ".codex")


def _has_codex_login() -> bool:
    return os.access(_codex_folder() / "auth.json", os.F_OK)


def _has_own_provider(file: Path) -> bool:
    try:
        return bool(read_toml(file).get("model_provider", "openai") != "openai")
    except SettingsError:
        return False


async def _is_logged_in(config: Configuration, binary: Path | None, *question: str) -> bool:
    """Ask the CLI, since its login may be in the Keychain or the desktop's keyring, and in no file."""
    if binary is None:
        return False
    env = {name: os.environ[name] for name in _TO_FIND_A_LOGIN if name in os.environ}
    env["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] = "1"
    null = subprocess.DEVNULL
    with (
        suppress(OSError),
        present(config.home / "run") as presence,
        closing(Children(presence)) as children,
        # In the project's folder, the CLI would read that project's own settings.
        children.scratch() as folder,
        anyio.move_on_after(STATUS_SECONDS),
    ):
        argv = [str(binary), *question]
        async with children.spawn(argv, cwd=folder, env=env, stdin=null, stdout=null, stderr=null) as process:
            return await process.wait() == 0
    return False


def _keys() -> _Found:
    found: _Found = {}
    if os.environ.get("OPENAI_API_KEY", "").strip():
        model = os.environ.get("OPENAI_MODEL") or OPENAI_MODEL
        entry = {"api_key": "${OPENAI_API_KEY}", "model": model}
        source = "OPENAI_API_KEY"
        # A key that is meant for another server must not go to OpenAI.
        if os.environ.get("OPENAI_BASE_URL"):
            entry["base_url"] = "${OPENAI_BASE_URL}"
            source += " at OPENAI_BASE_URL"
        found["openai"] = OpenAIProvider.model_validate(entry), f"{source}, {model}"
    if os.environ.get("OPENROUTER_API_KEY", "").strip():
        provider = OpenAIProvider(
            base_url="https://openrouter.ai/api/v1", api_key="${OPENROUTER_API_KEY}", model=OPENROUTER_MODEL
        )
        found["openrouter"] = provider, f"OPENROUTER_API_KEY, {OPENROUTER_MODEL}"
    if os.environ.get("ANTHROPIC_API_KEY", "").strip():
        entry, source = {"api_key": "${ANTHROPIC_API_KEY}"}, "ANTHROPIC_API_KEY"
        if os.environ.get("ANTHROPIC_BASE_URL"):
            entry["base_url"] = "${ANTHROPIC_BASE_URL}"
            source += " at ANTHROPIC_BASE_URL"
        found["anthropic"] = ClaudeProvider.model_validate(entry), f"{source}, through Claude Code"
    return found


async def _serving(servers: Mapping[str, str]) -> _Found:
    models: dict[str, str | None] = {}

    async def probe(name: str) -> None:
        models[name] = await anyio.to_thread.run_sync(_first_model, servers[name], abandon_on_cancel=True)

    with anyio.move_on_after(PROBE_SECONDS):
        async with anyio.create_task_group() as group:
            for name in servers:
                group.start_soon(probe, name)
    return {
        name: (OpenAIProvider(base_url=url, model=model), f"{model} at {url}")
        for name, url in servers.items()
        if (model := models.get(name))
    }


def _first_model(base_url: str) -> str | None:
    """None if what listens there, if anything, is no model server or has no chat model."""
    try:
        url = urlsplit(base_url)
        connect = {"http": HTTPConnection, "https": HTTPSConnection}[url.scheme]
        with closing(connect(url.netloc, timeout=PROBE_SECONDS)) as connection:
            connection.request("GET", f"{url.path}/models")
            names = [model["id"] for model in json.loads(connection.getresponse().read(1 << 20))["data"]]
    except (OSError, HTTPException, ValueError, LookupError, TypeError, RecursionError):
        return None
    # A name with a reference in it would be expanded, and so send this server a variable's value.
    usable = (name for name in names if isinstance(name, str) and name.isprintable() and "${" not in name)
    return next((name for name in usable if "embed" not in name.lower()), None)


def _getting_started(config: Configuration) -> str:
    lines = [
        "No provider is set up, and Veil found none. Do one of these:",
        "  - log in to Claude Code (`claude auth login`) or to Codex (`codex login`)",
        "  - export OPENAI_API_KEY, ANTHROPIC_API_KEY or OPENROUTER_API_KEY",
        "  - start Ollama, llama.cpp or LM Studio, with a model",
        f"  - add `providers` to {config.home / 'settings.json'}, or run `veil init` for a starter project",
    ]
    if _has_codex_login():
        lines.append("You have a Codex login but no `codex` program: install Veil with its `codex` extra.")
    if config.withholds_providers:
        lines.append("This project has providers of its own. To use them, run `veil trust` or pass --trust.")
    return "\n".join(lines)
