"""What the steps of a build share: its context, and the model that it produces."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from shortlist.api.reports import Quality
from shortlist.build.cases import Log
from shortlist.config import Config
from shortlist.release import Metric, Origin, Release
from shortlist.state.view import View
from shortlist_index.arrays import NO_ROWS, Matrix, Rows
from shortlist_models.blend.model import BlendModel
from shortlist_models.data.dataset import Dataset
from shortlist_models.data.event_weights import weighed
from shortlist_models.data.report import ReadReport
from shortlist_models.onnx.feeds import TowerSettings
from shortlist_models.onnx.text_cache import TextCache
from shortlist_models.ranker.model import RankerReport, RankerSettings
from shortlist_models.two_tower.options import TrainOptions


@dataclass(frozen=True)
class Progress:
    """Callbacks through which a build reports its progress."""

    understood: Callable[[ReadReport], None] = lambda _: None
    """Called once the tables have been read."""
    announce: Callable[[str], None] = lambda _: None
    """Called with the name of each step as it starts."""
    advance: Callable[[int, int, float | None], None] = lambda *_: None
    """Called with the work done, the total, and the latest loss if there is one."""
    explain: Callable[[str], None] = lambda _: None
    """Called with a sentence about each choice that the build makes for itself."""


SILENT = Progress()


@dataclass(frozen=True)
class BuildContext:
    """The surroundings of one build or evaluation."""

    config: Config
    model_folder: Path
    """A scratch folder that holds the towers' and the ranker's files, and nothing else."""
    progress: Progress = SILENT
    encoded: TextCache = field(default_factory=TextCache)

    def reuse_texts_of(self, live: Release | None) -> None:
        """Spare the text model those texts that it encoded for an earlier build."""
        if live and (texts := live.texts):
            self.encoded.add(texts.model.settings.digest, texts.hashes, texts.vectors)

    def weighted(self, dataset: Dataset) -> Dataset:
        """The dataset with the event weights of shortlist.toml applied."""
        return replace(dataset, events=weighed(dataset.events, self.config.events))

    def log(self, dataset: Dataset) -> Log:
        return Log(dataset, self.config.events)

    def view(self, release: Release) -> View:
        """A View to measure. It omits the config's defaults, so that they affect no metric."""
        return View(release, Config(self.config.events, sources=self.config.sources))


@dataclass(frozen=True)
class Model:
    """The result of the fit step. Its ONNX files are in the context's `model_folder`."""

    vectors: Matrix
    """In the order of the dataset's items."""
    tower: TowerSettings | None
    origin: Origin = "train"
    metric: Metric = "dot"
    space: str | None = None
    """The id of the embedding space. By default it is a hash of the vectors."""
    vectorless: Rows = field(default_factory=lambda: NO_ROWS)
    training: TrainOptions | None = None
    tower_class: str | None = None
    blends: dict[str, BlendModel] = field(default_factory=dict)
    is_fitted_without_times: bool = False
    quality: Quality | None = None
    ranker: RankerSettings | None = None
    verdict: RankerReport | None = None
