"""The configuration that leaves Codex with Veil's prompt, Veil's tools and no retries of its own.

The app-server always loads the user's config.toml, which lies beside the login. So that file is overridden,
never edited: by `flags` for the process, and by `thread_config` for what only the file itself can name.
"""

import json
from collections.abc import Mapping
from pathlib import Path

from veil.core.messages import JsonObject
from veil.settings.providers import CodexProvider
from veil_engines.codex.hooks import is_ours

PROVIDER = "veil"
KEY_VARIABLE = "VEIL_CODEX_API_KEY"

_FEATURES_OFF = (
    *("shell_tool", "shell_snapshot", "view_image", "image_generation", "sleep_tool", "goals", "memories"),
    *("multi_agent", "apps", "plugins", "remote_plugin", "tool_suggest", "browser_use", "computer_use"),
    *("hooks", "skill_search", "skill_mcp_dependency_install", "workspace_dependencies"),
    *("remote_control", "current_time_reminder", "unbounded_connection_retries"),
)
_FEATURES_KEPT = frozenset(
    {"secret_auth_storage", "respect_system_proxy", "use_legacy_landlock", "prevent_idle_sleep", "fast_mode"}
    | {"hooks", "codex_hooks"}  # Veil needs the feature, and switches the user's hooks off one by one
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

_NO_RETRIES: JsonObject = {
    "request_max_retries": 0,
    "stream_max_retries": 0,
    "stream_idle_timeout_ms": 86_400_000,  # silence is the watchdog's to judge
}


def flags(
    settings: CodexProvider, catalog: Path | None, version: str, provider: JsonObject | None = None
) -> list[str]:
    """The arguments of `codex app-server`. They hold no prompt and no key.

    `provider` has the overrides that choose another model provider than Veil's.
    """
    values = _FIXED | (provider or _veil_provider(settings, version))
    if catalog:
        values["model_catalog_json"] = str(catalog)
    if settings.context_window:
        values["model_context_window"] = settings.context_window
    return as_flags(values)


def as_flags(values: JsonObject) -> list[str]:
    return [f"--config={key}={_toml(value)}" for key, value in values.items()]


def users_provider(name: str, *, built_in: bool) -> JsonObject:
    """The overrides that keep the user's `model_provider`. Codex refuses any change to a built-in one."""
    return {"model_provider": name} | ({} if built_in else {"model_providers": {name: _NO_RETRIES}})


def users_value(loaded: JsonObject, key: str) -> str | None:
    """What a key would be without Veil's flags, given the answer to `config/read`."""
    layers = [layer for layer in loaded.get("layers") or () if layer["name"]["type"] != "sessionFlags"]
    values = ((layer.get("config") or {}).get(key) for layer in layers if not layer.get("disabledReason"))
    return next(filter(None, values), None)


def thread_config(loaded: JsonObject, hooks: list[JsonObject], cwd: Path) -> JsonObject:
    """A thread's overrides, given the answer to `config/read` and the hooks that Codex lists."""
    layers = [layer.get("config") or {} for layer in loaded.get("layers") or ()]
    servers = {name for layer in layers for name in layer.get("mcp_servers") or ()}
    features = {name for layer in layers for name, on in (layer.get("features") or {}).items() if on}
    config: JsonObject = {f"features.{name}": False for name in features - _FEATURES_KEPT}
    return config | {
        "hooks.state": {
            hook["key"]: {"enabled": is_ours(hook), "trusted_hash": hook["currentHash"]} for hook in hooks
        },
        "mcp_servers": {name: {"enabled": False} for name in servers},
        # An untrusted project's .codex folder is not loaded, and Codex writes no trust into config.toml.
        "projects": {str(folder): {"trust_level": "untrusted"} for folder in (cwd, *cwd.parents)},
        "model_reasoning_summary": loaded["config"].get("model_reasoning_summary") or "auto",
    }


def _veil_provider(settings: CodexProvider, version: str) -> JsonObject:
    """Codex's provider for OpenAI, declared again since the retries of the built-in one cannot be capped."""
    # ChatGPT's backend has hidden models from callers that state no version.
    provider: JsonObject = {"name": "Veil", "http_headers": {"version": version}, **_NO_RETRIES}
    if settings.api_key:
        # Left to itself, Codex picks the endpoint by the saved login, which is not who pays here.
        provider |= {"env_key": KEY_VARIABLE, "base_url": "https://api.openai.com/v1"}
    else:
        provider["requires_openai_auth"] = True
    if settings.base_url:
        provider["base_url"] = settings.base_url
    return {"model_provider": PROVIDER} | {
        f"model_providers.{PROVIDER}.{key}": value for key, value in provider.items()
    }


def _toml(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{_toml(key)}={_toml(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)
