"""The click model: log-odds = a network over the features + a position tower over the slot."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shortlist_index.arrays import Floats, Mask, Matrix, Rows
from shortlist_models.blend.model import BlendModel
from shortlist_models.blend.optimiser import Optimiser, backward
from shortlist_models.ranker.impressions import SLOTS, usual_rate

_BATCH = 1024
_STEPS = 1200
_LEAST_SPREAD = 0.1
_NEARLY_NEVER = np.float32(1e-7)


class ClickModel(NamedTuple):
    """The built-in ranker's model of the probability of a click."""

    network: BlendModel
    base: float
    """With the network's score, the log-odds of a click in the first slot."""
    offsets: Floats
    """The position tower: what each slot adds to that."""
    lowest: Floats
    highest: Floats
    """Features are clipped to the range that fitting saw."""

    def probabilities(self, features: Matrix, slot: Rows) -> Floats:
        within = np.clip(features, self.lowest[:, None], self.highest[:, None])
        scores = self.network.score(np.ascontiguousarray(within))
        return probability(scores + self.base + self.offsets[slot])


def probability(log_odds: Floats) -> Floats:
    return np.reciprocal(1 + np.exp(np.minimum(-log_odds, 80)))


def log_odds(probabilities: Floats) -> Floats:
    probabilities = np.minimum(np.maximum(probabilities, _NEARLY_NEVER), 1 - _NEARLY_NEVER)
    return np.log(probabilities / (1 - probabilities))


def fit_clicks(features: Matrix, slot: Rows, clicked: Mask, weight: Floats) -> ClickModel:
    """Fit by weighted log loss. `features` is [features, impressions]."""
    random = np.random.default_rng(0)
    optimiser = Optimiser(features, [], random, _LEAST_SPREAD)
    rate = usual_rate(clicked.sum(), len(clicked))
    shared = optimiser.add(log_odds(np.array([rate], np.float32)))
    offsets = optimiser.add(np.zeros(SLOTS, np.float32))
    table, weight = (
        np.ascontiguousarray(optimiser.scaled(features).T),
        weight / weight.mean() / _BATCH,
    )

    def gradients_of_batch() -> list[NDArray[np.number]]:
        batch = random.integers(len(clicked), size=_BATCH)
        slots = slot[batch]

        def error_of(scores: Floats) -> Floats:
            return (probability(scores + shared + offsets[slots]) - clicked[batch]) * weight[batch]

        *own, error = backward(optimiser.weights[:4], table[batch].T, error_of)
        return [*own, error.sum(keepdims=True), np.bincount(slots, error, SLOTS)]

    network = optimiser.run(gradients_of_batch, _STEPS, len(clicked))
    counts = np.bincount(slot, minlength=SLOTS)
    first = offsets[np.argmax(counts >= counts.max() / 10)]  # Not one that strays were put in.
    # The network's linear part takes the features as they are, and no longer centred.
    base = shared[0] + first - np.dot(network.linear, optimiser.centre)
    offsets = np.where(counts > 0, offsets - first, np.float32(0))
    return ClickModel(network, float(base), offsets, features.min(axis=1), features.max(axis=1))
