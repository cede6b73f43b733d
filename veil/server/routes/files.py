"""Changes to files: showing them, taking them back, and taking those of a racer or a worktree."""

from typing import Annotated

from fastapi import APIRouter, Query

from veil.core.changes import Changes
from veil.core.tasks import Task
from veil.server.bodies import Forcing, Picking
from veil.server.replies import Json
from veil.server.routes.common import Id, TheRuntime

router = APIRouter(tags=["files"])


@router.get("/sessions/{session_id}/diff", response_model=Changes)
async def show_diff(
    runtime: TheRuntime,
    session_id: Id,
    whole: Annotated[bool, Query(alias="all", description="Of all its turns together.")] = False,
) -> Json:
    """What `undo` would take back: the last turn that changed files. It works while a turn runs."""
    return Json(await runtime.files.diff(session_id, whole=whole))


@router.post("/sessions/{session_id}/undo", response_model=Changes)
async def undo_changes(runtime: TheRuntime, session_id: Id, body: Forcing | None = None) -> Json:
    """Take back the last turn that changed files, and return what that wrote. A conflict gets 409."""
    return Json(await runtime.files.undo(session_id, force=bool(body and body.force)))


@router.post("/sessions/{session_id}/redo", response_model=Changes)
async def redo_changes(runtime: TheRuntime, session_id: Id, body: Forcing | None = None) -> Json:
    """Take back the last undo."""
    return Json(await runtime.files.redo(session_id, force=bool(body and body.force)))


@router.get("/tasks/{task_id}/diff", response_model=Changes)
async def show_task_diff(
    runtime: TheRuntime,
    task_id: Id,
    provider: Annotated[str | None, Query(max_length=200, description="One of its racers.")] = None,
) -> Json:
    """What one turn changed, what a racer did, or all that is new in the task's worktree."""
    return Json(await runtime.files.task_diff(task_id, provider))


@router.post("/tasks/{task_id}/pick", response_model=Changes)
async def pick_racer(runtime: TheRuntime, task_id: Id, body: Picking) -> Json:
    """Take a racer's changes and messages, in place of any that were taken before."""
    return Json(await runtime.races.pick(task_id, body.provider, force=body.force))


@router.post("/tasks/{task_id}/apply", response_model=Changes)
async def apply_worktree(runtime: TheRuntime, task_id: Id, body: Forcing | None = None) -> Json:
    """Bring the changes in the task's worktree into the project, and remove the worktree."""
    return Json(await runtime.files.apply(task_id, force=bool(body and body.force)))


@router.post("/tasks/{task_id}/discard", response_model=Task)
async def discard_worktree(runtime: TheRuntime, task_id: Id) -> Json:
    """Delete the task's worktree and branch, with their changes."""
    return Json(await runtime.files.discard(task_id))
