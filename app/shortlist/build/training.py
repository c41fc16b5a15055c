"""`train`: learn the towers and the blend from a log."""

from dataclasses import replace
from pathlib import Path

from shortlist.build.assemble import Model, Plan
from shortlist.build.fitting import Holdout, fit_blend, with_weights, without
from shortlist.build.towers import TowerOptions, describe_tower
from shortlist_models.data.dataset import Dataset
from shortlist_models.training.launch import TOWER_FILE, train_towers
from shortlist_models.training.options import TrainOptions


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
    past = without(weighted, holdout.held) if holdout else weighted
    vectors = train_towers(past, options, files, plan.advance)
    model = Model(vectors, describe_tower(files / TOWER_FILE, TowerOptions(), dataset), files)
    if holdout is None:
        return model
    model = fit_blend(dataset, holdout, model, plan)
    if not final_pass:
        return model
    plan.announce("Learning from the held-out events")
    return replace(model, vectors=train_towers(weighted, options, files, plan.advance))
