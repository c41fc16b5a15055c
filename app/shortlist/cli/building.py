"""`train` and `import`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option

from shortlist.cli.groups import Feeding, Items, Learning, Publishing, Reading, time_option
from shortlist.cli.options import DEFAULT_HOME, Home, Json, with_option_groups
from shortlist.cli.output import print_json, stderr, steps
from shortlist.cli.ranking import describe_verdict
from shortlist_index.errors import InputError

if TYPE_CHECKING:
    from shortlist.build.assemble import Model, Plan
    from shortlist.build.publishing import Published, Workshop
    from shortlist.state.view import View
    from shortlist_models.data.dataset import Dataset
    from shortlist_models.data.report import ReadReport


@with_option_groups
def train(
    reading: Reading,
    learning: Learning,
    publishing: Publishing,
    events: Annotated[
        list[str] | None,
        Argument(
            help="CSV, TSV, JSON Lines or Parquet files, or globs. With none, the live release's."
        ),
    ] = None,
    items: Items = None,
    incremental: Annotated[
        bool, Option("--incremental", help="Go on from the live release, with what is new to it.")
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Say how the files are understood, and stop.")
    ] = False,
    home: Home = DEFAULT_HOME,
    json: Json = False,
) -> None:
    """Learn from event logs and from what the API was sent, and publish the result."""
    options, given, report, publish = learning.options(), None, None, _publisher(home)
    if events or items or reading.users or dry_run:
        given, report = reading.read(events or [], items, home)
    if dry_run:
        if json:
            print_json({"read": report})
        return
    from shortlist.build.makers import trained

    make = partial(trained, options=options, incremental=incremental)
    _report(publish(publishing, make, given, items is not None), report, json)


@with_option_groups
def import_(
    items: Annotated[Path, Option(metavar="FILE", help="Items, in the order of the vectors.")],
    vectors: Annotated[Path, Option(metavar="FILE.npy", help="One row for each item.")],
    reading: Reading,
    feeding: Feeding,
    publishing: Publishing,
    tower: Annotated[Path | None, Option(metavar="FILE.onnx", help="The user tower.")] = None,
    ranker: Annotated[
        Path | None, Option(metavar="FILE.onnx", help="A click model, for scenarios with `rank`.")
    ] = None,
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
    """Publish your own item vectors and ONNX user tower."""
    from shortlist.build.checks import check_tower
    from shortlist.build.importing import import_model
    from shortlist.build.makers import imported
    from shortlist.build.ranking_import import check_ranker, import_ranker, options_for

    cut_off, publish = time_option("--trained-until", trained_until), _publisher(home)
    given, report = reading.read(events or [], items, home)

    def make(workshop: "Workshop") -> "Model":
        workshop.plan.announce("Checking the model")
        own = options_for(tower, feeding.options(), ranker)
        model = import_model(workshop.files, given, vectors, metric, tower, own)
        if ranker:
            own = options_for(ranker, feeding.options(), tower)
            model = import_ranker(model, ranker, own, given)
        return imported(workshop, model, cut_off)

    def check_models(view: "View") -> None:
        check_tower(view, check)
        check_ranker(view)

    _report(publish(publishing, make, given, True, check_models), report, json)


def rebuild(home: Path, name: str | None, retrain: bool) -> None:
    """From the live release's own data and settings, and the journal."""
    from shortlist.build.makers import reindexed, trained
    from shortlist.release import read_about
    from shortlist_index.store.releases import ReleaseStore

    publish, about = _publisher(home), read_about(ReleaseStore(home).live_folder())
    make: Callable[[Workshop], Model] = reindexed
    if retrain and about.origin != "import":
        make = partial(trained, options=about.training or Learning().options(), incremental=False)
    kind, recall = about.lineage.index, about.lineage.recall
    _report(publish(Publishing(kind, recall, name), make, None, False), None, False)


@contextmanager
def planned(home: Path) -> Iterator["Plan"]:
    """A build's plan, which shows its progress."""
    from shortlist.build.assemble import Plan
    from shortlist.config import read_config

    meanings = read_config(home).events
    with steps() as progress:
        yield Plan(meanings, announce=progress.announce, advance=progress.advance)


def _publisher(home: Path) -> "Callable[..., Published]":
    """Notes what is live as the command starts, since reading the files may take minutes."""
    from shortlist_index.store.releases import ReleaseStore

    return partial(_publish, home, ReleaseStore(home).promoted())


def _publish(
    home: Path,
    promoted: list[str],
    publishing: Publishing,
    make: "Callable[[Workshop], Model]",
    given: "Dataset | None",
    has_items_file: bool,
    check: "Callable[[View], None]" = lambda _: None,
) -> "Published":
    from shortlist.build.publishing import Build, publish

    as_of = time_option("--as-of", publishing.as_of)
    if as_of is not None and not has_items_file:
        raise InputError("--as-of dates an items file, but there is no --items.")
    with planned(home) as plan:
        plan = replace(plan, index=publishing.index, recall=publishing.recall)
        promote = not publishing.no_promote
        build = Build(home, plan, given, has_items_file, as_of, publishing.name, promote, promoted)
        return publish(build, make, check)


def _report(published: "Published", report: "ReadReport | None", json: bool) -> None:
    release, is_live, held_back = published
    index, quality = release.index, release.about.quality
    if json:
        outcome = {"release": release.id, "live": is_live, "held_back": held_back}
        figures = {"index": index, "quality": quality, "ranker": release.about.verdict}
        print_json(outcome | figures | {"read": report})
    else:
        recalls = [point.recall for point in index.efforts.get(index.kind, [])]
        reached = f", recall {min(recalls):.3f}" if recalls else ""
        state, home = "live" if is_live else "kept, and not live,", release.folder.parents[1]
        print(f"Release {release.id} is {state} in {home} ({index.kind} index{reached}).")
        if quality:
            print(
                f"On {quality.cases:,} held-out users: Recall@100 {quality.recall_at_100:.3f}, "
                f"NDCG@10 {quality.ndcg_at_10:.4f} (popularity: {quality.popular_ndcg_at_10:.4f})."
            )
        elif release.about.origin == "train":
            stderr.print("Too few events are new to hold any out, so quality is not measured.")
        if release.about.verdict:
            print(describe_verdict(release.about.verdict))
    if held_back:
        stderr.print(
            f"{held_back} To use it anyway: shortlist releases promote {release.id}", soft_wrap=True
        )
        raise Exit(1)
