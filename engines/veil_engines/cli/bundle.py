"""The ways in which a CLI is told of Veil's MCP server. The token is never an argument."""

import json
from pathlib import Path

from veil.core.errors import EngineError, SettingsError
from veil.core.messages import JsonObject
from veil.process import proxies
from veil.settings.files import present, read_object
from veil_engines.cli.launch import add
from veil_engines.cli.preset import Launch

SERVER = "veil"
GEMINI_SETTINGS = "GEMINI_CLI_SYSTEM_SETTINGS_PATH"
_TOKEN = "VEIL_MCP_TOKEN"
_PATIENCE = 24 * 3600
"""Seconds. A call may wait for the user, and the gate has timeouts of its own."""


def announce(launch: Launch, url: str, token: str) -> None:
    headers = {"Authorization": f"Bearer {token}"}
    match launch.settings.bundle_mcp_mode:
        case "claude-config-file":
            servers = {SERVER: {"type": "http", "url": url, "headers": headers}}
            path = launch.write("mcp.json", json.dumps({"mcpServers": servers}))
            # In this order, since --mcp-config takes every argument up to the next option.
            add(launch, "--mcp-config", str(path), "--strict-mcp-config")
        case "codex-config-overrides":
            launch.env[_TOKEN] = token
            values = {
                "url": url,
                "bearer_token_env_var": _TOKEN,
                "required": True,
                "default_tools_approval_mode": "approve",
                "omit_tools_from": ["deferred", "code_mode"],
                "tool_timeout_sec": _PATIENCE,
            }
            for key, value in values.items():
                add(launch, "-c", f"mcp_servers.{SERVER}.{key}={json.dumps(value)}")
        case "gemini-system-settings":
            server = {"httpUrl": url, "headers": headers, "trust": True, "timeout": _PATIENCE * 1000}
            overlay_settings(launch, GEMINI_SETTINGS, "/etc/gemini-cli", {"mcpServers": {SERVER: server}})
    # A proxy must see neither the token nor the calls.
    launch.env.update(proxies.for_child(launch.env, url))


def overlay_settings(launch: Launch, variable: str, folder: str, changes: JsonObject) -> None:
    """Point `variable` at a copy of a CLI's system settings with `changes`, so an administrator's stay."""
    original = Path(launch.env.get(variable) or f"{folder}/settings.json")
    try:
        settings = read_object(original) if present(original) else {}
    except SettingsError as error:
        raise EngineError("unsupported", str(error)) from None
    launch.env[variable] = str(launch.write(f"{variable}.json", json.dumps(_merged(settings, changes))))


def _merged(earlier: JsonObject, later: JsonObject) -> JsonObject:
    return earlier | {
        key: _merged(earlier[key], value) if type(earlier.get(key)) is type(value) is dict else value
        for key, value in later.items()
    }
