"""The optimiser of the blend and of the click model. It is NumPy, since `import` has no PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from shortlist_index.arrays import Floats, Mask, Matrix
from shortlist_models.blend.model import BlendModel

_HIDDEN_UNITS = 16
_LEARNING_RATE = 0.01
_PRIOR_STRENGTH = 10
"""The precision of a normal prior on each weight, with features scaled to a spread of 1."""


class Optimiser:
    """Adam over a BlendModel's weights, for standardised features."""

    def __init__(
        self,
        sample: Matrix,
        prior: Sequence[float],
        random: np.random.Generator,
        least_spread: Floats | float = 0,
    ) -> None:
        """It starts from the linear weights `prior`.

        A feature that hardly varies in the sample could get a huge weight, and then dominate
        the score when it does vary. `least_spread` prevents that.
        """
        self.centre, spread = sample.mean(axis=1), sample.std(axis=1)
        spread = np.where(spread > 1e-6, np.maximum(spread, least_spread), spread)
        self._scale = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-6)
        count = len(spread)
        shapes = (count,), (_HIDDEN_UNITS, count), (_HIDDEN_UNITS,), (_HIDDEN_UNITS,)
        stds = 0, count**-0.5, 0.5, 0.1
        self.weights: list[Floats] = [
            random.normal(0, std, shape).astype(np.float32)
            for std, shape in zip(stds, shapes, strict=True)
        ]
        self.weights[0][: len(prior)] = prior * spread[: len(prior)]
        self._prior_means: list[Floats | int] = [self.weights[0].copy(), 0, 0, 0]

    def add(self, start: Floats) -> Floats:
        """Weights from outside the network, which are fitted along with it, in place."""
        self.weights.append(start.copy())
        self._prior_means.append(start)
        return self.weights[-1]

    def scaled(self, features: Matrix) -> Matrix:
        return (features - self.centre[:, None]) * self._scale[:, None]

    def run(
        self, gradients_of_batch: Callable[[], Sequence[Any]], steps: int, examples: int
    ) -> BlendModel:
        """Adam, with a learning rate that decays to zero. The prior fades as examples grow."""
        means, squares = ([np.zeros_like(weight) for weight in self.weights] for _ in range(2))
        # The matrices are small, and on a busy machine BLAS's threads would wait for each other.
        with threadpool_limits(1, "blas"):
            for step in range(1, steps + 1):
                rate = _LEARNING_RATE * (1 - step / steps)
                for weight, prior_mean, gradient, mean, square in zip(
                    self.weights,
                    self._prior_means,
                    gradients_of_batch(),
                    means,
                    squares,
                    strict=True,
                ):
                    gradient += _PRIOR_STRENGTH / examples * (weight - prior_mean)
                    mean += 0.1 * (gradient - mean)
                    square += 0.01 * (gradient**2 - square)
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


def backward(
    weights: Sequence[Floats], features: Matrix, error_of: Callable[[Floats], Floats]
) -> list[Floats]:
    """A loss's gradient for each weight, and last the scores' gradient, from `error_of`."""
    linear, hidden, bias, output = weights
    units = np.maximum(hidden @ features + bias[:, None], 0)
    error = error_of(linear @ features + output @ units)
    back = output[:, None] * error * (units > 0)
    return [features @ error, back @ features.T, back.sum(axis=1), units @ error, error]


_LISTS_PER_STEP = 48
_MAX_STEPS, _MAX_PASSES = 2500, 30


class Example(NamedTuple):
    """One request's candidates, at least one of which is a positive."""

    features: Matrix
    """[features, candidates]."""
    is_positive: Mask
    log_q: Floats
    """The log of each one's probability of being kept, if the negatives are a sample."""


def fit_blend_model(
    examples: Sequence[Example], prior: Sequence[float], least_spread: Floats | float = 0
) -> BlendModel:
    """Optimiser by listwise softmax. With few examples it stays near the linear weights `prior`."""
    random = np.random.default_rng(0)
    optimiser = Optimiser(
        np.hstack([example.features for example in examples[:500]]), prior, random, least_spread
    )

    def gradients_of_batch() -> list[Floats]:
        batch = [examples[index] for index in random.integers(len(examples), size=_LISTS_PER_STEP)]
        features, is_positive, log_q = zip(*batch, strict=True)
        scaled = optimiser.scaled(np.concatenate(features, axis=1))
        return gradients(optimiser.weights, scaled, is_positive, np.concatenate(log_q))

    steps = min(_MAX_STEPS, _MAX_PASSES * len(examples) // _LISTS_PER_STEP + 100)
    return optimiser.run(gradients_of_batch, steps, len(examples))


def gradients(
    weights: Sequence[Floats], features: Matrix, is_positive: Sequence[Mask], log_q: Floats
) -> list[Floats]:
    """The gradients of the mean cross-entropy between each list's softmax and its positives."""
    lengths = np.array([len(labels) for labels in is_positive])
    starts = lengths.cumsum() - lengths

    def shares(values: Floats) -> Floats:
        totals: Floats = np.add.reduceat(values, starts)
        return np.divide(values, totals.repeat(lengths))

    def error_of(scores: Floats) -> Floats:
        scores = scores - log_q
        predicted = shares(np.exp(scores - np.maximum.reduceat(scores, starts).repeat(lengths)))
        return (predicted - shares(np.concatenate(is_positive).astype(scores.dtype))) / len(
            is_positive
        )

    return backward(weights, features, error_of)[:-1]
