"""The model that scores a user against the nodes of each level of a tree, and last its items.

It turns a history into several *interests*, each a query vector. A node's score is the log of a
sum over the interests, so a node that suits any one of them scores well. It is NumPy, since it is
fitted in a process that has loaded Faiss.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from shortlist_index.arrays import Floats, Matrix, Rows, unit_length

HISTORY_LENGTH = 50

_AGES = np.arange(HISTORY_LENGTH)
_POOLING = np.array([_AGES == 0, _AGES == 1, _AGES == 2, np.exp(-_AGES / 10)], np.float32)
"""[interests, ages]: each of the three latest items alone, and last the whole history."""
_SHARPNESS = 10
"""The inverse of the softmax's temperature, before any is learned."""

_BATCH, _NEGATIVES = 256, 256
_MOST_STEPS, _MOST_PASSES = 400, 2
_MATRIX_RATE, _SCALAR_RATE = 0.005, 0.2


def pooled(history: Floats) -> Floats:
    """Unit sums [..., interests, width] of a history's vectors, which come newest first."""
    return unit_length(_POOLING[:, : history.shape[-2]] @ unit_length(history))


class Level(NamedTuple):
    """The choices that one level offers."""

    vectors: Matrix
    frequencies: Floats
    """How often each was chosen, and at least 1."""
    of_item: Rows
    """The choice that leads to each item."""


class InterestModel(NamedTuple):
    """The weights of one level."""

    own: Matrix
    """It maps each pool to its interest."""
    shared: Matrix
    """It maps the pool of the whole history to a part of every interest."""
    scales: Floats
    offsets: Floats
    frequency_weight: Floats

    @classmethod
    def initial(cls, width: int) -> Self:
        """Each interest lies half way between its own pool and the whole history."""
        halves, ones = np.full(width, 0.5, np.float32), np.ones(len(_POOLING), np.float32)
        return cls(np.diag(halves), np.diag(halves), ones, np.zeros_like(ones), halves[:1])

    def scores(self, pools: Matrix, vectors: Matrix, frequencies: Floats) -> Floats:
        """One user's score of each vector. Only a vector's direction counts."""
        lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors)).clip(1e-20)
        cosines = np.ascontiguousarray((vectors @ self._directions(pools).T).T) / lengths
        logits = cosines * (_SHARPNESS * self.scales)[:, None] + self.offsets[:, None]
        top = logits.max(axis=0)
        mixed = top + np.log(np.exp(logits - top).sum(axis=0))
        return mixed + self.frequency_weight * np.log(frequencies)

    def gradients(self, pools: Floats, level: Level, targets: Rows, negatives: Rows) -> Self:
        """Of the mean sampled softmax loss, with negatives that were drawn by their frequency."""
        positive, negative = (unit_length(level.vectors[rows]) for rows in (targets, negatives))
        choices = np.column_stack([targets, np.tile(negatives, (len(targets), 1))])
        log_frequencies = np.log(level.frequencies[choices])

        directions, scales = self._directions(pools), _SHARPNESS * self.scales[:, None]
        interests = directions * scales
        logits = np.dstack([interests @ positive[:, :, None], _times(interests, negative.T)])
        # Taking 1 from the weight is the logQ correction.
        logits += self.offsets[:, None] + ((self.frequency_weight - 1) * log_frequencies)[:, None]
        errors = _softmax(logits, (1, 2))
        errors[:, :, 0] -= _softmax(logits[:, :, 0], (1,))
        errors /= len(targets)

        of_interests = errors[:, :, :1] * positive[:, None] + _times(errors[:, :, 1:], negative)
        of_directions = of_interests * scales
        return type(self)(
            np.tensordot(pools, of_directions, ((0, 1), (0, 1))),
            pools[:, -1].T @ of_directions.sum(axis=1),
            _SHARPNESS * (of_interests * directions).sum(axis=(0, 2)),
            errors.sum(axis=(0, 2)),
            (errors.sum(axis=1) * log_frequencies).sum()[None],
        )

    def _directions(self, pools: Floats) -> Floats:
        return _times(pools, self.own) + _times(pools[..., -1:, :], self.shared)


def fit_levels(
    users: Rows, items: Rows, vectors: Matrix, levels: Sequence[Level]
) -> list[InterestModel]:
    """Teach each level's model, by Adagrad, which of its choices leads to a user's next item.

    The events are sorted by user and then by time.
    """
    random = np.random.default_rng(0)
    models = [InterestModel.initial(vectors.shape[1]) for _ in levels]
    squares = [[np.full_like(weight, 1e-12) for weight in model] for model in models]
    followers = 1 + np.flatnonzero(users[1:] == users[:-1])
    steps = min(_MOST_STEPS, _MOST_PASSES * len(followers) // _BATCH)
    for _ in range(steps):
        events = random.choice(followers, _BATCH)
        earlier = events[:, None] - 1 - _AGES
        is_own = earlier >= np.searchsorted(users, users[events])[:, None]
        history = vectors[items[earlier.clip(0)]]
        history[~is_own] = 0
        # An item's frequency is its count of events, plus 1.
        draws = random.integers(-len(vectors), len(items), _NEGATIVES)
        negatives = np.where(draws < 0, -1 - draws, items[draws.clip(0)])
        pools = pooled(history)
        for level, model, own_squares in zip(levels, models, squares, strict=True):
            choices = level.of_item[items[events]], level.of_item[negatives]
            gradients = model.gradients(pools, level, *choices)
            for weight, gradient, square in zip(model, gradients, own_squares, strict=True):
                square += gradient**2
                rate = _MATRIX_RATE if weight.ndim == 2 else _SCALAR_RATE
                weight -= rate * gradient / np.sqrt(square)
    return models


def _times(stack: Floats, matrix: Floats) -> Floats:
    """`stack @ matrix` as one product, where NumPy would make one for each of the stack."""
    return (stack.reshape(-1, len(matrix)) @ matrix).reshape(*stack.shape[:-1], -1)


def _softmax(logits: Floats, axes: tuple[int, ...]) -> Floats:
    shares = np.exp(logits - logits.max(axis=axes, keepdims=True))
    return shares / shares.sum(axis=axes, keepdims=True)
