"""The hooks that Veil gives Codex: two that end a turn between steps, and one that asks before a patch."""

import json
import os
import shlex
from collections.abc import Awaitable, Callable
from pathlib import Path

import anyio

from veil.core.messages import JsonObject
from veil_engines.child import decode

_STOP = [{"type": "command", "command": """echo '{"continue":false}'"""}]


def is_ours(listed: JsonObject) -> bool:
    """For an entry of `hooks/list`."""
    return listed.get("source") == "sessionFlags"


class CodexHooks:
    """The hook for patches talks to Veil through two named pipes. Codex applies one patch at a time."""

    def __init__(self, folder: Path) -> None:
        self._question, self._answer = folder / "question", folder / "answer"
        os.mkfifo(self._question)
        os.mkfifo(self._answer)

    @property
    def config(self) -> JsonObject:
        script = '{ cat; echo; } > "$0"; head -n 1 "$1"'
        ask = shlex.join(["/bin/sh", "-c", script, str(self._question), str(self._answer)])
        return {
            "features.hooks": True,
            "features.instant_interrupt": False,  # a queued message waits for the step to end
            "hooks.UserPromptSubmit": [{"hooks": _STOP}],
            "hooks.PreCompact": [{"matcher": "auto", "hooks": _STOP}],
            "hooks.PreToolUse": [
                {"matcher": "^apply_patch$", "hooks": [{"type": "command", "command": ask}]}
            ],
        }

    async def serve(self, objection: Callable[[str], Awaitable[str | None]]) -> None:
        """Until cancelled, hold each patch before Codex reads a file, and stop it on an objection."""
        # Closing the pipes drops whatever an interrupted hook has left in them.
        with self._question.open("r+b", 0) as question, self._answer.open("r+b", 0) as answer:
            os.set_blocking(question.fileno(), False)
            while True:
                line = bytearray()
                while not line.endswith(b"\n"):
                    await anyio.wait_readable(question)
                    line += question.read(1 << 16) or b""
                match decode(bytes(line).strip()):
                    case {"tool_input": {"command": str(patch)}}:
                        reason = await objection(patch)
                    case _:
                        reason = "Veil could not read this patch. Use edit_file or write_file."
                answer.write(json.dumps(denial(reason) if reason else {}).encode() + b"\n")


def denial(reason: str) -> JsonObject:
    decision = {"permissionDecision": "deny", "permissionDecisionReason": reason}
    return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **decision}}
