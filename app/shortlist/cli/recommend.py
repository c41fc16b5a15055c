"""The `recommend` command, which answers without a server."""

from pathlib import Path
from time import perf_counter
from typing import Annotated

from msgspec.structs import replace
from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Option

from shortlist.api.schema import MAX_LIST, Answer, IntentName, Request, encode_json, parse
from shortlist.arguments import to_json
from shortlist.cli.options import DEFAULT_HOME, Home, Json, parse_filter
from shortlist.cli.output import print_json, printable, steps
from shortlist_index.errors import InputError


def recommend(
    user: Annotated[str | None, Option(metavar="ID", help="Answer for this user.")] = None,
    query: Annotated[str | None, Option(metavar="TEXT", help="Search for this.")] = None,
    seed: Annotated[
        list[str] | None, Option(metavar="ID", help="The item on screen. Repeat it for a cart.")
    ] = None,
    intent: Annotated[
        IntentName | None, Option(help="The question asked: `similar` with a seed, else `next`.")
    ] = None,
    everyone: Annotated[bool, Option("--all", help="Answer for every user.")] = False,
    output: Annotated[
        Path | None, Option(metavar="FILE", help="With --all: a .parquet or .csv file.")
    ] = None,
    k: Annotated[
        int | None,
        Option(
            "-k", min=1, max=MAX_LIST, help="Items for each user. By default, the scenario's or 10."
        ),
    ] = None,
    filter: Annotated[str, Option(metavar="JSON", help="As in a request.")] = "{}",
    scenario: Annotated[str | None, Option(metavar="NAME", help="Of shortlist.toml.")] = None,
    fields: Annotated[str, Option(metavar="A,B", help="Attributes to show.")] = "",
    home: Home = DEFAULT_HOME,
    json: Json = False,
) -> None:
    """Print one user's items, or write everyone's to a file."""
    is_single = user is not None or (not everyone and (query is not None or seed is not None))
    if everyone == is_single or everyone != (output is not None):
        raise InputError(
            "Pass either --user ID, --seed ID or --query TEXT, or --all with --output FILE."
        )
    from shortlist.engine import Engine, Job
    from shortlist.retrieval.pipeline import Stopwatch

    names = [name.strip() for name in fields.split(",") if name.strip()]
    wanted = parse_filter(filter)
    request = Request(
        seed=[*seed] if seed else None,
        intent=intent,
        query=query,
        k=k,
        scenario=scenario,
        filter=wanted,
    )
    engine = Engine.open(home)
    if output:
        from shortlist.engine.export import export_all

        with steps() as progress:
            progress.announce("Recommending")
            rows = export_all(
                engine, replace(request, fields=names or None), output, progress.advance
            )
        if json:
            print_json({"output": str(output), "rows": rows})
        else:
            print(f"Wrote {rows:,} rows to {output}.")
        return
    # With nothing asked for, show enough to tell what the items are.
    shown = names or engine.view.items.attributes.readable()[1 : 1 if json else 4]
    request = replace(request, user=user, fields=shown)
    job = Job(parse(to_json(request), Request), perf_counter(), is_preview=True)
    answer = parse(engine.answer_slowly(job, Stopwatch()).body, Answer)
    if json:
        print_json(answer)
    else:
        _print_table(answer, shown)


def _print_table(answer: Answer, fields: list[str]) -> None:
    headers = ("id", "score", "sources", *fields)
    table = Table(box=None, caption=", ".join(answer.flags) or None)
    for header in headers:
        table.add_column(Text(printable(header)), overflow="fold")
    for item in answer.items:
        values = [(item.fields or {})[name] for name in fields]
        shown = [
            value if isinstance(value, str) else encode_json(value).decode() for value in values
        ]
        cells = (item.id, f"{item.score:.3f}", " ".join(item.sources), *shown)
        table.add_row(*(Text(printable(cell)) for cell in cells))
    Console().print(table)
