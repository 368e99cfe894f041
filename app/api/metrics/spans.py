"""A request's spans. All but its own are made when it ends, from its timeline, so a trace costs a stream nothing.

Attributes have the names of OpenTelemetry's conventions for HTTP and GenAI. None holds a prompt, a reply or a key.
"""

import re
import time
from typing import TYPE_CHECKING, Any

from loramux.app.api.serving.context import RequestContext
from loramux.app.api.serving.generation import Generation
from loramux.app.api.serving.request import Chat, GenerationRequest
from loramux.app.api.serving.timeline import Timeline
from loramux.app.common.tracer import Attributes, Headers, Tracer
from loramux.app.registry.store.ids import MAX_ID

if TYPE_CHECKING:
    from opentelemetry.trace import Span

TRACEPARENT = re.compile(rb"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
MOST_LISTED = 16  # adapters or finish reasons in an attribute


class RequestTrace:
    """The spans of one HTTP request."""

    def __init__(self, tracer: Tracer, context: RequestContext, scope: Any, base_model: str) -> None:
        self._tracer, self._context, self._scope, self._base_model = tracer, context, scope, base_model
        self._epoch = time.time_ns() - int(time.monotonic() * 1e9)
        self._span = tracer.start_request(scope["method"], scope["headers"], self._nanoseconds(context.started))
        if self._span.is_recording():
            context.timeline = Timeline()

    @property
    def id(self) -> str | None:
        """None for a trace that is not kept."""
        return f"{self._span.get_span_context().trace_id:032x}" if self._context.timeline else None

    def end(self, route: str) -> None:
        context, now = self._context, time.monotonic()
        if not context.timeline:
            return
        self._add_stages(context.timeline, min(context.generated or now, now))
        if route:
            self._span.update_name(f"{self._scope['method']} {route}")
        found = {
            "url.scheme": self._scope["scheme"],
            "http.route": route,
            "http.response.status_code": context.status,
            "loramux.request.id": context.id,
            "loramux.caller": context.caller.name,
            "loramux.adapter.id": context.changed,
        }
        attributes: Attributes = {name: value for name, value in found.items() if value}
        if context.requests:
            attributes |= of_requests(context.requests, self._base_model)
        if context.generation:
            attributes |= of_generation(context.generation, context, self._base_model)
        self._end(self._span, now, attributes, interrupted=True)

    def _add_stages(self, timeline: Timeline, ended: float) -> None:
        """Each lasts until the next begins. The last that began lasts until the request `ended`, and has its error."""
        moments, generation = timeline.moments, self._context.generation
        first_output = generation.first_output if generation else 0.0

        def add(name: str, parent: "Span", start: float, end: float | None, attributes: Attributes) -> "Span":
            span = self._tracer.start_child(name, parent, self._nanoseconds(start))
            self._end(span, end or max(start, ended), attributes, interrupted=not end)
            return span

        parent = self._span
        if admitted := moments.get("admitted"):
            parent = add("prepare", self._span, admitted, moments.get("submitted"), {})
        for load in timeline.loads:
            add("adapter load", parent, load.start, load.end, {"gen_ai.request.model": joined(load.references)})
        if submitted := moments.get("submitted"):
            started = moments.get("started")
            queue = add("queue", self._span, submitted, started, {})
            if (on_device := moments.get("adapter_on_device")) and on_device <= (started or ended):
                add("adapter copy", queue, submitted, on_device, {})
            if started:
                add("prefill", self._span, started, first_output, {})
        if generation and first_output and any(choice.ids for choice in generation.choices):
            add("decode", self._span, first_output, None, {})

    def _end(self, span: "Span", at: float, attributes: Attributes, interrupted: bool) -> None:
        status, outcome = self._context.status, self._context.outcome
        failed = interrupted and outcome != "ok"
        is_fault = failed and not 400 <= status < 500 and outcome not in ("client_gone", "unauthorized")
        error: Attributes = {"error.type": outcome} if failed else {}
        self._tracer.end(span, attributes | error, is_fault, self._nanoseconds(at))

    def _nanoseconds(self, moment: float) -> int:
        return self._epoch + int(moment * 1e9)


def callers_trace_id(headers: Headers) -> str | None:
    """From W3C's `traceparent`. The log has it even when traces are off."""
    match = TRACEPARENT.match(dict(headers).get(b"traceparent", b""))
    return match[1].decode() if match else None


def of_requests(requests: list[GenerationRequest], base_model: str) -> Attributes:
    first = requests[0]
    operation = "chat" if isinstance(first.input, Chat) else "text_completion"
    if first.pooling:  # the conventions have no name for scores
        operation = "embeddings" if first.pooling.task == "embed" else first.pooling.task or "pooling"
    return {
        "gen_ai.provider.name": "loramux",
        "gen_ai.operation.name": operation,
        "gen_ai.request.model": joined([name for each in requests for name, _ in each.adapters]) or base_model,
    }


def of_generation(generation: Generation, context: RequestContext, base_model: str) -> Attributes:
    """Of a batch, the sampling options are its first prompt's."""
    first, choices = generation.prompts[0], generation.choices
    versions = list(dict.fromkeys(each for prompt in generation.prompts for each in prompt.versions))
    prompt_tokens, cached_tokens, generated_tokens, _ = context.tokens
    attributes: Attributes = {
        "gen_ai.response.id": generation.id,
        "gen_ai.response.model": joined([f"{id}@{version}" for id, version in versions]) or base_model,
        "gen_ai.usage.input_tokens": prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": cached_tokens,
        "loramux.sequences": len(choices),
    }
    if len(versions) == 1:
        attributes["loramux.adapter.id"], attributes["loramux.adapter.version"] = versions[0]
    if first.request.pooling:
        return attributes
    sampling = first.sampling
    attributes |= {
        "gen_ai.request.choice.count": first.request.sequences,
        "gen_ai.request.max_tokens": sampling.max_new_tokens,
        "gen_ai.request.temperature": float(sampling.temperature),
        "gen_ai.request.top_p": float(sampling.top_p),
        "gen_ai.usage.output_tokens": generated_tokens,
    }
    if reasons := [str(choice.finish) for choice in choices if choice.finish][:MOST_LISTED]:
        attributes["gen_ai.response.finish_reasons"] = reasons
    if generation.first_output:
        attributes["gen_ai.response.time_to_first_chunk"] = generation.first_output - context.started
    return attributes


def joined(references: list[str]) -> str:
    return ",".join(name[: 2 * MAX_ID] for name in list(dict.fromkeys(references))[:MOST_LISTED])
