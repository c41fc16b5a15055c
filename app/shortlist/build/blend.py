"""Fitting the blend, and measuring quality, on held-out events."""

from dataclasses import replace
from itertools import chain

import msgspec
import numpy as np

from shortlist.api.reports import Quality
from shortlist.build.context import BuildContext, Model
from shortlist.build.holdout import Holdout, Replayed, examples_of, replay, without
from shortlist.build.writer import trial_release
from shortlist.retrieval.features import LEARNED_FEATURES, proposal_features
from shortlist.retrieval.pipeline import Pipeline
from shortlist.retrieval.sources.registry import DEFAULT_SOURCES
from shortlist_models.blend.model import BlendModel
from shortlist_models.blend.optimiser import Example, fit_blend_model
from shortlist_models.data.dataset import Dataset
from shortlist_models.metrics import Z_95, Estimate

_LEAST_EXAMPLES = 100
_MOST_MEASURED = 6000
_FOLDS = 3


def fit_blend(dataset: Dataset, holdout: Holdout, model: Model, context: BuildContext) -> Model:
    """Give the model a blend, unless fixed weights do better, and a record of its quality.

    Each fold of the cases is measured by a blend that was fitted on the other folds.
    """
    context.progress.announce("Fitting the blend")
    folds = [holdout.cases[fold::_FOLDS] for fold in range(_FOLDS)]
    measured = [fold[: _MOST_MEASURED // _FOLDS] for fold in folds]
    cases, blend = [*chain(*measured)], None
    with trial_release(without(dataset, holdout.held), model, context) as view:
        fixed = Pipeline(view)
        served, popular = replay(fixed, cases), replay(fixed, cases, ["popular"])
        prior = _prior(fixed)
        untrained = Pipeline(view, prior)
        examples = [examples_of(untrained, fold) for fold in folds]
        if min(map(len, examples)) >= _LEAST_EXAMPLES / _FOLDS:
            outcomes = []
            for fold, own in enumerate(measured):
                others = [*examples[:fold], *examples[fold + 1 :]]
                outcomes.append(replay(Pipeline(view, _fitted(others, prior)), own))
            learned = Replayed(*map(np.concatenate, zip(*outcomes, strict=True)))
            if not _is_worse(learned, served):
                served, blend = learned, _fitted(examples, prior)
    figures = served.recall_at_100(), served.ndcg_at_10(), popular.ndcg_at_10()
    quality = Quality(
        holdout.split, len(cases), *(round(float(figure.mean()), 4) for figure in figures)
    )
    return replace(model, blend=blend, quality=quality)


def _prior(pipeline: Pipeline) -> BlendModel:
    """The starting point of fitting: `ann` and `related` at their fixed weights, all else at 0."""
    own = pipeline.sources.default[len(DEFAULT_SOURCES) :]
    names = [*LEARNED_FEATURES, *(name for source in own for name in proposal_features(source)[0])]
    return pipeline.blender.fixed(["ann", "related"]).for_features(names)


def _fitted(folds: list[list[Example]], prior: BlendModel) -> BlendModel:
    # In a log whose items are all as old as it is, a new item is far beyond what fitting saw.
    least_spread = np.array(
        [0.1 * name.startswith("fresh.") for name in prior.features], np.float32
    )
    fitted = fit_blend_model([*chain(*folds)], prior.linear, least_spread=least_spread)
    return msgspec.structs.replace(fitted, features=prior.features)


def _is_worse(learned: Replayed, fixed: Replayed) -> bool:
    """Whether the relative changes in NDCG and recall add up to a loss of over a standard error."""
    changes = [
        (measure(learned) - measure(fixed)) / max(measure(fixed).mean(), 1e-9)
        for measure in (Replayed.ndcg_at_10, Replayed.recall_at_100)
    ]
    change = Estimate.of(np.sum(changes, axis=0))
    return change.mean < -change.margin / Z_95
