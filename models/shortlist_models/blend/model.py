"""The blend's model: a weighted sum of features, and one small hidden layer beside it."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Self

import msgspec
import numpy as np

from shortlist_index.arrays import Floats, Matrix
from shortlist_index.kernels.compiler import kernel, prefetch
from shortlist_index.kernels.simd import WIDTH, fma, load, relu, splat, store

_FORMAT_1_FEATURES = (
    *("ann.lead", "related.lead", "popular.damped_share", "trending.damped_share"),
    *("ann.score", "ann.gap", "ann.like_latest", "base.history"),
    *("related.quick_after", "related.quick_before", "related.quick_with"),
    *("related.slow_after", "related.slow_before", "related.slow_with"),
    *("trending.quick", "trending.slow", "fresh.first_event", "ann.like_content"),
)


class BlendModel(msgspec.Struct, frozen=True, dict=True):
    """A scorer of features x: linear @ x + output @ relu(hidden @ x + bias)."""

    linear: list[float]
    hidden: list[list[float]]
    bias: list[float]
    output: list[float]
    features: tuple[str, ...] = _FORMAT_1_FEATURES
    """Their names. A release of format 1 stored none, and had these."""

    @classmethod
    def linear_only(cls, weights: Mapping[str, float]) -> Self:
        return cls([*weights.values()], [], [], [], tuple(weights))

    def for_features(self, names: Sequence[str]) -> "BlendModel":
        """The same model, taking those features in that order. One that is left out counts as 0."""

        def reordered(weights: list[float]) -> list[float]:
            by_name = dict(zip(self.features, weights, strict=True))
            return [by_name.get(name, 0.0) for name in names]

        hidden = [*map(reordered, self.hidden)]
        return BlendModel(reordered(self.linear), hidden, self.bias, self.output, tuple(names))

    def plus(self, weights: Mapping[str, float]) -> "BlendModel":
        """The same model, with these added to its linear weights."""
        model = self.for_features([*dict.fromkeys([*self.features, *weights])])
        own = zip(model.features, model.linear, strict=True)
        linear = [weight + weights.get(name, 0) for name, weight in own]
        return msgspec.structs.replace(model, linear=linear)

    def score(self, features: Matrix) -> Floats:
        """One score for each column of [features, candidates], whatever the other columns."""
        return _score(features, *self._arrays)

    def shares(self, features: Matrix, baseline: Floats) -> Matrix:
        """How far each feature moves each score from the baseline's, by integrated gradients."""
        linear, hidden, bias, output = self._arrays
        moves = features - baseline[:, None]
        start, change = (hidden @ baseline + bias)[:, None], hidden @ moves
        gain = np.maximum(start + change, 0) - np.maximum(start, 0)
        active_share = np.divide(gain, change, out=np.zeros_like(gain), where=change != 0)
        return moves * (linear[:, None] + hidden.T @ (output[:, None] * active_share.clip(0, 1)))

    @cached_property
    def _arrays(self) -> tuple[Floats, Matrix, Floats, Floats]:
        layers = self.linear, self.hidden, self.bias, self.output
        linear, hidden, bias, output = (np.array(weights, np.float32) for weights in layers)
        return linear, hidden.reshape(len(bias), len(linear)), bias, output


@kernel
def _score(
    features: Matrix, linear: Floats, hidden: Matrix, bias: Floats, output: Floats
) -> Floats:
    """A candidate for each lane, and four hidden units at a time."""
    count, last = features.shape[1], len(bias) - 1
    scores = np.empty(count + WIDTH, np.float32)
    block = np.zeros((len(linear), WIDTH), np.float32)
    for start in range(0, count, WIDTH):
        score = splat(0)
        for feature in range(len(linear)):
            prefetch(features, feature * count + start + 4 * WIDTH)
            if start + WIDTH <= count:
                store(block, feature * WIDTH, load(features, feature * count + start))
            else:
                for lane in range(count - start):
                    block[feature, lane] = features[feature, start + lane]
            score = fma(splat(linear[feature]), load(block, feature * WIDTH), score)
        for first in range(0, len(bias), 4):
            second, third, fourth = min(first + 1, last), min(first + 2, last), min(first + 3, last)
            a, b = splat(bias[first]), splat(bias[second])
            c, d = splat(bias[third]), splat(bias[fourth])
            for feature in range(len(linear)):
                values = load(block, feature * WIDTH)
                a = fma(splat(hidden[first, feature]), values, a)
                b = fma(splat(hidden[second, feature]), values, b)
                c = fma(splat(hidden[third, feature]), values, c)
                d = fma(splat(hidden[fourth, feature]), values, d)
            score = fma(splat(output[first]), relu(a), score)
            score = fma(splat(output[second] * (second > first)), relu(b), score)
            score = fma(splat(output[third] * (third > second)), relu(c), score)
            score = fma(splat(output[fourth] * (fourth > third)), relu(d), score)
        store(scores, start, score)
    return scores[:count]
