"""A server's metrics, as /v1/status and Prometheus report them."""

import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, get_args

import msgspec
import numpy as np
from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from shortlist.api.reports import Latency, Percentiles, Status
from shortlist.api.schema import BUILT_IN_SOURCES, PLACEMENTS
from shortlist.engine.executor import Answered
from shortlist.engine.recall_audit import RecallAuditor
from shortlist.retrieval.pipeline import STAGES
from shortlist.server import logs
from shortlist.server.histogram import (
    UPPER_EDGES_SECONDS,
    WINDOW_SECONDS,
    SharedHistogram,
    Totals,
    read_seconds,
    read_totals,
)

CounterName = Literal[
    "inside_budget", "degraded", "shed", "refused", "failed", "audits", "audit_recall"
]
_COUNTER_INDEX = {name: index for index, name in enumerate(get_args(CounterName))}
"""The first two are counted in a scenario's histogram, and the others in SERVER's."""

ANY_SOURCE = "any"
SERVER, SOURCE, STAGE, SCENARIO = "server", "source:", "stage:", "scenario:"
NO_SCENARIO = "default"

_SAMPLED_EVERY_SECONDS = 0.1
_INSIDE, _DEGRADED = _COUNTER_INDEX["inside_budget"], _COUNTER_INDEX["degraded"]


class Telemetry:
    """The recorder of one worker's metrics, and the reader of all workers'.

    Only the event loop's thread may record.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._server = SharedHistogram(folder, SERVER)
        origins = ANY_SOURCE, *BUILT_IN_SOURCES, *PLACEMENTS
        self._sources = {name: SharedHistogram(folder, SOURCE + name) for name in origins}
        self._stages = {stage: SharedHistogram(folder, STAGE + stage) for stage in STAGES}
        self._scenarios: dict[str | None, SharedHistogram] = {}
        self._auditor = RecallAuditor()
        self._next_sample = 0.0

    def count(self, counter: CounterName, amount: float = 1) -> None:
        self._server.advance_to(int(time.time())).count(_COUNTER_INDEX[counter], amount)

    def record(self, answers: Sequence[Answered], stages: Mapping[str, float]) -> None:
        """Record a batch that has just been answered, and the seconds that its stages took."""
        finished, second = time.perf_counter(), int(time.time())
        for answered in answers:
            query, _, ranked = answered.retrieval
            name, seconds = query.request.scenario, finished - answered.job.arrived
            if name not in self._scenarios:
                title = SCENARIO + (name or NO_SCENARIO)
                self._scenarios[name] = SharedHistogram(self.folder, title)
            histogram = self._scenarios[name].advance_to(second)
            histogram.observe(seconds)
            histogram.count(_INSIDE, 1000 * seconds <= answered.answer.budget_ms)
            if "degraded" in ranked.flags:
                histogram.count(_DEGRADED)
            if logs.logs_requests:
                logs.log_answer(answered, seconds)
        for stage, seconds in stages.items():
            self._stages[stage].advance_to(second).observe(seconds, len(answers))
        if answers and finished > self._next_sample:
            self._next_sample = finished + _SAMPLED_EVERY_SECONDS
            self._sample(answers[-1], second)

    def latency(self, budget_ms: float, seconds: int = WINDOW_SECONDS) -> Latency:
        by_name = read_totals(self.folder, seconds)
        scenarios = _with_prefix(by_name, SCENARIO)
        total = Totals._make(map(sum, zip(by_name[SERVER], *scenarios.values(), strict=True)))
        counted = {name: float(total.counters[index]) for name, index in _COUNTER_INDEX.items()}
        count, p50_ms, p99_ms = msgspec.structs.astuple(_percentiles(total))
        by_source = _items_by_source(by_name)
        items = by_source.pop(ANY_SOURCE, 0) or 1
        return Latency(
            count=count,
            p50_ms=p50_ms,
            p99_ms=p99_ms,
            budget_ms=budget_ms,
            within_budget=100 * counted["inside_budget"] >= 99 * count,
            share_inside_budget=_share(counted["inside_budget"], count),
            degraded=int(counted["degraded"]),
            shed=int(counted["shed"]),
            live_recall=_share(counted["audit_recall"], counted["audits"]),
            sources={name: round(count / items, 4) for name, count in by_source.items() if count},
            stages={stage: _percentiles(by_name[STAGE + stage]) for stage in STAGES},
            scenarios={name: _percentiles(totals) for name, totals in scenarios.items()},
        )

    def timeline(self) -> list[Percentiles]:
        """The answers of each second of the last minute, oldest first."""
        return [_percentiles(totals) for totals in read_seconds(self.folder, SCENARIO)]

    def _sample(self, answered: Answered, second: int) -> None:
        """Count which sources proposed its items, and perhaps audit its search."""
        origins, pipeline = answered.retrieval.ranked.origins, answered.pipeline
        counts = {ANY_SOURCE: len(origins)}
        for bit, name in enumerate(pipeline.encoder.origin_names):
            counts[name] = int(np.count_nonzero(origins & (1 << bit)))
        for name, count in counts.items():
            if name not in self._sources:
                self._sources[name] = SharedHistogram(self.folder, SOURCE + name)
            self._sources[name].advance_to(second).count(0, count)
        if (recall := self._auditor.poll(pipeline.view, answered.retrieval)) is not None:
            self.count("audits")
            self.count("audit_recall", recall)


def _with_prefix(by_name: Mapping[str, Totals], prefix: str) -> dict[str, Totals]:
    return {
        name.removeprefix(prefix): totals
        for name, totals in by_name.items()
        if name.startswith(prefix)
    }


def _items_by_source(by_name: Mapping[str, Totals]) -> dict[str, float]:
    return {
        name: float(sampled.counters[0]) for name, sampled in _with_prefix(by_name, SOURCE).items()
    }


def _percentiles(times: Totals) -> Percentiles:
    return Percentiles(
        int(times.buckets.sum()), times.percentile_ms(0.5), times.percentile_ms(0.99)
    )


def _share(part: float, whole: float) -> float | None:
    return round(part / whole, 4) if whole else None


_EVERY_HALF_DOUBLING = slice(79, 384, 8)  # From 31 microseconds to 17 seconds.
_BY_SCENARIO = {
    "inside_budget": "Answers that took no longer than their budget.",
    "degraded": "Answers for which ranking work was cut.",
}
_BY_SERVER = {
    "shed": "Requests refused with 503, for overload.",
    "refused": "Requests refused with a 4xx.",
    "failed": "Requests that got any other 5xx.",
}


def render(folder: Path, status: Status) -> bytes:
    """The metrics of all workers, in Prometheus's text format."""
    return generate_latest(_Collector(read_totals(folder, None), status))


class _Collector(Collector):
    """The adapter from our histograms and status to Prometheus metrics."""

    def __init__(self, by_name: Mapping[str, Totals], status: Status) -> None:
        self._by_name, self._status = by_name, status

    def collect(self) -> Iterator[Metric]:
        by_name, scenarios = self._by_name, _with_prefix(self._by_name, SCENARIO)
        yield _histogram(
            "request", "From a request's arrival to its answer.", "scenario", scenarios
        )
        yield _histogram(
            "stage", "The stages of each request's batch.", "stage", _with_prefix(by_name, STAGE)
        )
        for name, description in _BY_SCENARIO.items():
            counts = {
                scenario: totals.counters[_COUNTER_INDEX[name]]
                for scenario, totals in scenarios.items()
            }
            yield _counter(name, description, "scenario", counts)
        for name, description in _BY_SERVER.items():
            count = by_name[SERVER].counters[_COUNTER_INDEX[name]]
            yield CounterMetricFamily(f"shortlist_{name}", description, count)
        items = _items_by_source(by_name)
        yield _counter("sampled_items", "Items in a sample of the answers.", "source", items)
        yield from self._gauges()

    def _gauges(self) -> Iterator[Metric]:
        status, journal = self._status, self._status.journal
        release = GaugeMetricFamily("shortlist_release", "The live one.", labels=["id", "device"])
        release.add_metric([status.release, status.device], 1)
        yield release
        for name, description, value in [
            ("budget_seconds", "The default budget.", status.latency.budget_ms / 1000),
            ("live_recall", "Of the search, over the last minute.", status.latency.live_recall),
            ("release_age_seconds", "Since it was built.", status.age_seconds),
            ("load_error", "1 if a newer release or config failed.", bool(status.load_error)),
            (
                "gpu_fallback",
                "1 if the CPU stands in for the GPU.",
                bool(status.placement.fallback_reason),
            ),
            ("items", "Those that can be returned.", status.items),
            (
                "items_without_vector",
                "Those that the search cannot find.",
                status.items_without_vector,
            ),
            (
                "journal_lag",
                "Writes that no release holds yet.",
                journal.position - journal.absorbed,
            ),
        ]:
            if value is not None:
                yield GaugeMetricFamily(f"shortlist_{name}", description, value)


def _counter(name: str, description: str, label: str, counts: Mapping[str, float]) -> Metric:
    family = CounterMetricFamily(f"shortlist_{name}", description, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family


def _histogram(name: str, description: str, label: str, by_name: Mapping[str, Totals]) -> Metric:
    family = HistogramMetricFamily(f"shortlist_{name}_seconds", description, labels=[label])
    edges = [f"{edge:.3g}" for edge in UPPER_EDGES_SECONDS[_EVERY_HALF_DOUBLING]]
    for value, times in by_name.items():
        cumulative = times.buckets.cumsum()
        buckets = [
            *zip(edges, cumulative[_EVERY_HALF_DOUBLING], strict=True),
            ("+Inf", cumulative[-1]),
        ]
        family.add_metric([value], buckets, times.seconds)
    return family
