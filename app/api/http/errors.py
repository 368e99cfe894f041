"""Where errors become HTTP: the status and headers of each code, and the body in the route's protocol."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import structlog
from litestar import Request, Response
from litestar.exceptions import HTTPException
from msgspec import Struct

from loramux.app.api.serving.context import current_context
from loramux.app.common.errors import Problem

log = structlog.get_logger()

Shape = Callable[[Problem], Any]  # gives what is sent as JSON

STATUS = {
    "client_gone": 400,
    "context_length_exceeded": 400,
    "images_not_supported": 400,
    "invalid_adapter_id": 400,
    "invalid_grammar": 400,
    "invalid_if_match": 400,
    "invalid_image": 400,
    "invalid_label": 400,
    "invalid_messages": 400,
    "invalid_redis_url": 400,
    "invalid_request": 400,
    "invalid_source": 400,
    "invalid_tag": 400,
    "invalid_token": 400,
    "invalid_upload": 400,
    "json_too_deep": 400,
    "malformed_json": 400,
    "no_chat_template": 400,
    "not_supported": 400,
    "wrong_route": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "foreign_host": 403,
    "foreign_origin": 403,
    "outside_prefixes": 403,
    "adapter_not_found": 404,
    "model_not_found": 404,
    "no_such_route": 404,
    "source_not_found/load": 404,
    "tag_not_found": 404,
    "version_not_found": 404,
    "method_not_allowed": 405,
    "client_timeout": 408,
    "no_room_to_pin": 409,
    "source_changed": 409,
    "store_exists": 409,
    "store_format": 409,
    "store_of_another_base": 409,
    "store_unfit": 409,
    "version_retired": 410,
    "adapter_exists": 412,
    "version_mismatch": 412,
    "adapter_too_large": 413,
    "body_too_large": 413,
    "image_too_large": 413,
    "quota_exceeded": 413,
    "adapter_exceeds_memory": 422,
    "adapter_refused": 422,
    "adapter_too_large/device": 422,
    "adapters_do_not_mix": 422,
    "empty_prompt": 422,
    "grammar_failed": 422,
    "model_refused": 422,
    "no_valid_embedding": 422,
    "no_valid_score": 422,
    "no_valid_token": 422,
    "prompt_too_long": 422,
    "reply_too_large": 422,
    "source_not_found": 422,
    "source_outside_roots": 422,
    "source_unreadable": 422,
    "template_too_costly": 422,
    "tokenizer_failed": 422,
    "tokenizer_too_costly": 422,
    "host_memory_busy": 429,
    "queue_full": 429,
    "queue_timeout": 429,
    "rate_limited": 429,
    "server_busy": 429,
    "too_many_sequences": 429,
    "internal_error": 500,
    "aborted": 503,
    "base_unreadable": 503,
    "engine_failed": 503,
    "grammar_process_failed": 503,
    "host_memory_pinned": 503,
    "memory_unavailable": 503,
    "no_adapter_room": 503,
    "no_replica": 503,
    "not_ready": 503,
    "packer_stopped": 503,
    "replica_lost": 503,
    "shutting_down": 503,
    "source_unreachable": 503,
    "store_damaged": 503,
    "store_full": 503,
    "store_unreachable": 503,
    "template_process_failed": 503,
    "temporary_files_failed": 503,
    "tokenizer_process_failed": 503,
    "write_contention": 503,
}


class FixedStatus(Problem):
    """A Problem whose status is another's choice: Litestar's, or that of a protocol which we follow."""

    def __init__(self, status: int, code: str, detail: str) -> None:
        super().__init__(code, detail)
        self.status = status


def status_of(problem: Problem) -> int:
    return problem.status if isinstance(problem, FixedStatus) else STATUS[problem.kind]


class ProblemDetails(Struct):
    title: str
    status: int
    code: str
    detail: str


def details(problem: Problem) -> ProblemDetails:
    status = status_of(problem)
    return ProblemDetails(HTTPStatus(status).phrase, status, problem.code, problem.detail)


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
        problem = Problem("internal_error", "The server failed on this request. Its log has the cause.")
    current_context.get().refusal = problem.code
    handler = request.scope.get("route_handler")
    shape = request.scope["state"].get("shape") or (handler and handler.opt.get("shape")) or details
    body = shape(problem)
    return Response(
        body,
        status_code=status_of(problem),
        media_type=media_type_of(body),
        headers=headers_of(problem) | headers,
    )


def media_type_of(error_body: object) -> str:
    return "application/problem+json" if isinstance(error_body, ProblemDetails) else "application/json"


def headers_of(problem: Problem) -> dict[str, str]:
    if problem.code in ("shutting_down", "client_timeout"):  # so that a retry can reach another replica
        return {"Retry-After": str(problem.retry_after), "Connection": "close"}
    if status_of(problem) in (429, 503):
        return {"Retry-After": str(problem.retry_after)}
    return {"WWW-Authenticate": "Bearer"} if status_of(problem) == 401 else {}


def from_litestar(request: Request[Any, Any, Any], error: HTTPException) -> Problem:
    if error.status_code in (404, 405):
        detail = f"There is no route {request.method} {request.scope['path'][:200]}. GET /schema lists the routes."
        return Problem("no_such_route" if error.status_code == 404 else "method_not_allowed", detail)
    fields = error.extra if isinstance(error.extra, list) else []
    detail = "; ".join(f"`{field.get('key')}`: {field.get('message')}" for field in fields) or error.detail
    return FixedStatus(error.status_code, "invalid_request", detail)
