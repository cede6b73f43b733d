"""A session's news as server-sent events."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

import anyio
from fastapi import Response
from fastapi.sse import KEEPALIVE_COMMENT, format_sse_event
from starlette.types import Receive, Scope, Send

from veil.core.encoding import dumps
from veil.core.errors import StoreError
from veil.core.events import Recorded
from veil.runtime.events import News, Reset
from veil.server import markdown

MAX_STREAMS = 100
_PING_SECONDS = 15


class EventStream(Response):
    """Nothing is read ahead: a client that stops reading holds up this stream alone."""

    media_type = "text/event-stream"

    def __init__(self, news: AsyncGenerator[News], with_markdown: bool) -> None:
        self.status_code, self.background = 200, None
        self.init_headers()
        self._news, self._with_markdown = news, with_markdown

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(data: bytes) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": True})

        async def ping() -> None:
            while True:
                await anyio.sleep(_PING_SECONDS)
                await write(KEEPALIVE_COMMENT)

        async def notice_leaving() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            group.cancel_scope.cancel()

        async def notice_closing() -> None:
            await scope["app"].state.closing.wait()
            group.cancel_scope.cancel()

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        async with anyio.create_task_group() as group, aclosing(self._news) as feed:
            group.start_soon(ping)
            group.start_soon(notice_leaving)
            group.start_soon(notice_closing)
            try:
                async for news in feed:
                    await write(await self._encode(news))
            except StoreError as error:
                await write(format_sse_event(comment=str(error)))  # the client tries again
            group.cancel_scope.cancel()
        await send({"type": "http.response.body"})

    async def _encode(self, news: News) -> bytes:
        if not isinstance(news, Recorded):
            id = "0" if isinstance(news, Reset) else None
            return format_sse_event(event=news.type, data_str=dumps(news), id=id)
        message = news.message
        data: dict[str, object] = {"message": message, "type": news.type}
        if self._with_markdown and message.role == "assistant" and message.text:
            data["markdown"] = await anyio.to_thread.run_sync(markdown.tree, message.text)
        return format_sse_event(event=news.type, data_str=dumps(data), id=str(message.seq))
