"""The configuration that leaves Codex with Veil's prompt, Veil's tools and no retries of its own.

The app-server always loads the user's config.toml, which lies beside the login. So that file is overridden,
never edited: by `flags` for the process, and by `thread_config` for what only the file itself can name.
"""

import json
from pathlib import Path
from typing import Any

from veil.core.messages import JsonObject
from veil.settings.providers import CodexProvider

PROVIDER = "veil"
KEY_VARIABLE = "VEIL_CODEX_API_KEY"

_FEATURES_OFF = (
    *("shell_tool", "shell_snapshot", "view_image", "image_generation", "sleep_tool", "goals", "memories"),
    *("multi_agent", "apps", "plugins", "remote_plugin", "tool_suggest", "browser_use", "computer_use"),
    *("hooks", "skill_search", "skill_mcp_dependency_install", "workspace_dependencies"),
    *("remote_control", "unbounded_connection_retries"),
)
_FEATURES_KEPT = frozenset(
    {"secret_auth_storage", "respect_system_proxy", "use_legacy_landlock", "prevent_idle_sleep", "fast_mode"}
)
"""The user may switch these on: they concern the machine and the account, not what the model can do."""

_FIXED: JsonObject = {
    **{f"features.{name}": False for name in _FEATURES_OFF},
    "agents.enabled": False,
    "web_search": "disabled",
    "tools.experimental_request_user_input.enabled": False,
    "tools.update_plan.enabled": False,
    "notify": [],
    "project_doc_max_bytes": 0,
    "skills.include_instructions": False,
    "include_permissions_instructions": False,
    "include_environment_context": False,
    "include_collaboration_mode_instructions": False,
    "include_apps_instructions": False,
    "analytics.enabled": False,
    "check_for_update_on_startup": False,
    "suppress_unstable_features_warning": True,
    "tool_output_token_limit": 10_000_000,  # the gate caps results; Codex would cut them again, silently
}

# Codex 0.167 to 0.169 has no pause between steps. With an external clock, though, it asks for the time
# before each request to the model and waits for the answer. The long interval keeps the time itself out
# of all but the first.
_CLOCK: JsonObject = {
    "enabled": True,
    "clock_source": "external",
    "reminder_interval_seconds": 10**9,
    "sleep_tool": False,
}


def flags(settings: CodexProvider, catalog: Path) -> list[str]:
    """The arguments of `codex app-server`. They hold no prompt and no key."""
    # The built-in provider's retries cannot be capped, so Veil declares its own.
    provider: JsonObject = {
        "name": "Veil",
        "request_max_retries": 0,
        "stream_max_retries": 0,
        "stream_idle_timeout_ms": 86_400_000,  # silence is the watchdog's to judge
    }
    if settings.api_key:
        # Left to itself, Codex picks the endpoint by the saved login, which is not who pays here.
        provider |= {"env_key": KEY_VARIABLE, "base_url": "https://api.openai.com/v1"}
    else:
        provider["requires_openai_auth"] = True
    if settings.base_url:
        provider["base_url"] = settings.base_url
    values = _FIXED | {"model_provider": PROVIDER, "model_catalog_json": str(catalog)}
    values |= {f"model_providers.{PROVIDER}.{key}": value for key, value in provider.items()}
    if settings.context_window:
        values["model_context_window"] = settings.context_window
    return [f"--config={key}={json.dumps(value, ensure_ascii=False)}" for key, value in values.items()]


def plain_catalog(bundled: Any, *, patches: bool) -> JsonObject:
    """The model catalog without the tools that no setting removes: code mode, search and `apply_patch`."""
    plain: JsonObject = {
        "tool_mode": None,
        "multi_agent_version": None,
        "experimental_supported_tools": [],
        "supports_search_tool": False,
    }
    if not patches:
        plain["apply_patch_tool_type"] = None
    return {"models": [model | plain for model in bundled["models"]]}


def thread_config(loaded: JsonObject, cwd: Path, *, paced: bool) -> JsonObject:
    """A thread's overrides, given the answer to `config/read`. If `paced`, it stops before each step."""
    layers = [layer.get("config") or {} for layer in loaded.get("layers") or ()]
    servers = {name for layer in layers for name in layer.get("mcp_servers") or ()}
    features = {name for layer in layers for name, on in (layer.get("features") or {}).items() if on}
    config: JsonObject = {f"features.{name}": False for name in features - _FEATURES_KEPT}
    return config | {
        "features.current_time_reminder": _CLOCK if paced else False,
        "mcp_servers": {name: {"enabled": False} for name in servers},
        # An untrusted project's .codex folder is not loaded, and Codex writes no trust into config.toml.
        "projects": {str(folder): {"trust_level": "untrusted"} for folder in (cwd, *cwd.parents)},
        "model_reasoning_summary": loaded["config"].get("model_reasoning_summary") or "auto",
    }
