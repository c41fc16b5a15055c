"""A load test as a web page."""

from collections.abc import Sequence

from shortlist_load.report import QUANTILES, Report
from shortlist_models import html_report


def report_page(release: str, verdict: str, runs: Sequence[Report]) -> str:
    by_rate = sorted(runs, key=lambda run: run.rate)
    columns = ["requests a second", *(f"{name} ms" for name in QUANTILES), "degraded", "failed", ""]
    sections = [html_report.heading(verdict), html_report.table(columns, map(_summary, by_rate))]
    if len(runs) > 1:
        points = [(run.rate, run.latency_ms["p50"], run.latency_ms["p99"]) for run in by_rate]
        sections.append(_latency_plot("requests a second", points, runs[0].budget_ms))
    for run in by_rate:
        kinds = ([kind, f"{p99_ms:,.2f}"] for kind, p99_ms in run.p99_ms_by_kind.items())
        sections += [
            html_report.heading(f"At {run.rate:,g} requests a second"),
            _latency_plot("seconds", run.timeline, run.budget_ms),
            html_report.table(["kind of call", "p99 ms"], kinds),
        ]
    return html_report.page("Shortlist load test", sections, f"Release {release}")


def _summary(run: Report) -> list[str]:
    return [
        f"{run.rate:,g}",
        *(f"{took_ms:,.2f}" for took_ms in run.latency_ms.values()),
        f"{run.degraded:,}",
        f"{sum(run.errors.values()):,}",
        "passed" if run.passed else "missed",
    ]


def _latency_plot(
    x_name: str, points: Sequence[tuple[float, float, float]], budget_ms: float
) -> str:
    series = {
        "p50": [(x, p50_ms) for x, p50_ms, _ in points],
        "p99": [(x, p99_ms) for x, _, p99_ms in points],
    }
    return html_report.lines("Latency in ms", x_name, series, {"budget": budget_ms})
