"""Fitting a BlendModel in NumPy, since `import` has no PyTorch. The ranker shares the optimiser."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shortlist_index.arrays import Floats, Mask, Matrix
from shortlist_models.blend.model import BlendModel

_HIDDEN_UNITS = 16
_LEARNING_RATE = 0.01
_PRIOR_STRENGTH = 10
"""The precision of a normal prior on each weight, with features scaled to a spread of 1."""


class Fit:
    """A network's weights as they are fitted, for features that are scaled to a spread of 1."""

    def __init__(
        self,
        sample: Matrix,
        prior: Sequence[float],
        random: np.random.Generator,
        least_spread: Floats | float = 0,
    ) -> None:
        """It starts from the linear weights `prior`.

        A feature that hardly varies in the sample could get a huge weight, and then rule on the
        day that it does vary. `least_spread` prevents that.
        """
        self.centre, spread = sample.mean(axis=1), sample.std(axis=1)
        spread = np.where(spread > 1e-6, np.maximum(spread, least_spread), spread)
        self._scale = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-6)
        count = len(spread)
        shapes = (count,), (_HIDDEN_UNITS, count), (_HIDDEN_UNITS,), (_HIDDEN_UNITS,)
        sizes = 0, count**-0.5, 0.5, 0.1
        self.weights: list[Floats] = [
            random.normal(0, *it).astype(np.float32) for it in zip(sizes, shapes, strict=True)
        ]
        self.weights[0][: len(prior)] = prior * spread[: len(prior)]
        self._anchors: list[Floats | int] = [self.weights[0].copy(), 0, 0, 0]

    def add(self, start: Floats) -> Floats:
        """Weights from outside the network, which are fitted along with it, in place."""
        self.weights.append(start.copy())
        self._anchors.append(start)
        return self.weights[-1]

    def scaled(self, features: Matrix) -> Matrix:
        return (features - self.centre[:, None]) * self._scale[:, None]

    def descend(self, slopes: Callable[[], Sequence[Any]], steps: int, examples: int) -> BlendModel:
        """Adam, with a rate that falls to zero. The fewer the examples, the less it strays."""
        means, squares = ([np.zeros_like(it) for it in self.weights] for _ in range(2))
        for step in range(1, steps + 1):
            rate = _LEARNING_RATE * (1 - step / steps)
            for weight, anchor, slope, mean, square in zip(
                self.weights, self._anchors, slopes(), means, squares, strict=True
            ):
                slope += _PRIOR_STRENGTH / examples * (weight - anchor)
                mean += 0.1 * (slope - mean)
                square += 0.01 * (slope**2 - square)
                direction = mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.99**step)) + 1e-8)
                weight -= rate * direction

        linear, hidden, bias, output = self.weights[:4]
        hidden = hidden * self._scale  # The scaling moves into the weights.
        return BlendModel(
            (linear * self._scale).tolist(),
            hidden.tolist(),
            (bias - hidden @ self.centre).tolist(),
            output.tolist(),
        )


def backpropagated(
    weights: Sequence[Floats], features: Matrix, error_of: Callable[[Floats], Floats]
) -> list[Floats]:
    """A loss's slope for each of the weights, and last for the scores, which `error_of` gives."""
    linear, hidden, bias, output = weights
    units = np.maximum(hidden @ features + bias[:, None], 0)
    error = error_of(linear @ features + output @ units)
    back = output[:, None] * error * (units > 0)
    return [features @ error, back @ features.T, back.sum(axis=1), units @ error, error]


_LISTS_A_STEP = 48
_MOST_STEPS, _MOST_PASSES = 2500, 30


class Example(NamedTuple):
    """One request's candidates, at least one of which the user went on to take up."""

    features: Matrix
    """[features, candidates]."""
    taken: Mask


def fit_blend_model(
    examples: Sequence[Example], prior: Sequence[float], least_spread: Floats | float = 0
) -> BlendModel:
    """It starts from the linear weights `prior`, and strays less the fewer the examples."""
    random = np.random.default_rng(0)
    fit = Fit(np.hstack([it.features for it in examples[:500]]), prior, random, least_spread)

    def slopes() -> list[Floats]:
        batch = [examples[at] for at in random.integers(len(examples), size=_LISTS_A_STEP)]
        features = fit.scaled(np.hstack([it.features for it in batch]))
        return gradients(fit.weights, features, [it.taken for it in batch])

    steps = min(_MOST_STEPS, _MOST_PASSES * len(examples) // _LISTS_A_STEP + 100)
    return fit.descend(slopes, steps, len(examples))


def gradients(weights: Sequence[Floats], features: Matrix, taken: Sequence[Mask]) -> list[Floats]:
    """Of the mean over lists of the cross-entropy between softmax(scores) and what was taken."""
    lengths = np.array([len(it) for it in taken])
    starts = lengths.cumsum() - lengths

    def shares(values: Floats) -> Floats:
        totals: Floats = np.add.reduceat(values, starts)
        return np.divide(values, totals.repeat(lengths))

    def error_of(scores: Floats) -> Floats:
        predicted = shares(np.exp(scores - np.maximum.reduceat(scores, starts).repeat(lengths)))
        return (predicted - shares(np.concatenate(taken).astype(scores.dtype))) / len(taken)

    return backpropagated(weights, features, error_of)[:-1]
