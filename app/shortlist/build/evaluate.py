"""`evaluate`: quality on held-out events, source by source, and its tables and plots."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import msgspec
import numpy as np
from msgspec.structs import astuple

from shortlist.api.schema import Request
from shortlist.build.context import BuildContext, Progress
from shortlist.build.holdout import DEPTH, Case, cases_of, choose_holdout, new_to, replay, without
from shortlist.build.ranker import RankerEvaluation, evaluate_ranker
from shortlist.build.train import train_from_scratch, train_incrementally, with_tower
from shortlist.build.writer import trial_release
from shortlist.release import Release
from shortlist.retrieval.pipeline import Pipeline
from shortlist.state.view import View
from shortlist_index.errors import InputError
from shortlist_index.times import DAY
from shortlist_models import html_report
from shortlist_models.data.dataset import Dataset
from shortlist_models.data.timeline import Split, each_users_last, hold_out
from shortlist_models.metrics import Estimate, hit_rate, recall
from shortlist_models.two_tower.options import TrainOptions

MOST_CASES = 50_000
_PERIODS = {"time": "the latest tenth of the events", "last": "each user's last new item"}
COLUMNS = ("", "Recall@10", "Recall@100", "Hit rate@10", "NDCG@10", "Coverage@10", "New-item R@100")

Found = TypeVar("Found")


class Scores(msgspec.Struct, frozen=True):
    """The retrieval metrics of one source, or of the blend."""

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
    """The results for one test period."""

    period: str
    cases: int
    targets: int
    scores: dict[str, Scores]
    """For `blend`, and for each source alone."""
    ranker: RankerEvaluation | None = None


def evaluate_split(
    dataset: Dataset, split: Split, options: TrainOptions, context: BuildContext
) -> Evaluation:
    """Train on the past as `train` does, and test on the rest. `last` gets no final pass."""
    weighted = context.weighted(dataset)
    held = hold_out(weighted.events, len(dataset.items), split)
    cases = _some(cases_of(weighted, held, MOST_CASES))
    past, options = without(dataset, held), with_tower(options, context.config)
    holdout = choose_holdout(context.weighted(past), split)
    model = train_from_scratch(past, holdout, options, context, final_pass=split == "time")
    counted = without(past, holdout.held) if holdout and split == "last" else past
    with trial_release(counted, model, context) as view:
        ranker = evaluate_ranker(view, dataset, held)
        return _score(view, cases, _PERIODS[split], ranker, context.progress)


def evaluate_daily(
    dataset: Dataset, days: int, options: TrainOptions, context: BuildContext
) -> list[Evaluation]:
    """Test on each of the last days with events, and then learn from it as --incremental does."""
    assert dataset.events.time is not None
    weighted, day = context.weighted(dataset), dataset.events.time // DAY
    tested = np.unique(day[weighted.events.is_positive()])[1:][-days:].tolist()
    if not tested:
        raise InputError("--split daily needs events on two days at least. Try --split time.")
    past, options = without(dataset, day >= tested[0]), with_tower(options, context.config)
    model = train_from_scratch(past, choose_holdout(context.weighted(past)), options, context)
    results = []
    for today in tested:
        is_today = day[day <= today] == today
        cases = cases_of(without(weighted, day > today), is_today, MOST_CASES)
        with trial_release(past, model, context) as view:
            if cases:
                period = str(np.datetime64(today, "D"))
                ranker = evaluate_ranker(view, dataset, day == today)
                results.append(_score(view, cases, period, ranker, context.progress))
            past = without(dataset, day > today)
            if today != tested[-1]:
                model = train_incrementally(past, view.release, is_today, options, context)
    return _some(results)


def evaluate_release(
    release: Release, dataset: Dataset, split: Split | None, context: BuildContext
) -> Evaluation:
    """Test a release on the events that are new to it: those of a split, or else all of them."""
    view, weighted = context.view(release), context.weighted(dataset)
    events, item_count = weighted.events, len(dataset.items)
    if split:
        period, held = _PERIODS[split], hold_out(events, item_count, split)
        cases = _without_known_targets(view, _some(cases_of(weighted, held, MOST_CASES)))
    else:
        period = "the events that the release has not learned from"
        held, new = np.ones(len(events), np.bool_), new_to(release, dataset)
        # No release can know an anonymous session, so its own start is its history.
        new &= (events.user < len(dataset.users)) | each_users_last(events, item_count)
        cases = cases_of(weighted, new, MOST_CASES, needs_past=False)
        cases = [Case(_with_stored_history(view, request), targets) for request, targets in cases]
    if not cases:
        raise InputError(
            f"Release {release.id} was built from all the events that would test it. "
            "Pass a log with newer events, or drop --release to train on the past alone."
        )
    return _score(view, cases, period, evaluate_ranker(view, dataset, held), context.progress)


def _with_stored_history(view: View, request: Request) -> Request:
    if request.user is None:
        return request
    stored = view.users.standing(view.users.find(str(request.user)))
    history, seen = (view.items.ids.ids(rows.tolist()) for rows in view.users.past(stored, True))
    return msgspec.structs.replace(request, history=history, exclude=seen)


def _without_known_targets(view: View, cases: Sequence[Case]) -> list[Case]:
    """Leave out the targets that the release's own log holds for that user."""
    kept = []
    for request, targets in cases:
        if request.user is not None:
            stored = view.users.find(str(request.user)).events
            is_known = np.isin(view.items.ids.rows(targets), stored.item if stored else [])
            if new := [
                target for target, known in zip(targets, is_known, strict=True) if not known
            ]:
                kept.append(Case(request, new))
    return kept


def _score(
    view: View,
    cases: Sequence[Case],
    period: str,
    ranker: RankerEvaluation | None,
    progress: Progress,
) -> Evaluation:
    progress.announce("Evaluating")
    pipeline, sources = Pipeline(view), ["ann", "related", "popular"]
    sources += ["trending"] if view.release.metadata.clock else []
    sources += pipeline.sources.plugins
    is_new = np.append(view.release.popular.by_row == 0, True)  # Row -1 is an unknown item.
    new_targets = np.array([is_new[view.items.ids.rows(case.targets)].sum() for case in cases])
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
        progress.advance(len(scores), len(sources) + 1, None)
    return Evaluation(period, len(cases), sum(len(case.targets) for case in cases), scores, ranker)


def _some(found: list[Found]) -> list[Found]:
    if not found:
        raise InputError(
            "No user has both earlier events and a later one with a new item, so there is "
            "nothing to test on. Use a longer log, or try the other --split."
        )
    return found


def tables(result: Evaluation) -> Iterator[tuple[str, Sequence[str], list[list[str]]]]:
    """The title, columns and rows of each table that shows the result."""
    title = f"Tested on {result.period}: {result.cases:,} users, with 95% intervals"
    yield title, COLUMNS, [[name, *_cells(scores)] for name, scores in result.scores.items()]
    if ranker := result.ranker:
        yield (
            f"Clicks: {ranker.clicks:,} on {ranker.impressions:,} impressions",
            ("", "AUC", "GAUC", "LogLoss", "Normalised entropy"),
            [[name, *map(_shown, astuple(clicks))] for name, clicks in ranker.scores.items()],
        )


def html_page(results: Sequence[Evaluation]) -> str:
    sections = []
    for result in results:
        scores = result.scores.items()
        curves = {name: [*enumerate(own.recall_curve, 1)] for name, own in scores}
        bars = {name: (own.ndcg_at_10.mean, own.ndcg_at_10.margin) for name, own in scores}
        for title, columns, rows in tables(result):
            sections += [html_report.heading(title), html_report.table(columns, rows)]
        sections += [
            html_report.lines("Recall, by the length of the list", "k", curves),
            html_report.bars("NDCG@10", bars),
        ]
    return html_report.page("Shortlist evaluation", sections)


def _cells(scores: Scores) -> list[str]:
    means = scores.recall_at_10, scores.recall_at_100, scores.hit_rate_at_10, scores.ndcg_at_10
    coverage = f"{scores.coverage_at_10:.1%}"
    return [*map(_shown, means), coverage, _shown(scores.new_item_recall_at_100)]


def _shown(estimate: Estimate | None) -> str:
    return f"{estimate.mean:.4f} ±{estimate.margin:.4f}" if estimate else "-"
