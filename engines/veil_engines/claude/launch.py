"""Which binary to start, with which arguments and in which environment."""

import json
import re
from pathlib import Path

from veil.core.engine import Brief
from veil.core.errors import EngineError
from veil.settings import programs
from veil.settings.providers import ClaudeProvider
from veil_engines import child
from veil_engines.claude.account import Access
from veil_engines.claude.toolset import SERVER, SHELL, Toolset

FOREVER = 2_000_000
"""Seconds that a hook or a tool may take: just under the longest timer that the CLI can set."""

EFFORTS = ("low", "medium", "high", "xhigh", "max")

# Seen in Claude Code 2.1.358.
_SWITCHES = {
    "CLAUDE_CODE_ENTRYPOINT": "sdk-py",
    # Retries and fallbacks are Veil's.
    "CLAUDE_CODE_MAX_RETRIES": "0",
    "CLAUDE_CODE_DISABLE_NONSTREAMING_FALLBACK": "1",
    "CLAUDE_CODE_DISABLE_REFUSAL_RETRY": "1",
    "CLAUDE_CODE_DISABLE_REFUSAL_FALLBACK": "1",
    "CLAUDE_CODE_NO_MODEL_FALLBACK": "1",
    # The CLI tells when a 429 ends only by announcing that it will wait for it. Veil stops it right there.
    "CLAUDE_CODE_RETRY_WATCHDOG": "1",
    # Veil's prompt has these layers. Attachments would also show files that did not pass the gate.
    "CLAUDE_CODE_DISABLE_CLAUDE_MDS": "1",
    "CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1",
    "CLAUDE_CODE_DISABLE_ENVIRONMENT_INFO": "1",
    "CLAUDE_CODE_DISABLE_CURRENT_DATE": "1",
    "CLAUDE_CODE_DISABLE_GIT_INSTRUCTIONS": "1",
    "CLAUDE_CODE_DISABLE_ATTACHMENTS": "1",
    # Veil's tools are offered whole and by name, run in the foreground, and bound their own time and output.
    "CLAUDE_AGENT_SDK_MCP_NO_PREFIX": "1",
    "ENABLE_TOOL_SEARCH": "false",
    "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",
    "CLAUDE_CODE_MAX_MCP_DESCRIPTION_LENGTH": "100000",
    "MAX_MCP_OUTPUT_TOKENS": "1000000",
    "MCP_TOOL_TIMEOUT": str(FOREVER * 1000),
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
}
_TIMEOUTS = ("API_TIMEOUT_MS", "CLAUDE_STREAM_IDLE_TIMEOUT_MS", "CLAUDE_BYTE_STREAM_IDLE_TIMEOUT_MS")


def binary(settings: ClaudeProvider) -> str:
    """`path`, else the SDK's bundled binary, else `claude` on PATH. Raises an `unavailable` `EngineError`."""
    if settings.path:
        if found := programs.find(settings.path):
            return str(found)
        raise EngineError(
            "unavailable",
            f"There is no program at {settings.path!r}. "
            "Correct the provider's `path`, or remove it to use the bundled Claude Code.",
        )
    if found := programs.claude():
        return str(found)
    raise EngineError(
        "unavailable", "Claude Code is not installed. Install it, or set the provider's `path` to its binary."
    )


def assumed_window(model: str | None) -> int:
    """In tokens, as Claude Code 2.1.358 takes it. It tells only at the end of a turn."""
    name = (model or "").lower()
    older = re.search(r"claude-3|(opus|sonnet|haiku)-4(?!-[7-9]\b)", name)
    return 200_000 if older and "[1m]" not in name else 1_000_000


def environment(settings: ClaudeProvider, access: Access, scratch: Path) -> dict[str, str]:
    return child.environment(_own_variables(settings, scratch), "CLAUDE_CONFIG_DIR", *access.variables)


def _own_variables(settings: ClaudeProvider, scratch: Path) -> dict[str, str]:
    own = _SWITCHES | dict.fromkeys(("CLAUDE_CODE_TMPDIR", "XDG_CACHE_HOME"), str(scratch))
    # Veil's watchdog must be the first to run out.
    own |= dict.fromkeys(_TIMEOUTS, str(round(min(settings.idle_timeout + 60, FOREVER) * 1000)))
    if settings.base_url:
        own["ANTHROPIC_BASE_URL"] = settings.base_url
    if settings.api_key:
        own["ANTHROPIC_API_KEY"] = settings.api_key
    if settings.context_window:
        own["CLAUDE_CODE_AUTO_COMPACT_WINDOW"] = str(settings.context_window)
    return own | settings.env


def settings_flags(settings: ClaudeProvider, access: Access, scratch: Path) -> list[str]:
    """The `env` of the user's settings outranks the process's, so Veil's is given again above it."""
    if not access.settings_file:
        return ["--setting-sources="]
    expanded, path = environment(settings, access, scratch), scratch / "settings.json"
    path.write_text(json.dumps({"env": {name: expanded[name] for name in _own_variables(settings, scratch)}}))
    return ["--setting-sources=user", f"--settings={path}"]


def arguments(brief: Brief, tools: Toolset, scratch: Path) -> list[str]:
    """The flags of a CLI that is driven over stdio, and loads no hook, skill or instruction by itself."""
    prompt = scratch / "prompt.md"
    text = "\n\n".join(filter(None, [brief.system_prompt, tools.guide()]))
    prompt.write_text(text, encoding="utf-8", errors="replace")
    return [
        "--input-format=stream-json",
        "--output-format=stream-json",
        "--verbose",
        "--include-partial-messages",
        "--no-session-persistence" if brief.ephemeral else "--session-mirror",
        "--safe-mode",
        "--disable-slash-commands",
        "--strict-mcp-config",
        f"--mcp-config={json.dumps({'mcpServers': {SERVER: {'type': 'sdk', 'name': SERVER}}})}",
        f"--tools={','.join(tools.natives)}",
        "--permission-mode=default",
        "--permission-prompt-tool=stdio",
        # Otherwise the first prompt of a session is used for ever.
        "--system-prompt-snapshot=off",
        # Without a tool named Bash, Claude Code's own prompt takes the shell to be PowerShell.
        f"--{'append-' if SHELL in tools.served else ''}system-prompt-file={prompt}",
        *([f"--model={brief.model}"] if brief.model else []),
        *([f"--effort={brief.effort}"] if brief.effort else []),
    ]
