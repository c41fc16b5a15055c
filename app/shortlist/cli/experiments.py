"""`experiments`: the results of A/B tests."""

from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from shortlist.api.reports import Estimate, ExperimentReport, VariantReport
from shortlist.cli.options import DEFAULT_HOME, Home, Json
from shortlist.cli.output import print_json, printable
from shortlist_index.errors import InputError

app = typer.Typer(help="Report on the A/B tests of shortlist.toml.", no_args_is_help=True)


@app.command()
def report(
    name: Annotated[str, typer.Argument(help="An experiment of shortlist.toml.")],
    home: Home = DEFAULT_HOME,
    json: Json = False,
) -> None:
    """Compare each variant with the control. Exits with 1 if the split or a guardrail fails."""
    from shortlist.config import CONFIG_FILE, read_config
    from shortlist.experiments.report import reports

    experiments = read_config(home).experiments
    if name not in experiments:
        raise InputError(
            f"There is no experiment {name!r}. Those in {home / CONFIG_FILE} are: "
            f"{', '.join(experiments) or 'none'}."
        )
    (result,) = reports(home, [experiments[name]])
    if json:
        print_json(result)
    else:
        _print_report(result)
    guardrails = [state for it in result.variants for state in (it.latency, it.coverage)]
    if not result.sample_ratio_ok or "breached" in guardrails:
        raise typer.Exit(1)


def _print_report(result: ExperimentReport) -> None:
    columns = [_cells(it) for it in result.variants]
    table = Table("", *(it.name for it in result.variants), box=None)
    for measure in columns[0]:
        table.add_row(measure, *(it[measure] for it in columns))
    Console(width=max(Console().width, 32 * (1 + len(columns)))).print(table)
    split = "as planned" if result.sample_ratio_ok else "not as planned"
    print(f"\nThe goal is `{printable(result.goal)}`, and intervals are 95%.")
    print(f"Users are split {split} (p = {result.sample_ratio_p:.2g}).")
    print(f"Items shown are over {result.coverage_users:,} users of each variant.")
    if result.crossed_users:
        print(f"{result.crossed_users:,} met two variants before a login, and count in the first.")
    print(printable(result.summary))


def _cells(it: VariantReport) -> dict[str, str]:
    return {
        "users (planned share)": f"{it.users:,} ({it.share:.0%})",
        "conversion": _percent(it.conversion),
        "  change, in points": _percent(it.conversion_change, "+"),
        "click rate": _percent(it.click_rate),
        "  change, in points ": _percent(it.click_rate_change, "+"),
        "p50, p99": "" if it.p50_ms is None else f"{it.p50_ms:.2f}, {it.p99_ms:.2f} ms",
        "late or degraded": _percent(it.slow),
        "  guardrail": it.latency or "",
        "items shown": f"{it.items_shown:,}",
        "  guardrail ": it.coverage or "",
    }


def _percent(estimate: Estimate | None, sign: str = "") -> str:
    if estimate is None:
        return ""
    value, low, high = (
        f"{100 * it:{sign}.2f}" for it in (estimate.value, estimate.low, estimate.high)
    )
    return f"{value}{'' if sign else '%'} ({low} to {high})"
