"""`evaluate`: quality on events that the model has not seen, source by source."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np

from shortlist.api.schema import Request
from shortlist.build.assemble import Plan
from shortlist.build.fitting import choose_holdout, trial, with_weights, without
from shortlist.build.ranking import RankerEvaluation, evaluate_ranker
from shortlist.build.replay import DEPTH, Case, cases_of, replay
from shortlist.build.training import learn, learn_more, new_to
from shortlist.retrieval.pipeline import Pipeline
from shortlist.state.view import View
from shortlist_index.arrays import Mask
from shortlist_index.errors import InputError
from shortlist_index.times import DAY
from shortlist_models.data.dataset import Dataset
from shortlist_models.data.timeline import Split, each_users_last, hold_out
from shortlist_models.metrics import Estimate, hit_rate, recall
from shortlist_models.two_tower.options import TrainOptions

MOST_CASES = 50_000
_PERIODS = {"time": "the latest tenth of the events", "last": "each user's last new item"}

Found = TypeVar("Found")


class Scores(msgspec.Struct, frozen=True):
    recall_at_10: Estimate
    recall_at_100: Estimate
    hit_rate_at_10: Estimate
    ndcg_at_10: Estimate
    coverage_at_10: float
    """The share of the catalogue that is in anyone's first ten."""
    new_item_recall_at_100: Estimate | None
    """Over the targets that had no positive event yet, if there are any."""
    recall_curve: list[float]
    """For each k from 1 to 100."""


class Evaluation(msgspec.Struct, frozen=True):
    period: str
    cases: int
    targets: int
    scores: dict[str, Scores]
    """For `blend`, and for each source alone."""
    ranker: RankerEvaluation | None = None


def evaluate_log(
    files: Path, dataset: Dataset, split: Split, options: TrainOptions, plan: Plan
) -> Evaluation:
    """Train as `train` does on the past alone. Leaving one out, as papers do, has no final pass."""
    held = hold_out(with_weights(dataset, plan).events, len(dataset.items), split)
    cases = _some(cases_of(with_weights(dataset, plan), held, MOST_CASES))
    past = without(dataset, held)
    holdout = choose_holdout(past, plan, split)
    model = learn(files, past, holdout, options, plan, final_pass=split == "time")
    counted = without(past, holdout.held) if holdout and split == "last" else past
    with trial(counted, model, plan) as view:
        return _with_ranker(score(view, cases, _PERIODS[split], plan), view, dataset, held, plan)


def evaluate_daily(
    files: Path, dataset: Dataset, days: int, options: TrainOptions, plan: Plan
) -> list[Evaluation]:
    """Test on each of the last days with events, and then learn from it as --incremental does."""
    assert dataset.events.time is not None
    weighted, day = with_weights(dataset, plan), dataset.events.time // DAY
    tested = np.unique(day[weighted.events.is_positive()])[1:][-days:].tolist()
    if not tested:
        raise InputError("--split daily needs events on two days at least. Try --split time.")
    past = without(dataset, day >= tested[0])
    model, results = learn(files, past, choose_holdout(past, plan), options, plan), []
    for today in tested:
        is_today = day[day <= today] == today
        cases = cases_of(without(weighted, day > today), is_today, MOST_CASES)
        with trial(past, model, plan) as view:
            if cases:
                result = score(view, cases, str(np.datetime64(today, "D")), plan)
                results.append(_with_ranker(result, view, dataset, day == today, plan))
            past = without(dataset, day > today)
            if today != tested[-1]:
                model = learn_more(files, past, view.release, is_today, options, plan)
    return _some(results)


def evaluate_release(view: View, dataset: Dataset, split: Split, plan: Plan) -> Evaluation:
    weighted = with_weights(dataset, plan)
    held = hold_out(weighted.events, len(dataset.items), split)
    cases = unlearned(view, _some(cases_of(weighted, held, MOST_CASES)))
    return _of_release(view, cases, _PERIODS[split], dataset, held, plan)


def evaluate_unlearned(view: View, dataset: Dataset, plan: Plan) -> Evaluation:
    """Each user has the history that the release holds, which may be none."""
    weighted = with_weights(dataset, plan)
    events, held = weighted.events, new_to(view.release, dataset)
    # No release can know an anonymous session, so its own start is its history.
    held &= (events.user < len(dataset.users)) | each_users_last(events, len(dataset.items))
    cases = cases_of(weighted, held, MOST_CASES, needs_past=False)
    cases = [Case(_with_stored_history(view, request), targets) for request, targets in cases]
    period = "the events that the release has not learned from"
    return _of_release(view, cases, period, dataset, np.ones(len(events), np.bool_), plan)


def _with_stored_history(view: View, request: Request) -> Request:
    if request.user is None:
        return request
    trail = view.users.standing(view.users.find(str(request.user)))
    history, seen = (view.items.ids.ids(rows.tolist()) for rows in view.users.past(trail, True))
    return msgspec.structs.replace(request, history=history, exclude=seen)


def _of_release(
    view: View, cases: list[Case], period: str, dataset: Dataset, held: Mask, plan: Plan
) -> Evaluation:
    if not cases:
        raise InputError(
            f"Release {view.release.id} was built from all the events that would test it. "
            "Pass a log with newer events, or drop --release to train on the past alone."
        )
    return _with_ranker(score(view, cases, period, plan), view, dataset, held, plan)


def _with_ranker(
    result: Evaluation, view: View, dataset: Dataset, held: Mask, plan: Plan
) -> Evaluation:
    return msgspec.structs.replace(result, ranker=evaluate_ranker(view, dataset, held, plan))


def unlearned(view: View, cases: Sequence[Case]) -> list[Case]:
    """Leave out the targets that the release's own log holds for that user."""
    kept = []
    for request, targets in cases:
        if request.user is not None:
            trail = view.users.find(str(request.user)).events
            is_known = np.isin(view.items.ids.rows(targets), trail.item if trail else [])
            if new := [it for it, known in zip(targets, is_known, strict=True) if not known]:
                kept.append(Case(request, new))
    return kept


def score(view: View, cases: Sequence[Case], period: str, plan: Plan) -> Evaluation:
    plan.announce("Evaluating")
    pipeline, sources = Pipeline(view), ["ann", "related", "popular"]
    sources += ["trending"] if view.release.metadata.clock else []
    sources += pipeline.sources.plugins
    is_new = np.append(view.release.popular.by_row == 0, True)  # Row -1 is an unknown item.
    new_targets = np.array([is_new[view.items.ids.rows(it.targets)].sum() for it in cases])
    scores: dict[str, Scores] = {}
    for name in [None, *sources]:
        rows, hits, relevant = outcome = replay(pipeline, cases, [name] if name else None)
        new_hits = (hits & is_new[rows])[new_targets > 0]
        first_ten = rows[:, :10]
        scores[name or "blend"] = Scores(
            Estimate.of(recall(hits[:, :10], relevant)),
            Estimate.of(outcome.recall_at_100()),
            Estimate.of(hit_rate(hits[:, :10])),
            Estimate.of(outcome.ndcg_at_10()),
            len(np.unique(first_ten[first_ten >= 0])) / len(view.items.ids),
            Estimate.of(recall(new_hits, new_targets[new_targets > 0])) if len(new_hits) else None,
            (hits.cumsum(axis=1) / relevant[:, None]).mean(axis=0)[:DEPTH].round(5).tolist(),
        )
        plan.advance(len(scores), len(sources) + 1, None)
    return Evaluation(period, len(cases), sum(len(it.targets) for it in cases), scores)


def _some(found: list[Found]) -> list[Found]:
    if not found:
        raise InputError(
            "No user has both earlier events and a later one with a new item, so there is "
            "nothing to test on. Use a longer log, or try the other --split."
        )
    return found
