"""`train` and `import`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from shortlist.cli.groups import Feeding, Publishing, Reading
from shortlist.cli.options import DEFAULT_HOME, Home, Json, with_option_groups
from shortlist.cli.output import Steps, print_json, stderr, steps
from shortlist.cli.understood import print_understood
from shortlist_models.training.options import TrainOptions

if TYPE_CHECKING:
    from shortlist_models.data.dataset import Dataset
    from shortlist_models.data.report import ReadReport


@with_option_groups
def train(
    events: Annotated[list[str], Argument(help="CSV, TSV, JSON Lines or Parquet files, or globs.")],
    reading: Reading,
    publishing: Publishing,
    items: Annotated[
        Path | None, Option(metavar="FILE", help="Items and their attributes.")
    ] = None,
    epochs: Annotated[int | None, Option(min=1, help="Passes; chosen to suit the log.")] = None,
    dim: Annotated[int, Option(min=2, max=1024, help="The vectors' width.")] = TrainOptions.dim,
    seed: Annotated[int, Option(min=0, help="The same seed gives the same model.")] = 0,
    home: Home = DEFAULT_HOME,
    json: Json = False,
) -> None:
    """Learn from an event log, and publish the result as the live release."""
    dataset, report = _read(events, items, reading)
    with _new_release(home, publishing, report, json) as (folder, progress):
        from shortlist.build.assemble import IndexOptions, assemble
        from shortlist.build.training import train_model

        progress.announce("Training")
        options = TrainOptions(seed=seed, epochs=epochs, dim=dim)
        model = train_model(folder, dataset, options, progress.advance)
        index = IndexOptions(publishing.index, publishing.recall)
        assemble(folder, dataset, model, index, progress.announce)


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
    home: Home = DEFAULT_HOME,
    json: Json = False,
) -> None:
    """Publish your own item vectors and ONNX user tower as the live release."""
    dataset, report = _read(events or [], items, reading)
    with _new_release(home, publishing, report, json) as (folder, progress):
        from shortlist.build.assemble import IndexOptions, assemble
        from shortlist.build.checks import check_tower
        from shortlist.build.importing import import_model

        progress.announce("Checking the model")
        model = import_model(folder, dataset, vectors, metric, tower, feeding.options())
        index = IndexOptions(publishing.index, publishing.recall)
        assemble(
            folder, dataset, model, index, progress.announce, lambda it: check_tower(it, check)
        )


def _read(events: list[str], items: Path | None, reading: Reading) -> "tuple[Dataset, ReadReport]":
    from shortlist_models.data.read import read_dataset

    with stderr.status("Reading"):
        dataset, report = read_dataset(events, items, reading.users, reading.options())
    print_understood(report, stderr)
    return dataset, report


@contextmanager
def _new_release(
    home: Path, publishing: Publishing, report: "ReadReport", json: bool
) -> Iterator[tuple[Path, Steps]]:
    from shortlist_index.store.releases import ReleaseStore

    store = ReleaseStore(home)
    release_id = store.new_id(publishing.name)
    with steps() as progress, store.building(release_id) as folder:
        yield folder, progress
    store.promote(release_id)

    from shortlist.release import Release

    index = Release.draft(store.folder(release_id)).index
    if json:
        print_json({"release": release_id, "index": index, "read": report})
        return
    recalls = [point.recall for point in index.efforts.get(index.kind, [])]
    reached = f", recall {min(recalls):.3f}" if recalls else ""
    print(f"Release {release_id} is live in {home} ({index.kind} index{reached}).")
