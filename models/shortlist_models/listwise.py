"""Fitting the blend's network by listwise softmax."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shortlist_index.arrays import Floats, Mask, Matrix
from shortlist_models.descent import Fit, backpropagated
from shortlist_models.network import Network

_LISTS_A_STEP = 48
_MOST_STEPS, _MOST_PASSES = 2500, 30


class Example(NamedTuple):
    """One request's candidates, at least one of which the user went on to take up."""

    signals: Matrix
    """[signals, candidates]."""
    taken: Mask


def fit_network(
    examples: Sequence[Example], prior: Sequence[float], least_spread: Floats | float = 0
) -> Network:
    """It starts from the linear weights `prior`, and strays less the fewer the examples."""
    random = np.random.default_rng(0)
    fit = Fit(np.hstack([it.signals for it in examples[:500]]), prior, random, least_spread)

    def slopes() -> list[Floats]:
        batch = [examples[at] for at in random.integers(len(examples), size=_LISTS_A_STEP)]
        signals = fit.scaled(np.hstack([it.signals for it in batch]))
        return gradients(fit.weights, signals, [it.taken for it in batch])

    steps = min(_MOST_STEPS, _MOST_PASSES * len(examples) // _LISTS_A_STEP + 100)
    return fit.descend(slopes, steps, len(examples))


def gradients(weights: Sequence[Floats], signals: Matrix, taken: Sequence[Mask]) -> list[Floats]:
    """Of the mean over lists of the cross-entropy between softmax(scores) and what was taken."""
    lengths = np.array([len(it) for it in taken])
    starts = lengths.cumsum() - lengths

    def shares(values: Floats) -> Floats:
        totals: Floats = np.add.reduceat(values, starts)
        return np.divide(values, totals.repeat(lengths))

    def error_of(scores: Floats) -> Floats:
        predicted = shares(np.exp(scores - np.maximum.reduceat(scores, starts).repeat(lengths)))
        return (predicted - shares(np.concatenate(taken).astype(scores.dtype))) / len(taken)

    return backpropagated(weights, signals, error_of)[:-1]
