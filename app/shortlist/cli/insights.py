"""The `insights` command, which shows what each scenario sold."""

from typing import Annotated

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from typer import Option

from shortlist.api.insights import DEFAULT_DAYS, MAX_DAYS, Insights, Totals
from shortlist.cli.options import DEFAULT_HOME, Home, Json
from shortlist.cli.output import print_json, printable
from shortlist_index.errors import InputError


def insights(
    days: Annotated[
        int, Option(min=1, max=MAX_DAYS, help="How many days, up to today in UTC.")
    ] = DEFAULT_DAYS,
    daily: Annotated[bool, Option("--daily", help="Add a line for each day.")] = False,
    home: Home = DEFAULT_HOME,
    json: Json = False,
) -> None:
    """Show each scenario's impressions, clicks, conversions and attributed value."""
    from shortlist.config import read_config
    from shortlist.engine.insights import read_insights
    from shortlist.journal.attribution import Roles
    from shortlist.journal.location import journal_exists

    if not journal_exists(home):
        raise InputError(f"No event has been posted to {home}. Name another folder with --home.")
    result = read_insights(home, Roles(read_config(home).events), days)
    if json:
        print_json(result)
    else:
        _print_table(result, daily)


def _print_table(result: Insights, is_daily: bool) -> None:
    columns = (Column(name, justify="right") for name in Totals.__struct_fields__)
    table = Table(Column("scenario", overflow="fold"), *columns, box=None)
    named = [(own.scenario or "(no scenario)", own) for own in result.scenarios]
    for name, own in [*named, ("(unattributed)", result.unattributed)]:
        table.add_row(Text(printable(name)), *_cells(own))
        for day in own.days if is_daily else ():
            table.add_row(f"  {day.day}", *_cells(day), style="dim")
    Console().print(table)
    print(f"\nFrom {result.start} to {result.end}, in UTC. Value is after refunds.")
    print("Attributed value is not extra value: some of it would have been spent anyway.")


def _cells(totals: Totals) -> list[str]:
    counts = totals.impressions, totals.clicks, totals.conversions
    return [*(f"{count:,}" for count in counts), f"{totals.value:,.2f}", f"{totals.refunded:,.2f}"]
