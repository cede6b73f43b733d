"""How values and failures go out: Veil's own JSON, and one form of error."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.routing import Match
from starlette.types import Scope

from veil.core.changes import Conflict
from veil.core.encoding import dumps
from veil.core.errors import NotFound, NoTurn, SessionBusy, SettingsError, StoreError, UsageError, VeilError
from veil.core.tasks import Failure

_FAILURES = (
    (SettingsError, "settings", 409),
    (NotFound, "not_found", 404),
    (UsageError, "usage", 400),
    (SessionBusy, "busy", 409),
    (NoTurn, "idle", 409),
    (Conflict, "conflict", 409),
    (StoreError, "store", 503),
    (VeilError, "error", 409),
)
_MISTAKES_SHOWN = 5


@dataclass(frozen=True, slots=True)
class Problem:
    error: Failure


PROBLEMS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Problem, "description": "Refused. The message says why."},
    503: {"model": Problem, "description": "The database cannot be used."},
}


class Json(Response):
    """As `--json` prints it. Pydantic's encoder refuses the lone surrogates that a tool's output may hold."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return dumps(content).encode()


def problem(status: int, kind: str, message: str, headers: Mapping[str, str] | None = None) -> Json:
    return Json(Problem(Failure(kind, message)), status, headers)


def report_failures(app: FastAPI) -> None:
    @app.exception_handler(VeilError)
    async def expected(request: Request, error: VeilError) -> Json:
        kind, status = next((kind, status) for type, kind, status in _FAILURES if isinstance(error, type))
        return problem(status, kind, str(error))

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Json:
        mistakes = [
            f"{'.'.join(map(str, mistake['loc'][1:] or mistake['loc']))[:100]}: {mistake['msg']}."
            for mistake in error.errors()[:_MISTAKES_SHOWN]
        ]
        return problem(422, "invalid", " ".join(mistakes))

    @app.exception_handler(HTTPException)
    async def refused(request: Request, error: HTTPException) -> Json:
        missing = f"There is no {request.method} {request.scope['path'][:200]}. /docs lists the API."
        if error.status_code == 404:
            return problem(404, "not_found", missing)
        if error.status_code == 405:
            return problem(405, "method", missing, {"allow": _allowed(app, request.scope)})
        return problem(error.status_code, "refused", error.detail, error.headers)


def _allowed(app: FastAPI, scope: Scope) -> str:
    """FastAPI 0.168 names only the method of the first route that has the path."""

    def takes(method: str) -> bool:
        probe = {"type": "http", "path": scope["path"], "method": method, "headers": []}
        return any(route.matches(probe)[0] is Match.FULL for route in app.routes)

    return ", ".join(filter(takes, ("GET", "POST", "PATCH", "DELETE")))
