"""The `train` and `import` commands."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option

from shortlist.cli.groups import Feeding, Items, Learning, Publishing, Reading, time_option
from shortlist.cli.options import DEFAULT_HOME, Home, Json, with_option_groups
from shortlist.cli.output import print_json, stderr, steps
from shortlist.cli.read_report import print_understood

if TYPE_CHECKING:
    from shortlist.build.context import Progress
    from shortlist.build.pipeline import Built
    from shortlist_models.ranker.model import RankerReport

_WHY_UNMEASURED = {
    "train": "Too few events are new to hold any out",
    "import": "The model was imported without --trained-until",
}
_UNFITTED = {
    "no times": "No ranker was fitted: the log has impressions, but no times.",
    "too few": "No ranker was fitted: the held-out days have too few users, impressions or clicks.",
}


@contextmanager
def on_rank_0() -> Iterator[None]:
    """Under `torchrun` only rank 0 runs the command, and the others help it to train."""
    from shortlist_models.two_tower.launch import every_rank

    with every_rank():
        yield


@with_option_groups
@on_rank_0()
def train(
    reading: Reading,
    learning: Learning,
    feeding: Feeding,
    publishing: Publishing,
    events: Annotated[
        list[str] | None,
        Argument(
            help="CSV, JSON, Parquet or Excel files, globs or URLs. With none, the live release's."
        ),
    ] = None,
    items: Items = None,
    ranker: Annotated[
        Path | None,
        Option(metavar="FILE.onnx", help="Your own click model, or `builtin` to fit one again."),
    ] = None,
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
    training = learning.options()
    if dry_run:
        _, report = reading.read(events or [], items, home)
        if json:
            print_json({"read": report})
        return
    from shortlist.build import pipeline

    with progress_bars() as progress:
        built = pipeline.train(
            events or None,
            items,
            reading.users,
            home=home,
            incremental=incremental,
            ranker=ranker,
            reading=reading.options(),
            training=training,
            feeding=feeding.options(),
            release=publishing.options(),
            progress=progress,
        )
    _report(built, home, json)


@with_option_groups
def import_(
    items: Annotated[str, Option(metavar="FILE", help="Items, in the order of the vectors.")],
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
    text_model: Annotated[
        str | None, Option(metavar="NAME", help="A sentence encoder, to search by meaning.")
    ] = None,
    home: Home = DEFAULT_HOME,
    json: Json = False,
) -> None:
    """Publish your own item vectors and ONNX user tower."""
    from shortlist.build import pipeline

    with progress_bars() as progress:
        built = pipeline.import_vectors(
            items,
            vectors,
            home=home,
            tower=tower,
            ranker=ranker,
            events=events,
            users=reading.users,
            metric=metric,
            check=check,
            text_model=text_model,
            trained_until=time_option("--trained-until", trained_until),
            reading=reading.options(),
            feeding=feeding.options(),
            release=publishing.options(),
            progress=progress,
        )
    _report(built, home, json)


def rebuild(home: Path, name: str | None, retrain: bool, json: bool = False) -> None:
    from shortlist.build import pipeline

    with progress_bars() as progress:
        built = pipeline.rebuild(home, name, retrain, progress)
    _report(built, home, json)


@contextmanager
def progress_bars() -> Iterator["Progress"]:
    from shortlist.build.context import Progress

    with steps() as bars:
        yield Progress(
            lambda report: print_understood(report, stderr),
            bars.announce,
            bars.advance,
            stderr.print,
        )


def _report(built: "Built", home: Path, json: bool) -> None:
    index, quality = built.index, built.quality
    if json:
        print_json(built)
    else:
        recalls = [point.recall for point in index.efforts.get(index.kind, [])]
        reached = f", recall {min(recalls):.3f}" if recalls else ""
        state = "live" if built.live else "kept, and not live,"
        print(f"Release {built.release} is {state} in {home} ({index.kind} index{reached}).")
        if quality:
            print(
                f"On {quality.cases:,} held-out users: Recall@100 {quality.recall_at_100:.3f}, "
                f"NDCG@10 {quality.ndcg_at_10:.4f} (popularity: {quality.popular_ndcg_at_10:.4f})."
            )
        if built.ranker:
            print(_describe_verdict(built.ranker))
    if built.held_back:
        stderr.print(built.held_back, soft_wrap=True, markup=False)
        raise Exit(1)
    if not quality and built.origin in _WHY_UNMEASURED:
        passed = " It passed the other checks." * built.live
        stderr.print(
            f"{_WHY_UNMEASURED[built.origin]}, so quality is not measured.{passed}", soft_wrap=True
        )


def _describe_verdict(verdict: "RankerReport") -> str:
    if verdict.loss_saved is None:
        return _UNFITTED[verdict.outcome]
    saved = verdict.loss_saved
    figures = f"LogLoss {-saved.mean:+.4f} ±{saved.margin:.4f}"
    if verdict.gauc is not None:
        figures += f", GAUC {verdict.gauc:.3f} against {verdict.blend_gauc:.3f}"
    comparison = f"the blend on {verdict.impressions:,} held-out impressions ({figures})"
    if verdict.outcome == "used":
        return f"The ranker beat {comparison}. It is used wherever shortlist.toml sets `rank`."
    return f"The ranker did not beat {comparison}, so it is left out."
