"""Tasks, and the requests that they put to the user."""

from typing import Annotated

from fastapi import APIRouter, Path, Query

from veil.core.tasks import Task
from veil.runtime.approvals import Pending
from veil.server.bodies import Answer, NewTask, Options
from veil.server.replies import Json
from veil.server.routes.common import Attended, Id, ThePage, TheRuntime, TopLevel

router = APIRouter()


@router.get("/tasks", response_model=list[Task], tags=["tasks"])
async def list_tasks(
    runtime: TheRuntime,
    page: ThePage,
    session_id: Annotated[str | None, Query(max_length=200, description="Only this session's.")] = None,
    top_level: TopLevel = False,
) -> Json:
    """The newest first. The turns of a chat are listed only with `session_id`."""
    if session_id is not None:
        session_id = (await runtime.sessions.get(session_id)).session_id
    return page.reply(
        await runtime.tasks.list(page.wanted, page.offset, session_id=session_id, top_level=top_level)
    )


@router.post("/tasks", response_model=Task, status_code=202, tags=["tasks"])
async def create_task(runtime: TheRuntime, body: NewTask) -> Json:
    """Queue a task, and return it at once. If a call needs approval, the task is `waiting` until then."""
    task = await runtime.queue.submit(
        body.prompt,
        body.options(),
        agent=body.agent,
        session_id=body.session_id,
        images=await body.pictures(),
        worktree=body.worktree,
    )
    return Json(task, 202)


@router.get("/tasks/{task_id}", response_model=Task, tags=["tasks"])
async def show_task(runtime: TheRuntime, task_id: Id) -> Json:
    """As `veil task --json` prints it."""
    return Json(await runtime.tasks.get(task_id))


@router.post("/tasks/{task_id}/cancel", response_model=Task, tags=["tasks"])
async def cancel_task(runtime: TheRuntime, task_id: Id) -> Json:
    """Whichever process runs it. It can still be resumed."""
    return Json(await runtime.tasks.stop(task_id))


@router.post("/tasks/{task_id}/resume", response_model=Task, status_code=202, tags=["tasks"])
async def resume_task(
    runtime: TheRuntime, task_id: Id, body: Options | None = None, attended: Attended = False
) -> Json:
    """Carry it on from its stored messages. The options that are given replace those that it had."""
    return Json(await runtime.carry_on(task_id, (body or Options()).options(), attended=attended), 202)


@router.get("/approvals", response_model=list[Pending], tags=["approvals"])
async def list_approvals(
    runtime: TheRuntime,
    page: ThePage,
    elsewhere: Annotated[bool, Query(description="Also list what other processes ask their users.")] = False,
) -> Json:
    """The calls that wait for approval, and the questions that wait for an answer."""
    others = await runtime.approvals.elsewhere() if elsewhere else []
    return page.cut([*await runtime.approvals.pending(), *others])


@router.post("/approvals/{approval_id}", response_model=Task, tags=["approvals"])
async def answer_approval(
    runtime: TheRuntime, approval_id: Annotated[str, Path(max_length=200)], body: Answer
) -> Json:
    """The task then goes on. A second answer gets 404."""
    return Json(await runtime.approvals.answer(approval_id, body.given()))
