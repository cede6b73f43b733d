"""What the operations share: the runtime behind them, and paging."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Header, Path, Query, Request

from veil.runtime.runtime import Runtime
from veil.server.bodies import MAX_SEQ
from veil.server.replies import Json

Limit = Annotated[int, Query(ge=1, le=1000, description="At most this many.")]
After = Annotated[int, Query(ge=0, le=MAX_SEQ, description="Start after the message with this `seq`.")]
TopLevel = Annotated[bool, Query(description="Leave out those of sub-agents, batches and schedules.")]
Id = Annotated[str, Path(max_length=200, description="The id, or any unique start of it.")]
Attended = Annotated[
    bool,
    Header(alias="Veil-Attended", description="A person watches, so inherited allow rules and modes apply."),
]


async def _runtime(request: Request) -> Runtime:
    runtime: Runtime = request.app.state.runtime
    return runtime


def linked(request: Request, items: Sequence[object], limit: int, **following: int) -> Json:
    """`limit` of the items. If there are more, a Link header has the query with `following` changed."""
    if len(items) <= limit:
        return Json(items)
    url = request.url.include_query_params(**following)
    return Json(items[:limit], headers={"link": f'<{url}>; rel="next"'})


@dataclass(frozen=True, slots=True)
class Page:
    request: Request
    limit: int
    offset: int

    @property
    def wanted(self) -> int:
        """One more than is shown, to learn whether a next page exists."""
        return self.limit + 1

    def reply(self, items: Sequence[object]) -> Json:
        """Of items that were read from `offset` on."""
        return linked(self.request, items, self.limit, offset=self.offset + self.limit)

    def cut(self, everything: Sequence[object]) -> Json:
        return self.reply(everything[self.offset :])


async def _page(
    request: Request,
    limit: Limit = 100,
    offset: Annotated[int, Query(ge=0, le=MAX_SEQ - 2000, description="Skip this many.")] = 0,
) -> Page:
    return Page(request, limit, offset)


TheRuntime = Annotated[Runtime, Depends(_runtime)]
ThePage = Annotated[Page, Depends(_page)]
