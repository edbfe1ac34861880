"""Prometheus metrics for the whole deployment. Every API process reports the same totals."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from hopmix.app.settings import Settings
from hopmix.models.card import Card, HopperCard, MixMatchCard
from hopmix.worker.metrics import HISTOGRAMS, SEPARATOR, Histogram
from hopmix.worker.queue.api_store import Figures

Totals = dict[tuple[str, ...], float]
"""One metric's totals, keyed by label values."""
RARE_REQUESTS, RARE_JOBS = ("busy", "error", "timeout", "unavailable"), ("failed", "timeout")


@dataclass
class Exposition:
    figures: Figures | None
    """None when Redis does not answer."""
    cards: Mapping[str, Card]
    settings: Settings

    def collect(self) -> Iterator[Metric]:
        yield _gauge("redis_up", "Whether this API process reaches Redis", self.figures is not None)
        if not (figures := self.figures):
            return
        totals: dict[str, Totals] = defaultdict(dict)
        # Start rare outcomes at 0, or Prometheus's `rate` would miss their first occurrence.
        for model, card in self.cards.items():
            match card:
                case HopperCard():
                    route = "translate"
                case MixMatchCard():
                    route = "zero-pair"
            totals["requests"] |= {(route, model, each): 0 for each in RARE_REQUESTS}
            totals["jobs"] |= {(model, each): 0 for each in RARE_JOBS}
        for field, total in sorted(figures.totals.items()):
            name, *labels = field.split(SEPARATOR)
            totals[name][tuple(labels)] = total
        for meter in HISTOGRAMS:
            yield _histogram(meter, totals[meter.name])

        cancelled = sum(n for (_, outcome), n in totals["jobs"].items() if outcome == "cancelled")
        counters: list[tuple[str, str, list[str], Totals]] = [
            ("requests", "HTTP requests", ["route", "model", "outcome"], totals["requests"]),
            ("jobs", "Ended jobs, watched or not", ["model", "outcome"], totals["jobs"]),
            ("retries", "Jobs begun again", [], totals["retries"] or {(): 0}),
            ("cancellations", "Jobs ended by a hang-up or a DELETE", [], {(): cancelled}),
        ]
        for name, help, labels, counts in counters:
            counter = CounterMetricFamily(f"hopmix_{name}", help, labels=labels)
            for values, count in counts.items():
                counter.add_metric(values, count)
            yield counter

        workers = figures.workers
        yield _gauge("queue_depth", "Jobs that no worker has taken", figures.queued)
        yield _gauge("unfinished_jobs", "Jobs accepted and not ended", figures.unfinished)
        yield _gauge("unfinished_jobs_limit", "HOPMIX_MAX_QUEUE", self.settings.max_queue)
        yield _gauge("held_bytes", "Bytes of Redis that are promised to jobs", figures.held_bytes)
        yield _gauge("held_bytes_limit", "HOPMIX_MAX_REDIS_BYTES", self.settings.max_redis_bytes)
        yield _gauge("running_chains", "Jobs that workers hold", sum(w.chains for w in workers))
        yield _gauge("workers", "Workers that are making progress", len(workers))
        memory = GaugeMetricFamily(
            "hopmix_device_memory_bytes",
            "The most that any worker holds on its device",
            labels=["device"],
        )
        for device in sorted({worker.device for worker in workers}):
            memory.add_metric([device], max(w.memory for w in workers if w.device == device))
        yield memory


def _gauge(name: str, help: str, value: float) -> Metric:
    return GaugeMetricFamily(f"hopmix_{name}", help, value)


def _histogram(meter: Histogram, totals: Totals) -> Metric:
    family = HistogramMetricFamily(f"hopmix_{meter.name}", meter.help, labels=meter.labels)
    for labels in dict.fromkeys(key[:-1] for key in totals):
        counts = accumulate(totals.get((*labels, str(bound)), 0) for bound in meter.bounds)
        buckets = list(zip(map(floatToGoString, meter.bounds), counts, strict=True))
        family.add_metric(labels, buckets, totals.get((*labels, "sum"), 0))
    return family
