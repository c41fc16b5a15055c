"""What a server measures of itself, in the forms of /v1/status and of Prometheus."""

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
    Sum,
    read_seconds,
    read_tallies,
)

Counter = Literal[
    "inside_budget", "degraded", "shed", "refused", "failed", "audits", "audit_recall"
]
COUNTER_AT = {name: at for at, name in enumerate(get_args(Counter))}
"""In the tally of a scenario, or else in SERVER's."""

ANY_SOURCE = "any"
SERVER, SOURCE, STAGE, SCENARIO = "server", "source:", "stage:", "scenario:"
NO_SCENARIO = "default"

_SAMPLED_EVERY_SECONDS = 0.1
_INSIDE, _DEGRADED = COUNTER_AT["inside_budget"], COUNTER_AT["degraded"]


class Telemetry:
    """For the event loop's thread."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._server = SharedHistogram(folder, SERVER)
        origins = ANY_SOURCE, *BUILT_IN_SOURCES, *PLACEMENTS
        self._sources = {name: SharedHistogram(folder, SOURCE + name) for name in origins}
        self._stages = {stage: SharedHistogram(folder, STAGE + stage) for stage in STAGES}
        self._scenarios: dict[str | None, SharedHistogram] = {}
        self._auditor = RecallAuditor()
        self._next_sample = 0.0

    def count(self, counter: Counter, amount: float = 1) -> None:
        self._server.turn_to(int(time.time())).count(COUNTER_AT[counter], amount)

    def record(self, answers: Sequence[Answered], stages: Mapping[str, float]) -> None:
        """Take a batch that has just been answered, and the seconds of its stages."""
        finished, second = time.perf_counter(), int(time.time())
        for answered in answers:
            query, _, ranked = answered.retrieval
            name, seconds = query.request.scenario, finished - answered.job.arrived
            histogram = (self._scenarios.get(name) or self._add_scenario(name)).turn_to(second)
            histogram.time(seconds)
            histogram.count(_INSIDE, 1000 * seconds <= answered.budget_ms)
            if "degraded" in ranked.flags:
                histogram.count(_DEGRADED)
            if logs.logs_requests:
                logs.log_answer(answered, seconds)
        for stage, seconds in stages.items():
            self._stages[stage].turn_to(second).time(seconds, len(answers))
        if answers and finished > self._next_sample:
            self._next_sample = finished + _SAMPLED_EVERY_SECONDS
            self._sample(answers[-1], second)

    def latency(self, budget_ms: float, seconds: int = WINDOW_SECONDS) -> Latency:
        sums = read_tallies(self.folder, seconds)
        scenarios = named(sums, SCENARIO)
        total = Sum._make(map(sum, zip(sums[SERVER], *scenarios.values(), strict=True)))
        counted = {name: float(total.counters[at]) for name, at in COUNTER_AT.items()}
        count, p50_ms, p99_ms = msgspec.structs.astuple(_percentiles(total))
        by_source = _items_by_source(sums)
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
            stages={stage: _percentiles(sums[STAGE + stage]) for stage in STAGES},
            scenarios={name: _percentiles(it) for name, it in scenarios.items()},
        )

    def timeline(self) -> list[Percentiles]:
        """The answers of each second of the last minute, oldest first."""
        return [_percentiles(it) for it in read_seconds(self.folder, SCENARIO)]

    def _add_scenario(self, name: str | None) -> SharedHistogram:
        tally = self._scenarios[name] = SharedHistogram(
            self.folder, SCENARIO + (name or NO_SCENARIO)
        )
        return tally

    def _sample(self, answered: Answered, second: int) -> None:
        """Count which sources proposed its items, and perhaps audit its search."""
        origins, pipeline = answered.retrieval.ranked.origins, answered.pipeline
        counts = {ANY_SOURCE: len(origins)}
        for bit, name in enumerate(pipeline.encoder.origin_names):
            counts[name] = int(np.count_nonzero(origins & (1 << bit)))
        for name, count in counts.items():
            if name not in self._sources:
                self._sources[name] = SharedHistogram(self.folder, SOURCE + name)
            self._sources[name].turn_to(second).count(0, count)
        if (recall := self._auditor.exchange(pipeline.view, answered.retrieval)) is not None:
            self.count("audits")
            self.count("audit_recall", recall)


def named(sums: Mapping[str, Sum], prefix: str) -> dict[str, Sum]:
    return {name.removeprefix(prefix): it for name, it in sums.items() if name.startswith(prefix)}


def _items_by_source(sums: Mapping[str, Sum]) -> dict[str, float]:
    return {name: float(sampled.counters[0]) for name, sampled in named(sums, SOURCE).items()}


def _percentiles(times: Sum) -> Percentiles:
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
    return generate_latest(_Collector(read_tallies(folder, None), status))


class _Collector(Collector):
    def __init__(self, sums: Mapping[str, Sum], status: Status) -> None:
        self._sums, self._status = sums, status

    def collect(self) -> Iterator[Metric]:
        sums, scenarios = self._sums, named(self._sums, SCENARIO)
        yield _histogram(
            "request", "From a request's arrival to its answer.", "scenario", scenarios
        )
        yield _histogram(
            "stage", "The stages of each request's batch.", "stage", named(sums, STAGE)
        )
        for name, meaning in _BY_SCENARIO.items():
            counts = {scenario: it.counters[COUNTER_AT[name]] for scenario, it in scenarios.items()}
            yield _counter(name, meaning, "scenario", counts)
        for name, meaning in _BY_SERVER.items():
            count = sums[SERVER].counters[COUNTER_AT[name]]
            yield CounterMetricFamily(f"shortlist_{name}", meaning, count)
        items = _items_by_source(sums)
        yield _counter("sampled_items", "Items in a sample of the answers.", "source", items)
        yield from self._gauges()

    def _gauges(self) -> Iterator[Metric]:
        status, journal = self._status, self._status.journal
        release = GaugeMetricFamily("shortlist_release", "The live one.", labels=["id", "device"])
        release.add_metric([status.release, status.device], 1)
        yield release
        for name, meaning, value in [
            ("budget_seconds", "The default budget.", status.latency.budget_ms / 1000),
            ("live_recall", "Of the search, over the last minute.", status.latency.live_recall),
            ("release_age_seconds", "Since it was built.", status.age_seconds),
            ("load_error", "1 if a newer release or config failed.", bool(status.load_error)),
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
                yield GaugeMetricFamily(f"shortlist_{name}", meaning, value)


def _counter(name: str, meaning: str, label: str, counts: Mapping[str, float]) -> Metric:
    family = CounterMetricFamily(f"shortlist_{name}", meaning, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family


def _histogram(name: str, meaning: str, label: str, sums: Mapping[str, Sum]) -> Metric:
    family = HistogramMetricFamily(f"shortlist_{name}_seconds", meaning, labels=[label])
    edges = [f"{edge:.3g}" for edge in UPPER_EDGES_SECONDS[_EVERY_HALF_DOUBLING]]
    for value, times in sums.items():
        reached = times.buckets.cumsum()
        buckets = [*zip(edges, reached[_EVERY_HALF_DOUBLING], strict=True), ("+Inf", reached[-1])]
        family.add_metric([value], buckets, times.seconds)
    return family
