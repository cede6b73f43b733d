"""What only the web page asks for. It comes with the server, so these are no part of the API."""

from collections.abc import Sequence
from typing import Annotated, Literal

import anyio
from fastapi import APIRouter, Query

from veil.core.messages import JsonObject, Message
from veil.server import markdown
from veil.server.bodies import MAX_SEQ
from veil.server.replies import Json
from veil.server.routes.common import After, Id, TheRuntime

router = APIRouter(include_in_schema=False)

AgentName = Annotated[str | None, Query(max_length=200)]
Mode = Literal["chat", "task"]

_PAGE = 50


@router.get("/sessions/{session_id}/transcript")
async def show_transcript(
    runtime: TheRuntime,
    session_id: Id,
    after: After = 0,
    before: Annotated[int, Query(ge=0, le=MAX_SEQ)] = MAX_SEQ,
    forward: bool = False,
) -> Json:
    """The last of the messages in between or, with `forward`, the first. `more` says if any are left."""
    info = await runtime.sessions.get(session_id)
    found = await runtime.sessions.messages(info.session_id, after, _PAGE + 1, before, last=not forward)
    shown = found[:_PAGE] if forward else found[-_PAGE:]
    turns = await runtime.tasks.list(None, ids={m.task_id for m in shown if m.task_id})
    return Json(
        {
            "session": info,
            "task": await runtime.tasks.get(info.task_id) if info.task_id else None,
            "entries": await anyio.to_thread.run_sync(_entries, shown),
            "denied": [(task.task_id, denial.call.id) for task in turns for denial in task.denied],
            "more": len(found) > _PAGE,
        }
    )


def _entries(messages: Sequence[Message]) -> list[JsonObject]:
    return [
        {"message": m, "markdown": markdown.tree(m.text) if m.role == "assistant" and m.text else None}
        for m in messages
    ]


@router.get("/setup")
async def show_setup(
    runtime: TheRuntime,
    session_id: Annotated[str | None, Query(max_length=200)] = None,
    agent: AgentName = None,
    mode: Mode = "chat",
) -> Json:
    return Json(await runtime.setups.get(session_id, agent, mode))


@router.get("/commands")
async def list_first_commands(runtime: TheRuntime, agent: AgentName = None, mode: Mode = "chat") -> Json:
    """Those that a new session would have."""
    return Json(await runtime.setups.commands(None, agent, mode))
