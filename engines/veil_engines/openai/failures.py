"""What an error from an OpenAI-compatible server means, and when the server will work again."""

import json
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from veil.core.errors import EngineError, ErrorKind
from veil.core.messages import JsonObject
from veil_engines.statuses import classify

_MAX_MESSAGE = 600
_MAX_WAIT = 31 * 24 * 3600
_QUOTA_CODE = re.compile(r"quota|billing|credit|balance|budget|usage_limit", re.IGNORECASE)
# vLLM, OpenRouter, DeepSeek and Gemini have no code for these: only the words of an HTTP 400 tell.
_WORDINGS: dict[ErrorKind, re.Pattern[str]] = {
    "overflow": re.compile(
        r"context[ _](length|window|size)|(prompt|input) (is )?(too long|超长|exceeds max)"
        r"|(max(imum)?( allowed)?|range of) (prompt|input) length"
        r"|too many (input )?tokens|maximum number of tokens|token limit"
        r"|reduce the length of the messages|(token count|input tokens).{0,40} exceeds|`inputs` tokens \+",
        re.IGNORECASE,
    ),
    "auth": re.compile(r"API key not valid|valid API key|incorrect API key", re.IGNORECASE),
    "quota": re.compile(r"credit balance is too low", re.IGNORECASE),
}
_WINDOW = re.compile(
    r"(?:context (?:length|window|size)|(?:prompt|input) length(?= is| of| should)|tokens allowed"
    r"|the limit of|token limit)(?: is| of| only| should be \[1,|[ :(])*+"
    r"(\d[\d,]{2,10})(?! tokens\)? (?:is|exceeds))"
    r"|(\d[\d,]{2,10}) maximum\b",
    re.IGNORECASE,
)
# Groq and OpenAI call it a rate limit when one request is over the tokens per minute. No wait would help.
_PER_MINUTE = re.compile(r"\(TPM\): Limit (\d{1,9}),(?: Used \d+,)? Requested (\d{1,9})")
_POLICY = re.compile(
    r"content_filter|content_policy|invalid_prompt|data_inspection|moderation", re.IGNORECASE
)
# Whatever the status: llama.cpp reports a template's complaint as a 500, and a key may lack one API's scope.
_ABOUT_FORM = re.compile(r"roles must alternate|/responses\b|api\.responses", re.IGNORECASE)
_NO_ROUTE = (404, 405, 501)
# llama.cpp b9222 says this with HTTP 500, which would cool down a server that is well.
_NO_IMAGES = re.compile(r"image input is not supported|support images? input", re.IGNORECASE)
_ADVICE: dict[ErrorKind, str] = {
    "unavailable": " Check the provider's base_url and model.",
    "unsupported": ' Set "images": false for this provider, and Veil leaves them out.',
}
_DURATION = re.compile(r"(\d{1,15}(?:\.\d{1,15})?)(ms|s|m|h|d)")
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}


class RequestRefused(EngineError):
    """The server objects to this request, perhaps only to its form."""

    def __init__(self, kind: ErrorKind, message: str, status: int | None, error: JsonObject) -> None:
        super().__init__(kind, message)
        self.complaint = json.dumps(error)[:20_000]
        """All that the server said."""
        self.no_route = (
            status in _NO_ROUTE and kind != "unsupported" and error.get("code") != "model_not_found"
        )


def failure(status: int | None, body: Any, headers: Mapping[str, str] = {}) -> EngineError:
    """Classify an HTTP error or, with no status, an error inside a stream."""
    error = _error_of(body)
    words = _words(error)
    prefix = f"HTTP {status}" if status else "The stream reported an error"
    if status is None and str(error.get("code")).isdecimal() and len(str(error["code"])) == 3:
        status = int(error["code"])
    elif status is None and re.match(r"invalid_(?!api_key)|image_", str(error.get("code"))):  # Responses
        status = 400
    kind = _kind(status, error, words)
    message = f"{prefix}: {words[:_MAX_MESSAGE].rstrip('.')}." if words else f"{prefix}."
    message += _ADVICE.get(kind, "")
    if kind == "overflow":
        return EngineError(kind, message, context_window=_stated_window(error, words))
    # No other form would get past a lack of credit, and none may be used to get past moderation.
    final = status == 402 or "reasons" in _metadata(error) or _POLICY.search(str(error.get("code")))
    mendable = kind in ("rejected", "unsupported") or status in _NO_ROUTE
    if not final and (mendable or (kind in ("auth", "transient") and _ABOUT_FORM.search(words))):
        return RequestRefused(kind, message, status, error)
    return EngineError(kind, message, retry_at=_retry_at(kind, error, headers))


def _stated_window(error: JsonObject, words: str) -> int | None:
    if isinstance(tokens := error.get("n_ctx"), int) and tokens > 0:  # llama.cpp
        return tokens
    found = _PER_MINUTE.search(words) or _WINDOW.search(words)
    return int((found[1] or found[2]).replace(",", "")) or None if found else None


def _error_of(body: Any) -> JsonObject:
    if isinstance(body, list) and body:  # Gemini
        body = body[0]
    if isinstance(body, dict) and body.get("error"):
        body = body["error"] if isinstance(body["error"], dict) else body | {"message": body["error"]}
    return body if isinstance(body, dict) else {"message": body}


def _metadata(error: JsonObject) -> JsonObject:
    """Where OpenRouter puts what its own provider said."""
    metadata = error.get("metadata")
    return metadata if isinstance(metadata, dict) else {}


def _words(error: JsonObject) -> str:
    said = (error.get("message") or error.get("detail"), _metadata(error).get("raw"))
    text = ": ".join(part if isinstance(part, str) else json.dumps(part) for part in said if part)
    return " ".join(text[:20_000].encode(errors="replace").decode().split())


def _kind(status: int | None, error: JsonObject, words: str) -> ErrorKind:
    codes = [code for key in ("code", "type") if isinstance(code := error.get(key), str)]
    if status is not None and status < 400:
        return "unavailable"  # a redirect
    if status == 402 and "max_tokens" in words:
        return "rejected"  # the credit covers a smaller request
    if status == 403 and "reasons" in _metadata(error):
        return "rejected"  # moderation
    if _NO_IMAGES.search(words):
        return "unsupported"
    if (asked := _PER_MINUTE.search(words)) and int(asked[2]) > int(asked[1]):
        return "overflow"
    if any(map(_QUOTA_CODE.search, codes)):
        return "quota"
    kind = classify(status, *codes)
    if kind == "rejected" or (kind == "transient" and status is None):
        return next((told for told, wording in _WORDINGS.items() if wording.search(words)), kind)
    return kind


def _retry_at(kind: ErrorKind, error: JsonObject, headers: Mapping[str, str]) -> float | None:
    now = time.time()
    stated = [f"{headers.get('retry-after-ms')}ms", headers.get("retry-after")]
    waits = [wait for value in stated if (wait := _wait(value, now)) is not None][:1]
    if not waits and kind in ("rate_limit", "quota"):
        waits = [wait for value in _resets(kind, error, headers) if (wait := _wait(value, now)) is not None]
    return now + min(max(0, *waits), _MAX_WAIT) if waits else None


def _resets(kind: ErrorKind, error: JsonObject, headers: Mapping[str, str]) -> Iterator[Any]:
    """When each limit that is used up resets."""
    yield error.get("resets_at") or error.get("resets_in_seconds")
    if isinstance(details := error.get("details"), list):
        yield from (detail.get("retryDelay") for detail in details if isinstance(detail, dict))
    if isinstance(relayed := _metadata(error).get("headers"), dict):
        headers = {**headers, **{name.lower(): str(value) for name, value in relayed.items()}}
    resets = {name: value for name, value in headers.items() if name.startswith("x-ratelimit-reset")}
    spent = [
        value for name, value in resets.items() if headers.get(name.replace("reset", "remaining")) == "0"
    ]
    yield from spent
    if not spent and kind == "rate_limit":
        # A request can need more tokens than remain, with no counter at zero.
        yield resets.get("x-ratelimit-reset-tokens") or next(iter(resets.values()), None)


def _wait(value: Any, now: float) -> float | None:
    """Seconds from now, out of a count of seconds, a Unix time in s or ms, `6m30s` or an HTTP date."""
    text = str(value).strip()[:100]
    if re.fullmatch(r"\d+(\.\d+)?", text):
        number = float(text)
        return number if number < 1e9 else (number if number < 1e12 else number / 1000) - now
    if text and not _DURATION.sub("", text):
        return sum(float(count) * _SECONDS[unit] for count, unit in _DURATION.findall(text))
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(text).timestamp() - now
    return None
