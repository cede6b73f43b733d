"""What every request passes first. Whoever gets through can run shell commands."""

import json
import re
import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from veil.core.encoding import too_deep
from veil.server.replies import problem

MAX_BODY = 16 << 20
MAX_DEPTH = 64

_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d{1,5})?")
"""With any port, since a tunnel may change it."""
_PUBLIC = re.compile(r"/(docs|openapi\.json|static/[\w-]{1,40}\.\w{1,4})?", re.ASCII)
"""The page's own files, which hold no data. A browser must have them before it can send the token."""
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-store",
}


class _Refusal(Exception):
    def __init__(self, status: int, kind: str, message: str) -> None:
        headers = {"www-authenticate": "Bearer"} if status == 401 else None
        self.response = problem(status, kind, message, headers)


class Guard:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_hardened(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        request = Request(scope, receive)
        try:
            _check_sender(request.headers)
            if not (request.method in ("GET", "HEAD") and _PUBLIC.fullmatch(scope["path"])):
                self._check_token(request.headers)
            body = await _read(request) if request.method not in ("GET", "HEAD") else b""
        except _Refusal as refusal:
            return await refusal.response(scope, receive, send_hardened)
        except ClientDisconnect:
            return None
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_checked() -> Message:
            return unread.pop() if unread else await receive()

        # No other site can send the token, so a body need not be labelled as JSON, and `curl -d` works.
        MutableHeaders(scope=scope)["content-type"] = "application/json"
        return await self._app(scope, receive_checked, send_hardened)

    def _check_token(self, headers: Headers) -> None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if not secrets.compare_digest(token.strip().encode(), self._token) or scheme.lower() != "bearer":
            message = "Send `Authorization: Bearer TOKEN`, with $VEIL_TOKEN or the token that was printed."
            raise _Refusal(401, "unauthorized", message)


def _check_sender(headers: Headers) -> None:
    """Another site's page reaches loopback under its own name (DNS rebinding), or with its own Origin."""
    host = headers.get("host", "").lower()
    if not _LOOPBACK.fullmatch(host):
        raise _Refusal(403, "forbidden", "This server answers only as 127.0.0.1 or localhost.")
    if any(origin.lower() != f"http://{host}" for origin in headers.getlist("origin")):
        raise _Refusal(403, "forbidden", "This server answers no page but its own.")


async def _read(request: Request) -> bytes:
    too_large = _Refusal(413, "too_large", f"The body is larger than {MAX_BODY >> 20} MiB.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY:
            raise too_large
    return _plain_json(body) if body else b""


def _plain_json(body: bytearray) -> bytes:
    """The same value in UTF-8, if it holds nothing that JSON proper or a database cannot."""
    try:
        value = json.loads(body)
        if not too_deep(value, MAX_DEPTH):
            return json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        pass
    except UnicodeError:
        raise _Refusal(400, "invalid", "The body is not valid Unicode. Send UTF-8.") from None
    except ValueError as error:
        raise _Refusal(400, "invalid", f"The body is not valid JSON: {error}.") from None
    raise _Refusal(400, "invalid", f"The body is nested more than {MAX_DEPTH} levels deep.")
