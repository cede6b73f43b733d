"""A session's conversation: reading it, following it, and taking part."""

from typing import Annotated, Any

import anyio
from fastapi import APIRouter, Header, HTTPException, Query, Request, Response

from veil.core.messages import Message
from veil.core.tasks import Task
from veil.runtime.runtime import Runtime
from veil.runtime.turn.commands import Command
from veil.server import markdown
from veil.server.bodies import MAX_SEQ, NewMessage, Said
from veil.server.events import MAX_STREAMS, EventStream
from veil.server.replies import Json
from veil.server.routes.common import After, Attended, Id, Limit, TheRuntime, linked

router = APIRouter(tags=["messages"])

LastEventId = Annotated[int | None, Header(ge=0, le=MAX_SEQ, description="Go on after this event.")]
_STREAM: dict[int | str, dict[str, Any]] = {
    200: {"content": {EventStream.media_type: {"schema": {"type": "string"}}}}
}


@router.get("/sessions/{session_id}/messages", response_model=list[Message])
async def list_messages(
    request: Request, runtime: TheRuntime, session_id: Id, after: After = 0, limit: Limit = 100
) -> Json:
    """The oldest first."""
    found = await runtime.sessions.messages(session_id, after, limit + 1)
    return linked(request, found, limit, after=found[:limit][-1].seq if found else after)


@router.post("/sessions/{session_id}/messages", response_model=Task, status_code=202)
async def send_message(
    runtime: TheRuntime, session_id: Id, body: NewMessage, attended: Attended = False
) -> Json:
    """Start a turn, which is returned as soon as it runs. What needs approval waits in /v1/approvals."""
    send = runtime.send_or_steer if body.steer else runtime.send
    images = await body.pictures()
    return Json(await send(session_id, body.prompt, body.options(), images, attended=attended), 202)


@router.get("/sessions/{session_id}/commands", response_model=list[Command])
async def list_commands(runtime: TheRuntime, session_id: Id) -> Json:
    """What a prompt can start with, after `/`: the user's commands and skills, and MCP servers' prompts."""
    return Json(await runtime.setups.commands(session_id, None, "chat"))


@router.post("/sessions/{session_id}/steer", response_model=Task, status_code=202)
async def steer_turn(runtime: TheRuntime, session_id: Id, body: Said) -> Json:
    """Give the running turn a message for its next step, whichever process runs it."""
    return Json(await runtime.tasks.steer(session_id, body.text), 202)


@router.post("/sessions/{session_id}/stop", response_model=Task)
async def stop_turn(runtime: TheRuntime, session_id: Id) -> Json:
    """Interrupt the running turn, whichever process runs it. It can be resumed."""
    task = await runtime.tasks.running_in(session_id)
    return Json(await runtime.tasks.stop(task.task_id, "interrupted"))


@router.get("/sessions/{session_id}/events", response_class=Response, responses=_STREAM)
async def follow_session(
    runtime: TheRuntime,
    session_id: Id,
    after: After = 0,
    last_event_id: LastEventId = None,
    markdown: Annotated[bool, Query(description="Add each answer as a tree of elements.")] = False,
) -> EventStream:
    """Server-sent events: each `message` once and in order, with its `seq` as the id, and a `state`
    whenever the session or its latest turn changes. A turn in this process adds passing events, such as
    `text_delta`."""
    info = await runtime.sessions.get(session_id)
    return _stream(
        runtime, info.session_id, None, after if last_event_id is None else last_event_id, markdown
    )


@router.get("/tasks/{task_id}/events", response_class=Response, responses=_STREAM)
async def follow_task(runtime: TheRuntime, task_id: Id, last_event_id: LastEventId = None) -> EventStream:
    """Server-sent events, as for a session, of this task alone. The stream ends when the task is neither
    queued nor running. Its last event is a `state`, whose `task` has the `status` and the `output`. If that
    is `waiting`, answer the request in /v1/approvals, and follow the task again."""
    task = await runtime.tasks.get(task_id)
    return _stream(runtime, task.session_id, task.task_id, last_event_id or 0, False)


@router.post("/markdown", include_in_schema=False)
async def parse_markdown(body: Said) -> Json:
    """For the page, while a reply is still being written."""
    return Json(await anyio.to_thread.run_sync(markdown.tree, body.text))


def _stream(
    runtime: Runtime, session_id: str, task_id: str | None, after: int, markdown: bool
) -> EventStream:
    if runtime.events.followers >= MAX_STREAMS:
        raise HTTPException(429, f"{MAX_STREAMS} event streams are open. Close one first.")
    return EventStream(runtime.events.follow(session_id, after, task_id), markdown)
