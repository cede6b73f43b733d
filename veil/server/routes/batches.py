"""Batches of tasks."""

from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Query

from veil.core.batches import Batch
from veil.core.tasks import Status, Task
from veil.server.bodies import NewBatch
from veil.server.replies import Json
from veil.server.routes.common import Id, ThePage, TheRuntime

router = APIRouter(tags=["batches"])


@dataclass(frozen=True, slots=True, kw_only=True)
class BatchTask(Task):
    input: Any
    """What its prompt was made from."""
    row: int
    """Its place in the input, from 1."""


@router.get("/batches", response_model=list[Batch])
async def list_batches(runtime: TheRuntime, page: ThePage) -> Json:
    """The newest first."""
    return page.reply(await runtime.batches.list(page.wanted, page.offset))


@router.post("/batches", response_model=Batch, status_code=202)
async def create_batch(runtime: TheRuntime, body: NewBatch) -> Json:
    """Queue one task for each prompt. Nobody is asked: a call that needs approval is denied."""
    batch = await runtime.batches.start(body.order(), body.items())
    await runtime.batches.hand_over(batch.batch_id)
    return Json(batch, 202)


@router.get("/batches/{batch_id}", response_model=Batch)
async def show_batch(runtime: TheRuntime, batch_id: Id) -> Json:
    return Json(await runtime.batches.get(batch_id))


@router.get("/batches/{batch_id}/tasks", response_model=list[BatchTask])
async def list_batch_tasks(
    runtime: TheRuntime,
    batch_id: Id,
    page: ThePage,
    status: Annotated[Status | None, Query(description="Only those with this status.")] = None,
) -> Json:
    """In the order of the input."""
    return page.reply(await runtime.batches.items(batch_id, page.wanted, page.offset, status))


@router.post("/batches/{batch_id}/resume", response_model=Batch, status_code=202)
async def resume_batch(runtime: TheRuntime, batch_id: Id) -> Json:
    """Go on with a paused batch."""
    await runtime.batches.hand_over(batch_id)
    return Json(await runtime.batches.get(batch_id), 202)


@router.post("/batches/{batch_id}/cancel", response_model=Batch)
async def cancel_batch(runtime: TheRuntime, batch_id: Id) -> Json:
    """Cancel every task of it that is not finished."""
    return Json(await runtime.batches.cancel(batch_id))
