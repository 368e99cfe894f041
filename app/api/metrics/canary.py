"""What each version of a split tag has served, for Prometheus and for GET /admin/splits."""

import time
from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Iterator
from itertools import accumulate

from msgspec import Struct, field
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from loramux.app.api.metrics.latency import BETWEEN_TOKENS, FIRST_TOKEN, WHOLE, latencies
from loramux.app.api.serving.context import RequestContext
from loramux.app.registry.views import AdapterRecord

REPLY_TOKENS = 4, 16, 32, 64, 128, 256, 512, 1024, 4096, 16384
HISTOGRAMS = {
    "first_token_seconds": "Until the first token.",
    "token_seconds": "A request's mean between tokens.",
    "request_seconds": "Until a request has succeeded.",
    "reply_tokens": "The length of each choice that finished.",
}
LABELS = "adapter", "tag", "split", "version"
SplitKey = tuple[str, str, tuple[int, ...]]  # the id, the tag and its versions. Other weights continue the counts


class Distribution(Struct):
    """A histogram. `counts[n]` is of the values up to `bounds[n]` and above the bound before; the last has no bound."""

    bounds: tuple[float, ...]
    counts: list[int]
    sum: float

    @classmethod
    def over(cls, bounds: tuple[float, ...]) -> "Distribution":
        return cls(bounds, [0] * (len(bounds) + 1), 0)

    def observe(self, value: float | None) -> None:
        if value is not None:
            self.counts[bisect_left(self.bounds, value)] += 1
            self.sum += value

    def add(self, other: "Distribution") -> None:
        self.counts = [own + more for own, more in zip(self.counts, other.counts, strict=True)]
        self.sum += other.sum


class VersionFigures(Struct):
    """The requests that a split gave to one version, and that have ended."""

    outcomes: dict[str, int] = {}  # `ok`, or the error's code
    finish_reasons: dict[str, int] = {}
    first_token_seconds: Distribution = field(default_factory=lambda: Distribution.over(FIRST_TOKEN))
    token_seconds: Distribution = field(default_factory=lambda: Distribution.over(BETWEEN_TOKENS))
    request_seconds: Distribution = field(default_factory=lambda: Distribution.over(WHOLE))
    reply_tokens: Distribution = field(default_factory=lambda: Distribution.over(REPLY_TOKENS))

    def count(self, context: RequestContext, reference: str) -> None:
        self.outcomes[context.outcome] = self.outcomes.get(context.outcome, 0) + 1
        times = self.first_token_seconds, self.token_seconds, self.request_seconds
        for distribution, seconds in zip(times, latencies(context), strict=True):
            distribution.observe(seconds)
        for choice in context.generation.choices if context.generation else ():
            request = choice.prompt.request
            if choice.finish and not request.pooling and reference in dict(request.adapters):
                self.finish_reasons[choice.finish] = self.finish_reasons.get(choice.finish, 0) + 1
                self.reply_tokens.observe(len(choice.ids))

    def add(self, other: "VersionFigures") -> None:
        self.outcomes = dict(Counter(self.outcomes) + Counter(other.outcomes))
        self.finish_reasons = dict(Counter(self.finish_reasons) + Counter(other.finish_reasons))
        for name in HISTOGRAMS:
            getattr(self, name).add(getattr(other, name))


class SplitReport(Struct):
    """The figures of each of an id's tags that is split, by version."""

    id: str
    replicas: list[str]  # those whose requests are counted here
    tags: dict[str, dict[int, VersionFigures]]
    uncounted: list[str]  # tags whose requests some replica does not count, for lack of labels

    def add(self, other: "SplitReport") -> None:
        """A tag that has moved between the two readings keeps only this one's."""
        self.replicas = sorted(self.replicas + other.replicas)
        self.uncounted = sorted({*self.uncounted, *other.uncounted})
        for tag, versions in self.tags.items():
            if versions.keys() == other.tags.get(tag, {}).keys():
                for version, figures in versions.items():
                    figures.add(other.tags[tag][version])


class CanaryMetrics:
    """The figures of splits, for a bounded number of versions. A split has a place for all its versions, or none."""

    def __init__(self, max_versions: int, idle: float) -> None:
        """A split that has had no request for `idle` seconds gives way to another."""
        self._free, self._idle = max_versions, idle
        self._figures: dict[SplitKey, dict[int, VersionFigures]] = {}
        self._used: OrderedDict[SplitKey, float] = OrderedDict()  # when each last had a request, oldest first
        self._uncounted = 0

    def end(self, context: RequestContext) -> None:
        for reference, (id, tag, among, version) in context.draws.made.items() if context.draws else ():
            if (key := (id, tag, among)) not in self._figures:
                if not self._make_room(len(among)):
                    self._uncounted += 1
                    continue
                self._figures[key] = {each: VersionFigures() for each in among}
                self._free -= len(among)
            self._used[key] = time.monotonic()
            self._used.move_to_end(key)
            self._figures[key][version].count(context, reference)

    def report(self, record: AdapterRecord, replica: str) -> SplitReport:
        report = SplitReport(record.id, [replica], {}, [])
        for tag, target in record.tags.items():
            if isinstance(target, dict):
                figures = self._figures.get((record.id, tag, tuple(target)))
                report.tags[tag] = figures or {version: VersionFigures() for version in target}
                if not figures and self._givers(len(target)) is None:
                    report.uncounted.append(tag)
        return report

    def collect(self) -> Iterator[Metric]:
        def counter(name: str, help: str, by: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"loramux_version_{name}", help, labels=[*LABELS, by])

        requests = counter("requests", "Requests that a split gave to this version, and that have ended.", "outcome")
        finishes = counter("finishes", "Their choices that finished.", "reason")
        histograms = {
            name: HistogramMetricFamily(f"loramux_version_{name}", help, labels=LABELS)
            for name, help in HISTOGRAMS.items()
        }
        for (id, tag, among), versions in self._figures.items():
            for version, figures in versions.items():
                labels = [id, tag, ",".join(map(str, among)), str(version)]
                for family, counts in (requests, {"ok": 0} | figures.outcomes), (finishes, figures.finish_reasons):
                    for name, count in counts.items():
                        family.add_metric([*labels, name], count)
                for name, histogram in histograms.items():
                    values: Distribution = getattr(figures, name)
                    bounds = [*map(floatToGoString, values.bounds), "+Inf"]
                    histogram.add_metric(labels, list(zip(bounds, accumulate(values.counts), strict=True)), values.sum)
        yield from (requests, finishes, *histograms.values())
        yield CounterMetricFamily("loramux_version_uncounted", "Requests to splits that had no label.", self._uncounted)

    def _givers(self, versions: int) -> list[SplitKey] | None:
        """The idle splits that must go so that this many versions fit, or None if they cannot."""
        givers, free = [], self._free
        for key, used in self._used.items():
            if free >= versions or time.monotonic() - used < self._idle:
                break
            givers.append(key)
            free += len(self._figures[key])
        return givers if free >= versions else None

    def _make_room(self, versions: int) -> bool:
        givers = self._givers(versions)
        for key in givers or ():
            del self._used[key]
            self._free += len(self._figures.pop(key))
        return givers is not None
