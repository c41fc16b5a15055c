"""Fitting the blend, and measuring quality, on events that the model has not learned from."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import msgspec

from shortlist.build.assemble import Model, Plan, assemble, draft_view
from shortlist.build.replay import Case, cases_of, examples_of, replay
from shortlist.schema import Quality
from shortlist.state.view import View
from shortlist_index.arrays import Mask
from shortlist_index.errors import InputError
from shortlist_models.data.dataset import Dataset
from shortlist_models.listwise import fit_network
from shortlist_models.meanings import weighed
from shortlist_models.network import Network
from shortlist_models.splits import Split, hold_out

LEAST_CASES = 50
_ENOUGH_CASES_BY_TIME = 300
_MOST_CASES = 25_000
_LEAST_EXAMPLES = 100
_MEASURED_SHARE = 0.2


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
    """A release that is never published. It searches exactly, to save building an index."""
    quiet = Plan(plan.meanings, "exact", lineage=plan.lineage)
    with TemporaryDirectory(dir=model.files.parent) as folder:
        assemble(Path(folder), dataset, model, quiet)
        yield draft_view(Path(folder), quiet)


def fit_blend(dataset: Dataset, holdout: Holdout, model: Model, plan: Plan) -> Model:
    """Give the model a blend, unless fixed weights do better, and a record of its quality."""
    plan.announce("Fitting the blend")
    with trial(without(dataset, holdout.held), model, plan) as view:
        count = max(int(_MEASURED_SHARE * len(holdout.cases)), LEAST_CASES)
        measured, fitted = holdout.cases[:count], holdout.cases[count:]
        fixed = _quality(view, measured, holdout.split)
        _use(view, Network.linear_only([]))  # So that the sources reach as far as they then will.
        examples = examples_of(view, fitted)
        if len(examples) < _LEAST_EXAMPLES:
            return replace(model, quality=fixed)
        _use(view, fit_network(examples))
        learned = _quality(view, measured, holdout.split)
        if _worth(learned) < _worth(fixed):
            return replace(model, quality=fixed)
        return replace(
            model, blend=fit_network(examples + examples_of(view, measured)), quality=learned
        )


def _use(view: View, blend: Network) -> None:
    view.release.about = msgspec.structs.replace(view.release.about, blend=blend)


def _quality(view: View, cases: Sequence[Case], split: Split) -> Quality:
    served, popular = replay(view, cases), replay(view, cases, ["popular"])
    figures = served.recall_at_100(), served.ndcg_at_10(), popular.ndcg_at_10()
    return Quality(split, len(cases), *(round(float(it.mean()), 4) for it in figures))


def _worth(quality: Quality) -> float:
    return quality.recall_at_100 * quality.ndcg_at_10
