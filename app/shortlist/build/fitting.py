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

from shortlist.build.assemble import Model, Plan, assemble, draft_view
from shortlist.build.replay import Case, Replayed, cases_of, examples_of, replay
from shortlist.reports import Quality
from shortlist.retrieval.blend import FIXED
from shortlist.retrieval.signals import SIGNALS
from shortlist.state.view import View
from shortlist_index.arrays import Mask
from shortlist_index.errors import InputError
from shortlist_models.data.dataset import Dataset
from shortlist_models.listwise import Example, fit_network
from shortlist_models.meanings import weighed
from shortlist_models.metrics import Z_95, Estimate
from shortlist_models.network import Network
from shortlist_models.splits import Split, hold_out

LEAST_CASES = 50
_ENOUGH_CASES_BY_TIME = 300
_MOST_CASES = 25_000
_LEAST_EXAMPLES = 100
_MOST_MEASURED = 6000
_FOLDS = 3
_MOST_SCANNED_ITEMS = 300_000
_PRIOR = FIXED.linear[:2]
"""The fixed weights of the search and of the neighbours."""
_LEAST_SPREAD = np.array([0.1 * it.startswith("fresh.") for it in SIGNALS], np.float32)
"""In a log whose items are all as old as it is, a new item is far beyond what fitting saw."""


class Holdout(NamedTuple):
    split: Split
    held: Mask
    cases: list[Case]


def with_weights(dataset: Dataset, plan: Plan) -> Dataset:
    return replace(dataset, events=weighed(dataset.events, plan.meanings))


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
    quiet = Plan(plan.meanings, "ivf-sq" if is_large else "exact", lineage=plan.lineage)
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
        served, popular = replay(view, cases), replay(view, cases, ["popular"])
        _use(view, Network.linear_only([]))  # So that the sources reach as far as they then will.
        examples = [examples_of(view, fold) for fold in folds]
        if min(map(len, examples)) >= _LEAST_EXAMPLES / _FOLDS:
            outcomes = []
            for at, own in enumerate(measured):
                _use(view, _fitted([*examples[:at], *examples[at + 1 :]]))
                outcomes.append(replay(view, own))
            learned = Replayed(*map(np.concatenate, zip(*outcomes, strict=True)))
            if not _is_worse(learned, served):
                served, blend = learned, _fitted(examples)
    figures = served.recall_at_100(), served.ndcg_at_10(), popular.ndcg_at_10()
    quality = Quality(holdout.split, len(cases), *(round(float(it.mean()), 4) for it in figures))
    return replace(model, blend=blend, quality=quality)


def _fitted(folds: list[list[Example]]) -> Network:
    return fit_network([*chain(*folds)], _PRIOR, least_spread=_LEAST_SPREAD)


def _use(view: View, blend: Network) -> None:
    view.release.about = msgspec.structs.replace(view.release.about, blend=blend)


def _is_worse(learned: Replayed, fixed: Replayed) -> bool:
    """On the same cases, by more than a standard error, with both measures counting alike."""
    changes = [
        (measure(learned) - measure(fixed)) / max(measure(fixed).mean(), 1e-9)
        for measure in (Replayed.ndcg_at_10, Replayed.recall_at_100)
    ]
    change = Estimate.of(np.sum(changes, axis=0))
    return change.mean < -change.margin / Z_95
