"""The tokens that a step gives a sequence with --speculate, for each adapter that has a label."""

from collections import defaultdict

from msgspec import Struct
from prometheus_client.core import GaugeMetricFamily, Metric

from loramux.app.api.auth.callers import Caller
from loramux.app.api.metrics.usage import UsageMetrics


class Gain(Struct):
    """An adapter's new tokens, and the steps that its sequences took for them. Replicas' counts add up."""

    tokens: int = 0
    steps: int = 0


def tokens_per_step(usage: UsageMetrics) -> Metric:
    help = "The mean of the new tokens that a step gave a sequence."
    family = GaugeMetricFamily("loramux_tokens_per_step", help, labels=["caller", "adapter"])
    for labels, (tokens, steps) in usage.tokens_and_steps().items():
        family.add_metric(labels, tokens / steps)
    return family


def gains(usage: UsageMetrics, asking: Caller) -> dict[str, Gain]:
    """By adapter: over all keys for the operator, and for any other key over its own requests."""
    found = defaultdict[str, Gain](Gain)
    for (caller, adapter), (tokens, steps) in usage.tokens_and_steps().items():
        if asking.operator or caller == asking.name:
            found[adapter].tokens += int(tokens)
            found[adapter].steps += int(steps)
    return dict(found)
