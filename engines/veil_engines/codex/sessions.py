"""The user's own Codex sessions, and their work in the threads that Veil made."""

from contextlib import suppress
from pathlib import Path

import anyio

from veil.core.engine import ForeignSession
from veil.core.errors import EngineError, NotFound
from veil.core.messages import JsonObject, Message
from veil_engines.codex import logfile, transcript
from veil_engines.codex.rpc import AppServerConnection, RpcRefused


async def list_all(rpc: AppServerConnection) -> list[ForeignSession]:
    """Newest first. Codex lists only threads that someone has typed in, which leaves Veil's own out."""
    query = {"modelProviders": [], "sourceKinds": ["cli", "vscode", "exec", "appServer"], "limit": 50}
    threads: list[JsonObject] = []
    cursor = None
    while True:
        page = await rpc.request("thread/list", cursor=cursor, sortKey="updated_at", **query)
        threads += page["data"]
        if not (cursor := page.get("nextCursor")):
            break
    return [
        ForeignSession(each["id"], each.get("name") or each["preview"], each.get("cwd"), each["updatedAt"])
        for each in threads
    ]


async def read(rpc: AppServerConnection, thread_id: str, provider: str) -> list[Message]:
    log = await _log_of(rpc, thread_id)
    return await anyio.to_thread.run_sync(lambda: transcript.read(log, provider, final=True).messages)


def typed_since(position: logfile.Position, provider: str, after: int = 0) -> list[Message]:
    """What the user has done in a thread of Veil's since then. This blocks."""
    log = logfile.file_of(position)
    with suppress(NotFound):
        if position not in ("", logfile.end(log)):
            log = logfile.latest(log)
            return transcript.read(log, provider, position, after=after, final=True, typed=True).messages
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
        raise NotFound(f"There is no Codex session {thread_id} to import. {error}") from None
