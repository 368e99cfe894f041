"""The ingress's span of a request, which stands between the caller's and the replica's."""

from collections.abc import Iterator
from contextlib import contextmanager

import structlog

from loramux.app.api.http.access_log import POLLED
from loramux.app.api.metrics.spans import callers_trace_id
from loramux.app.common.tracer import Attributes, get_tracer
from loramux.app.fleet.relay import ProxyExchange


@contextmanager
def traced(exchange: ProxyExchange) -> Iterator[None]:
    """Inside it, the request's headers name this span as their parent, and the log has its trace's id."""
    tracer, scope = get_tracer(), exchange.scope
    if not tracer or scope["path"] in POLLED:
        yield
        return
    span = tracer.start_request(scope["method"], scope["headers"])
    scope["headers"] = tracer.passed_on(span, scope["headers"])
    try:
        with structlog.contextvars.bound_contextvars(trace_id=callers_trace_id(scope["headers"])):
            yield
    finally:
        found = {
            "url.scheme": scope["scheme"],
            "http.response.status_code": exchange.status,
            "loramux.replica": exchange.replica,
            "error.type": exchange.refusal,
        }
        attributes: Attributes = {name: value for name, value in found.items() if value}
        tracer.end(span, attributes, is_fault=exchange.status >= 500 or exchange.refusal == "replica_lost")
