"""What an HTTP status and an error code mean for failover, the same behind every engine."""

from veil.core.errors import ErrorKind

_BY_CODE: dict[str, ErrorKind] = {
    "billing_error": "quota",
    "billing_hard_limit_reached": "quota",
    "insufficient_quota": "quota",
    "quota_exceeded": "quota",
    "usage_limit_reached": "quota",
    "context_length_exceeded": "overflow",
    "exceed_context_size_error": "overflow",
    "request_too_large": "overflow",
    "rate_limit_error": "rate_limit",
    "rate_limit_exceeded": "rate_limit",
    "invalid_api_key": "auth",
    "model_not_found": "unavailable",
}
_BY_STATUS: dict[int, ErrorKind] = {
    401: "auth",
    402: "quota",
    403: "auth",
    404: "unavailable",
    408: "transient",
    409: "transient",
    413: "overflow",
    429: "rate_limit",
}


def classify(status: int | None, *codes: str | None) -> ErrorKind:
    """A known code says more than the status. With neither, the failure may pass."""
    for code in codes:
        if code and code.lower() in _BY_CODE:
            return _BY_CODE[code.lower()]
    if status is None:
        return "transient"
    return _BY_STATUS.get(status, "rejected" if 400 <= status < 500 else "transient")
