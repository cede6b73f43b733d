"""The API, the page and the guard, put together."""

from importlib import metadata
from pathlib import Path

import anyio
from fastapi import APIRouter, FastAPI, HTTPException, Response, Security
from fastapi.security import HTTPBearer
from starlette.types import ASGIApp

from veil.runtime.runtime import Runtime
from veil.server.guard import Guard
from veil.server.repeats import Repeats
from veil.server.replies import PROBLEMS, report_failures
from veil.server.routes import batches, files, messages, page, sessions, setup, tasks

_STATIC = Path(__file__).with_name("static")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}

_INTRODUCTION = r"""Start a task, and follow it to its end. `VEIL_TOKEN` is what follows `#token=` in the
link that `veil serve` prints.

```
api=http://127.0.0.1:8345/v1 auth="Authorization: Bearer $VEIL_TOKEN"
task=$(curl -sS "$api/tasks" -H "$auth" -d '{"prompt": "Say what this project does"}' | cut -d '"' -f 4)
curl -sSN "$api/tasks/$task/events" -H "$auth"
```

The first reply is the task, which starts with its `task_id`. The last event is a `state`, whose `task`
has the `status` and the `output`.

Lists are arrays. If there is more, a `Link` header gives the next page. A POST that is sent again within an
hour, with the same `Idempotency-Key` header, gets the first reply and acts only once."""

_page = APIRouter(include_in_schema=False)


@_page.get("/static/{name}")
async def _file(name: str) -> Response:
    found = next((path for path in _STATIC.iterdir() if path.name == name), None)
    if found is None or found.suffix not in _MEDIA_TYPES:
        raise HTTPException(404)
    return Response(found.read_bytes(), media_type=_MEDIA_TYPES[found.suffix])


@_page.get("/")
async def _index() -> Response:
    return await _file("index.html")


@_page.get("/docs")
async def _reference() -> Response:
    """FastAPI's own pages load their scripts from a CDN."""
    return await _file("reference.html")


def application(runtime: Runtime, token: str, closing: anyio.Event) -> ASGIApp:
    """Setting `closing` ends the event streams, which would otherwise keep the server open."""
    app = FastAPI(
        title="Veil",
        version=metadata.version("veil"),
        description=_INTRODUCTION,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.runtime, app.state.closing = runtime, closing
    report_failures(app)
    # This only describes the token. The guard checks it, before any body is read.
    bearer = Security(HTTPBearer(scheme_name="token", auto_error=False))
    for routes in (sessions, messages, tasks, files, batches, setup, page):
        app.include_router(routes.router, prefix="/v1", responses=PROBLEMS, dependencies=[bearer])
    app.include_router(_page)
    return Guard(Repeats(app), token)
