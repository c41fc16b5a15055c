"""Intervals and tests. Each counts users, since one user's events are not independent."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from shortlist.api.reports import Estimate

Values = NDArray[np.float64]


def z_for(comparisons: int) -> float:
    """So that all of them together are wrong at most 5% of the time (Bonferroni)."""
    return NormalDist().inv_cdf(1 - 0.025 / comparisons)


def proportion(happened: Values, z: float) -> Estimate | None:
    """Wilson's interval for the share of values above zero."""
    if not (count := len(happened)):
        return None
    share, pull = int(np.count_nonzero(happened)) / count, z * z / count
    centre = (share + pull / 2) / (1 + pull)
    margin = math.sqrt(pull * share * (1 - share) + pull * pull / 4) / (1 + pull)
    return Estimate(share, max(centre - margin, 0), min(centre + margin, 1))


def ratio(numerators: Values, denominators: Values, z: float) -> Estimate | None:
    """Of two sums over users, by the delta method. It takes a few users on each side."""
    if min(np.count_nonzero(numerators), np.count_nonzero(denominators)) < 5:
        return None
    total, count = float(denominators.sum()), len(numerators)
    value = float(numerators.sum()) / total
    squares = float(np.square(numerators - value * denominators).sum())
    margin = z * math.sqrt(squares * count / (count - 1)) / total
    return Estimate(value, max(value - margin, 0), value + margin)


def difference(one: Estimate | None, other: Estimate | None) -> Estimate | None:
    """`one` less `other`, with their margins added in quadrature (Newcombe)."""
    if one is None or other is None:
        return None
    gap = one.value - other.value
    below = math.hypot(one.value - one.low, other.high - other.value)
    above = math.hypot(one.high - one.value, other.value - other.low)
    return Estimate(gap, gap - below, gap + above)


def sample_ratio_p(counts: Sequence[int], shares: Sequence[float]) -> float:
    """How often chance splits users at least this far from the shares: Pearson's chi-squared."""
    expected = [
        (it, share * sum(counts)) for it, share in zip(counts, shares, strict=True) if share
    ]
    if len(expected) < 2 or min(mean for _, mean in expected) < 5:
        return 1.0
    half = sum((it - mean) ** 2 / mean for it, mean in expected) / 2
    # The upper tail, by its recurrence over every second degree of freedom.
    freedom = len(expected) - 1
    tail = math.erfc(math.sqrt(half)) if freedom % 2 else 0.0
    for twice in range(freedom % 2, freedom, 2):
        tail += half ** (twice / 2) * math.exp(-half) / math.gamma(twice / 2 + 1)
    return min(tail, 1.0)
