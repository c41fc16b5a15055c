"""The optimiser of the blend and of the click model. It is NumPy, since `import` has no PyTorch."""

from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple, Self

import numpy as np
from threadpoolctl import threadpool_limits

from shortlist_index.arrays import Floats, Mask, Matrix, Offsets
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
    units = hidden @ features
    np.maximum(np.add(units, bias[:, None], out=units), 0, out=units)
    error = error_of(linear @ features + output @ units)
    of_output, is_active = units @ error, np.greater(units, 0, out=units)
    of_bias = is_active @ error * output
    of_hidden = np.multiply(is_active, error, out=units) @ features.T * output[:, None]
    return [features @ error, of_hidden, of_bias, of_output, error]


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
    """Fit by listwise softmax. With few examples it stays near the linear weights `prior`."""
    random = np.random.default_rng(0)
    optimiser = Optimiser(
        np.hstack([example.features for example in examples[:500]]), prior, random, least_spread
    )
    count = -(-len(examples) // _LISTS_PER_STEP)
    batches = [
        Lists.of([examples[index] for index in chosen], optimiser.scaled)
        for chosen in np.array_split(random.permutation(len(examples)), count)
    ]
    order = chain.from_iterable(map(random.permutation, repeat(count)))
    steps = min(_MAX_STEPS, _MAX_PASSES * len(examples) // _LISTS_PER_STEP + 100)
    return optimiser.run(
        lambda: batches[next(order)].gradients(optimiser.weights), steps, len(examples)
    )


class Lists(NamedTuple):
    """Several examples end to end: the batch of one step."""

    features: Matrix
    target: Floats
    """Each candidate's share of its list's positives."""
    log_q: Floats
    lengths: Offsets

    @classmethod
    def of(cls, examples: Sequence[Example], scaled: Callable[[Matrix], Matrix]) -> Self:
        features, is_positive, log_q = zip(*examples, strict=True)
        target = np.concatenate([own / own.sum() for own in is_positive], dtype=np.float32)
        lengths = np.array([*map(len, is_positive)])
        return cls(scaled(np.hstack(features)), target, np.concatenate(log_q), lengths)

    def gradients(self, weights: Sequence[Floats]) -> list[Floats]:
        """Those of the mean cross-entropy between each list's softmax and its positives."""
        lengths, starts = self.lengths, self.lengths.cumsum() - self.lengths

        def error_of(scores: Floats) -> Floats:
            scores = scores - self.log_q
            odds = np.exp(scores - np.maximum.reduceat(scores, starts).repeat(lengths))
            predicted = odds / np.add.reduceat(odds, starts).repeat(lengths)
            return np.divide(predicted - self.target, len(lengths), dtype=np.float32)

        return backward(weights, self.features, error_of)[:-1]
