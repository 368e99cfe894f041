"""Metrics that are read off the replica's state when they are asked for."""

import time
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from loramux.app.api.serving.service import Service
from loramux.app.common.log_relay import relay
from loramux.app.common.messages import PAGE_SIZE
from loramux.app.common.priority import NORMAL


def gauge(name: str, help: str, value: float, **labels: object) -> Metric:
    family = GaugeMetricFamily(name, help, labels=list(labels))
    family.add_metric([str(label) for label in labels.values()], value)
    return family


def by_tier(kind: type[GaugeMetricFamily | CounterMetricFamily], name: str, help: str, *values: float) -> Metric:
    family = kind(name, help, labels=["tier"])
    for tier, value in zip(("device", "host"), values, strict=True):
        family.add_metric([tier], value)
    return family


def replica_metrics(service: Service) -> Iterator[Metric]:
    engine, registry = service.engine, service.registry
    load, host, outages = engine.load, registry.residents.host, registry.outages
    yield gauge("loramux_sequences_waiting", "Admitted, and not in the batch.", service.admission.waiting())
    yield gauge("loramux_sequences_running", "In the batch.", load.running)
    yield gauge("loramux_paused", "1 while a trainer has paused it.", service.controller.paused)
    yield gauge("loramux_asleep", "1 while it has released memory.", bool(service.controller.released))
    yield gauge("loramux_buffered_bytes", "Bodies of open requests, and unread replies.", service.buffers.total)
    yield gauge("loramux_kv_pages", f"Pages of {PAGE_SIZE} tokens in the KV cache.", engine.pages)
    yield gauge("loramux_kv_pages_used", "The part of them that sequences hold.", load.used_pages)
    spill = load.host_kv
    yield gauge("loramux_host_kv_pages", "Pages that the prefix cache's host tier has room for.", spill.pages)
    yield gauge("loramux_host_kv_pages_used", "The part of them that hold a prefix.", spill.used_pages)
    yield CounterMetricFamily("loramux_host_kv_spilled_pages", "Pages copied to the host.", spill.spilled_pages)
    yield CounterMetricFamily("loramux_host_kv_restored_pages", "Pages copied back.", spill.restored_pages)
    yield CounterMetricFamily("loramux_steps", "Steps of the engine.", load.steps)
    yield CounterMetricFamily("loramux_guessed_tokens", "Draft tokens that took a row of a step.", load.draft_tokens)
    yield CounterMetricFamily("loramux_preemptions", "Sequences that lost their pages.", load.preemptions)
    preemptions = CounterMetricFamily("vllm:num_preemptions", "The same, as TRL reads it.", labels=["model_name"])
    preemptions.add_metric([service.settings.served_model_name], load.preemptions)
    yield preemptions
    for name, help, *values in (
        ("adapters", "Adapters and mixes in memory.", len(engine.on_device), len(host.entries)),
        ("adapter_bytes", "The memory that they take.", load.adapter_bytes, host.extents.used),
        ("adapter_budget_bytes", "The memory for them.", registry.residents.device_budget or 0, host.extents.size),
    ):
        yield by_tier(GaugeMetricFamily, f"loramux_{name}", help, *values)
    yield by_tier(CounterMetricFamily, "loramux_adapter_loads", "Copies made.", engine.loads, host.loads)
    yield by_tier(CounterMetricFamily, "loramux_adapter_evictions", "Copies freed.", engine.evictions, host.evictions)
    yield gauge("loramux_store_reachable", "0 while the store does not answer.", registry.outages.reachable)
    yield CounterMetricFamily("loramux_stale_reads", "Requests given the version last seen.", outages.stale_reads)
    yield relay.metric()
    if registry.residency:
        yield gauge(
            "loramux_redis_reachable", "0 while residency shows only this replica.", registry.residency.reachable
        )


def gateway_metrics(service: Service) -> Iterator[Metric]:
    """What Kubernetes' Gateway API Inference Extension routes by, under vLLM's names. It asks 20 times a second."""
    engine, model = service.engine, service.settings.served_model_name
    used = engine.load.used_pages / max(engine.pages, 1)
    waiting = service.admission.waiting(NORMAL)  # a gateway must not turn people away for work that would yield to them
    yield gauge("vllm:num_requests_waiting", "Sequences that wait, but for low priorities.", waiting, model_name=model)
    yield gauge("vllm:num_requests_running", "Sequences in the batch.", engine.load.running, model_name=model)
    yield gauge("vllm:kv_cache_usage_perc", "The share of pages in use, from 0 to 1.", used, model_name=model)
    pages = engine.most_pages
    sizes = {"block_size": PAGE_SIZE, "num_gpu_blocks": pages, "kv_cache_size_tokens": pages * PAGE_SIZE}
    yield gauge("vllm:cache_config_info", "The KV cache.", 1, **sizes)
    yield adapter_affinity(service)


def adapter_affinity(service: Service) -> Metric:
    """A gateway takes a replica to have room while it lists fewer than `max_lora`. Ours is a budget of bytes."""
    residents, on_device = service.registry.residents, service.engine.on_device
    entries = [entry for entry in residents.host.entries.values() if entry.holds or entry.key in on_device]
    plain = [entry for entry in entries if not entry.is_mix]
    running = {id for entry in plain if entry.key in on_device for id in entry.versions}
    waiting = {id for entry in plain if entry.key not in on_device for id in entry.versions}
    sizes = [entry.size for entry in entries if entry.size]
    free = (residents.device_budget or 0) - sum(entry.size for entry in entries if entry.holds)
    room = max(free, 0) * len(sizes) // sum(sizes) if sizes else service.engine.settings.max_running
    return gauge(
        "vllm:lora_requests_info",
        "Adapters on the device and on their way there. The value is the time.",
        time.time(),
        max_lora=len(running | waiting) + room,
        running_lora_adapters=",".join(sorted(running)),
        waiting_lora_adapters=",".join(sorted(waiting)),
    )
