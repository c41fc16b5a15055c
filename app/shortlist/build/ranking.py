"""Fitting the ranker on impressions that the towers and counts have not learned from."""

import shutil
from dataclasses import replace

import msgspec
import numpy as np
import onnx

from shortlist.build.assemble import Model, Plan
from shortlist.build.fitting import Holdout, trial, without
from shortlist.build.ranking_pages import Replay
from shortlist.release import Release
from shortlist.retrieval.rank import CANDIDATE_FEATURES, USER_FEATURES
from shortlist.state.view import View
from shortlist_index.arrays import Mask, Matrix, Rows
from shortlist_models.data.dataset import Dataset
from shortlist_models.onnx.feeds import TowerSettings
from shortlist_models.ranker.clicks import ClickModel, fit_clicks, log_odds, probability
from shortlist_models.ranker.graph import ranker_graph
from shortlist_models.ranker.impressions import OWN_SLOTS, Impressions
from shortlist_models.ranker.metrics import ClickScores, click_scores, gauc, losses, mean_by_user
from shortlist_models.ranker.model import RANKER_FILE, Features, RankerReport, RankerSettings

_LEAST_CLICKS = 30
"""On each side of the test."""
_TESTED_SHARE = 1 / 3
_OF_THE_BLEND = np.array(
    [it.startswith(("blend.", "user.")) for it in (*CANDIDATE_FEATURES, *USER_FEATURES)]
)
"""A model of just these turns the blend's scores into chances, which makes it a fair rival."""


class RankerEvaluation(msgspec.Struct, frozen=True):
    impressions: int
    clicks: int
    scores: dict[str, ClickScores]
    """For `ranker` and `blend`."""


def fit_ranker(dataset: Dataset, holdout: Holdout | None, model: Model, plan: Plan) -> Model:
    """Give the model a ranker if one beats its blend. The model must not know the holdout."""
    if not dataset.events.is_impression().any():
        return model
    if dataset.events.time is None:
        return replace(model, verdict=RankerReport("no times"))
    if holdout is None or holdout.split != "time":
        return replace(model, verdict=RankerReport("too few"))
    plan.announce("Fitting the ranker")
    with trial(without(dataset, holdout.held), model, plan) as view:
        replay = Replay(view, dataset, holdout.held, plan)
        shown, time = replay.shown, replay.time
        is_late = time > (np.quantile(time, 1 - _TESTED_SHARE) if len(time) else 0)
        if not (_is_enough(shown.clicked[is_late]) and _is_enough(shown.clicked[~is_late])):
            return replace(model, verdict=RankerReport("too few"))
        table = np.hstack([page.table() for page in replay.pages()])

    verdict = _race(table, shown, replay.user, is_late)
    if verdict.outcome != "used":
        return replace(model, verdict=verdict)
    fitted = _fit(table, shown)
    onnx.save(ranker_graph(fitted, len(USER_FEATURES)), model.files / RANKER_FILE)
    unfed, computed = TowerSettings({}, 1), {it: it for it in Features._fields[:2]}
    return replace(
        model,
        ranker=RankerSettings(unfed, unfed, computed, fitted.offsets.tolist()),
        verdict=msgspec.structs.replace(verdict, attention=_attention(fitted, table, shown.slot)),
    )


def with_ranker_of(release: Release, model: Model) -> Model:
    if release.metadata.ranker:
        shutil.copy(release.folder / RANKER_FILE, model.files)
    return replace(model, ranker=release.metadata.ranker, verdict=release.metadata.verdict)


def evaluate_ranker(
    view: View, dataset: Dataset, held: Mask, plan: Plan
) -> RankerEvaluation | None:
    """On the held impressions that are later than the release's log, if it has a ranker.

    The blend's scores are turned into chances on those very impressions, which favours it.
    """
    ranker, clock, time = view.ranker, view.release.metadata.clock, dataset.events.time
    if not ranker or time is None:
        return None
    replay = Replay(view, dataset, held & (time > clock.newest) if clock else held, plan)
    shown, tables, served = replay.shown, [], []
    if not _is_enough(shown.clicked):
        return None
    for page in replay.pages():
        tables.append(page.table()[_OF_THE_BLEND])
        served.append(ranker.probabilities(*page, view))
    ours, table = np.concatenate(served), np.hstack(tables)
    if offsets := ranker.settings.offsets:
        ours = probability(log_odds(ours) + np.array(offsets, np.float32)[shown.slot])
    probabilities = {"ranker": ours, "blend": _fit(table, shown).probabilities(table, shown.slot)}
    scores = {
        name: click_scores(it, shown.clicked, replay.user) for name, it in probabilities.items()
    }
    return RankerEvaluation(len(ours), int(shown.clicked.sum()), scores)


def _is_enough(clicked: Mask) -> bool:
    return _LEAST_CLICKS <= int(clicked.sum()) <= len(clicked) - _LEAST_CLICKS


def _fit(table: Matrix, shown: Impressions) -> ClickModel:
    return fit_clicks(table, shown.slot, shown.clicked, shown.weight)


def _race(table: Matrix, shown: Impressions, user: Rows, is_late: Mask) -> RankerReport:
    """The ranker must lose less, beyond doubt, and order each user's items no worse."""
    early, late, user = shown.at(~is_late), shown.at(is_late), user[is_late]
    ours, theirs = (
        _fit(it[:, ~is_late], early).probabilities(it[:, is_late], late.slot)
        for it in (table, table[_OF_THE_BLEND])
    )
    saved = mean_by_user(losses(theirs, late.clicked) - losses(ours, late.clicked), user)
    estimates = (gauc(it, late.clicked, user) for it in (ours, theirs))
    own, rival = (it.mean if it else None for it in estimates)
    wins = saved.mean > saved.margin and (own or 0) >= (rival or 0)
    return RankerReport("used" if wins else "no better", len(user), saved, own, rival)


def _attention(model: ClickModel, table: Matrix, slot: Rows) -> dict[int, float]:
    slots = np.unique(slot[slot <= OWN_SLOTS]).tolist()
    rates = [float(model.probabilities(table, np.full_like(slot, it)).mean()) for it in slots]
    return {it: round(rate / rates[0], 3) for it, rate in zip(slots, rates, strict=True)}
