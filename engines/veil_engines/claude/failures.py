"""What a failed result of Claude Code means for failover. Flags decide, never the wording."""

import shlex

from veil.core.errors import EngineError, ErrorKind
from veil.core.messages import JsonObject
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


def no_login(binary: str) -> str:
    command = f"{shlex.quote(binary)} auth login"
    return f"Claude Code is not logged in. Run `{command}`, or give the provider an `api_key`."


def _word(value: object) -> str | None:
    return value if isinstance(value, str) else None


def failure(result: JsonObject, flag: str | None, limit: JsonObject | None, binary: str) -> EngineError:
    """`flag` is the `error` of the CLI's last message, and `limit` a usage limit that it reported as hit."""
    status = given if isinstance(given := result.get("api_error_status"), int) else None
    errors = result.get("errors")
    text = _word(result.get("result")) or ("; ".join(map(str, errors)) if isinstance(errors, list) else "")
    text = text.strip()[:2000] or "Claude Code reported a failure and gave no reason."
    if limit is not None and (status == 429 or flag == "rate_limit"):
        resets = limit.get("resetsAt")
        return EngineError("quota", text, retry_at=resets if isinstance(resets, int | float) else None)
    if flag == "authentication_failed" and status is None:
        return EngineError("auth", no_login(binary))
    kind = classify(status, _word(result.get("api_error_type")))
    if kind != "quota":  # the CLI calls every 403 a failed login, also one with a quota code
        kind = _BY_FLAG.get(_word(result.get("terminal_reason"))) or _BY_FLAG.get(flag) or kind
    if kind == "transient" and status is None:
        kind = _WITHOUT_STATUS.get(flag, kind)
    return EngineError(kind, text)
