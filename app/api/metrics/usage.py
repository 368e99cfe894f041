"""Requests, tokens and latencies by key and adapter.

Nothing here runs for a token. Tokens are read off the open requests when someone asks, and off each as it ends.
"""

import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics

from loramux.app.api.auth.callers import Caller
from loramux.app.api.metrics.canary import CanaryMetrics
from loramux.app.api.metrics.latency import BETWEEN_TOKENS, FIRST_TOKEN, WHOLE, latencies
from loramux.app.api.serving.context import RequestContext
from loramux.app.api.serving.request import GenerationRequest

BASE, MIX, UNKNOWN, OTHER = "(base)", "(mix)", "(unknown)", "(other)"  # no id has a bracket
IDLE = 600.0  # seconds until an adapter may lose its label to another; several scrapes have seen its last values
Labels = tuple[str, str]


@dataclass
class Totals:
    requests: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0


class UsageMetrics:
    """The Prometheus counters and histograms of requests, with a bounded number of adapter labels."""

    def __init__(self, max_labels: int, is_registered: Callable[[str], bool]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self.totals: defaultdict[Caller, Totals] = defaultdict(Totals)
        self.canaries = CanaryMetrics(max_labels, IDLE)
        self._max_labels, self._is_registered = max_labels, is_registered
        self._labelled: OrderedDict[Labels, float] = OrderedDict()  # when each was last used, oldest first

        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(name, help, labels, "loramux", registry=self.registry)

        def histogram(name: str, help: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(name, help, by, "loramux", registry=self.registry, buckets=buckets)

        by = "caller", "adapter"
        self._replies = counter("http_requests", "Requests that have ended, on any route.", "route", "status")
        self._requests = counter("requests", "Requests to generate, embed or tokenize that have ended.", *by, "outcome")
        self._tokens = (
            counter("prompt_tokens", "Tokens of prompts, once for each sequence.", *by),
            counter("cached_tokens", "Those prompt tokens that the prefix cache held.", *by),
            counter("generated_tokens", "New tokens.", *by),
            counter("accepted_tokens", "Those new tokens that were accepted draft tokens.", *by),
        )
        self._latencies = (
            histogram("first_token_seconds", "Until the first token.", FIRST_TOKEN),
            histogram("token_seconds", "A request's mean between tokens.", BETWEEN_TOKENS),
            histogram("request_seconds", "Until a request has succeeded.", WHOLE),
        )

    def catch_up(self, open_requests: set[RequestContext]) -> None:
        for context in open_requests:
            self._count_tokens(context)

    def tokens_and_steps(self) -> dict[Labels, tuple[float, float]]:
        """New tokens, and the steps that gave them to their sequences. Each step gives one that was not guessed."""
        generated, accepted = (
            {(sample.labels["caller"], sample.labels["adapter"]): sample.value for sample in family.samples}
            for counter in self._tokens[2:]
            for family in counter.collect()
        )
        return {labels: (tokens, tokens - accepted[labels]) for labels, tokens in generated.items() if tokens}

    def end(self, context: RequestContext, route: str) -> None:
        self._replies.labels(route, context.status).inc()
        caller = context.caller
        if not context.uses_model:
            return
        self._count_tokens(context)
        self.totals[caller].requests += 1
        names = {self._name(caller, request) for request in context.requests} or {UNKNOWN}
        labels = self._labels(caller, names.pop() if len(names) == 1 else MIX)
        self._requests.labels(*labels, context.outcome).inc()
        for histogram, seconds in zip(self._latencies, latencies(context), strict=True):
            if seconds is not None:
                histogram.labels(*labels).observe(seconds)
        self.canaries.end(context)

    def _count_tokens(self, context: RequestContext) -> None:
        if not context.generation:
            return
        totals = self.totals[context.caller]
        for choice in context.generation.choices:
            if not (choice.ids or choice.finish):
                continue
            before = context.counted.get(choice, (0, 0, 0, 0))
            cached = max(choice.cached_tokens, before[1])
            now = len(choice.prompt.input_ids), cached, len(choice.ids), choice.accepted_tokens
            if now == before:
                continue
            context.counted[choice] = now
            totals.prompt_tokens += now[0] - before[0]
            totals.generated_tokens += now[2] - before[2]
            labels = self._labels(context.caller, self._name(context.caller, choice.prompt.request))
            for counter, new, old in zip(self._tokens, now, before, strict=True):
                counter.labels(*labels).inc(new - old)

    def _name(self, caller: Caller, request: GenerationRequest) -> str:
        """Only an id that is registered becomes a label, so that callers cannot make labels up."""
        if len(request.adapters) != 1:
            return MIX if request.adapters else BASE
        id = request.adapters[0][0].partition("@")[0]
        return id if caller.sees(id) and self._is_registered(id) else UNKNOWN

    def _labels(self, caller: Caller, name: str) -> Labels:
        labels, now = (caller.name, name), time.monotonic()
        if name in (BASE, MIX, UNKNOWN):
            return labels
        if labels not in self._labelled and len(self._labelled) >= self._max_labels:
            oldest = next(iter(self._labelled), None)
            if oldest is None or now - self._labelled[oldest] < IDLE:
                return caller.name, OTHER
            del self._labelled[oldest]
            for metric in self._requests, *self._tokens, *self._latencies:
                metric.remove_by_labels({"caller": oldest[0], "adapter": oldest[1]})
        self._labelled[labels] = now
        self._labelled.move_to_end(labels)
        return labels
