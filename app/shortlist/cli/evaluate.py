"""`evaluate`."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Literal

from rich.console import Console
from rich.table import Table
from typer import Argument, Option

from shortlist.cli.building import on_rank_0, planned
from shortlist.cli.groups import Items, Learning, Reading
from shortlist.cli.options import DEFAULT_HOME, Home, Json, with_option_groups
from shortlist.cli.output import print_json
from shortlist_index.errors import InputError

if TYPE_CHECKING:
    from shortlist.build.evaluation import Evaluation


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
    release: Annotated[
        str | None, Option(metavar="ID", help="Test this release on the events that are new to it.")
    ] = None,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Also write plots.")] = None,
    home: Home = DEFAULT_HOME,
    json: Json = False,
) -> None:
    """Measure quality on held-out events: blended, for each source, and beside popularity."""
    from shortlist.build import evaluation
    from shortlist.build.evaluation_page import page
    from shortlist.config import Config
    from shortlist.release import Release
    from shortlist.state.view import View
    from shortlist_index.store.location import open_store

    if release and split == "daily":
        raise InputError("--split daily trains day by day. Drop --release, or use another split.")
    options = learning.options()
    tested = Release.open(open_store(home).folder(release)) if release else None
    dataset, _ = reading.read(events, items, home)
    has_times = dataset.events.time is not None
    if split in ("time", "daily") and not has_times:
        raise InputError(
            f"--split {split} needs times. Name them with --time-col, or use --split last."
        )
    # A release that knows no user has no histories to ask with, so the log must give them.
    tests_all = not split and tested is not None and len(tested.users.ids) > 0
    split = split or ("time" if has_times else "last")
    with planned(home) as plan, TemporaryDirectory() as scratch:
        files = Path(scratch, "model")
        files.mkdir()
        if split == "daily":
            results = evaluation.evaluate_daily(files, dataset, days, options, plan)
        elif tested:
            view = View(tested, Config(dict(plan.event_weights), sources=dict(plan.sources)))
            if tests_all:
                results = [evaluation.evaluate_unlearned(view, dataset, plan)]
            else:
                results = [evaluation.evaluate_release(view, dataset, split, plan)]
        else:
            results = [evaluation.evaluate_log(files, dataset, split, options, plan)]
    if json:
        print_json(results)
    else:
        for result in results:
            _print_table(result)
    if report:
        report.write_text(page(results), encoding="utf-8")


def _print_table(result: "Evaluation") -> None:
    from shortlist.build.evaluation_page import tables

    console = Console(width=max(Console().width, 110), highlight=False)
    for title, columns, rows in tables(result):
        table = Table(*columns, box=None)
        for row in rows:
            table.add_row(*row)
        console.print(title)
        console.print(table)
