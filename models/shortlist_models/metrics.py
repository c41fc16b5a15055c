"""Ranking quality, one figure for each case, and means with their intervals."""

import msgspec
import numpy as np
from numpy.typing import NDArray

from shortlist_index.arrays import Counts, Mask

PerCase = NDArray[np.float64]

Z_95 = 1.96


class Estimate(msgspec.Struct, frozen=True):
    """A mean, and half the width of its 95% interval."""

    mean: float
    margin: float

    @classmethod
    def of(cls, values: PerCase) -> "Estimate":
        spread = values.std(ddof=1) if len(values) > 1 else 0
        return cls(float(values.mean()), float(Z_95 * spread / len(values) ** 0.5))


def widest_margin(mean: float, cases: int) -> float:
    """The widest 95% margin that a mean of values from 0 to 1 can have."""
    return float(Z_95 * (mean * (1 - mean) / cases) ** 0.5)


def recall(hits: Mask, relevant: Counts) -> PerCase:
    """`hits` [cases, k] marks the relevant results, and `relevant` counts all there were."""
    return np.count_nonzero(hits, axis=1) / relevant


def hit_rate(hits: Mask) -> PerCase:
    return np.asarray(hits.any(axis=1), np.float64)


def ndcg(hits: Mask, relevant: Counts) -> PerCase:
    gains = 1 / np.log2(np.arange(hits.shape[1]) + 2)
    return hits @ gains / gains.cumsum()[np.minimum(relevant, len(gains)) - 1]
