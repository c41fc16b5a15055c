"""What a server measures of itself, and its form in /v1/status."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, get_args

import msgspec
import numpy as np

from shortlist.engine import Job
from shortlist.engine.auditing import Auditor
from shortlist.http import logs
from shortlist.http.tallies import WINDOW_SECONDS, Sum, Tally, read_seconds, read_tallies
from shortlist.reports import Latency, Percentiles
from shortlist.retrieval.blend import ORIGIN_NAMES, ORIGINS
from shortlist.retrieval.pipeline import STAGES

Counter = Literal[
    "inside_budget", "degraded", "shed", "refused", "failed", "audits", "audit_recall"
]
COUNTER_AT = {name: at for at, name in enumerate(get_args(Counter))}
"""In the tally of a scenario, or else in SERVER's."""

SERVER, SOURCES, STAGE, SCENARIO = "server", "sources", "stage:", "scenario:"
NO_SCENARIO = "default"

_NAMES_ORIGIN = np.array([[it in names for it in ORIGINS] for names in ORIGIN_NAMES])
_SAMPLED_EVERY_SECONDS = 0.1
_INSIDE, _DEGRADED = COUNTER_AT["inside_budget"], COUNTER_AT["degraded"]


class Telemetry:
    """For the event loop's thread."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._server, self._sources = Tally(folder, SERVER), Tally(folder, SOURCES)
        self._stages = {stage: Tally(folder, STAGE + stage) for stage in STAGES}
        self._scenarios: dict[str | None, Tally] = {}
        self._auditor = Auditor()
        self._next_sample = 0.0

    def count(self, counter: Counter, amount: float = 1) -> None:
        self._server.turn_to(int(time.time())).count(COUNTER_AT[counter], amount)

    def record(self, jobs: Sequence[Job], stages: Mapping[str, float]) -> None:
        """Take a batch that has just been answered, and the seconds of its stages."""
        finished, second = time.perf_counter(), int(time.time())
        answered = 0
        for job in jobs:
            if job.ranked is None or job.query is None:
                continue
            answered += 1
            name, seconds = job.query.recipe.scenario, finished - job.arrived
            tally = (self._scenarios.get(name) or self._add_scenario(name)).turn_to(second)
            tally.time(seconds)
            tally.count(_INSIDE, 1000 * seconds <= job.budget_ms)
            if "degraded" in job.query.flags:
                tally.count(_DEGRADED)
            if logs.logs_requests:
                logs.log_answer(job, seconds)
        for stage, seconds in stages.items():
            self._stages[stage].turn_to(second).time(seconds, answered)
        if finished > self._next_sample:
            self._next_sample = finished + _SAMPLED_EVERY_SECONDS
            self._sample(jobs[-1], second)

    def latency(self, budget_ms: float, seconds: int = WINDOW_SECONDS) -> Latency:
        sums = read_tallies(self.folder, seconds)
        scenarios = named(sums, SCENARIO)
        total = Sum._make(map(sum, zip(sums[SERVER], *scenarios.values(), strict=True)))
        counted = {name: float(total.counters[at]) for name, at in COUNTER_AT.items()}
        count, p50_ms, p99_ms = msgspec.structs.astuple(_percentiles(total))
        items, *by_source = sums[SOURCES].counters.tolist()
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
            sources={
                n: _share(it, items) or 0 for n, it in zip(ORIGINS, by_source, strict=False) if it
            },
            stages={stage: _percentiles(sums[STAGE + stage]) for stage in STAGES},
            scenarios={name: _percentiles(it) for name, it in scenarios.items()},
        )

    def timeline(self) -> list[Percentiles]:
        """The answers of each second of the last minute, oldest first."""
        return [_percentiles(it) for it in read_seconds(self.folder, SCENARIO)]

    def _add_scenario(self, name: str | None) -> Tally:
        tally = self._scenarios[name] = Tally(self.folder, SCENARIO + (name or NO_SCENARIO))
        return tally

    def _sample(self, job: Job, second: int) -> None:
        if job.ranked is None or job.query is None or job.view is None:
            return
        origins = _NAMES_ORIGIN[job.ranked.origins]
        for at, count in enumerate([len(origins), *origins.sum(axis=0).tolist()]):
            self._sources.turn_to(second).count(at, count)
        if (recall := self._auditor.exchange(job.view, job.query)) is not None:
            self.count("audits")
            self.count("audit_recall", recall)


def named(sums: Mapping[str, Sum], prefix: str) -> dict[str, Sum]:
    return {name.removeprefix(prefix): it for name, it in sums.items() if name.startswith(prefix)}


def _percentiles(times: Sum) -> Percentiles:
    return Percentiles(
        int(times.buckets.sum()), times.percentile_ms(0.5), times.percentile_ms(0.99)
    )


def _share(part: float, whole: float) -> float | None:
    return round(part / whole, 4) if whole else None
