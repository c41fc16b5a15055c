"""The blend's model: a weighted sum of signals, and one small hidden layer beside it."""

from functools import cached_property
from typing import Self

import msgspec
import numpy as np

from shortlist_index.arrays import Floats, Matrix
from shortlist_index.compiled import kernel


class Network(msgspec.Struct, frozen=True, dict=True):
    """score = linear @ x + output @ relu(hidden @ x + bias)."""

    linear: list[float]
    hidden: list[list[float]]
    bias: list[float]
    output: list[float]

    @classmethod
    def linear_only(cls, weights: list[float]) -> Self:
        return cls(weights, [], [], [])

    def score(self, signals: Matrix) -> Floats:
        """One score for each column of [signals, candidates], whatever the other columns."""
        return _score(signals, *self._arrays)

    def shares(self, signals: Matrix) -> Matrix:
        """What each signal adds to each score. The active units' biases make up the rest."""
        linear, hidden, bias, output = self._arrays
        is_active = hidden @ signals + bias[:, None] > 0
        return signals * (linear[:, None] + hidden.T @ (output[:, None] * is_active))

    @cached_property
    def _arrays(self) -> tuple[Floats, Matrix, Floats, Floats]:
        linear, hidden, bias, output = (
            np.array(it, np.float32) for it in msgspec.structs.astuple(self)
        )
        return linear, hidden.reshape(len(bias), len(linear)), bias, output


@kernel
def _score(signals: Matrix, linear: Floats, hidden: Matrix, bias: Floats, output: Floats) -> Floats:
    count = signals.shape[1]
    scores, unit = np.zeros(count, np.float32), np.empty(count, np.float32)
    for signal, weight in enumerate(linear):
        for at in range(count):
            scores[at] += weight * signals[signal, at]
    for number in range(len(bias)):
        for at in range(count):
            unit[at] = bias[number]
        for signal in range(len(linear)):
            weight = hidden[number, signal]
            for at in range(count):
                unit[at] += weight * signals[signal, at]
        weight = output[number]
        for at in range(count):
            scores[at] += weight * max(unit[at], np.float32(0))
    return scores
