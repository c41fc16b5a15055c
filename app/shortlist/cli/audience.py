"""The `audience` command, which finds the users for some items without a server."""

from pathlib import Path
from typing import Annotated

from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

from shortlist.api.audience import DEFAULT_USERS, MAX_USERS
from shortlist.cli.options import DEFAULT_HOME, Home, Json, parse_filter
from shortlist.cli.output import print_json, printable


def audience(
    items: Annotated[list[str], Argument(metavar="ITEM...", help="The ids of the items.")],
    k: Annotated[int, Option("-k", min=1, max=MAX_USERS, help="How many users.")] = DEFAULT_USERS,
    output: Annotated[Path | None, Option(metavar="FILE", help="A .parquet or .csv file.")] = None,
    filter: Annotated[str, Option(metavar="JSON", help="On users' fields.")] = "{}",
    exclude_seen: Annotated[
        str | None,
        Option(metavar="A,B", help="Leave a user out only for these types of event on the items."),
    ] = None,
    home: Home = DEFAULT_HOME,
    json: Json = False,
) -> None:
    """List the users who are likeliest to take up some items, and have not yet."""
    from shortlist.engine import Engine
    from shortlist.engine.export import check_output, export_audience

    wanted = parse_filter(filter)
    types = True if exclude_seen is None else [name.strip() for name in exclude_seen.split(",")]
    if output:
        check_output(output)
    with Engine.open(home) as engine:
        found = engine.audience(seed=items, k=k, filter=wanted, exclude_seen=types)
    if output:
        export_audience(found, output)
    if json:
        print_json({"output": str(output), "rows": len(found.users)} if output else found)
    elif output:
        print(f"Wrote {len(found.users):,} users to {output}.")
    else:
        table = Table("user", "score", box=None)
        table.columns[0].overflow = "fold"
        for user in found.users:
            table.add_row(Text(printable(user.id)), f"{user.score:.2f}")
        Console().print(table)
