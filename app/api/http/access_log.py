"""Around the whole app: each request gets an id, and at its end a line in the log, its metrics and its spans."""

import asyncio
import re
import secrets
import time
from collections.abc import Awaitable
from typing import Any

import structlog
from litestar.types import ASGIApp, Receive, Scope, Send

from loramux.app.api.metrics.spans import RequestTrace, callers_trace_id
from loramux.app.api.metrics.usage import UsageMetrics
from loramux.app.api.serving.choice import Prompt
from loramux.app.api.serving.context import RequestContext, current_context
from loramux.app.api.serving.request import Chat
from loramux.app.api.serving.service import Service
from loramux.app.common.tracer import get_tracer
from loramux.app.registry.store.ids import MAX_ID

log = structlog.get_logger()

ID_HEADER = b"x-request-id"
GIVEN_ID = re.compile(rb"[\w.:/+=-]{1,128}")
POLLED = {"/health", "/health_generate", "/ready", "/metrics", "/status"}
LOGGED_ADAPTERS = 16


class AccessLog:
    """ASGI middleware that opens the request context, and logs and counts the request at its end."""

    def __init__(self, app: ASGIApp, service: Service, usage: UsageMetrics) -> None:
        self._app, self._usage, self._open, self._buffers = app, usage, service.open_requests, service.buffers
        self._detail, self._base_model = service.settings.log_requests, service.settings.served_model_name
        self._tracer = get_tracer()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = dict(scope["headers"]).get(ID_HEADER, b"")
        context = RequestContext(
            given.decode() if GIVEN_ID.fullmatch(given) else secrets.token_hex(16), self._buffers, receive
        )

        def sending(message: Any) -> Awaitable[None]:  # no coroutine, as every token passes here
            if not context.status:
                context.status = message["status"]
                message["headers"] = [*message["headers"], (ID_HEADER, context.id.encode())]
            return send(message)

        trace, ids = None, {"request_id": context.id}
        if self._tracer and scope["path"] not in POLLED:
            trace = RequestTrace(self._tracer, context, scope, self._base_model)
        if trace_id := (trace and trace.id) or callers_trace_id(scope["headers"]):
            ids["trace_id"] = trace_id
        token = current_context.set(context)
        self._open.add(context)
        with structlog.contextvars.bound_contextvars(**ids):
            try:
                await self._app(scope, receive, sending)
            except BaseException as error:
                if not isinstance(error, asyncio.CancelledError):  # such as a panic in Rust, which uvicorn answers
                    context.status, context.refusal = context.status or 500, "internal_error"
                raise
            finally:
                current_context.reset(token)  # a connection can keep this context for as long as it lives
                context.release()
                route = scope.get("path_template", "")  # the path itself could hold anything, even a key
                self._open.remove(context)
                self._usage.end(context, route)
                if trace:
                    trace.end(route)
                if self._detail != "none" and (route not in POLLED or context.status not in (200, 503)):
                    log.info("Request", method=scope.get("method"), route=route, **self._describe(context))

    def _describe(self, context: RequestContext) -> dict[str, Any]:
        """The caller's own text goes in lists, whose items both formats escape."""
        line: dict[str, Any] = {
            "status": context.status,
            "outcome": context.outcome,
            "ms": since(context, time.monotonic()),
        }
        if context.caller.name:
            line["caller"] = context.caller.name
        if context.priority:
            line["priority"] = context.priority
        named = [context.changed] if context.changed else [id for asked in context.requests for id, _ in asked.adapters]
        if generation := context.generation:
            named = [f"{id}@{version}" for prompt in generation.prompts for id, version in prompt.versions]
            line["reply_id"] = generation.id
            if generation.first_output:
                line["first_token_ms"] = since(context, generation.first_output)
            line["prompt_tokens"], line["cached_tokens"], line["generated_tokens"], _ = context.tokens
            if self._detail == "prompts":
                line["prompts"] = [as_sent(prompt) for prompt in generation.prompts]
        if named:
            line["adapters"] = [name[: 2 * MAX_ID] for name in list(dict.fromkeys(named))[:LOGGED_ADAPTERS]]
        return line


def as_sent(prompt: Prompt) -> object:
    """One that was truncated is known only by its ids."""
    input = prompt.request.input
    return input.messages if isinstance(input, Chat) else input if isinstance(input, str) else prompt.input_ids


def since(context: RequestContext, moment: float) -> float:
    return round(1000 * (moment - context.started), 1)
