"""The shared server's traces, as an OTLP receiver gets them. A fleet's are in tests/app/fleet/test_start.py."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from loramux.app.common import tracer
from loramux.app.common.startup import CannotStart
from tests.support.server.collector import PARENT, Collector, collect, new_trace
from tests.support.server.processes import fail_to_start
from tests.support.server.registry_rig import variant
from tests.support.server.serving import ADMIN_KEY, engine_paused, wait_until
from tests.support.server.shared import API_KEY

SECRET = "a secret of the caller's"
SHORT = {"prompt": "x", "max_new_tokens": 3, "ignore_eos": True}
CHAT = [{"role": "user", "content": SECRET}]
STAGES = ["prepare", "queue", "prefill", "decode"]
ONE_SPAN = """
import sys
from loramux.app.common.tracer import close_tracer, get_tracer
if tracer := get_tracer():
    tracer.end(tracer.start_request("GET", []), {}, is_fault=False)
close_tracer()
print(any(name.startswith("opentelemetry") for name in sys.modules))
"""


def traced(server, collector, path, body, method="POST"):
    id, headers = new_trace()
    reply = server.http.request(method, path, json=body, headers=headers)
    return reply, collector.trace(id)


def test_a_chat_has_its_stages_under_the_callers_span_and_its_id_in_the_log(server, world, client, collector, tmp_path):
    server.add("traced", world.root / "a")
    server.add("traced", variant(world.root / "a", world.root / tmp_path.name, 27))  # which the device has never had
    try:
        id, headers = new_trace()
        before = time.time_ns()
        asked = {"model": "traced", "messages": CHAT, "n": 2, "max_tokens": 5, "temperature": 0.5, "user": SECRET}
        reply = client.chat.completions.create(**asked, extra_body={"ignore_eos": True}, extra_headers=headers)
        spans = collector.trace(id)
    finally:
        server.http.delete("/admin/adapters/traced")

    root = spans.pop("POST /v1/chat/completions")
    assert (root.parent, root.is_error, root.resource["service.name"]) == (PARENT, False, "loramux")
    parents = dict.fromkeys(STAGES, root.id) | {"adapter load": spans["prepare"].id, "adapter copy": spans["queue"].id}
    assert {name: span.parent for name, span in spans.items()} == parents
    assert all(spans[one].end == spans[other].start for one, other in pairwise(STAGES))
    assert all(root.start <= span.start <= span.end <= root.end for span in spans.values())
    assert before - 10**9 < root.start < time.time_ns()  # by the clock of the wall

    expected = {
        "http.route": "/v1/chat/completions",
        "http.response.status_code": 200,
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "traced",
        "gen_ai.request.choice.count": 2,
        "gen_ai.request.max_tokens": 5,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.response.model": "traced@2",
        "gen_ai.response.finish_reasons": ["length", "length"],
        "gen_ai.usage.input_tokens": 2 * reply.usage.prompt_tokens,
        "gen_ai.usage.output_tokens": 10,
        "loramux.adapter.id": "traced",
        "loramux.adapter.version": 2,
        "loramux.caller": "api",
    }
    assert {name: root.attributes.get(name) for name in expected} == expected
    assert reply.id.endswith(root.attributes["gen_ai.response.id"])
    conventions = {value for name, value in vars(gen_ai_attributes).items() if name.startswith("GEN_AI_")}
    assert {name for name in root.attributes if name.startswith("gen_ai")} <= conventions
    assert not any(text.encode() in body for text in (SECRET, API_KEY, ADMIN_KEY) for body in collector.bodies)
    assert root.attributes["loramux.request.id"] in server.wait_for_log(rf"(?m)^.*\bRequest\b.*trace_id={id}.*\n")[0]


@pytest.mark.parametrize(
    ("path", "body", "operation", "stages"),
    [
        ("/generate", SHORT | {"stream": True}, "text_completion", STAGES),
        ("/generate", {"text": ["x"] * 20, "sampling_params": {"max_new_tokens": 2}}, "text_completion", STAGES),
        ("/generate_stream", {"inputs": "x", "parameters": {"max_new_tokens": 2}}, "text_completion", STAGES),
        ("/v1/responses", {"model": "a", "input": "x", "max_output_tokens": 16}, "chat", STAGES),
        ("/v1/messages", {"model": "a", "messages": CHAT, "max_tokens": 2, "stream": True}, "chat", STAGES),
        ("/inference/v1/generate", {"token_ids": [5], "sampling_params": {"max_tokens": 2}}, "text_completion", STAGES),
        ("/v1/embeddings", {"input": ["x", "y"]}, "embeddings", STAGES[:-1]),
    ],
)
def test_every_route_has_one_span_for_each_stage(server, collector, path, body, operation, stages):
    reply, spans = traced(server, collector, path, body)
    root = spans[f"POST {path}"]
    assert reply.status_code == 200 and root.attributes["gen_ai.operation.name"] == operation
    assert [span.name for span in collector.spans if span.parent == root.id] == stages
    assert not any("error.type" in span.attributes for span in spans.values())


def test_a_refusal_is_on_the_stage_that_it_ended_and_is_no_fault(server, collector):
    _, spans = traced(server, collector, "/generate", SHORT | {"adapter_id": "never-registered"})
    assert set(spans) == {"POST /generate", "prepare", "adapter load"}
    assert {(span.attributes["error.type"], span.is_error) for span in spans.values()} == {("adapter_not_found", False)}

    _, spans = traced(server, collector, "/classify", {"model": "a", "input": "x"})  # which has no head
    assert spans["POST /classify"].attributes["gen_ai.operation.name"] == "classify"
    assert "error.type" in spans["prepare"].attributes and "error.type" not in spans["adapter load"].attributes

    _, spans = traced(server, collector, f"/{ADMIN_KEY}", None, "GET")
    assert spans["GET"].attributes["error.type"] == "no_such_route" and ADMIN_KEY not in str(spans)


def test_a_client_that_leaves_while_it_waits_ends_the_queues_span(server, collector):
    id, headers = new_trace()
    body = json.dumps({"input_ids": [5], "max_new_tokens": 3})
    head = f"Authorization: Bearer {ADMIN_KEY}\r\ntraceparent: {headers['traceparent']}\r\nContent-Length: {len(body)}"
    wait_until(lambda: not server.http.get("/status").json()["sequences"])
    with engine_paused(server):
        with server.connect() as client:
            client.sendall(f"POST /generate HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
            wait_until(lambda: server.http.get("/status").json()["sequences"])
        spans = collector.trace(id)
    errors = {name: span.attributes.get("error.type") for name, span in spans.items()}
    assert errors == {"prepare": None, "queue": "client_gone", "POST /generate": "client_gone"}
    assert not any(span.is_error for span in spans.values())


def test_probes_and_unsampled_or_malformed_parents_make_no_span(server, collector):
    (unsampled, headers), (probed, probing) = new_trace(sampled=False), new_trace()
    assert server.http.post("/generate", json=SHORT, headers=headers | {"tracestate": SECRET}).is_success
    assert server.http.get("/ready", headers=probing).is_success
    assert server.http.post("/generate", json=SHORT, headers={"traceparent": SECRET, "baggage": SECRET}).is_success
    server.wait_for_log(f"trace_id={unsampled}")
    traced(server, collector, "/generate", SHORT)  # spans are sent in order
    assert not {unsampled, probed} & {span.trace for span in collector.spans}
    assert SECRET not in server.log()


def test_requests_do_not_wait_for_a_collector_that_hangs(server, collector):
    collector.answering.clear()
    try:
        first, headers = new_trace()
        assert server.http.post("/generate", json=SHORT, headers=headers).is_success
        wait_until(lambda: any(span.trace == first for span in collector.spans), 120)  # some may be in the next batch
        later = [new_trace() for _ in range(3)]
        assert all(server.http.post("/generate", json=SHORT, headers=headers).is_success for _, headers in later)
        assert not any(span.trace == later[0][0] for span in collector.spans)
    finally:
        collector.answering.set()
    assert all("decode" in collector.trace(id) for id, _ in later)


def one_span(**variables):
    """In a process of its own. Returns whether that has imported OpenTelemetry."""
    environment = os.environ | {"no_proxy": "127.0.0.1"} | variables
    return subprocess.check_output([sys.executable, "-c", ONE_SPAN], env=environment, timeout=300) == b"True\n"


def test_nothing_is_imported_when_traces_are_off():
    assert not one_span(OTEL_SERVICE_NAME="unused")


@pytest.mark.soak
def test_the_exit_does_not_wait_for_a_collector_that_never_answers():
    with collect() as collector:
        collector.answering.clear()
        assert one_span(**collector.environment | {"OTEL_TRACES_SAMPLER": "always_on"})


@pytest.mark.soak
def test_spans_are_sent_by_grpc_under_the_name_that_is_given():
    collector = Collector()

    class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            collector.take(request)
            return trace_service_pb2.ExportTraceServiceResponse()

    receiver = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Receiver(), receiver)
    endpoint = f"http://127.0.0.1:{receiver.add_insecure_port('127.0.0.1:0')}"
    receiver.start()
    try:
        variables = {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc", "OTEL_SERVICE_NAME": "mine"}
        wait_until(lambda: one_span(OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=endpoint, **variables) and collector.spans, 300)
    finally:
        receiver.stop(None)
    assert collector.spans[0].resource["service.name"] == "mine"


@pytest.fixture
def variables(monkeypatch):
    return lambda given: [monkeypatch.setenv(f"OTEL_{name}", value) for name, value in given.items()]


@pytest.mark.parametrize(
    ("given", "names"),
    [
        ({"EXPORTER_OTLP_ENDPOINT": "", "EXPORTER_OTLP_METRICS_ENDPOINT": "set"}, []),
        ({"EXPORTER_OTLP_ENDPOINT": "set", "TRACES_EXPORTER": "none"}, []),
        ({"EXPORTER_OTLP_ENDPOINT": "set", "SDK_DISABLED": "TRUE"}, []),
        ({"EXPORTER_OTLP_TRACES_ENDPOINT": "set"}, ["otlp_proto_http"]),
        ({"TRACES_EXPORTER": "otlp, console", "EXPORTER_OTLP_TRACES_PROTOCOL": "grpc"}, ["otlp_proto_grpc", "console"]),
    ],
)
def test_the_variables_choose_the_exporters(variables, given, names):
    variables(given)
    assert tracer.exporter_names() == names


@pytest.mark.parametrize(
    ("given", "cure"),
    [
        ({"TRACES_EXPORTER": "otlp", "EXPORTER_OTLP_PROTOCOL": "http/json"}, "Set it to http/protobuf or grpc"),
        ({"TRACES_EXPORTER": "jaeger"}, "Set it to otlp or none"),
        ({"TRACES_EXPORTER": "console", "BSP_MAX_QUEUE_SIZE": "-1"}, "max_queue_size.*Check the OTEL_ variables"),
    ],
)
def test_a_wrong_setting_is_named(variables, given, cure):
    variables(given)
    with pytest.raises(CannotStart, match=cure):
        tracer.get_tracer.__wrapped__()


def test_without_the_extra_the_start_fails_with_the_cure(model_folder, tmp_path, collector):
    hidden = tmp_path / "opentelemetry_exporter_otlp_proto_http-0.dist-info"  # takes the place of the installed one
    hidden.mkdir()
    (hidden / "METADATA").write_text("Name: opentelemetry-exporter-otlp-proto-http\nVersion: 0\n")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    assert "pip install '.[otel]'" in fail_to_start(model_folder, PYTHONPATH=path, **collector.environment)
