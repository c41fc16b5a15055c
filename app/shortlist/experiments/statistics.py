"""Confidence intervals and tests. The unit is the user, as one user's events are correlated."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from shortlist.api.reports import Estimate

Values = NDArray[np.float64]


def z_for(comparisons: int) -> float:
    """The critical value at which all the comparisons together err at most 5% (Bonferroni)."""
    return NormalDist().inv_cdf(1 - 0.025 / comparisons)


def proportion(happened: Values, z: float) -> Estimate | None:
    """Wilson's interval for the share of values above zero."""
    if not (count := len(happened)):
        return None
    share, correction = int(np.count_nonzero(happened)) / count, z * z / count
    centre = (share + correction / 2) / (1 + correction)
    margin = math.sqrt(correction * share * (1 - share) + correction * correction / 4) / (
        1 + correction
    )
    return Estimate(share, max(centre - margin, 0), min(centre + margin, 1))


def ratio(numerators: Values, denominators: Values, z: float) -> Estimate | None:
    """The ratio of two sums over users, by the delta method. Each sum needs at least five users."""
    if min(np.count_nonzero(numerators), np.count_nonzero(denominators)) < 5:
        return None
    total, count = float(denominators.sum()), len(numerators)
    value = float(numerators.sum()) / total
    squares = float(np.square(numerators - value * denominators).sum())
    margin = z * math.sqrt(squares * count / (count - 1)) / total
    return Estimate(value, max(value - margin, 0), value + margin)


def mean_spend(spent: Values, z: float, large_spend: float) -> Estimate | None:
    """The mean of amounts that are mostly zero and sometimes huge, with a gamma interval.

    A group that happens to lack big spenders also looks certain, so the usual interval errs low.
    As in Fay and Feuer's interval for weighted counts, the upper end allows for one more of them.
    """
    if not (count := len(spent)):
        return None
    total, variance = float(spent.sum()), count * float(spent.var())
    low = _gamma_quantile(total, variance, -z)
    high = _gamma_quantile(total + large_spend, variance + large_spend**2, z)
    return Estimate(total / count, low / count, high / count)


def size_biased_mean(spent: Values) -> float:
    """What the owner of a random unit of money spent in all. Big spenders dominate it."""
    return float(np.square(spent).sum() / spent.sum()) if spent.any() else 0.0


def _gamma_quantile(mean: float, variance: float, z: float) -> float:
    """By Wilson and Hilferty's approximation, that a gamma variable's cube root is normal."""
    spread = variance / (9 * mean**2) if mean else 0
    return mean * max(1 - spread + z * math.sqrt(spread), 0) ** 3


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
        (count, share * sum(counts)) for count, share in zip(counts, shares, strict=True) if share
    ]
    if len(expected) < 2 or min(mean for _, mean in expected) < 5:
        return 1.0
    half = sum((count - mean) ** 2 / mean for count, mean in expected) / 2
    # The upper tail, by its recurrence over every second degree of freedom.
    freedom = len(expected) - 1
    tail = math.erfc(math.sqrt(half)) if freedom % 2 else 0.0
    for twice in range(freedom % 2, freedom, 2):
        tail += half ** (twice / 2) * math.exp(-half) / math.gamma(twice / 2 + 1)
    return min(tail, 1.0)
