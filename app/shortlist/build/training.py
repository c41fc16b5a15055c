"""`train`: learn the towers and the blend from a log, or go on from a release."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from shortlist.build.assemble import Model, Plan
from shortlist.build.fitting import Holdout, fit_blend, with_weights
from shortlist.build.ranking import fit_ranker, with_ranker_of
from shortlist.build.replay import rows_by_id
from shortlist.build.towers import TowerOptions, describe_tower
from shortlist.release import Release
from shortlist_index.arrays import Mask
from shortlist_index.errors import InputError
from shortlist_models.data.dataset import IMPRESSION, Dataset
from shortlist_models.onnx.feeds import TOWER_FILE
from shortlist_models.onnx.session import open_session
from shortlist_models.two_tower.context import MISSING_NUMBER
from shortlist_models.two_tower.launch import (
    CHECKPOINT_FILE,
    TrainingJob,
    WarmStart,
    one_trainer,
    train_towers,
)
from shortlist_models.two_tower.options import TrainOptions


@one_trainer()
def learn(
    files: Path,
    dataset: Dataset,
    holdout: Holdout | None,
    options: TrainOptions,
    plan: Plan,
    final_pass: bool = True,
) -> Model:
    """The blend is fitted, and quality measured, before a final pass takes the holdout in."""
    plan.announce("Training")
    weighted = with_weights(dataset, plan)
    model = _run(TrainingJob(weighted, options, holdout.held if holdout else None), files, plan)
    if holdout:
        model = fit_blend(dataset, holdout, model, plan)
    model = fit_ranker(dataset, holdout, model, plan)
    if not (holdout and final_pass):
        return model
    plan.announce("Learning from the held-out events")
    warm_start = WarmStart(files, holdout.held, in_time_order=False)
    final = _run(TrainingJob(weighted, options, warm_start=warm_start), files, plan)
    return replace(model, vectors=final.vectors, tower=final.tower)


def learn_more(
    files: Path, dataset: Dataset, live: Release, new: Mask, options: TrainOptions, plan: Plan
) -> Model:
    """One pass in time order over the `new` events. The older ones only give them histories."""
    if not (live.folder / CHECKPOINT_FILE).exists():
        raise InputError(
            f"--incremental goes on from the live release, but {live.id} was not trained by "
            "Shortlist and has no checkpoint. Train once without --incremental."
        )
    plan.announce("Learning from the new events")
    warm_start = WarmStart(live.folder, new, in_time_order=True)
    model = _run(
        TrainingJob(with_weights(dataset, plan), options, warm_start=warm_start), files, plan
    )
    return with_ranker_of(live, replace(model, blend=live.metadata.blend))


def new_to(live: Release, dataset: Dataset) -> Mask:
    """Mark the events on items that the release had not seen that user act on.

    Anonymous sessions have no ids to compare, so theirs are new if they are later than its log.
    """
    events, known = dataset.events, live.histories
    users = np.repeat(np.arange(len(known.offsets) - 1), np.diff(known.offsets))
    is_action = np.array([it != IMPRESSION for it in live.metadata.event_types])[known.type]
    is_named = events.user < len(dataset.users)
    user = rows_by_id(live.users, dataset.users)[events.user[is_named]]
    item = rows_by_id(live.items, dataset.items)[events.item[is_named]]
    new = np.ones(len(events), np.bool_)
    if events.time is not None and live.metadata.clock:
        new = events.time > live.metadata.clock.newest
    # An unknown user or item makes a negative pair, which matches none.
    new[is_named] = ~np.isin(user << 32 | item, (users << 32 | known.item)[is_action])
    return new


def _run(job: TrainingJob, files: Path, plan: Plan) -> Model:
    vectors = train_towers(job, files, plan.advance)
    inputs = open_session(files / TOWER_FILE).get_inputs()
    numbers = {it.name: str(MISSING_NUMBER) for it in inputs if it.type == "tensor(double)"}
    tower = describe_tower(files / TOWER_FILE, TowerOptions(defaults=numbers), job.dataset)
    return Model(vectors, tower, files)
