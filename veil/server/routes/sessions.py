"""Sessions: listing, searching and reshaping them."""

from dataclasses import asdict, dataclass
from typing import Annotated

from fastapi import APIRouter, Path, Query

from veil.core.asking import Request
from veil.core.messages import JsonObject
from veil.core.sessions import Branch, Match, Rewound, SessionInfo, SessionRecord
from veil.core.tasks import Status
from veil.server.bodies import MAX_SEQ, Forking, NewSession, Rewinding, SessionChanges
from veil.server.replies import Json
from veil.server.routes.common import Id, ThePage, TheRuntime, TopLevel
from veil.tools.processes import ProcessInfo

router = APIRouter(tags=["sessions"])


@dataclass(frozen=True, slots=True, kw_only=True)
class ListedSession(SessionInfo):
    status: Status | None
    pending: Request | None
    sleeping_until: float | None
    """These three are its latest turn's."""


@router.get("/sessions", response_model=list[ListedSession])
async def list_sessions(runtime: TheRuntime, page: ThePage, top_level: TopLevel = False) -> Json:
    """The most recently used first, from all folders."""
    found = await runtime.sessions.list(page.wanted, page.offset, top_level=top_level)
    latest = await runtime.tasks.list(None, ids=[info.task_id for info in found if info.task_id])
    turns = {task.session_id: task for task in latest}

    def listed(info: SessionInfo) -> ListedSession:
        turn = turns.get(info.session_id)
        state: JsonObject = {
            name: getattr(turn, name, None) for name in ("status", "pending", "sleeping_until")
        }
        return ListedSession(**asdict(info), **state)

    return page.reply(list(map(listed, found)))


@router.post("/sessions", response_model=SessionInfo, status_code=201)
async def create_session(runtime: TheRuntime, body: NewSession | None = None) -> Json:
    """An empty chat in the server's folder."""
    async with runtime.session(agent=body.agent if body else None, mode="chat") as session:
        await session.save()
        return Json(session.info, 201)


@router.get("/search", response_model=list[Match])
async def search_sessions(
    runtime: TheRuntime,
    page: ThePage,
    q: Annotated[str, Query(max_length=1000, description="No character is an operator.")],
) -> Json:
    """Sessions with a message that has all these words, or parts of words, the newest first."""
    return page.cut(await runtime.sessions.search(q, page.offset + page.wanted))


@router.get("/sessions/{session_id}", response_model=SessionRecord)
async def show_session(runtime: TheRuntime, session_id: Id) -> Json:
    """With all its messages, as `veil sessions show --json` prints it."""
    return Json(await runtime.sessions.record(session_id))


@router.patch("/sessions/{session_id}", response_model=SessionInfo)
async def rename_session(runtime: TheRuntime, session_id: Id, body: SessionChanges) -> Json:
    """Change its title or its choices. A new mode holds for a running turn too, from its next call."""
    if body.choices is not None:
        await runtime.choose(session_id, **body.choices.model_dump(exclude_unset=True))
    if body.title is not None:
        await runtime.sessions.rename(session_id, body.title)
    return Json(await runtime.sessions.get(session_id))


@router.delete("/sessions/{session_id}", response_model=SessionInfo)
async def delete_session(runtime: TheRuntime, session_id: Id) -> Json:
    """With its messages and tasks. What it cost stays in the usage report."""
    deleted = await runtime.sessions.delete(session_id)
    await runtime.pool.release(deleted.session_id)
    return Json(deleted)


@router.post("/sessions/{session_id}/fork", response_model=SessionInfo, status_code=201)
async def fork_session(runtime: TheRuntime, session_id: Id, body: Forking | None = None) -> Json:
    """A new session with a copy of the messages."""
    return Json(await runtime.sessions.fork(session_id, body.at if body else None), 201)


@router.post("/sessions/{session_id}/rewind", response_model=Rewound)
async def rewind_session(runtime: TheRuntime, session_id: Id, body: Rewinding | None = None) -> Json:
    """Take back messages, the changes that their turns made to files, or both."""
    body = body or Rewinding()
    return Json(await runtime.files.rewind(session_id, body.to, body.what, force=body.force))


@router.get("/sessions/{session_id}/tree", response_model=Branch)
async def show_tree(runtime: TheRuntime, session_id: Id) -> Json:
    """The session and those that its agent started, each with what it spent."""
    return Json(await runtime.sessions.tree(session_id))


@router.get("/sessions/{session_id}/processes", response_model=list[ProcessInfo])
async def list_processes(runtime: TheRuntime, session_id: Id) -> Json:
    """The commands that its agent has started in the background, if this server ran those turns."""
    return Json(await runtime.processes(session_id))


@router.post("/sessions/{session_id}/processes/{process_id}/stop", response_model=list[ProcessInfo])
async def stop_process(
    runtime: TheRuntime, session_id: Id, process_id: Annotated[int, Path(ge=0, le=MAX_SEQ)]
) -> Json:
    """With all that it has started. The agent is told."""
    await runtime.stop_process(session_id, process_id)
    return Json(await runtime.processes(session_id))
