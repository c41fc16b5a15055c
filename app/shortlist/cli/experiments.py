"""The `experiments` commands, which report on A/B tests."""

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
    from shortlist.journal.attribution import Roles

    config = read_config(home)
    experiments = config.experiments
    if name not in experiments:
        raise InputError(
            f"There is no experiment {name!r}. Those in {home / CONFIG_FILE} are: "
            f"{', '.join(experiments) or 'none'}."
        )
    (result,) = reports(home, [experiments[name]], Roles(config.events))
    if json:
        print_json(result)
    else:
        _print_report(result)
    guardrails = [
        state for variant in result.variants for state in (variant.latency, variant.coverage)
    ]
    if not result.sample_ratio_ok or "breached" in guardrails:
        raise typer.Exit(1)


def _print_report(result: ExperimentReport) -> None:
    columns = [_cells(variant) for variant in result.variants]
    table = Table("", *(variant.name for variant in result.variants), box=None)
    for measure in columns[0]:
        if any(cells := [column[measure] for column in columns]) or "value" not in measure:
            table.add_row(measure, *cells)
    Console(width=max(Console().width, 32 * (1 + len(columns)))).print(table)
    split = "as planned" if result.sample_ratio_ok else "not as planned"
    print(f"\nThe goal is `{printable(result.goal)}`, and intervals are 95%.")
    print(f"Users are split {split} (p = {result.sample_ratio_p:.2g}).")
    print(f"Items shown are over {result.coverage_users:,} users of each variant.")
    if result.crossed_users:
        print(f"{result.crossed_users:,} met two variants before a login, and count in the first.")
    print(printable(result.summary))


def _cells(variant: VariantReport) -> dict[str, str]:
    return {
        "users (planned share)": f"{variant.users:,} ({variant.share:.0%})",
        "conversion": _percent(variant.conversion),
        "  change, in points": _percent(variant.conversion_change, "+"),
        "click rate": _percent(variant.click_rate),
        "  change, in points ": _percent(variant.click_rate_change, "+"),
        "value per user": _money(variant.value),
        "  change in value": _money(variant.value_change, "+"),
        "p50, p99": ""
        if variant.p50_ms is None
        else f"{variant.p50_ms:.2f}, {variant.p99_ms:.2f} ms",
        "late or degraded": _percent(variant.slow),
        "  guardrail": variant.latency or "",
        "items shown": f"{variant.items_shown:,}",
        "  guardrail ": variant.coverage or "",
    }


def _money(estimate: Estimate | None, sign: str = "") -> str:
    if estimate is None:
        return ""
    return f"{estimate.value:{sign},.2f} ({estimate.low:{sign},.2f} to {estimate.high:{sign},.2f})"


def _percent(estimate: Estimate | None, sign: str = "") -> str:
    if estimate is None:
        return ""
    value, low, high = (
        f"{100 * share:{sign}.2f}" for share in (estimate.value, estimate.low, estimate.high)
    )
    return f"{value}{'' if sign else '%'} ({low} to {high})"
