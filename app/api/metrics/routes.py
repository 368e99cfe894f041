"""The routes that tell how a replica is: probes, /status, /metrics and /admin/splits."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

from litestar import Response, Router, get, route
from msgspec import UNSET, Struct, UnsetType
from prometheus_client import PROCESS_COLLECTOR, Metric, generate_latest

from loramux.app.api.auth.access import ADMIN, METRICS, NOBODY, OPEN
from loramux.app.api.metrics.canary import SplitReport
from loramux.app.api.metrics.gauges import gateway_metrics, replica_metrics
from loramux.app.api.metrics.speculation import Gain, gains, tokens_per_step
from loramux.app.api.metrics.usage import UsageMetrics
from loramux.app.api.serving.context import current_context
from loramux.app.api.serving.service import Service

EXPOSITION = "text/plain; version=0.0.4"


class OwnStatus(Struct, kw_only=True):
    """For a key that is limited to prefixes. The counts are of its own requests."""

    model: str
    max_context: int
    vocab_size: int
    replica: str
    store_reachable: bool
    admin: bool
    prefixes: tuple[str, ...]
    sequences: int
    requests: int
    prompt_tokens: int
    generated_tokens: int
    speculation: dict[str, Gain] | UnsetType = UNSET  # with --speculate, by adapter label


class Status(OwnStatus, kw_only=True):
    """For a key that sees every adapter. The counts are the replica's."""

    waiting: int
    running: int
    pages: int
    used_pages: int
    device_adapters: int
    device_adapter_bytes: int
    device_adapter_budget: int
    host_adapters: int
    host_adapter_bytes: int
    host_adapter_budget: int
    preemptions: int
    steps: int
    stale_reads: int


@dataclass
class Collected:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def monitoring_router(service: Service, usage: UsageMetrics) -> Router:
    engine, registry = service.engine, service.registry
    rendering, speculates = asyncio.Lock(), service.settings.engine.speculate > 0

    @route("/health", http_method=["GET", "HEAD"], opt=OPEN)
    async def health() -> dict[str, str]:
        """200 while the engine is loading or working, 503 once it is dead or stuck."""
        service.check_alive()
        return {"status": "alive"}

    @route("/ready", http_method=["GET", "HEAD"], opt=OPEN)
    async def ready() -> dict[str, str]:
        """200 while requests are served."""
        service.check_ready()
        return {"status": "ready"}

    @get("/status")
    async def status() -> Status | OwnStatus:
        """The model, and how busy this replica is."""
        asking = current_context.get().caller
        usage.catch_up(service.open_requests)
        counted = list(usage.totals.values()) if asking.sees_all else [usage.totals[asking]]
        own: dict[str, Any] = {
            "model": service.settings.served_model_name,
            "max_context": service.max_context,
            "vocab_size": service.tokenizers.base.model_vocab_size,
            "replica": registry.replica,
            "store_reachable": registry.outages.reachable,
            "admin": asking.admin,
            "prefixes": asking.prefixes,
            "requests": sum(totals.requests for totals in counted),
            "prompt_tokens": sum(totals.prompt_tokens for totals in counted),
            "generated_tokens": sum(totals.generated_tokens for totals in counted),
            "speculation": gains(usage, asking) if speculates else UNSET,
        }
        if not asking.sees_all:
            return OwnStatus(**own, sequences=service.admission.quota(asking).sequences)
        load, host = engine.load, registry.residents.host
        return Status(
            **own,
            sequences=service.admission.sequences,
            waiting=load.waiting,
            running=load.running,
            pages=engine.pages,
            used_pages=load.used_pages,
            device_adapters=len(engine.on_device),
            device_adapter_bytes=load.adapter_bytes,
            device_adapter_budget=registry.residents.device_budget or 0,
            host_adapters=len(host.entries),
            host_adapter_bytes=host.extents.used,
            host_adapter_budget=host.extents.size,
            preemptions=load.preemptions,
            steps=load.steps,
            stale_reads=registry.outages.stale_reads,
        )

    @get("/metrics", opt=METRICS, media_type="text/plain")
    async def metrics() -> Response[str]:
        """Prometheus metrics. With --gateway-metrics and no key, only the gauges that a gateway routes by."""
        if current_context.get().caller is NOBODY:
            return Response(render(gateway_metrics(service)), media_type=EXPOSITION)
        async with rendering:  # thousands of samples take too long for the event loop
            usage.catch_up(service.open_requests)
            state = [*gateway_metrics(service), *replica_metrics(service), *PROCESS_COLLECTOR.collect()]
            state += usage.canaries.collect()
            if speculates:
                state.append(tokens_per_step(usage))
            text = await asyncio.to_thread(render, chain(state, usage.registry.collect()))
        return Response(text, media_type=EXPOSITION)

    @get("/admin/splits", opt=ADMIN)
    async def splits(id: str) -> SplitReport:
        """For each of an adapter's tags that is split, what each of its versions has served."""
        return usage.canaries.report(await service.adapters().describe(id), registry.replica)

    return Router("/", route_handlers=[health, ready, status, metrics, splits])


def render(families: Iterable[Metric]) -> str:
    return generate_latest(Collected(families)).decode()
