"""The user's own work in the threads that Veil made."""

from contextlib import suppress
from pathlib import Path

import anyio

from veil.core.errors import EngineError, NotFound
from veil.core.messages import Message
from veil_engines.codex import logfile, transcript
from veil_engines.codex.rpc import AppServerConnection, RpcRefused


def typed_since(position: logfile.Position, provider: str) -> list[Message]:
    """What the user has done in a thread of Veil's since then. This blocks."""
    log = logfile.file_of(position)
    with suppress(NotFound):
        if position not in ("", logfile.end(log)):
            log = logfile.latest(log)
            return transcript.read(log, provider, position, final=True, typed=True).messages
    return []


async def delete(rpc: AppServerConnection, thread_id: str) -> None:
    """Delete a thread of Veil's, unless the user has worked in it or that cannot be ruled out."""
    with suppress(EngineError, NotFound):
        log = await _log_of(rpc, thread_id)
        typed = await anyio.to_thread.run_sync(lambda: transcript.read(log, "", final=True, typed=True))
        if not typed.messages:
            await rpc.request("thread/delete", threadId=thread_id)


async def _log_of(rpc: AppServerConnection, thread_id: str) -> Path:
    try:
        return Path((await rpc.request("thread/read", threadId=thread_id))["thread"]["path"])
    except (RpcRefused, LookupError, TypeError) as error:
        raise NotFound(f"There is no Codex session {thread_id}. {error}") from None
