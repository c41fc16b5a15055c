"""The build: load, merge with the journal, fit, write, gate, promote.

`build` is the whole sequence. The functions after it are its entry points, for Python and for the
command line alike.
"""

from dataclasses import dataclass
from datetime import datetime
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from shortlist.api.reports import Quality
from shortlist.api.schema import encode_json
from shortlist.build import gate, inputs
from shortlist.build.checks import check_ranker, check_tower
from shortlist.build.context import SILENT, BuildContext, Model, Progress
from shortlist.build.imports import ImportTask, empty_model, import_model, reuse_model
from shortlist.build.inputs import NO_DATA, Log, Place, Table, Tables
from shortlist.build.merge import RECORD_FILE, Merged, merge
from shortlist.build.text_model import choose_text_model
from shortlist.build.towers import TowerOptions
from shortlist.build.train import TrainTask, train_model
from shortlist.build.writer import tuning_queries, write_release
from shortlist.config import read_config
from shortlist.journal.journal import take_snapshot
from shortlist.release import Lineage, Metric, Origin, Release, live_release, read_metadata
from shortlist_index import times
from shortlist_index.errors import InputError
from shortlist_index.search.approximate import IndexKind
from shortlist_index.search.params import IndexSettings
from shortlist_index.store.location import open_store
from shortlist_models.data.options import ReadOptions
from shortlist_models.data.report import ReadReport
from shortlist_models.ranker.model import RankerReport
from shortlist_models.two_tower.launch import one_trainer
from shortlist_models.two_tower.options import TrainOptions

Task = TrainTask | ImportTask | Literal["reindex", "empty"]
"""Where a build's model comes from. The two tasks that have no options are plain names."""


def _check_choice(name: str, given: str, choices: tuple[str, ...]) -> None:
    if given not in choices:
        raise InputError(f"`{name}` takes one of {', '.join(choices)}, not {given!r}.")


@dataclass(frozen=True)
class ReleaseOptions:
    """How a release is indexed, named and published."""

    index: IndexKind | Literal["auto"] = "auto"
    recall: float = 0.95
    """What the search is tuned to."""
    name: str | None = None
    """The release's id. By default, the time."""
    promote: bool = True
    as_of: datetime | None = None
    """When the items and users were exported. They win over the writes before it."""

    def __post_init__(self) -> None:
        _check_choice("index", self.index, ("auto", *get_args(IndexKind)))
        if not 0.5 <= self.recall <= 0.999:
            raise InputError(f"`recall` takes 0.5 to 0.999, not {self.recall}.")


@dataclass(frozen=True)
class Built:
    """The outcome of a build."""

    release: str
    origin: Origin
    live: bool
    held_back: str | None
    """Why it was not promoted, although that was asked for."""
    index: IndexSettings
    quality: Quality | None
    ranker: RankerReport | None
    read: ReadReport | None
    """How the tables were understood, with each skipped row counted."""


def build(
    home: Path, tables: Tables | None, task: Task, options: ReleaseOptions, progress: Progress
) -> Built:
    """Build one release. With no `tables`, the live release's own data is used."""
    store, config = open_store(home), read_config(home)
    promoted_at_start = store.promoted()

    # 1. Load the user's tables. If `given` stays None, the merge takes the live release's data.
    given = NO_DATA if task == "empty" else None
    report = None
    if tables and any(table is not None for table in (tables.events, tables.items, tables.users)):
        progress.announce("Reading")
        given, report = inputs.read(tables, home)
        progress.understood(report)
    elif options.as_of:
        raise InputError("--as-of says when the files were exported, but there are none.")

    # `building` takes the home's lock, and publishes the folder by one rename if nothing raises.
    release_id = store.new_id(options.name)
    with store.building(release_id) as folder, TemporaryDirectory(dir=folder) as model_folder:
        context = BuildContext(config, Path(model_folder), progress)
        live = live_release(store, is_needed=given is None)
        context.reuse_texts_of(live)

        # 2. Merge them with the journal, which holds what the API was sent.
        reading = tables.options if tables else ReadOptions()
        as_of = times.from_datetime(options.as_of) if options.as_of else None
        merged = merge(given, take_snapshot(home), live, config.events, reading, as_of)

        # 3. Fit a model, import one, or keep the live one.
        match task:
            case TrainTask():
                model = train_model(task, given, merged.dataset, live, context)
            case ImportTask():
                assert given
                choose_text_model(task.text_model, live, context)
                model = import_model(task, given, merged, context)
            case "reindex":
                assert live
                model = reuse_model(live, merged, context)
            case "empty":
                model = empty_model(merged, context)

        # 4. Write the release. The user's own ONNX files are tried before the slow index build.
        lineage = _lineage(merged, model, live, options)
        writer = write_release(folder, merged.dataset, model, context, lineage, merged.field_types)
        (folder / RECORD_FILE).write_bytes(encode_json(merged.record))
        draft = context.view(Release.draft(folder))
        if isinstance(task, ImportTask):
            check_tower(draft, task.check)
        if task != "reindex":
            check_ranker(draft)
        progress.announce("Building and tuning the index")
        writer.write_index(tuning_queries(draft))

    release, held_back = Release.open(store.folder(release_id)), None
    if options.promote:
        # 5. Gate: it must be servable, must have lost no data, and must be no worse.
        held_back = gate.why_held_back(store, release, live, merged)
        # 6. Promote, unless someone has promoted or rolled back since the build began.
        if not held_back and not store.promote(release_id, only_from=promoted_at_start):
            held_back = gate.with_override_hint(
                "The live release was changed while it was being built.", release
            )

    return Built(
        release=release_id,
        origin=model.origin,
        live=options.promote and not held_back,
        held_back=held_back,
        index=release.index,
        quality=model.quality,
        ranker=model.verdict,
        read=report,
    )


@one_trainer()
def train(
    events: Log | None = None,
    items: Table | None = None,
    users: Table | None = None,
    *,
    home: Place,
    incremental: bool = False,
    ranker: Place | None = None,
    reading: ReadOptions = ReadOptions(),
    training: TrainOptions = TrainOptions(),
    feeding: TowerOptions = TowerOptions(),
    release: ReleaseOptions = ReleaseOptions(),
    progress: Progress = SILENT,
) -> Built:
    """Learn from paths, globs or data frames, and from what the API was sent, and publish it.

    With no tables, the live release's own are used. `ranker` is an ONNX file to serve in place of
    a fitted ranker, and `feeding` describes its inputs.
    """
    task = TrainTask(training, incremental, _path(ranker), feeding)
    return build(Path(home), Tables(events, items, users, reading), task, release, progress)


def import_vectors(
    items: Table,
    vectors: Place | ArrayLike,
    *,
    home: Place,
    tower: Place | None = None,
    ranker: Place | None = None,
    events: Log | None = None,
    users: Table | None = None,
    metric: Metric = "dot",
    check: Place | None = None,
    trained_until: datetime | None = None,
    text_model: str | None = None,
    reading: ReadOptions = ReadOptions(),
    feeding: TowerOptions = TowerOptions(),
    release: ReleaseOptions = ReleaseOptions(),
    progress: Progress = SILENT,
) -> Built:
    """Publish your own vectors, a row for each row of `items`, and any ONNX tower and ranker."""
    _check_choice("metric", metric, get_args(Metric))
    with TemporaryDirectory(prefix="shortlist-") as scratch:
        if isinstance(vectors, str | PathLike):
            saved = Path(vectors)
        else:
            np.save(saved := Path(scratch, "vectors.npy"), vectors)
        task = ImportTask(
            saved,
            metric,
            _path(tower),
            _path(ranker),
            feeding,
            _path(check),
            trained_until,
            text_model,
        )
        return build(Path(home), Tables(events, items, users, reading), task, release, progress)


def rebuild(home: Path, name: str | None, retrain: bool, progress: Progress) -> Built:
    """Retrain or re-index with the live release's own data and options, and the journal."""
    live = read_metadata(open_store(home).live_folder())
    task: Task = "reindex"
    if retrain and live.origin != "import":
        task = TrainTask(live.training or TrainOptions())
    options = ReleaseOptions(live.lineage.index, live.lineage.recall, name)
    return build(home, None, task, options, progress)


def publish_empty(home: Path) -> None:
    """Give a new home a release with nothing in it, so that it can take writes."""
    build(home, None, "empty", ReleaseOptions(), SILENT)


def _lineage(
    merged: Merged, model: Model, live: Release | None, options: ReleaseOptions
) -> Lineage:
    modelled_position = merged.snapshot.position
    if live and model.space == live.metadata.space and model.origin != "import":
        modelled_position = live.metadata.lineage.modelled_position  # The model was reused.
    return Lineage(
        listed_items=merged.dataset.listed_items,
        journal=merged.snapshot.identity,
        journal_position=merged.snapshot.position,
        index=options.index,
        recall=options.recall,
        modelled_position=modelled_position,
        is_complete=True,
        file_columns=merged.file_columns,
    )


def _path(given: Place | None) -> Path | None:
    return None if given is None else Path(given)
