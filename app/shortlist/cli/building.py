"""`train` and `import`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from shortlist.cli.groups import Feeding, Items, Learning, Publishing, Reading
from shortlist.cli.options import DEFAULT_HOME, Home, Json, with_option_groups
from shortlist.cli.output import print_json, stderr, steps
from shortlist_index import times
from shortlist_index.errors import InputError

if TYPE_CHECKING:
    from shortlist.build.assemble import Plan
    from shortlist_models.data.report import ReadReport


@with_option_groups
def train(
    events: Annotated[list[str], Argument(help="CSV, TSV, JSON Lines or Parquet files, or globs.")],
    reading: Reading,
    learning: Learning,
    publishing: Publishing,
    items: Items = None,
    incremental: Annotated[
        bool, Option("--incremental", help="Go on from the live release, with what is new to it.")
    ] = False,
    home: Home = DEFAULT_HOME,
    json: Json = False,
) -> None:
    """Learn from an event log, and publish the result as the live release."""
    options = learning.options()
    dataset, report = reading.read(events, items)
    with _new_release(home, publishing, report, json) as (folder, files, plan):
        from shortlist.build.assemble import assemble
        from shortlist.build.fitting import choose_holdout
        from shortlist.build.training import learn, learn_more, new_to
        from shortlist.release import Release
        from shortlist_index.store.releases import ReleaseStore

        if incremental:
            live = Release.open(ReleaseStore(home).live_folder())
            model = learn_more(files, dataset, live, new_to(live, dataset), options, plan)
        else:
            holdout = choose_holdout(dataset, plan)
            if holdout is None:
                stderr.print("The log is too small to hold events out, so quality is not measured.")
            model = learn(files, dataset, holdout, options, plan)
        assemble(folder, dataset, model, plan)


@with_option_groups
def import_(
    items: Annotated[Path, Option(metavar="FILE", help="Items, in the order of the vectors.")],
    vectors: Annotated[Path, Option(metavar="FILE.npy", help="One row for each item.")],
    reading: Reading,
    feeding: Feeding,
    publishing: Publishing,
    tower: Annotated[Path | None, Option(metavar="FILE.onnx", help="The user tower.")] = None,
    events: Annotated[
        list[str] | None, Option(metavar="FILE", help="For histories, neighbours and popularity.")
    ] = None,
    metric: Annotated[Literal["dot", "cosine"], Option(help="How vectors compare.")] = "dot",
    check: Annotated[
        Path | None, Option(metavar="FILE", help="Requests, with the vectors your model gave.")
    ] = None,
    trained_until: Annotated[
        str | None, Option(metavar="TIME", help="Fit the blend on the events after this.")
    ] = None,
    home: Home = DEFAULT_HOME,
    json: Json = False,
) -> None:
    """Publish your own item vectors and ONNX user tower as the live release."""
    try:
        cut_off = None if trained_until is None else times.parse_time(trained_until)
    except ValueError:
        raise InputError(f"--trained-until takes ISO 8601, not {trained_until!r}.") from None
    dataset, report = reading.read(events or [], items)
    with _new_release(home, publishing, report, json) as (folder, files, plan):
        from shortlist.build.assemble import assemble
        from shortlist.build.checks import check_tower
        from shortlist.build.fitting import fit_blend, holdout_after
        from shortlist.build.importing import import_model

        plan.announce("Checking the model")
        model = import_model(files, dataset, vectors, metric, tower, feeding.options())
        if cut_off is not None:
            model = fit_blend(dataset, holdout_after(dataset, plan, cut_off), model, plan)
        assemble(folder, dataset, model, plan, lambda view: check_tower(view, check))


@contextmanager
def planned(home: Path) -> Iterator["Plan"]:
    """A build's plan, which shows its progress."""
    from shortlist.build.assemble import Plan
    from shortlist.config import read_config

    meanings = read_config(home).events
    with steps() as progress:
        yield Plan(meanings, announce=progress.announce, advance=progress.advance)


@contextmanager
def _new_release(
    home: Path, publishing: Publishing, report: "ReadReport", json: bool
) -> Iterator[tuple[Path, Path, "Plan"]]:
    """Yield the release's folder, a scratch folder for the model's files, and the plan."""
    from shortlist.release import Release
    from shortlist_index.store.releases import ReleaseStore

    store = ReleaseStore(home)
    release_id = store.new_id(publishing.name)
    with (
        planned(home) as plan,
        store.building(release_id) as folder,
        TemporaryDirectory(dir=folder) as files,
    ):
        yield folder, Path(files), replace(plan, index=publishing.index, recall=publishing.recall)
    store.promote(release_id)

    release = Release.draft(store.folder(release_id))
    index, quality = release.index, release.about.quality
    if json:
        print_json({"release": release_id, "index": index, "quality": quality, "read": report})
        return
    recalls = [point.recall for point in index.efforts.get(index.kind, [])]
    reached = f", recall {min(recalls):.3f}" if recalls else ""
    print(f"Release {release_id} is live in {home} ({index.kind} index{reached}).")
    if quality:
        print(
            f"On {quality.cases:,} held-out users: Recall@100 {quality.recall_at_100:.3f}, NDCG@10 "
            f"{quality.ndcg_at_10:.4f} (popularity alone: {quality.popular_ndcg_at_10:.4f})."
        )
