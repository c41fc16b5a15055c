"""Metrics of click prediction: AUC, GAUC, log loss and normalised entropy."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from shortlist_index.arrays import Mask, Rows
from shortlist_models.metrics import Z_95, Estimate, PerCase

Numbers = NDArray[np.floating[Any]]

_RESAMPLES = 200


class ClickScores(msgspec.Struct, frozen=True):
    """A click model's metrics, each with its 95% interval."""

    auc: Estimate
    gauc: Estimate | None
    """None if no user both clicked and passed over something."""
    log_loss: Estimate
    normalised_entropy: Estimate


def losses(probabilities: Numbers, clicked: Mask) -> PerCase:
    probabilities = probabilities.astype(np.float64)
    return -np.log(np.maximum(np.where(clicked, probabilities, 1 - probabilities), 1e-15))


def normalised_entropy(log_loss: float, base_rate: float) -> float:
    """Below 1, it is better than always to predict the base rate."""
    return float(
        log_loss / -(base_rate * np.log(base_rate) + (1 - base_rate) * np.log1p(-base_rate))
    )


def auc(probabilities: Numbers, clicked: Mask) -> float:
    """The probability that a click outscores a non-click. A tie counts half."""
    return _auc(np.unique(probabilities, return_inverse=True)[1], clicked, np.ones(len(clicked)))


def gauc(probabilities: Numbers, clicked: Mask, user: Rows) -> Estimate | None:
    """The mean of the users' own AUCs, each weighing as many impressions as they had."""
    order = np.argsort(user, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(user[order])) + 1)
    groups = [rows for rows in groups if 0 < np.count_nonzero(clicked[rows]) < len(rows)]
    if not groups:
        return None
    sizes = np.array([len(rows) for rows in groups], np.float64)
    areas = np.array([auc(probabilities[rows], clicked[rows]) for rows in groups])
    return _ratio(sizes * areas, sizes)


def mean_by_user(values: PerCase, user: Rows) -> Estimate:
    """The mean over impressions, with an interval that is clustered by user."""
    places = np.unique(user, return_inverse=True)[1]
    return _ratio(
        np.bincount(places, values).astype(np.float64), np.bincount(places).astype(np.float64)
    )


def click_scores(probabilities: Numbers, clicked: Mask, user: Rows) -> ClickScores:
    """There must be a click and a non-click. Users are the unit of every interval."""
    loss, random = losses(probabilities, clicked), np.random.default_rng(0)
    levels, places = (np.unique(key, return_inverse=True)[1] for key in (probabilities, user))

    def measured(weight: PerCase) -> tuple[float, float]:
        mean_loss, rate = (float(weight @ values / weight.sum()) for values in (loss, clicked))
        return _auc(levels, clicked, weight), normalised_entropy(mean_loss, rate)

    # The Bayesian bootstrap: no weight is zero, so no resample is left without a click.
    weights = (random.exponential(size=places.max() + 1)[places] for _ in range(_RESAMPLES))
    margins = Z_95 * np.std([measured(weight) for weight in weights], axis=0, ddof=1)
    area, entropy = map(Estimate, measured(np.ones(len(loss))), margins.tolist())
    return ClickScores(area, gauc(probabilities, clicked, user), mean_by_user(loss, user), entropy)


def _auc(levels: NDArray[np.intp], clicked: Mask, weight: PerCase) -> float:
    clicks, others = np.bincount(levels, weight * clicked), np.bincount(levels, weight * ~clicked)
    return float(clicks @ (others.cumsum() - others / 2) / (clicks.sum() * others.sum()))


def _ratio(totals: Numbers, sizes: Numbers) -> Estimate:
    mean = float(totals.sum() / sizes.sum())
    return Estimate(mean, Estimate.of((totals - mean * sizes) / sizes.mean()).margin)
