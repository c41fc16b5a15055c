"""`evaluate`: quality on held-out events, source by source, and its tables and plots."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from typing import TypeVar

import msgspec
import numpy as np
from msgspec.structs import astuple, replace

from shortlist.build.cases import CASES, DEPTH, Case, Log, Sampling, new_items
from shortlist.build.context import BuildContext, Progress
from shortlist.build.holdout import choose_holdout, new_to, without
from shortlist.build.ranker import RankerEvaluation, evaluate_ranker
from shortlist.build.replay import Replay, Replayed
from shortlist.build.text_model import choose_text_model
from shortlist.build.train import train_from_scratch, train_incrementally, with_tower
from shortlist.build.writer import trial_release
from shortlist.release import Release
from shortlist.retrieval.intents import INTENTS, NEXT, Intent
from shortlist.state.view import View
from shortlist_index.arrays import Mask
from shortlist_index.errors import InputError
from shortlist_index.times import DAY
from shortlist_models import html_report
from shortlist_models.data.dataset import Dataset
from shortlist_models.data.timeline import Split, each_users_last, hold_out
from shortlist_models.metrics import Estimate, PerCase, hit_rate, recall
from shortlist_models.two_tower.launch import one_trainer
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


class Difference(msgspec.Struct, frozen=True):
    """One release's figures less another's, paired case by case."""

    minus: str
    """The other release."""
    recall_at_10: Estimate
    recall_at_100: Estimate
    hit_rate_at_10: Estimate
    ndcg_at_10: Estimate


class Evaluation(msgspec.Struct, frozen=True):
    """The results for one test period."""

    period: str
    cases: int
    targets: int
    scores: dict[str, Scores]
    """For `blend`, and for each source alone."""
    ranker: RankerEvaluation | None = None
    intent: str = NEXT.name
    release: str | None = None
    difference: Difference | None = None
    """From the first release, if several were tested."""


def evaluate_split(
    dataset: Dataset, split: Split, intent: Intent, options: TrainOptions, context: BuildContext
) -> Evaluation:
    """Train on the past, and test on the rest."""
    log = context.log(dataset)
    held = hold_out(log.events, len(dataset.items), split)
    cases = _some(_cases(intent, log, Sampling(held, split)), intent)
    with trained_on(without(dataset, held), split, intent, options, context) as view:
        return _score(view, log, held, cases, intent, _PERIODS[split], context.progress)[0]


def trained_on(
    past: Dataset, split: Split, intent: Intent, options: TrainOptions, context: BuildContext
) -> AbstractContextManager[View]:
    """A trial release, trained as `train` does. `last` gets no final pass, as in the papers."""
    options = with_tower(options, context.config)
    choose_text_model(options.text_model, None, context)
    holdout = choose_holdout(context.log(past), split)
    model = train_from_scratch(
        past, holdout, options, context, final_pass=split == "time", intents=_answering(intent)
    )
    counted = without(past, holdout.held) if holdout and split == "last" else past
    return trial_release(counted, model, context)


@one_trainer()
def evaluate_daily(
    dataset: Dataset, days: int, intent: Intent, options: TrainOptions, context: BuildContext
) -> list[Evaluation]:
    """Test on each of the last days with events, and then learn from it as --incremental does."""
    assert dataset.events.time is not None
    day = dataset.events.time // DAY
    tested = np.unique(day[context.log(dataset).is_positive])[1:][-days:].tolist()
    if not tested:
        raise InputError("--split daily needs events on two days at least. Try --split time.")
    past, options = without(dataset, day >= tested[0]), with_tower(options, context.config)
    choose_text_model(options.text_model, None, context)
    model = train_from_scratch(
        past, choose_holdout(context.log(past)), options, context, intents=_answering(intent)
    )
    results = []
    for today in tested:
        log, is_today = context.log(without(dataset, day > today)), day[day <= today] == today
        with trial_release(past, model, context) as view:
            if cases := _cases(intent, log, Sampling(is_today, "time")):
                period = str(np.datetime64(today, "D"))
                scored = _score(view, log, is_today, cases, intent, period, context.progress)
                results.append(scored[0])
            past = log.dataset
            if today != tested[-1]:
                model = train_incrementally(past, view.release, is_today, options, context)
    return _some(results, intent)


def evaluate_releases(
    releases: Sequence[Release],
    dataset: Dataset,
    split: Split | None,
    intent: Intent,
    context: BuildContext,
) -> list[Evaluation]:
    """Test releases on the same cases: the events of a split, or of the log, that are new to all.

    Each after the first also gets its paired difference from the first.
    """
    log, period = context.log(dataset), "the events that are new to the release"
    held = np.ones(len(log.events), np.bool_)
    if split:
        period, held = _PERIODS[split], hold_out(log.events, len(dataset.items), split)
    if not (cases := _unlearned_cases(releases, log, held, split, intent)):
        raise InputError(
            f"Release {releases[-1].id} was built from all the events that would test it. "
            "Pass a log with newer events, or drop --release to train on the past alone."
        )
    results, baseline = list[Evaluation](), list[PerCase]()
    for release in releases:
        view = context.view(release)
        result, outcome = _score(view, log, held, cases, intent, period, context.progress)
        figures, difference = _per_case(outcome), None
        if results:
            changes = map(Estimate.of, map(np.subtract, figures, baseline))
            difference = Difference(releases[0].id, *changes)
        baseline = baseline or figures
        results.append(replace(result, release=release.id, difference=difference))
    return results


def _answering(intent: Intent) -> list[Intent]:
    """The intents whose blends a test needs. `next` answers a case whose seeds are unknown."""
    return [intent] if intent.name == NEXT.name else [NEXT, intent]


def _cases(intent: Intent, log: Log, sampling: Sampling) -> list[Case]:
    return [*islice(CASES[intent.name](log, sampling), MOST_CASES)]


def _unlearned_cases(
    releases: Sequence[Release], log: Log, held: Mask, split: Split | None, intent: Intent
) -> list[Case]:
    dataset, events = log.dataset, log.events
    is_new = np.logical_and.reduce([new_to(release, dataset) for release in releases])
    if intent is not NEXT:
        clocks = [release.metadata.clock for release in releases]
        if events.time is not None and all(clocks):  # Only its time tells that a repeat is new.
            is_new = events.time > max(clock.newest for clock in clocks if clock)
        return _cases(intent, log, Sampling(held & is_new, split or "time"))
    is_named = events.user < len(dataset.users)
    if split:
        cases = []
        for case in _cases(intent, log, Sampling(held, split)):
            own = slice(log.offsets[case.user], log.offsets[case.user + 1])
            targets = np.intersect1d(case.targets, events.item[own][is_new[own]])
            if len(targets):
                cases.append(case._replace(targets=targets))
        return cases
    # No release can know an anonymous session, so its own start is its history.
    is_new &= is_named | each_users_last(events, len(dataset.items))
    found = islice(new_items(log, Sampling(is_new, "time"), needs_past=False), MOST_CASES)
    return [case if case.request.user is None else case._replace(past=None) for case in found]


def _score(
    view: View,
    log: Log,
    held: Mask,
    cases: Sequence[Case],
    intent: Intent,
    period: str,
    progress: Progress,
) -> tuple[Evaluation, Replayed]:
    """Also returns the blend's answers."""
    progress.announce("Evaluating")
    replay, outcomes = Replay(view, log), dict[str, Replayed]()
    sources = [*intent.sources, *(replay.pipeline.sources.plugins * intent.takes_own_sources)]
    sources = [name for name in sources if name != "trending" or view.release.metadata.clock]
    for name in [None, *sources]:
        outcomes[name or "blend"] = replay.answers(cases, [name] if name else None)
        progress.advance(len(outcomes), len(sources) + 1, None)

    is_new = np.append(view.release.popular.by_row == 0, True)  # Row -1 is an unknown item.
    new_targets = np.array([is_new[replay.rows[case.targets]].sum() for case in cases])
    scores: dict[str, Scores] = {}
    for name, outcome in outcomes.items():
        rows, hits, relevant = outcome
        new_hits, first_ten = (hits & is_new[rows])[new_targets > 0], rows[:, :10]
        recall_at_10, recall_at_100, hit_rate_at_10, ndcg_at_10 = map(
            Estimate.of, _per_case(outcome)
        )
        scores[name] = Scores(
            recall_at_10,
            recall_at_100,
            hit_rate_at_10,
            ndcg_at_10,
            len(np.unique(first_ten[first_ten >= 0])) / len(view.items.ids),
            Estimate.of(recall(new_hits, new_targets[new_targets > 0])) if len(new_hits) else None,
            (hits.cumsum(axis=1) / relevant[:, None]).mean(axis=0)[:DEPTH].round(5).tolist(),
        )
    targets, ranker = int(relevant.sum()), evaluate_ranker(view, log.dataset, held)
    return Evaluation(period, len(cases), targets, scores, ranker, intent.name), outcomes["blend"]


def _per_case(outcome: Replayed) -> list[PerCase]:
    """The first four figures of a table."""
    first_ten = outcome.hits[:, :10]
    at_100, ndcg = outcome.recall_at_100(), outcome.ndcg_at_10()
    return [recall(first_ten, outcome.relevant), at_100, hit_rate(first_ten), ndcg]


def _some(found: list[Found], intent: Intent) -> list[Found]:
    if not found:
        raise InputError(
            f"The held-out events do not have {intent.case}, so there is nothing to test "
            f"`{intent.name}` on. Use a longer log, or try the other --split."
        )
    return found


def tables(result: Evaluation) -> Iterator[tuple[str, Sequence[str], list[list[str]]]]:
    """The title, columns and rows of each table that shows the result."""
    tested = f"`{result.intent}`" + (f" of release {result.release}" if result.release else "")
    title = f"Tested {tested} on {result.period}: {result.cases:,} users, with 95% intervals"
    labels = {(baseline := INTENTS[result.intent].baseline): f"{baseline} (baseline)"}
    rows = [[labels.get(name, name), *_cells(scores)] for name, scores in result.scores.items()]
    yield title, COLUMNS, rows
    if difference := result.difference:
        changes = [f"{own.mean:+.4f} ±{own.margin:.4f}" for own in astuple(difference)[1:]]
        title = f"Release {result.release} minus {difference.minus}, paired by user"
        yield title, COLUMNS[:5], [["blend", *changes]]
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
    releases = ", ".join(result.release for result in results if result.release)
    subject = f"Release {releases}" if releases else "A model that was trained for this test"
    return html_report.page("Shortlist evaluation", sections, subject)


def _cells(scores: Scores) -> list[str]:
    means = scores.recall_at_10, scores.recall_at_100, scores.hit_rate_at_10, scores.ndcg_at_10
    coverage = f"{scores.coverage_at_10:.1%}"
    return [*map(_shown, means), coverage, _shown(scores.new_item_recall_at_100)]


def _shown(estimate: Estimate | None) -> str:
    return f"{estimate.mean:.4f} ±{estimate.margin:.4f}" if estimate else "-"
