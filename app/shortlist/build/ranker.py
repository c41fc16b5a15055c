"""Fitting and measuring the ranker, on impressions that the towers have not learned from."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np
import onnx

from shortlist.api.schema import Request
from shortlist.build.cases import Log, context_of
from shortlist.build.context import BuildContext, Model
from shortlist.build.holdout import Holdout, without
from shortlist.build.replay import Replay
from shortlist.build.writer import trial_release
from shortlist.retrieval.query import Proposal, Proposals, Query
from shortlist.retrieval.rank import CANDIDATE_FEATURES, USER_FEATURES
from shortlist.state.view import View
from shortlist_index.arrays import Hits, Mask, Matrix, Offsets, Rows
from shortlist_models.data.dataset import Dataset
from shortlist_models.onnx.feeds import TowerSettings, UserState
from shortlist_models.ranker.clicks import ClickModel, fit_clicks, log_odds, probability
from shortlist_models.ranker.graph import ranker_graph
from shortlist_models.ranker.impressions import OWN_SLOTS, Impressions, impressions_of
from shortlist_models.ranker.metrics import ClickScores, click_scores, gauc, losses, mean_by_user
from shortlist_models.ranker.model import RANKER_FILE, Features, RankerReport, RankerSettings

_LEAST_CLICKS = 30
"""On each side of the test."""
_TESTED_SHARE = 1 / 3
_BLEND_FEATURES = np.array(
    [name.startswith(("blend.", "user.")) for name in (*CANDIDATE_FEATURES, *USER_FEATURES)]
)
"""A click model of these alone calibrates the blend's scores, and is the ranker's baseline."""


_MOST_PAGES, _MOST_IMPRESSIONS = 20_000, 500_000
_LONGEST_PAUSE = 10_000_000
"""Between two impressions of one page, in microseconds."""
_BATCH = 64


class RankerEvaluation(msgspec.Struct, frozen=True):
    """Click metrics on held-out impressions."""

    impressions: int
    clicks: int
    scores: dict[str, ClickScores]
    """For `ranker` and `blend`."""


def fit_ranker(
    dataset: Dataset, holdout: Holdout | None, model: Model, context: BuildContext
) -> Model:
    """Give the model a ranker if one beats its blend. The model must not know the holdout."""
    if not dataset.events.is_impression().any():
        return model
    if dataset.events.time is None:
        return replace(model, verdict=RankerReport("no times"))
    if holdout is None or holdout.split != "time":
        return replace(model, verdict=RankerReport("too few"))
    context.progress.announce("Fitting the ranker")
    with trial_release(without(dataset, holdout.held), model, context) as view:
        replay = PageReplay(view, dataset, holdout.held)
        shown, time = replay.shown, replay.time
        is_late = time > (np.quantile(time, 1 - _TESTED_SHARE) if len(time) else 0)
        if not (_is_enough(shown.clicked[is_late]) and _is_enough(shown.clicked[~is_late])):
            return replace(model, verdict=RankerReport("too few"))
        table = np.hstack([page.table() for page in replay.pages()])

    verdict = _compare_with_blend(table, shown, replay.user, is_late)
    if verdict.outcome != "used":
        return replace(model, verdict=verdict)
    fitted = _fit(table, shown)
    onnx.save(ranker_graph(fitted, len(USER_FEATURES)), context.model_folder / RANKER_FILE)
    unfed, computed = TowerSettings({}, 1), {feed: feed for feed in Features._fields[:2]}
    return replace(
        model,
        ranker=RankerSettings(unfed, unfed, computed, fitted.offsets.tolist()),
        verdict=msgspec.structs.replace(
            verdict, attention=_position_bias(fitted, table, shown.slot)
        ),
    )


def evaluate_ranker(view: View, dataset: Dataset, held: Mask) -> RankerEvaluation | None:
    """Measure the release's ranker, if any, on the held impressions that are later than its log.

    The blend's scores are calibrated on those same impressions, which favours it.
    """
    ranker, clock, time = view.ranker, view.release.metadata.clock, dataset.events.time
    if not ranker or time is None:
        return None
    replay = PageReplay(view, dataset, held & (time > clock.newest) if clock else held)
    shown, tables, served = replay.shown, [], []
    if not _is_enough(shown.clicked):
        return None
    for page in replay.pages():
        tables.append(page.table()[_BLEND_FEATURES])
        served.append(ranker.probabilities(*page, view))
    ours, table = np.concatenate(served), np.hstack(tables)
    if offsets := ranker.settings.offsets:
        ours = probability(log_odds(ours) + np.array(offsets, np.float32)[shown.slot])
    probabilities = {"ranker": ours, "blend": _fit(table, shown).probabilities(table, shown.slot)}
    scores = {
        name: click_scores(predicted, shown.clicked, replay.user)
        for name, predicted in probabilities.items()
    }
    return RankerEvaluation(len(ours), int(shown.clicked.sum()), scores)


def _is_enough(clicked: Mask) -> bool:
    return _LEAST_CLICKS <= int(clicked.sum()) <= len(clicked) - _LEAST_CLICKS


def _fit(table: Matrix, shown: Impressions) -> ClickModel:
    return fit_clicks(table, shown.slot, shown.clicked, shown.weight)


def _compare_with_blend(
    table: Matrix, shown: Impressions, user: Rows, is_late: Mask
) -> RankerReport:
    """The ranker wins with a significantly lower log loss, and a GAUC that is no lower."""
    early, late, user = shown.select(~is_late), shown.select(is_late), user[is_late]
    ours, theirs = (
        _fit(features[:, ~is_late], early).probabilities(features[:, is_late], late.slot)
        for features in (table, table[_BLEND_FEATURES])
    )
    saved = mean_by_user(losses(theirs, late.clicked) - losses(ours, late.clicked), user)
    estimates = (gauc(predicted, late.clicked, user) for predicted in (ours, theirs))
    own, baseline = (estimate.mean if estimate else None for estimate in estimates)
    wins = saved.mean > saved.margin and (own or 0) >= (baseline or 0)
    return RankerReport("used" if wins else "no better", len(user), saved, own, baseline)


def _position_bias(model: ClickModel, table: Matrix, slot: Rows) -> dict[int, float]:
    slots = np.unique(slot[slot <= OWN_SLOTS]).tolist()
    rates = [
        float(model.probabilities(table, np.full_like(slot, position)).mean()) for position in slots
    ]
    return {
        position: round(rate / rates[0], 3) for position, rate in zip(slots, rates, strict=True)
    }


class Page(NamedTuple):
    """The items of one logged page, with the features that they had when it was shown."""

    user: UserState
    rows: Rows
    features: Features

    def table(self) -> Matrix:
        """[features, rows], with the user's last."""
        candidates, user, _ = self.features
        return np.vstack([candidates.T, np.repeat(user[:, None], len(candidates), axis=1)])


class PageReplay:
    """Held-out impressions, replayed page by page with only what was known before each.

    A long log is sampled. `view` must know none of the held-out events.
    """

    def __init__(self, view: View, dataset: Dataset, held: Mask) -> None:
        log = Log(dataset, view.config.events)
        events, self._replay = log.events, Replay(view, log)
        assert events.time is not None
        self._events, self._users, self._time = events, dataset.users["id"], events.time
        self._pipeline, self._rows = self._replay.pipeline, self._replay.rows
        shown = impressions_of(events)
        shown = shown.select(held[shown.event] & (self._rows[events.item[shown.event]] >= 0))

        starts = np.ones(len(shown.event), np.bool_)
        starts[1:] = np.diff(events.user[shown.event]) != 0
        starts[1:] |= np.diff(events.time[shown.event]) > _LONGEST_PAUSE
        page = starts.cumsum() - 1
        share = min(_MOST_PAGES / max(starts.sum(), 1), _MOST_IMPRESSIONS / max(len(page), 1))
        is_kept = (np.random.default_rng(0).random(starts.sum()) < share)[page]
        self.shown: Impressions = shown.select(is_kept)
        self.user, self.time = events.user[self.shown.event], events.time[self.shown.event]
        self._pages = np.split(self.shown.event, np.flatnonzero(starts[is_kept]))[1:]

    def pages(self) -> Iterator[Page]:
        """The pages in order, so that their rows line up with `shown`."""
        for start in range(0, len(self._pages), _BATCH):
            pages = self._pages[start : start + _BATCH]
            queries = self._pipeline.tower.embed([self._query_before(page[0]) for page in pages])
            yield from map(self._page, pages, queries, self._pipeline.sources.propose(queries))

    def _query_before(self, event: int) -> Query:
        events, user = self._events, self._events.user[event]
        name = self._users[int(user)].as_py() if user < len(self._users) else None
        first = events.user.searchsorted(user)
        past = slice(first, first + self._time[first:event].searchsorted(self._time[event]))
        request = Request(user=name, context=context_of(events, event))
        return self._pipeline.decoder.decode(request, events=self._replay.history(past))

    def _page(self, page: Offsets, query: Query, proposals: Proposals) -> Page:
        """What was shown joins what the sources now propose, so that the blend scores it."""
        rows = self._rows[self._events.item[page]]
        proposed = np.concatenate([proposal.rows for proposal in proposals.values()])
        # The blend reads trends from their own table, so these need no scores.
        trending = np.concatenate([proposals["trending"].rows, rows])
        joined = {**proposals, "trending": Proposal(trending, np.zeros(len(trending), np.float32))}
        deep = msgspec.structs.replace(query, depth=len(proposed) + len(rows))
        (ranked,) = self._pipeline.blender.blend([deep], [joined])
        order = ranked.rows.argsort()
        scores = ranked.scores[order[ranked.rows.searchsorted(rows, sorter=order)]]
        best = ranked.scores[np.isin(ranked.rows, proposed).argmax()]
        features = self._pipeline.ranker.features(query, proposals, Hits(rows, scores), best)
        return Page(query.user, rows, features)
