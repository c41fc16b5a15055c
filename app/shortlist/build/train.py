"""The fit step of `train`: the towers, then the blend, then the ranker."""

import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from shortlist.build.blend import fit_blends
from shortlist.build.context import BuildContext, Model
from shortlist.build.holdout import Holdout, choose_holdout, new_to
from shortlist.build.ranker import fit_ranker
from shortlist.build.text import for_item_tower
from shortlist.build.text_model import choose_text_model
from shortlist.build.towers import TowerOptions, copy_onnx, describe_ranker, describe_tower
from shortlist.config import CONFIG_FILE, Config, absolute_class_path
from shortlist.release import Release
from shortlist.retrieval.intents import INTENTS, Intent
from shortlist_index.arrays import Floats, Mask
from shortlist_index.errors import InputError
from shortlist_models.data.dataset import Dataset
from shortlist_models.onnx.feeds import TOWER_FILE, VECTOR_FEEDS
from shortlist_models.onnx.session import open_session
from shortlist_models.ranker.model import RANKER_FILE, RankerSettings
from shortlist_models.two_tower.choice import choose_tower
from shortlist_models.two_tower.context import MISSING_NUMBER
from shortlist_models.two_tower.launch import (
    CHECKPOINT_FILE,
    TrainingJob,
    WarmStart,
    in_background,
    one_trainer,
    train_towers,
)
from shortlist_models.two_tower.options import TrainOptions

BUILT_IN = "builtin"
"""Given as the tower or the ranker, it asks for Shortlist's own in place of the user's."""

_SPACE_FEEDS = {*VECTOR_FEEDS, "query_vector"}
_ROW_FEEDS = {"history_rows", "seed_row", "user_row"}


@dataclass(frozen=True)
class TrainTask:
    """What `train` was asked for."""

    options: TrainOptions
    incremental: bool = False
    ranker: Path | None = None
    feeding: TowerOptions = field(default_factory=TowerOptions)


def train_model(
    task: TrainTask,
    given: Dataset | None,
    dataset: Dataset,
    live: Release | None,
    context: BuildContext,
) -> Model:
    """Train on `dataset`, which is the `given` tables merged with the journal."""
    if not len(dataset.events):
        raise InputError("There are no events to learn from. Name a log, or post some to a server.")
    # These choices can be refused, so they come before the slow part.
    options = with_tower(task.options, context.config)
    _check_tower_is_named(task.options, context.config, live)
    ranker_file, ranker = _choose_ranker(task, given, dataset, live)
    choose_text_model(options.text_model, live, context, task.incremental)

    if not task.incremental:
        holdout = choose_holdout(context.log(dataset))
        model = train_from_scratch(dataset, holdout, options, context, fits_ranker=not ranker)
        tower = None if options.own_tower else options.tower
        model = replace(model, training=replace(options, tower=tower, text_model=None))
    elif live:
        model = train_incrementally(dataset, live, new_to(live, dataset), options, context)
    else:
        raise InputError("--incremental goes on from the live release, and there is none.")

    if ranker_file:
        copy_onnx(ranker_file, context.model_folder / RANKER_FILE)
        model = replace(model, ranker=ranker, verdict=None)
    return replace(model, tower_class=options.own_tower and options.own_tower.rpartition(":")[2])


@one_trainer()
def train_from_scratch(
    dataset: Dataset,
    holdout: Holdout | None,
    options: TrainOptions,
    context: BuildContext,
    *,
    fits_ranker: bool = True,
    final_pass: bool = True,
    intents: Collection[Intent] = INTENTS.values(),
) -> Model:
    """Train without the holdout, fit the blend and the ranker on it, and then learn from it too."""
    weighted = _for_towers(dataset, context)
    if not options.tower and options.layers == TrainOptions.layers:
        tower, reason = choose_tower(weighted.events)
        context.progress.explain(f"The user tower is `{tower}`, because {reason}.")
        options = replace(options, tower=tower)
    context.progress.announce("Training")
    model = _train_towers(
        TrainingJob(weighted, options, holdout.held if holdout else None), context
    )
    with ExitStack() as stack:
        finish = None
        if holdout and final_pass:
            finish = stack.enter_context(_final_pass(weighted, holdout.held, options, context))
        if holdout:
            model = fit_blends(dataset, holdout, model, context, intents)
        if fits_ranker:
            model = fit_ranker(dataset, holdout, model, context)
        return replace(model, vectors=finish()) if finish else model


@contextmanager
def _final_pass(
    dataset: Dataset, held: Mask, options: TrainOptions, context: BuildContext
) -> Iterator[Callable[[], Floats]]:
    """It runs on another core, and replaces the towers' files only when it is waited for."""
    warm_start = WarmStart(context.model_folder, held, in_time_order=False)
    with (
        TemporaryDirectory(dir=context.model_folder.parent) as scratch,
        in_background(TrainingJob(dataset, options, warm_start=warm_start), Path(scratch)) as wait,
    ):

        def finish() -> Floats:
            context.progress.announce("Learning from the held-out events")
            vectors = wait(context.progress.advance)
            shutil.copytree(scratch, context.model_folder, dirs_exist_ok=True)
            return vectors

        yield finish


def train_incrementally(
    dataset: Dataset, live: Release, new: Mask, options: TrainOptions, context: BuildContext
) -> Model:
    """Continue from `live` with one pass over the `new` events. Keep its blend and ranker."""
    if not (live.folder / CHECKPOINT_FILE).exists():
        raise InputError(
            f"--incremental goes on from the live release, but {live.id} was not trained by "
            "Shortlist and has no checkpoint. Train once without --incremental."
        )
    weighted = _for_towers(dataset, context)
    context.progress.announce("Learning from the new events")
    warm_start = WarmStart(live.folder, new, in_time_order=True)
    job = TrainingJob(weighted, options, warm_start=warm_start)
    kept = live.metadata
    model = replace(_train_towers(job, context), training=kept.training, blends=kept.blends)
    if kept.ranker and not kept.own_ranker:
        shutil.copy(live.folder / RANKER_FILE, context.model_folder)
        model = replace(model, ranker=kept.ranker)
    return replace(
        model, verdict=kept.verdict, is_fitted_without_times=kept.is_fitted_without_times
    )


def with_tower(options: TrainOptions, config: Config) -> TrainOptions:
    """Settle the user tower: the one in the options, else the config's, else none, to be chosen."""
    tower = options.tower or config.tower or BUILT_IN
    return replace(options, tower=None if tower == BUILT_IN else absolute_class_path(tower, Path()))


def _check_tower_is_named(options: TrainOptions, config: Config, live: Release | None) -> None:
    """A release stores only its tower's class name, so a retrain must be told where the code is."""
    if live and (name := live.metadata.tower_class) and not (options.tower or config.tower):
        raise InputError(
            f"The live release was trained with your tower {name}, but none is named now. Set "
            f'tower = "FILE.py:{name}" at the top of {CONFIG_FILE}, or pass it as --tower. '
            f"To return to a built-in tower, pass --tower {BUILT_IN}."
        )


def _choose_ranker(
    task: TrainTask, given: Dataset | None, dataset: Dataset, live: Release | None
) -> tuple[Path, RankerSettings] | tuple[None, None]:
    """The user's ranker, if any: the one that was passed, else the one that `train` last got."""
    if task.ranker and task.ranker != Path(BUILT_IN):
        return task.ranker, describe_ranker(task.ranker, task.feeding, given or dataset)
    if task.feeding != TowerOptions():
        raise InputError("Options that describe a ranker's inputs were given, but no --ranker.")
    if task.ranker or not live or live.metadata.origin != "train":
        return None, None
    if not (ranker := live.metadata.own_ranker):
        return None, None
    feeds = {*ranker.fed.feeds.values(), *ranker.candidates.feeds.values()}
    if feeds.union(ranker.computed.values()) & _SPACE_FEEDS:
        cause = "vectors, which training changes"
    elif given and feeds & _ROW_FEEDS:
        cause = "rows, which new files may renumber"
    else:
        return live.folder / RANKER_FILE, ranker
    raise InputError(
        f"The live release has your own ranker, and it cannot be kept: it is fed {cause}. "
        f"Pass one with --ranker FILE.onnx, or pass --ranker {BUILT_IN} to drop it."
    )


def _for_towers(dataset: Dataset, context: BuildContext) -> Dataset:
    return replace(context.weighted(dataset), items=for_item_tower(dataset.items, context))


def _train_towers(job: TrainingJob, context: BuildContext) -> Model:
    vectors = train_towers(job, context.model_folder, context.progress.advance)
    file = context.model_folder / TOWER_FILE
    inputs = open_session(file).get_inputs()
    numbers = {spec.name: str(MISSING_NUMBER) for spec in inputs if spec.type == "tensor(double)"}
    feeds = {} if job.options.own_tower else {"history_mask": "history_weights"}
    return Model(vectors, describe_tower(file, TowerOptions(feeds, numbers), job.dataset))
