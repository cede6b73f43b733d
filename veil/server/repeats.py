"""A request that is sent again with the same `Idempotency-Key` gets the first reply, and acts only once."""

import hashlib
import time
from collections import OrderedDict
from dataclasses import dataclass, field

import anyio
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from veil.server.replies import problem

KEPT_SECONDS = 3600
MOST_KEPT = 1000
MAX_KEY = 200


@dataclass
class _Exchange:
    digest: bytes
    began: float
    reply: list[Message] = field(default_factory=list)
    """Stays empty unless the request succeeded, so that a refused one can be tried again."""
    ended: anyio.Event = field(default_factory=anyio.Event)


class Repeats:
    """It goes inside the guard, which hands on a body in one piece."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._exchanges = OrderedDict[tuple[str, str], _Exchange]()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        key = Headers(scope=scope).get("idempotency-key")
        if not key or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        if len(key) > MAX_KEY:
            refusal = problem(400, "invalid", f"The Idempotency-Key is longer than {MAX_KEY} characters.")
            return await refusal(scope, receive, send)
        request, name = await receive(), (scope["path"], key)
        digest = hashlib.sha256(request["body"]).digest()
        self._expire()
        while (first := self._exchanges.get(name)) and not first.ended.is_set():
            await first.ended.wait()
        if first is None:
            reply = await self._carry_out(name, digest, scope, request, receive)
        elif first.digest == digest:
            reply = first.reply
        else:
            words = "This was sent already, with the same Idempotency-Key but other contents or options."
            return await problem(422, "invalid", words)(scope, receive, send)
        for message in reply:
            await send(dict(message))
        return None

    async def _carry_out(
        self, name: tuple[str, str], digest: bytes, scope: Scope, request: Message, receive: Receive
    ) -> list[Message]:
        unread, reply = [request], list[Message]()

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        async def keep(message: Message) -> None:
            reply.append(message)

        exchange = self._exchanges[name] = _Exchange(digest, time.monotonic())
        try:
            await self._app(scope, receive_again, keep)
            if reply[0]["status"] < 400:
                exchange.reply = reply
            return reply
        finally:
            if not exchange.reply:
                self._exchanges.pop(name, None)
            exchange.ended.set()

    def _expire(self) -> None:
        while self._exchanges:
            name, oldest = next(iter(self._exchanges.items()))
            if len(self._exchanges) < MOST_KEPT and time.monotonic() - oldest.began < KEPT_SECONDS:
                return
            del self._exchanges[name]
