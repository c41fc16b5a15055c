"""Fitting the blend's network by listwise softmax, in NumPy, since `import` has no PyTorch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shortlist_index.arrays import Floats, Mask, Matrix
from shortlist_models.network import Network

_HIDDEN_UNITS = 16
_LISTS_A_STEP = 48
_MOST_STEPS, _MOST_PASSES = 2500, 30
_LEARNING_RATE = 0.01
_PRIOR_STRENGTH = 10
"""The precision of a normal prior on each weight, with signals scaled to a spread of 1."""


class Example(NamedTuple):
    """One request's candidates, at least one of which the user went on to take up."""

    signals: Matrix
    """[signals, candidates]."""
    taken: Mask


def fit_network(examples: Sequence[Example], prior: Sequence[float], seed: int = 0) -> Network:
    """It starts from the linear weights `prior`, and strays less the fewer the examples."""
    random = np.random.default_rng(seed)
    sample = np.hstack([it.signals for it in examples[:500]])
    centre, spread = sample.mean(axis=1), sample.std(axis=1)
    scale = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-6)
    shapes = (len(centre),), (_HIDDEN_UNITS, len(centre)), (_HIDDEN_UNITS,), (_HIDDEN_UNITS,)
    sizes = 0, len(centre) ** -0.5, 0.5, 0.1
    weights = [random.normal(0, *it).astype(np.float32) for it in zip(sizes, shapes, strict=True)]

    weights[0][: len(prior)] = prior * spread[: len(prior)]
    anchors = [weights[0].copy(), 0, 0, 0]

    means, squares = ([np.zeros_like(it) for it in weights] for _ in range(2))
    steps = min(_MOST_STEPS, _MOST_PASSES * len(examples) // _LISTS_A_STEP + 100)
    for step in range(1, steps + 1):  # Adam, with a rate that falls to zero.
        batch = [examples[at] for at in random.integers(len(examples), size=_LISTS_A_STEP)]
        signals = (np.hstack([it.signals for it in batch]) - centre[:, None]) * scale[:, None]
        rate = _LEARNING_RATE * (1 - step / steps)
        slopes = gradients(weights, signals, [it.taken for it in batch])
        for weight, anchor, slope, mean, square in zip(
            weights, anchors, slopes, means, squares, strict=True
        ):
            slope += _PRIOR_STRENGTH / len(examples) * (weight - anchor)
            mean += 0.1 * (slope - mean)
            square += 0.01 * (slope**2 - square)
            direction = mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.99**step)) + 1e-8)
            weight -= rate * direction

    linear, hidden, bias, output = weights
    hidden = hidden * scale  # The scaling moves into the weights.
    return Network(
        (linear * scale).tolist(),
        hidden.tolist(),
        (bias - hidden @ centre).tolist(),
        output.tolist(),
    )


def gradients(weights: Sequence[Floats], signals: Matrix, taken: Sequence[Mask]) -> list[Floats]:
    """Of the mean over lists of the cross-entropy between softmax(scores) and what was taken."""
    linear, hidden, bias, output = weights
    units = np.maximum(hidden @ signals + bias[:, None], 0)
    scores = linear @ signals + output @ units
    lengths = np.array([len(it) for it in taken])
    starts = lengths.cumsum() - lengths

    def shares(values: Floats) -> Floats:
        totals: Floats = np.add.reduceat(values, starts)
        return np.divide(values, totals.repeat(lengths))

    predicted = shares(np.exp(scores - np.maximum.reduceat(scores, starts).repeat(lengths)))
    error = (predicted - shares(np.concatenate(taken).astype(scores.dtype))) / len(taken)
    back = output[:, None] * error * (units > 0)
    return [signals @ error, back @ signals.T, back.sum(axis=1), units @ error]
