"""Error replies in the forms that servers send them."""

import time

import pytest

from veil_engines.openai.failures import failure

NOW = 1_800_000_000


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (402, {"error": {"code": 402, "message": "Insufficient credits"}}, "quota"),
        (
            402,
            {"error": {"code": 402, "message": "This needs more credits, or fewer max_tokens."}},
            "rejected",
        ),
        (403, {"error": {"code": "insufficient_user_quota"}}, "quota"),
        (403, {"error": {"code": 403, "metadata": {"reasons": ["flagged"]}}}, "rejected"),
        (403, "Forbidden", "auth"),
        (429, {"error": {"type": "insufficient_quota"}}, "quota"),
        (429, {"error": {"message": "Too many tokens for this context length"}}, "rate_limit"),
        (413, {"error": {"code": "rate_limit_exceeded"}}, "rate_limit"),
        (400, {"error": {"code": 400, "type": "exceed_context_size_error"}}, "overflow"),
        (
            400,
            {"object": "error", "message": "This model's maximum context length is 8192 tokens."},
            "overflow",
        ),
        (400, [{"error": {"code": 400, "message": "API key not valid."}}], "auth"),
        (422, {"detail": [{"msg": "Extra inputs are not permitted"}]}, "rejected"),
        (404, {"error": "model 'x' not found"}, "unavailable"),
        (308, "", "unavailable"),
        (
            500,
            {"error": {"message": "image input is not supported - hint: provide the mmproj"}},
            "unsupported",
        ),
        (503, None, "transient"),
        (None, {"error": {"code": 429}}, "rate_limit"),
        (None, {"error": {"code": "context_length_exceeded"}}, "overflow"),
        (None, {"error": {"message": "Something new"}}, "transient"),
    ],
)
def test_kind(status, body, kind):
    assert failure(status, body).kind == kind


TPM = "Request too large on tokens per min (TPM): Limit 30000, Requested {}. Reduce the input."


@pytest.mark.parametrize(
    ("status", "words", "window"),
    [
        (400, "This model's maximum context length is 8192 tokens. However, you requested 9000", 8192),
        (400, "prompt is too long: 213462 tokens > 200000 maximum", 200_000),
        (400, "Input length 131393 exceeds the maximum allowed input length of 131,040 tokens.", 131_040),
        (
            400,
            "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575)",
            1048575,
        ),
        (400, "Range of input length should be [1, 129024]", 129_024),
        (400, "The input (9000 tokens) is longer than the model's context length (4096 tokens).", 4096),
        (400, "Input is too long for requested model.", None),
        (400, "Prompt exceeds max length", None),
        (429, TPM.format(45000), 30_000),
        (413, TPM.format(45000), 30_000),
    ],
)
def test_an_overflow_and_the_window_that_it_states(status, words, window):
    error = failure(status, {"error": {"message": words}})
    assert (error.kind, error.context_window) == ("overflow", window)


def test_a_request_within_the_tokens_per_minute_only_has_to_wait():
    assert failure(429, {"error": {"message": TPM.format(9000)}}).kind == "rate_limit"


def test_the_message_is_one_bounded_line_with_the_upstream_reason():
    body = {
        "error": {"message": "Provider returned error", "metadata": {"raw": "over\nloaded" + "!" * 10**6}}
    }
    message = str(failure(502, body))
    assert message.startswith("HTTP 502: Provider returned error: over loaded")
    assert len(message) < 700


BOTH = {"x-ratelimit-reset-requests": "6m0s", "x-ratelimit-reset-tokens": "1.5s"}


@pytest.mark.parametrize(
    ("headers", "error", "wait"),
    [
        ({"retry-after": "30"} | BOTH, {}, 30),
        ({"retry-after": "1", "retry-after-ms": "250"}, {}, 0.25),
        ({"retry-after": "Fri, 15 Jan 2027 08:01:00 GMT"}, {}, 60),
        ({"retry-after": "Mon, 01 Jan 2001 00:00:00 GMT"}, {}, 0),
        ({"retry-after": "9" * 400}, {}, 31 * 86400),
        ({"retry-after": "soon"}, {}, None),
        ({"retry-after": "nan"}, {}, None),
        (BOTH | {"x-ratelimit-remaining-requests": "0"}, {}, 360),
        (BOTH | {"x-ratelimit-remaining-requests": "7"}, {}, 1.5),
        ({"x-ratelimit-reset": str(NOW + 90)}, {}, 90),
        ({}, {"metadata": {"headers": {"X-RateLimit-Reset": (NOW + 90) * 1000}}}, 90),
        ({}, {"details": [{"retryDelay": "12s"}]}, 12),
        ({}, {"type": "usage_limit_reached", "resets_at": NOW + 3600}, 3600),
        (BOTH, {"type": "insufficient_quota"}, None),
    ],
)
def test_retry_at(monkeypatch, headers, error, wait):
    monkeypatch.setattr(time, "time", lambda: NOW)
    assert failure(429, {"error": error}, headers).retry_at == (None if wait is None else NOW + wait)
