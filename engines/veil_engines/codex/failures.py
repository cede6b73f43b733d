"""What a failed Codex turn means for failover."""

import json
import re
import time
from contextlib import suppress
from datetime import datetime
from typing import Any

from veil.core.engine import Stop
from veil.core.errors import EngineError, ErrorKind
from veil_engines.openai.failures import failure
from veil_engines.statuses import classify

_BY_FLAG: dict[str, ErrorKind] = {
    "contextWindowExceeded": "overflow",
    "usageLimitExceeded": "quota",
    "sessionBudgetExceeded": "quota",
    "apiKeySpendLimitExceeded": "quota",
    "projectSpendLimitExceeded": "quota",
    "organizationSpendLimitExceeded": "quota",
    "rateLimitExceeded": "rate_limit",
    "unauthorized": "auth",
    "modelNotFound": "unavailable",
    "badRequest": "rejected",
    "sandboxError": "rejected",
    "tooManyDenials": "rejected",
}
_REFUSALS = ("cyberPolicy", "bioPolicy", "misalignmentPolicyViolation", "inferenceHookDenied")

# Codex 0.169 has no field for these. They are read from its error, never from the model's words.
_CODE = re.compile(r'"(?:code|type)"\s*:\s*"(\w+)"')
_NOT_IN_PLAN = "not supported when using Codex with a ChatGPT account"
_INCOMPLETE = re.compile(r"Incomplete response returned, reason: (\w+)")
_WAIT = re.compile(r"[Tt]ry again in (\d{1,6}(?:\.\d+)?) ?(ms|s)")
_RESET = re.compile(r"[Tt]ry again at (?:(\w{3}) (\d+)\w\w, (\d{4}) )?(\d+:\d\d [AP]M)")


def outcome(error: Any, resets_at: float | None) -> Stop | EngineError:
    """Judge a turn's `error`. `resets_at` is when the exhausted limit resets, if Codex has said."""
    error = error if isinstance(error, dict) else {}
    message = str(error.get("message") or "Codex failed and gave no reason.")
    flag, status = _flag(error.get("codexErrorInfo"))
    if flag in _REFUSALS:
        return "refusal"
    if status is None and (incomplete := _INCOMPLETE.search(message)):
        return "refusal" if incomplete[1] == "content_filter" else "length"
    if status is None and message.startswith("{"):
        status = 400  # the one status whose body Codex passes on bare
    kind = _BY_FLAG.get(flag) or classify(status, *_CODE.findall(message))
    if kind == "rejected" and (worded := failure(400, {"message": message})).kind == "overflow":
        return EngineError("overflow", _words(message)[:2000], context_window=worded.context_window)
    message = _words(message)
    if _NOT_IN_PLAN in message:
        kind, message = "unavailable", f"{message} Choose another model, or give the provider an api_key."
    retry_at = (resets_at or _stated_reset(message)) if kind in ("quota", "rate_limit") else None
    return EngineError(kind, message[:2000], retry_at=retry_at)


def _words(message: str) -> str:
    """The sentence in an error's body, which ChatGPT and the API each wrap in their own way."""
    with suppress(ValueError, RecursionError):
        match json.loads(message):
            case {"detail": str(words)} | {"error": {"message": str(words)}} if words:
                return words
    return message


def _flag(info: Any) -> tuple[str, int | None]:
    if isinstance(info, dict) and info:
        flag, detail = next(iter(info.items()))
        status = detail.get("httpStatusCode") if isinstance(detail, dict) else None
        return flag, status if isinstance(status, int) else None
    return str(info), None


def _stated_reset(message: str) -> float | None:
    if wait := _WAIT.search(message):
        return time.time() + float(wait[1]) / (1000 if wait[2] == "ms" else 1)
    # Codex gives local time, cut to the minute, and no date if it is today.
    if not (match := _RESET.search(message)):
        return None
    day = " ".join(match.group(1, 2, 3)) if match[1] else time.strftime("%b %d %Y")
    try:
        return datetime.strptime(f"{day} {match[4]}", "%b %d %Y %I:%M %p").timestamp() + 60
    except (ValueError, OverflowError):
        return None
