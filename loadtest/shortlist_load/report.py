"""The report of a load test: its recording, judged against the latency budget and the rate."""

from http import HTTPStatus

import msgspec
import numpy as np
from numpy.typing import NDArray

from shortlist_load.queries import KINDS, WRITE
from shortlist_load.recording import CONNECTION_FAILED, UNANSWERED, Recording

QUANTILES = {"p50": 0.5, "p90": 0.9, "p95": 0.95, "p99": 0.99, "p99.9": 0.999, "max": 1.0}
HELD_SHARE = 0.99
"""The share of the scheduled rate that counts as holding it."""
SATURATED_CPU = 0.9
TIMELINE_POINTS = 40

OUTCOME_NAMES = {UNANSWERED: "unanswered", CONNECTION_FAILED: "connection failed"}


class Report(msgspec.Struct, frozen=True):
    """The verdict and figures of one run, as `shortlist load --json` prints them."""

    passed: bool
    problems: list[str]
    requests: int
    errors: dict[str, int]
    rate: float
    achieved_rate: float
    budget_ms: float
    latency_ms: dict[str, float]
    """Percentiles of the retrievals. The budget does not apply to writes."""
    p99_ms_by_kind: dict[str, float]
    degraded: int
    timeline: list[tuple[float, float, float]]
    """The second at which each stretch of the run began, and its p50 and p99."""
    generator_saturated: bool
    send_delay_p50_ms: float
    """How late requests left: the load generator's own share of their latency."""


def judge(recording: Recording, budget_ms: float) -> Report:
    requests, rate = len(recording.outcome), float(recording.rate)
    times = recording.latency_ms
    reads = np.flatnonzero(recording.kind != KINDS.index(WRITE))
    latency_ms = {name: _quantile(times[reads], share) for name, share in QUANTILES.items()}
    is_saturated = bool(recording.cpu_s > SATURATED_CPU * recording.elapsed_s)
    errors = count_errors(recording)
    answered = recording.outcome != UNANSWERED
    # The last request may use its whole budget without the rate having slipped.
    span_s = max(requests / rate, float(recording.elapsed_s) - budget_ms / 1000)
    achieved_rate = int(answered.sum()) / span_s

    problems = []
    if latency_ms["p99"] > budget_ms:
        problems.append(f"p99 is {latency_ms['p99']:,.2f} ms, over the budget of {budget_ms:g} ms.")
    if errors:
        kinds = ", ".join(f"{kind}: {count:,}" for kind, count in errors.items())
        problems.append(f"{sum(errors.values()):,} of {requests:,} requests failed ({kinds}).")
    if achieved_rate < HELD_SHARE * rate:
        problems.append(f"The rate was not held: {achieved_rate:,.1f} of {rate:,g} a second.")
    if problems and is_saturated:
        problems.append("The load generator ran out of CPU. Share the rate among several of them.")

    send_delay_ms = float(np.median(recording.send_delay_ms[answered])) if answered.any() else 0.0
    return Report(
        passed=not problems,
        problems=problems,
        requests=requests,
        errors=errors,
        rate=rate,
        achieved_rate=achieved_rate,
        budget_ms=budget_ms,
        latency_ms=latency_ms,
        p99_ms_by_kind={
            KINDS[kind]: _quantile(times[recording.kind == kind], 0.99)
            for kind in np.unique(recording.kind)
        },
        degraded=int(recording.degraded),
        timeline=[
            (
                int(stretch[0]) / rate,
                _quantile(times[stretch], 0.5),
                _quantile(times[stretch], 0.99),
            )
            for stretch in np.array_split(reads, TIMELINE_POINTS)
            if len(stretch)
        ],
        generator_saturated=is_saturated,
        send_delay_p50_ms=send_delay_ms,
    )


def _quantile(times: NDArray[np.float64], share: float) -> float:
    return float(np.quantile(times, share, method="inverted_cdf")) if len(times) else 0.0


def count_errors(recording: Recording) -> dict[str, int]:
    outcomes, counts = np.unique(recording.outcome, return_counts=True)
    return {
        OUTCOME_NAMES.get(outcome, f"HTTP {outcome}"): count
        for outcome, count in zip(outcomes.tolist(), counts.tolist(), strict=True)
        if outcome != HTTPStatus.OK
    }
