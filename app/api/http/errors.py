"""Where errors become HTTP: RFC 9457 problem details."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import structlog
from litestar import Request, Response
from litestar.exceptions import HTTPException
from msgspec import Struct

from loramux.app.api.http.context import current_context
from loramux.app.common.errors import Problem

log = structlog.get_logger()

Shape = Callable[[Problem], Any]  # gives what is sent as JSON


class ProblemDetails(Struct):
    title: str
    status: int
    code: str
    detail: str


def details(problem: Problem) -> ProblemDetails:
    return ProblemDetails(HTTPStatus(problem.status).phrase, problem.status, problem.code, problem.detail)


def errors_as(shape: Shape) -> dict[str, Any]:
    """For a route's or a router's `opt`: its errors, the guard's included, have this body."""
    return {"shape": shape}


def answer_as(request: Request[Any, Any, Any], shape: Shape) -> None:
    """For a route that learns its protocol from the body: this request's errors have this shape from now on."""
    request.scope["state"]["shape"] = shape


def answer_error(request: Request[Any, Any, Any], error: Exception) -> Response[Any]:
    headers: dict[str, str] = {}
    if isinstance(error, Problem):
        problem = error
    elif isinstance(error, HTTPException) and error.status_code < 500:
        problem, headers = from_litestar(request, error), error.headers or {}
    else:
        log.error("A request failed", exc_info=error)
        problem = Problem(500, "internal_error", "The server failed on this request. Its log has the cause.")
    current_context.get().refusal = problem.code
    handler = request.scope.get("route_handler")
    shape = request.scope["state"].get("shape") or (handler and handler.opt.get("shape")) or details
    body = shape(problem)
    return Response(
        body,
        status_code=problem.status,
        media_type="application/problem+json" if isinstance(body, ProblemDetails) else "application/json",
        headers=headers_of(problem) | headers,
    )


def headers_of(problem: Problem) -> dict[str, str]:
    if problem.code in ("shutting_down", "client_timeout"):  # so that a retry can reach another replica
        return {"Retry-After": str(problem.retry_after), "Connection": "close"}
    if problem.status in (429, 503):
        return {"Retry-After": str(problem.retry_after)}
    return {"WWW-Authenticate": "Bearer"} if problem.status == 401 else {}


def from_litestar(request: Request[Any, Any, Any], error: HTTPException) -> Problem:
    if error.status_code in (404, 405):
        code = "no_such_route" if error.status_code == 404 else "method_not_allowed"
        route = f"{request.method} {request.scope['path'][:200]}"
        return Problem(error.status_code, code, f"There is no route {route}. GET /schema lists the routes.")
    fields = error.extra if isinstance(error.extra, list) else []
    detail = "; ".join(f"`{field.get('key')}`: {field.get('message')}" for field in fields) or error.detail
    return Problem(error.status_code, "invalid_request", detail)
