"""The `load` command, which tests a running server against its latency budget."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from shortlist.cli.options import Json, UnusedHome
from shortlist.cli.output import print_json, steps

if TYPE_CHECKING:
    from shortlist_load.capacity import Capacity
    from shortlist_load.report import Report


def load(
    url: Annotated[str, typer.Argument(metavar="URL", help="Such as http://127.0.0.1:8080.")],
    rate: Annotated[float, Option(help="Requests a second.")] = 200,
    seconds: Annotated[float, Option(help="How long to hold the rate.")] = 10,
    budget_ms: Annotated[
        float | None, Option(help="The limit for p99.", show_default="the server's")
    ] = None,
    k: Annotated[int, Option("-k", help="Items to ask for in each request.")] = 100,
    writes: Annotated[
        float, Option(metavar="SHARE", help="Of calls that post an event, erased at the end.")
    ] = 0,
    finds_capacity: Annotated[
        bool, Option("--find-capacity", help="From --rate, seek the highest rate that passes.")
    ] = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a page with plots.")] = None,
    as_json: Json = False,
    _: UnusedHome = None,
) -> None:
    """Send a realistic mix of requests at a steady rate, and check p99 against the budget.

    Exits with 1 if p99 is over the budget, a request failed, or the rate was not held.
    """
    from shortlist_load.api import Status
    from shortlist_load.capacity import find_capacity
    from shortlist_load.report_page import report_page
    from shortlist_load.runner import LoadTest
    from shortlist_models.html_report import check_writable

    if html:
        check_writable(html)
    test = LoadTest.prepare(url, seconds, k, budget_ms, writes)
    release = test.api.get("/v1/status", Status).release if html else ""
    with steps() as bars:

        def run(rate: float) -> "Report":
            bars.announce(f"{rate:,g} requests a second")
            return test.run(rate, lambda share: bars.advance(round(100 * share), 100))

        capacity = find_capacity(run, rate, 1 / seconds) if finds_capacity else None
        runs = capacity.runs if capacity else [run(rate)]
    verdict = _capacity_verdict(capacity) if capacity else _verdict(runs[0])
    if as_json:
        print_json(capacity or runs[0])
    else:
        print(*(map(_one_line, runs) if capacity else _details(runs[0])), verdict, sep="\n")
    if html:
        html.write_text(report_page(release, verdict, runs), "utf-8")
    if not any(run.passed for run in runs):
        raise typer.Exit(1)


def _details(report: "Report") -> list[str]:
    percentiles = [
        f"  {name:<6}{took_ms:>10,.2f} ms{'  over budget' if took_ms > report.budget_ms else ''}"
        for name, took_ms in report.latency_ms.items()
    ]
    kinds = ", ".join(f"{kind} {p99:,.2f} ms" for kind, p99 in report.p99_ms_by_kind.items())
    heading = f"{report.requests:,} requests at {report.achieved_rate:,.1f} a second"
    return [
        f"{heading}, each timed from when it was due:",
        *percentiles,
        f"p99 by kind: {kinds}. Degraded answers: {report.degraded:,}.",
    ]


def _one_line(report: "Report") -> str:
    return (
        f"{report.rate:>8,g} a second  p99 {report.latency_ms['p99']:>9,.2f} ms  "
        f"{report.degraded:,} degraded, {sum(report.errors.values()):,} failed: "
        f"{'passed' if report.passed else 'missed'}"
    )


def _verdict(report: "Report") -> str:
    return "\n".join(f"Missed: {problem}" for problem in report.problems) or (
        f"Passed: p99 is within the budget of {report.budget_ms:g} ms, and no request failed."
    )


def _capacity_verdict(capacity: "Capacity") -> str:
    if capacity.rate is None:
        return f"No rate passed. At the lowest:\n{_verdict(capacity.runs[-1])}"
    found = f"{capacity.rate:,g} requests a second inside {capacity.runs[0].budget_ms:g} ms"
    if capacity.is_lower_bound:
        return f"Capacity: at least {found}. The load generator went no higher."
    return f"Capacity: {found}."
