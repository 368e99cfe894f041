"""How long a request took, and the buckets that this is counted in."""

import time
from typing import NamedTuple

from loramux.app.api.serving.context import RequestContext

FIRST_TOKEN = 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60  # the histograms' buckets, in seconds
BETWEEN_TOKENS = 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.1, 0.25, 1
WHOLE = 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300


class Latencies(NamedTuple):
    """In seconds. Only a request that succeeded has the last two."""

    first_token: float | None = None
    between_tokens: float | None = None  # the mean
    whole: float | None = None


def latencies(context: RequestContext) -> Latencies:
    """Of a request that ends now."""
    generation, now = context.generation, time.monotonic()
    if not (generation and generation.first_output):
        return Latencies()
    first = generation.first_output - context.started
    if context.outcome != "ok":
        return Latencies(first)
    gaps = max(len(choice.ids) for choice in generation.choices) - 1
    between = ((context.generated or now) - generation.first_output) / gaps if gaps > 0 else None
    return Latencies(first, between, now - context.started)
