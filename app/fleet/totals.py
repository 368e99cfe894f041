"""The whole fleet's /status, /metrics and /admin/splits, from those of its replicas."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import msgspec
from prometheus_client import Metric
from prometheus_client.parser import text_string_to_metric_families

from loramux.app.api.metrics.canary import SplitReport
from loramux.app.api.metrics.routes import render
from loramux.app.common.log_relay import relay

NOT_SUMMED: dict[str, Callable[..., Any]] = {"max_context": min, "vocab_size": min, "store_reachable": all}


def total_status(replies: dict[str, bytes]) -> bytes:
    each = [msgspec.json.decode(reply, type=dict[str, Any]) for reply in replies.values()]
    total = each[0] | {"replica": ",".join(sorted(replies))}
    for name, value in each[0].items():
        if name in NOT_SUMMED or type(value) is int:
            total[name] = NOT_SUMMED.get(name, sum)(status[name] for status in each)
    if "speculation" in total:
        total["speculation"] = gains = defaultdict[str, Counter[str]](Counter)
        for status in each:
            for adapter, counts in status["speculation"].items():
                gains[adapter].update(counts)
    return msgspec.json.encode(total)


def total_splits(replies: dict[str, bytes]) -> bytes:
    total, *others = (msgspec.json.decode(reply, type=SplitReport) for reply in replies.values())
    for report in others:
        total.add(report)
    return msgspec.json.encode(total)


def total_metrics(replies: dict[str, bytes]) -> bytes:
    """Every sample gets the label `replica`. A sum would go down when a replica is replaced."""
    families: dict[str, Metric] = {}
    texts = {name: reply.decode() for name, reply in replies.items()} | {"ingress": render([relay.metric()])}
    for replica, text in texts.items():
        for family in text_string_to_metric_families(text):
            labelled = [sample._replace(labels=sample.labels | {"replica": replica}) for sample in family.samples]
            family.samples = []
            families.setdefault(family.name, family).samples.extend(labelled)
    return render(families.values()).encode()
