"""The `releases` commands, which manage the store that running servers follow."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Table
from typer import Argument, Option

from shortlist.cli import build
from shortlist.cli.groups import span_option
from shortlist.cli.options import DEFAULT_HOME, Home, Json
from shortlist.cli.output import print_json
from shortlist_index import times
from shortlist_index.errors import ReleaseError

if TYPE_CHECKING:
    from shortlist_index.store.releases import ReleaseStore

app = typer.Typer(help="List, promote, roll back, verify and prune releases.", no_args_is_help=True)

_AUTOMATIC_RELEASES_KEPT = 3


def _store(home: Path) -> "ReleaseStore":
    from shortlist_index.store.location import open_store

    if not (store := open_store(home)).ids():
        raise ReleaseError(
            f"There is no release in {store.place}. Name another folder with --home."
        )
    return store


def _prune(store: "ReleaseStore", candidates: list[str], spare_previous: bool = True) -> list[str]:
    """Those that an experiment names are spared, whether or not a server holds them."""
    from shortlist.config import read_config

    named = read_config(store.home).releases()
    return store.prune([name for name in candidates if name not in named], spare_previous)


def _say_live(release_id: str, json: bool) -> None:
    if json:
        print_json({"live": release_id})
    else:
        print(f"Release {release_id} is live.")


@app.command("list")
def list_(home: Home = DEFAULT_HOME, json: Json = False) -> None:
    """Show each release, oldest first, with its measured recall and quality."""
    from shortlist.release import summaries

    releases = summaries(_store(home))
    if json:
        print_json(releases)
        return
    table = Table("id", "", "created", "made by", "index", "recall", "NDCG@10", box=None)
    for release in releases:
        table.add_row(
            release.id,
            release.state,
            f"{release.created:%Y-%m-%d %H:%M}" if release.created else "",
            release.origin,
            release.index,
            f"{release.recall:.3f}" if release.recall else "",
            f"{release.quality.ndcg_at_10:.4f}" if release.quality else "",
        )
    Console(width=max(Console().width, 100)).print(table)


@app.command()
def promote(
    id: Annotated[str, Argument(help="A release.")], home: Home = DEFAULT_HOME, json: Json = False
) -> None:
    """Make a release live, if it can be served. It overrides the checks of data and quality."""
    from shortlist.engine import promotion

    promotion.promote(_store(home), id)
    _say_live(id, json)


@app.command()
def rollback(home: Home = DEFAULT_HOME, json: Json = False) -> None:
    """Return to the model that was live before, if it can be served. Writes are kept."""
    from shortlist.engine import promotion

    _say_live(promotion.rollback(_store(home)), json)


@app.command()
def verify(
    ids: Annotated[list[str] | None, Argument(help="By default, all.")] = None,
    home: Home = DEFAULT_HOME,
    json: Json = False,
) -> None:
    """Check every file against its checksum. Exits with 1 if any differs."""
    store, faults = _store(home), dict[str, str | None]()
    known = store.ids()
    for name in ids or known:
        try:
            store.verify(name)
            faults[name] = None
        except ReleaseError as error:
            if name not in known:
                raise
            faults[name] = str(error)
    if json:
        print_json(faults)
    else:
        print("\n".join(fault or f"Release {name} is whole." for name, fault in faults.items()))
    if any(faults.values()):
        raise typer.Exit(1)


@app.command()
def prune(
    keep: Annotated[int, Option(min=0, help="Also spare this many of the newest.")] = 0,
    previous: Annotated[
        bool, Option("--previous", help="Also delete the one that a rollback would return to.")
    ] = False,
    events_older_than: Annotated[
        str | None, Option(metavar="SPAN", help="Also drop the journal's events past such as 90d.")
    ] = None,
    home: Home = DEFAULT_HOME,
    json: Json = False,
) -> None:
    """Delete releases that are not live, previous or in use, and wipe what erasures left."""
    from shortlist.journal.journal import Journal
    from shortlist.journal.location import journal_exists
    from shortlist.release import absorbed_by_all

    retention = span_option("--events-older-than", events_older_than)
    before = None if retention is None else times.now() - retention
    store = _store(home)
    drafts = ["an unfinished build"] * store.discard_drafts()
    pruned = _prune(store, store.ids()[: -keep or None], spare_previous=not previous)
    # Said first, since tidying the journal can fail for lack of room.
    if json:
        print_json({"pruned": pruned})
    else:
        print(f"Pruned {', '.join(pruned + drafts) or 'nothing'}.")
    if journal_exists(home):
        with Journal(home) as journal:
            if before is not None:
                journal.expire_events(before, absorbed_by_all(store, journal.identity))
            journal.compact()


@app.command()
def reindex(home: Home = DEFAULT_HOME, json: Json = False) -> None:
    """Take everything that was written into a new release of the live model, with no training."""
    from shortlist_index.store.location import open_store
    from shortlist_index.store.releases import REINDEX

    build.rebuild(home, open_store(home).new_id() + REINDEX, retrain=False, json=json)


@app.command(hidden=True)
def upkeep(retrain: bool = False, home: Home = DEFAULT_HOME) -> None:
    """What a server runs by itself. It prunes only the releases that it made."""
    from shortlist.journal.journal import Journal
    from shortlist.release import read_metadata
    from shortlist_index.store.releases import AUTOMATIC, REINDEX, is_automatic

    os.nice(10)
    store, journal = _store(home), Journal(home)
    metadata = read_metadata(store.live_folder())
    lineage, retrain = metadata.lineage, retrain and metadata.origin != "import"
    modelled = min(lineage.modelled_position, lineage.absorbed_of(journal.identity))
    if journal.head().position == modelled:  # Nothing has been written since.
        return
    try:
        build.rebuild(home, store.new_id() + REINDEX * (not retrain) + AUTOMATIC, retrain)
    finally:
        own, recent = (
            [*filter(is_automatic, store.ids())],
            store.promoted()[:_AUTOMATIC_RELEASES_KEPT],
        )
        _prune(store, [name for name in own[:-_AUTOMATIC_RELEASES_KEPT] if name not in recent])
