"""`qwen-code`: Qwen Code, with its own sessions and with Veil's tools."""

import re
from pathlib import Path

from veil.core.errors import EngineError
from veil.core.messages import JsonObject
from veil.settings.files import read_object
from veil_engines.cli.bundle import GEMINI_SETTINGS, SERVER, overlay_settings
from veil_engines.cli.preset import Launch, Reading
from veil_engines.statuses import classify

_QUIET: JsonObject = {
    "general": {"enableAutoUpdate": False},
    "privacy": {"usageStatisticsEnabled": False},
    "telemetry": {"enabled": False},
    # It holds for streams that fail. Nothing in 0.24 stops its 7 attempts at an HTTP 429 or 5xx.
    "model": {"generationConfig": {"maxRetries": 0}},
    # Each of these asks the model again after the answer.
    "memory": {"enableManagedAutoMemory": False, "enableManagedAutoDream": False, "enableAutoSkill": False},
    # A project's .qwen folder must not start programs.
    "disableAllHooks": True,
    "tools": {"discoveryCommand": "", "callCommand": ""},
    "mcp": {"serverCommand": ""},
}
_ERROR = re.compile(r"\[API Error: (?:(\d{3}) )?")


def resolve_args(launch: Launch) -> None:
    changes = dict(_QUIET)
    if launch.brief.tools:
        # Qwen Code reads Gemini's format, under a variable of its own.
        server = read_object(Path(launch.env.pop(GEMINI_SETTINGS)))["mcpServers"][SERVER]
        changes["mcpServers"] = {SERVER: server | {"alwaysLoadTools": True}}
    overlay_settings(launch, "QWEN_CODE_SYSTEM_SETTINGS_PATH", "/etc/qwen-code", changes)
    if launch.settings.api_key:
        launch.args += ["--auth-type", "openai"]
    if launch.prompt.lstrip().startswith("/"):  # It would run as one of Qwen Code's commands.
        launch.prompt = f"The user writes:\n{launch.prompt}"


def parse_event(event: JsonObject) -> Reading | None:
    match event:
        case {"parent_tool_use_id": str()}:  # a subagent's
            return Reading()
        case {"event": {"delta": {"text": str(text)}}} if _ERROR.match(text):
            return Reading()  # 0.24 streams an error as if the model had said it, and then states it.
        case {"type": "result", "is_error": True, "error": {"message": str(message)}}:
            if stated := _ERROR.match(message):
                kind = classify(int(stated[1]) if stated[1] else None)
                return Reading(error=EngineError(kind, message[:2000]))
    return None
