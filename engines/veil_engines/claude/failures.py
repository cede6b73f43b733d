"""What a failed result of Claude Code means for failover. Flags decide, where there is one."""

import re
import shlex
import time

from veil.core.errors import EngineError, ErrorKind
from veil.core.messages import JsonObject
from veil_engines.openai import failures as gateways
from veil_engines.statuses import classify

_BY_FLAG: dict[object, ErrorKind] = {
    "authentication_failed": "auth",
    "oauth_org_not_allowed": "auth",
    "billing_error": "quota",
    "model_not_found": "unavailable",
    "prompt_too_long": "overflow",
    "blocking_limit": "overflow",
    "rapid_refill_breaker": "overflow",
    "image_error": "rejected",
}
# These say less than an HTTP status does.
_WITHOUT_STATUS: dict[object, ErrorKind] = {"rate_limit": "rate_limit", "invalid_request": "rejected"}
# Spent extra usage is a plain 400, to which Claude Code 2.1.358 gives no flag of its own.
_OUT_OF_CREDIT = re.compile(r"\b(extra usage|usage credits)\b", re.IGNORECASE)


class Unauthorized(EngineError):
    """A credential was refused. One that a helper made may only have expired."""


def no_login(binary: str) -> str:
    command = f"{shlex.quote(binary)} auth login"
    return f"Claude Code is not logged in. Run `{command}`, or give the provider an `api_key`."


def _word(value: object) -> str | None:
    return value if isinstance(value, str) else None


def moment(value: object) -> float | None:
    return value if isinstance(value, int | float) and 0 < value < 1e11 else None


def limit_name(kind: object) -> str:
    return f"Claude's {kind.replace('_', '-')} limit" if isinstance(kind, str) else "Claude's usage limit"


def announced(retry: JsonObject) -> EngineError:
    """The failure behind the CLI's word that it will try again. It does not quote the server there."""
    status = given if isinstance(given := retry.get("error_status"), int) else None
    delay = moment(retry.get("retry_delay_ms")) or 0
    # A shorter delay is the CLI's own first backoff, not the server's Retry-After.
    due = time.time() + delay / 1000 if delay >= 1000 else None
    if isinstance(limit := retry.get("usage_limit"), dict):
        text = f"{limit_name(limit.get('rate_limit_type'))} is reached."
        return EngineError("quota", text, retry_at=moment(limit.get("resets_at")) or due)
    cause = (_word(retry.get("error")) or "unknown").replace("_", " ")
    text = f"The API answered HTTP {status} ({cause})." if status else "The API cannot be reached."
    return EngineError(classify(status), text, retry_at=due)


def failure(result: JsonObject, flag: str | None, limit: JsonObject | None, binary: str) -> EngineError:
    """`flag` is the `error` of the CLI's last message, and `limit` a usage limit that it reported as hit."""
    status = given if isinstance(given := result.get("api_error_status"), int) else None
    errors = result.get("errors")
    text = _word(result.get("result")) or ("; ".join(map(str, errors)) if isinstance(errors, list) else "")
    text = text.strip()[:2000] or "Claude Code reported a failure and gave no reason."
    if limit is not None and (status == 429 or flag == "rate_limit"):
        return EngineError("quota", text, retry_at=moment(limit.get("resetsAt")))
    if flag == "authentication_failed" and status is None:
        return EngineError("auth", no_login(binary))
    kind = classify(status, _word(result.get("api_error_type")))
    if kind != "quota":  # the CLI calls every 403 a failed login, also one with a quota code
        kind = _BY_FLAG.get(_word(result.get("terminal_reason"))) or _BY_FLAG.get(flag) or kind
    if kind == "transient" and status is None:
        kind = _WITHOUT_STATUS.get(flag, kind)
    if kind == "rejected" and _OUT_OF_CREDIT.search(text):
        return EngineError("quota", text, retry_at=moment((limit or {}).get("resetsAt")))
    if kind == "overflow" and (window := re.search(r"> (\d{4,9}) maximum|\(limit (\d{4,9})\)", text)):
        return EngineError(kind, text, context_window=int(window[1] or window[2]))
    if kind == "rejected" and (worded := gateways.failure(400, {"message": text})).kind == "overflow":
        return EngineError("overflow", text, context_window=worded.context_window)
    return (Unauthorized if kind == "auth" else EngineError)(kind, text)
