"""`shortlist load`: does a running server keep its latency budget at a given rate?"""

from typing import TYPE_CHECKING, Annotated

import typer

from shortlist.cli.options import Json
from shortlist.cli.output import print_json, stderr

if TYPE_CHECKING:
    from shortlist_load.report import Report


def load(
    url: Annotated[str, typer.Argument(metavar="URL", help="Such as http://127.0.0.1:8080.")],
    rate: Annotated[float, typer.Option(help="Requests a second.")] = 200,
    seconds: Annotated[float, typer.Option(help="How long to hold the rate.")] = 10,
    budget_ms: Annotated[
        float | None, typer.Option(help="The limit for p99.", show_default="the server's")
    ] = None,
    k: Annotated[int, typer.Option("-k", help="Items to ask for in each request.")] = 100,
    as_json: Json = False,
) -> None:
    """Send requests at a steady rate, and check p99 against the latency budget.

    Exits with 1 if p99 is over the budget, a request failed, or the rate was not held.
    """
    from shortlist_load.runner import run_load

    with stderr.status(f"Sending {rate:,g} requests a second for {seconds:g} s"):
        report = run_load(url, rate, seconds, k, budget_ms)
    if as_json:
        print_json(report)
    else:
        print(describe(report))
    if not report.passed:
        raise typer.Exit(1)


def describe(report: "Report") -> str:
    percentiles = [
        f"  {name:<6}{took_ms:>10,.2f} ms{'  over budget' if took_ms > report.budget_ms else ''}"
        for name, took_ms in report.latency_ms.items()
    ]
    verdict = [f"Missed: {problem}" for problem in report.problems] or [
        f"Passed: p99 is within the budget of {report.budget_ms:g} ms, and no request failed."
    ]
    heading = f"{report.requests:,} requests at {report.achieved_rate:,.1f} a second"
    return "\n".join([f"{heading}, each timed from when it was due:", *percentiles, *verdict])
