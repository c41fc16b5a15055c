"""`train`, `import` and rebuilding, for Python and for the command line alike."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from shortlist.api.reports import Quality
from shortlist.build import inputs, makers
from shortlist.build.assemble import Advance, Announce, Model, Plan
from shortlist.build.importing import import_model
from shortlist.build.inputs import Log, Place, Table
from shortlist.build.merge import Files
from shortlist.build.publishing import Build, Workshop, publish
from shortlist.build.ranking_import import check_ranker, import_ranker, options_for
from shortlist.build.tower_checks import check_tower
from shortlist.build.towers import TowerOptions
from shortlist.config import read_config
from shortlist.release import Metric, Origin, read_metadata
from shortlist.state.view import View
from shortlist_index import times
from shortlist_index.errors import InputError
from shortlist_index.search.approximate import IndexKind
from shortlist_index.search.params import IndexSettings
from shortlist_index.store.location import open_store
from shortlist_models.data.dataset import Dataset
from shortlist_models.data.options import ReadOptions
from shortlist_models.data.report import ReadReport
from shortlist_models.ranker.model import RankerReport
from shortlist_models.two_tower.options import TrainOptions


def _check_choice(name: str, given: str, choices: tuple[str, ...]) -> None:
    if given not in choices:
        raise InputError(f"`{name}` takes one of {', '.join(choices)}, not {given!r}.")


@dataclass(frozen=True)
class ReleaseOptions:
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
class Progress:
    """Whom a build tells what it is doing."""

    understood: Callable[[ReadReport], None] = lambda _: None
    announce: Announce = lambda _: None
    advance: Advance = lambda *_: None


@dataclass(frozen=True)
class Built:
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


def train(
    events: Log | None = None,
    items: Table | None = None,
    users: Table | None = None,
    *,
    home: Place,
    incremental: bool = False,
    reading: ReadOptions = ReadOptions(),
    training: TrainOptions = TrainOptions(),
    release: ReleaseOptions = ReleaseOptions(),
    progress: Progress = Progress(),
) -> Built:
    """Learn from paths, globs or data frames, and from what the API was sent, and publish it.

    With no tables, the live release's own stand in for them.
    """
    run = _Run(Path(home), release, reading, progress)
    if any(it is not None for it in (events, items, users)):
        run.read(events, items, users)
    return run.publish(partial(makers.trained, options=training, incremental=incremental))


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
    reading: ReadOptions = ReadOptions(),
    feeding: TowerOptions = TowerOptions(),
    release: ReleaseOptions = ReleaseOptions(),
    progress: Progress = Progress(),
) -> Built:
    """Publish your own vectors, a row for each row of `items`, and any ONNX tower and ranker."""
    _check_choice("metric", metric, get_args(Metric))
    run = _Run(Path(home), release, reading, progress)
    given = run.read(events, items, users)
    given = replace(given, items=given.items.slice(0, given.listed_items))
    tower_file, ranker_file = _path(tower), _path(ranker)
    with TemporaryDirectory(prefix="shortlist-") as scratch:
        if isinstance(vectors, str | PathLike):
            saved = Path(vectors)
        else:
            np.save(saved := Path(scratch, "vectors.npy"), vectors)

        def make(workshop: Workshop) -> Model:
            workshop.plan.announce("Checking the model")
            own = options_for(tower_file, feeding, ranker_file)
            model = import_model(workshop.files, given, saved, metric, tower_file, own)
            if ranker_file:
                own = options_for(ranker_file, feeding, tower_file)
                model = import_ranker(model, ranker_file, own, given)
            return makers.imported(workshop, model, _microseconds(trained_until))

        def check_models(view: View) -> None:
            check_tower(view, _path(check))
            check_ranker(view)

        return run.publish(make, check_models)


def rebuild(home: Path, name: str | None, retrain: bool, progress: Progress) -> Built:
    """From the live release's own data and settings, and the journal."""
    store = open_store(home)
    promoted, metadata = store.promoted(), read_metadata(store.live_folder())
    release = ReleaseOptions(metadata.lineage.index, metadata.lineage.recall, name)
    make: Callable[[Workshop], Model] = makers.reindexed
    if retrain and metadata.origin != "import":
        make = partial(
            makers.trained, options=metadata.training or TrainOptions(), incremental=False
        )
    return _Run(home, release, ReadOptions(), progress, promoted).publish(make)


def plan_for(home: Path, progress: Progress) -> Plan:
    config = read_config(home)
    return Plan(
        config.events, sources=config.sources, announce=progress.announce, advance=progress.advance
    )


class _Run:
    def __init__(
        self,
        home: Path,
        release: ReleaseOptions,
        reading: ReadOptions,
        progress: Progress,
        promoted: list[str] | None = None,
    ) -> None:
        """It notes what is live at the start, since reading the files may take minutes."""
        self._build = Build(
            home,
            replace(plan_for(home, progress), index=release.index, recall=release.recall),
            Files(None, _microseconds(release.as_of), reading),
            name=release.name,
            promote=release.promote,
            promoted=promoted or open_store(home).promoted(),
        )
        self._progress = progress
        self._report: ReadReport | None = None

    def read(self, events: Log | None, items: Table | None, users: Table | None) -> Dataset:
        self._progress.announce("Reading")
        files = self._build.files
        given, self._report = inputs.read(events, items, users, files.options, self._build.home)
        self._progress.understood(self._report)
        self._build = replace(self._build, files=replace(files, dataset=given))
        return given

    def publish(
        self, make: Callable[[Workshop], Model], check: Callable[[View], None] = lambda _: None
    ) -> Built:
        if self._build.files.as_of is not None and self._build.files.dataset is None:
            raise InputError("--as-of says when the files were exported, but there are none.")
        release, is_live, held_back = publish(self._build, make, check)
        metadata = release.metadata
        return Built(
            release.id,
            metadata.origin,
            is_live,
            held_back,
            release.index,
            metadata.quality,
            metadata.verdict,
            self._report,
        )


def _path(given: Place | None) -> Path | None:
    return None if given is None else Path(given)


def _microseconds(moment: datetime | None) -> int | None:
    return None if moment is None else times.from_datetime(moment)
