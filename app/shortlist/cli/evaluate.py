"""The `evaluate` command."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Literal

from rich.console import Console
from rich.table import Table
from typer import Argument, Option

from shortlist.cli.build import on_rank_0, progress_bars
from shortlist.cli.groups import Items, Learning, Reading
from shortlist.cli.options import DEFAULT_HOME, Home, Json, with_option_groups
from shortlist.cli.output import print_json
from shortlist_index.errors import InputError

if TYPE_CHECKING:
    from shortlist.build.evaluate import Evaluation


@with_option_groups
@on_rank_0()
def evaluate(
    events: Annotated[list[str], Argument(help="The event log.")],
    reading: Reading,
    learning: Learning,
    items: Items = None,
    split: Annotated[
        Literal["time", "last", "daily"] | None,
        Option(
            help="Test on the latest tenth (the default, given times), on each user's last item, "
            "or day by day."
        ),
    ] = None,
    days: Annotated[int, Option(min=1, help="How many days --split daily tests on.")] = 7,
    intent: Annotated[
        Literal["next", "similar", "together", "again", "repeats", "search"],
        Option(help="The placement to test. `repeats` is `next` with exclude_seen = false."),
    ] = "next",
    release: Annotated[
        list[str] | None,
        Option(
            metavar="ID",
            help="Test this release on the events that are new to it. Give two to compare them.",
        ),
    ] = None,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Also write plots.")] = None,
    home: Home = DEFAULT_HOME,
    json: Json = False,
) -> None:
    """Measure quality on held-out events: blended, for each source, and beside popularity."""
    from shortlist.build.context import BuildContext
    from shortlist.build.evaluate import (
        evaluate_daily,
        evaluate_releases,
        evaluate_split,
        html_page,
    )
    from shortlist.config import read_config
    from shortlist.release import Release
    from shortlist.retrieval.intents import INTENTS
    from shortlist_index.store.location import open_store

    if release and split == "daily":
        raise InputError("--split daily trains day by day. Drop --release, or use another split.")
    if release and learning.tower:
        raise InputError("--release tests a model that is already trained. Drop it, or --tower.")
    options = learning.options()
    tested = [Release.open(open_store(home).folder(name)) for name in release or []]
    dataset, _ = reading.read(events, items, home)
    has_times = dataset.events.time is not None
    if split in ("time", "daily") and not has_times:
        raise InputError(
            f"--split {split} needs times. Name them with --time-col, or use --split last."
        )
    # A release that knows no user has no histories to ask with, so the log must give them.
    tests_all = not split and all(len(own.users.ids) for own in tested)
    split = split or ("time" if has_times else "last")
    with progress_bars() as progress, TemporaryDirectory() as scratch:
        context = BuildContext(read_config(home), Path(scratch, "model"), progress)
        context.model_folder.mkdir()
        if split == "daily":
            results = evaluate_daily(dataset, days, INTENTS[intent], options, context)
        elif tested:
            own_split = None if tests_all else split
            results = evaluate_releases(tested, dataset, own_split, INTENTS[intent], context)
        else:
            results = [evaluate_split(dataset, split, INTENTS[intent], options, context)]
    if json:
        print_json(results)
    else:
        for result in results:
            _print_table(result)
    if report:
        report.write_text(html_page(results), encoding="utf-8")


def _print_table(result: "Evaluation") -> None:
    from shortlist.build.evaluate import tables

    console = Console(width=max(Console().width, 130), highlight=False)
    for title, columns, rows in tables(result):
        table = Table(*columns, box=None)
        for row in rows:
            table.add_row(*row)
        console.print(title)
        console.print(table)
