"""A recording, judged against the latency budget and the rate that was asked for."""

from http import HTTPStatus

import msgspec
import numpy as np

from shortlist_load.recording import CONNECTION_FAILED, UNANSWERED, Recording

QUANTILES = {"p50": 0.5, "p90": 0.9, "p95": 0.95, "p99": 0.99, "p99.9": 0.999, "max": 1.0}
HELD_SHARE = 0.99
"""The share of the scheduled rate that counts as holding it."""
SATURATED_CPU = 0.9

OUTCOME_NAMES = {UNANSWERED: "unanswered", CONNECTION_FAILED: "connection failed"}


class Report(msgspec.Struct, frozen=True):
    passed: bool
    problems: list[str]
    requests: int
    errors: dict[str, int]
    rate: float
    achieved_rate: float
    budget_ms: float
    latency_ms: dict[str, float]
    send_delay_p50_ms: float
    """How late requests left: the load generator's own share of their latency."""


def judge(recording: Recording, budget_ms: float) -> Report:
    requests, rate = len(recording.outcome), float(recording.rate)
    latency_ms = {
        name: float(np.quantile(recording.latency_ms, share, method="inverted_cdf"))
        for name, share in QUANTILES.items()
    }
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
    if problems and recording.cpu_s > SATURATED_CPU * recording.elapsed_s:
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
        send_delay_p50_ms=send_delay_ms,
    )


def count_errors(recording: Recording) -> dict[str, int]:
    outcomes, counts = np.unique(recording.outcome, return_counts=True)
    return {
        OUTCOME_NAMES.get(outcome, f"HTTP {outcome}"): count
        for outcome, count in zip(outcomes.tolist(), counts.tolist(), strict=True)
        if outcome != HTTPStatus.OK
    }
