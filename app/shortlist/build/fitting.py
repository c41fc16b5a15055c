"""Fitting the blend, and measuring quality, on events that the model has not learned from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import msgspec
import numpy as np

from shortlist.api.reports import Quality
from shortlist.build.assemble import Model, Plan, assemble, draft_view
from shortlist.build.replay import Case, Replayed, cases_of, examples_of, replay
from shortlist.retrieval.features import LEARNED_FEATURES, proposal_features
from shortlist.retrieval.pipeline import Pipeline
from shortlist.retrieval.sources.registry import USUAL_SOURCES
from shortlist.state.view import View
from shortlist_index.arrays import Mask
from shortlist_index.errors import InputError
from shortlist_models.blend.model import BlendModel
from shortlist_models.blend.optimiser import Example, fit_blend_model
from shortlist_models.data.dataset import Dataset
from shortlist_models.data.event_weights import weighed
from shortlist_models.data.timeline import Split, hold_out
from shortlist_models.metrics import Z_95, Estimate

LEAST_CASES = 50
_ENOUGH_CASES_BY_TIME = 300
_MOST_CASES = 25_000
_LEAST_EXAMPLES = 100
_MOST_MEASURED = 6000
_FOLDS = 3
_MOST_SCANNED_ITEMS = 300_000


class Holdout(NamedTuple):
    split: Split
    held: Mask
    cases: list[Case]


def with_weights(dataset: Dataset, plan: Plan) -> Dataset:
    return replace(dataset, events=weighed(dataset.events, plan.event_weights))


def without(dataset: Dataset, held: Mask) -> Dataset:
    return replace(dataset, events=dataset.events.where(~held))


def choose_holdout(dataset: Dataset, plan: Plan, split: Split | None = None) -> Holdout | None:
    """The latest events if enough users span their start, or else each user's last.

    None if the log is too small to hold anything out.
    """
    dataset = with_weights(dataset, plan)
    tries: list[tuple[Split, int]] = [("last", LEAST_CASES)]
    if dataset.events.time is not None and split != "last":
        tries.insert(0, ("time", _ENOUGH_CASES_BY_TIME))
    for kind, least in tries:
        held = hold_out(dataset.events, len(dataset.items), kind)
        if len(cases := cases_of(dataset, held, _MOST_CASES)) >= least:
            return Holdout(kind, held, cases)
    return None


def holdout_after(dataset: Dataset, plan: Plan, cut_off: int) -> Holdout:
    if dataset.events.time is None:
        raise InputError("--trained-until needs --events with times.")
    held = dataset.events.time > cut_off
    cases = cases_of(with_weights(dataset, plan), held, _MOST_CASES)
    if len(cases) < LEAST_CASES:
        raise InputError(
            f"Only {len(cases)} users have events on both sides of --trained-until, and fitting "
            f"needs {LEAST_CASES}. Pass newer events, or drop the option for fixed weights."
        )
    return Holdout("time", held, cases)


@contextmanager
def trial(dataset: Dataset, model: Model, plan: Plan) -> Iterator[View]:
    """A release that is never published. It searches exactly, unless an index saves time."""
    is_large = len(dataset.items) > _MOST_SCANNED_ITEMS
    quiet = Plan(
        plan.event_weights,
        "ivf-sq" if is_large else "exact",
        lineage=plan.lineage,
        sources=plan.sources,
    )
    with TemporaryDirectory(dir=model.files.parent) as folder:
        assemble(Path(folder), dataset, model, quiet)
        yield draft_view(Path(folder), quiet)


def fit_blend(dataset: Dataset, holdout: Holdout, model: Model, plan: Plan) -> Model:
    """Give the model a blend, unless fixed weights do better, and a record of its quality.

    Each fold of the cases is measured by a blend that was fitted on the other folds.
    """
    plan.announce("Fitting the blend")
    folds = [holdout.cases[at::_FOLDS] for at in range(_FOLDS)]
    measured = [fold[: _MOST_MEASURED // _FOLDS] for fold in folds]
    cases, blend = [*chain(*measured)], None
    with trial(without(dataset, holdout.held), model, plan) as view:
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
    quality = Quality(holdout.split, len(cases), *(round(float(it.mean()), 4) for it in figures))
    return replace(model, blend=blend, quality=quality)


def _prior(pipeline: Pipeline) -> BlendModel:
    """Every feature to be learned. The search and the neighbours start at their fixed weights."""
    own = pipeline.sources.default[len(USUAL_SOURCES) :]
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
    """On the same cases, by more than a standard error, with both measures counting alike."""
    changes = [
        (measure(learned) - measure(fixed)) / max(measure(fixed).mean(), 1e-9)
        for measure in (Replayed.ndcg_at_10, Replayed.recall_at_100)
    ]
    change = Estimate.of(np.sum(changes, axis=0))
    return change.mean < -change.margin / Z_95
