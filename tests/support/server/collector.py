"""An OTLP receiver on loopback. It reads what it is sent with OpenTelemetry's own protobuf messages."""

import secrets
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tests.support.server.serving import wait_until

PARENT = "00f067aa0ba902b7"


@dataclass
class Received:
    trace: str
    id: str
    parent: str
    name: str
    start: int
    end: int
    is_server: bool
    is_error: bool
    attributes: dict
    resource: dict


def new_trace(sampled=True):
    """Its id, and the header of a caller whose span is PARENT."""
    id = secrets.token_hex(16)
    return id, {"traceparent": f"00-{id}-{PARENT}-0{int(sampled)}"}


def plain(value):
    found = getattr(value, kind := value.WhichOneof("value"))
    return list(map(plain, found.values)) if kind == "array_value" else found


def as_dict(attributes):
    return {each.key: plain(each.value) for each in attributes}


class Collector:
    def __init__(self):
        self.spans, self.bodies, self.environment = [], [], {}
        self.answering = threading.Event()
        self.answering.set()

    def take(self, request):
        self.bodies.append(request.SerializeToString())
        self.spans += [
            Received(
                *(id.hex() for id in (span.trace_id, span.span_id, span.parent_span_id)),
                span.name,
                span.start_time_unix_nano,
                span.end_time_unix_nano,
                span.kind == Span.SPAN_KIND_SERVER,
                span.status.code == Status.STATUS_CODE_ERROR,
                as_dict(span.attributes),
                as_dict(process.resource.attributes),
            )
            for process in request.resource_spans
            for scope in process.scope_spans
            for span in scope.spans
        ]

    def trace(self, id, servers=1):
        """Its spans by name, once they are all here: each server sends its own span last."""
        wait_until(lambda: sum(span.trace == id and span.is_server for span in list(self.spans)) == servers, 120)
        return {span.name: span for span in self.spans if span.trace == id}


@contextmanager
def collect():
    """Yields a Collector. A server with its `environment` sends it the traces that their callers have sampled."""
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert (self.path, self.headers["content-type"]) == ("/v1/traces", "application/x-protobuf")
            hangs = not collector.answering.is_set()  # asked first, so that a batch that a test has seen is not held
            collector.take(ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"]))))
            if hangs:
                collector.answering.wait()
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        collector.environment = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "600",  # so that no batch is sent twice
            "OTEL_TRACES_SAMPLER": "parentbased_always_off",
            "OTEL_BSP_SCHEDULE_DELAY": "50",
            "no_proxy": "127.0.0.1",
        }
        try:
            yield collector
        finally:
            collector.answering.set()
            server.shutdown()
