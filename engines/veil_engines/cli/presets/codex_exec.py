"""`codex-exec`: one stateless, read-only call of `codex exec`."""

import json
import re
from pathlib import Path

from veil.core.errors import EngineError
from veil.core.messages import JsonObject
from veil.settings.providers import CodexProvider
from veil_engines.cli.preset import Launch, Reading
from veil_engines.codex import binary, failures, lockdown
from veil_engines.codex.catalog import ModelCatalog

# `codex exec` 0.169 gives only the words of an error. These stand in for the flags of its app-server.
_FLAGS = {
    "hit your usage limit": "usageLimitExceeded",
    "Quota exceeded": "usageLimitExceeded",
    "ran out of room": "contextWindowExceeded",
}
_STATUS = re.compile(r"(?:unexpected|last) status:? (\d{3})")


def find_command() -> Path:
    return binary.find()


async def resolve_args(launch: Launch) -> None:
    settings = launch.settings
    account = CodexProvider(
        base_url=settings.base_url, api_key=settings.api_key, context_window=settings.context_window
    )
    version = binary.version(await launch.output_of("--version"))
    if launch.native_tools:
        flags = [
            *lockdown.flags(account, None, version),
            "--config=features.shell_tool=true",
            "--config=shell_environment_policy.ignore_default_excludes=false",  # hides the key and the token
        ]
    else:
        bundled = json.loads(await launch.output_of("debug", "models", "--bundled"))
        launch.write("models.json", json.dumps(ModelCatalog(bundled, frozenset()).plain))
        flags = lockdown.flags(account, launch.scratch / "models.json", version)
    # Codex lets the last value of a key win, so the user's own `-c` come after these.
    start = launch.args.index("exec") + 1 if "exec" in launch.args else 0
    launch.args = [*launch.args[:start], *flags, *launch.args[start:], "-"]


def parse_event(event: JsonObject) -> Reading | None:
    match event:
        case {"type": "turn.failed", "error": {"message": str(message)}}:
            flag = next((flag for words, flag in _FLAGS.items() if words in message), "other")
            status = _STATUS.search(message)
            info = {flag: {"httpStatusCode": status and int(status[1])}}
            outcome = failures.outcome({"message": message, "codexErrorInfo": info}, None)
            return Reading(error=outcome) if isinstance(outcome, EngineError) else Reading(stop=outcome)
    return None
