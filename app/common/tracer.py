"""A process's OpenTelemetry tracer, as the OTEL_ variables configure it. It is imported only if they ask for it."""

import logging
import os
import threading
import uuid
from collections.abc import Iterable
from functools import cache
from importlib.metadata import entry_points, version
from typing import TYPE_CHECKING

from loramux.app.common.startup import CannotStart

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter
    from opentelemetry.trace import Span

Headers = Iterable[tuple[bytes, bytes]]
Value = str | int | float | bool | list[str]
Attributes = dict[str, Value]

BY_PROTOCOL = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
EXIT_WAIT = 2.0  # seconds for the last spans to be sent. The SDK would give a collector that is down 30


class Tracer:
    """Makes spans, which a thread of the SDK sends in batches. A full queue drops them, and never waits."""

    def __init__(self, exporters: list["SpanExporter"]) -> None:
        from opentelemetry import propagate, trace
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        for name in "opentelemetry.trace", "opentelemetry.baggage":  # they would quote callers' malformed headers
            logging.getLogger(name).setLevel(logging.ERROR)
        own = {
            "service.name": "loramux",
            "service.version": version("loramux"),
            "service.instance.id": str(uuid.uuid4()),
        }
        resource = Resource.create(own).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for exporter in exporters:
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer, self._trace, self._propagate = self._provider.get_tracer("loramux"), trace, propagate

    def start_request(self, method: str, headers: Headers, start: int | None = None) -> "Span":
        """An HTTP server's span, under the one that the headers name. Times are nanoseconds since the epoch."""
        carrier: dict[str, list[str]] = {}
        for name, value in headers:
            carrier.setdefault(name.decode("latin-1"), []).append(value.decode("latin-1"))
        parent, kind = self._propagate.extract(carrier), self._trace.SpanKind.SERVER
        return self._tracer.start_span(method, parent, kind, {"http.request.method": method}, start_time=start)

    def start_child(self, name: str, parent: "Span", start: int) -> "Span":
        return self._tracer.start_span(name, self._trace.set_span_in_context(parent), start_time=start)

    def end(self, span: "Span", attributes: Attributes, is_fault: bool, end: int | None = None) -> None:
        """A fault is the server's own failure. A refusal or a client that has left is none."""
        span.set_attributes(attributes)
        if is_fault:
            span.set_status(self._trace.StatusCode.ERROR)
        span.end(end)

    def passed_on(self, span: "Span", headers: Headers) -> list[tuple[bytes, bytes]]:
        """The headers with `span` in the place of the caller's, for the next server."""
        own: dict[str, str] = {}
        self._propagate.inject(own, self._trace.set_span_in_context(span))
        kept = [(name, value) for name, value in headers if name.decode("latin-1") not in own]
        return kept + [(name.encode(), value.encode()) for name, value in own.items()]

    def close(self) -> None:
        closing = threading.Thread(target=self._provider.shutdown, name="tracer", daemon=True)
        closing.start()
        closing.join(EXIT_WAIT)


@cache
def get_tracer() -> Tracer | None:
    """None if traces are off. Raises CannotStart, so a server calls it early."""
    if not (names := exporter_names()):
        return None
    try:
        return Tracer([load_exporter(name) for name in names])
    except CannotStart:
        raise
    except Exception as error:  # the SDK has no class of its own for a wrong setting
        raise CannotStart(f"OpenTelemetry refuses its settings: {error}. Check the OTEL_ variables.") from error


def close_tracer() -> None:
    if tracer := get_tracer():
        tracer.close()


def exporter_names() -> list[str]:
    """Their entry points' names. Traces are on if the variables name an exporter or an endpoint."""
    names = setting("OTEL_TRACES_EXPORTER") or (otlp_setting("ENDPOINT") and "otlp")
    if names in ("", "none") or setting("OTEL_SDK_DISABLED") == "true":
        return []
    return [otlp_exporter() if name == "otlp" else name for name in map(str.strip, names.split(","))]


def otlp_exporter() -> str:
    protocol = otlp_setting("PROTOCOL") or "http/protobuf"
    if protocol not in BY_PROTOCOL:
        raise CannotStart(f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}. Set it to {' or '.join(BY_PROTOCOL)}.")
    return BY_PROTOCOL[protocol]


def load_exporter(name: str) -> "SpanExporter":
    for found in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = found.load()()
        return exporter
    if name not in (*BY_PROTOCOL.values(), "console"):
        raise CannotStart(f"OTEL_TRACES_EXPORTER names {name!r}, which is not installed. Set it to otlp or none.")
    raise CannotStart(
        "The OTEL_ variables ask for traces, which need the `otel` extra. Install it with `pip install '.[otel]'` or "
        "`uv sync --extra otel`, or set OTEL_TRACES_EXPORTER=none."
    )


def otlp_setting(name: str) -> str:
    return setting(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or setting(f"OTEL_EXPORTER_OTLP_{name}")


def setting(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
