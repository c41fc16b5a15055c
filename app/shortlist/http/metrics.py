"""/metrics: the same tallies since the server started, in Prometheus's form."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from shortlist.http.tallies import UPPER_EDGES_SECONDS, Sum, read_tallies
from shortlist.http.telemetry import COUNTER_AT, SCENARIO, SERVER, SOURCES, STAGE, named
from shortlist.reports import Status
from shortlist.retrieval.blend import ORIGINS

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
    return generate_latest(_Server(read_tallies(folder, None), status))


class _Server(Collector):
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
        items = dict(zip(("any", *ORIGINS), sums[SOURCES].counters, strict=False))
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
