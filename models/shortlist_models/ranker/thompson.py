"""Thompson sampling over items' click rates, each as a multiple of the usual rate.

That multiple has a Gamma(1, 1) prior. After impressions that would usually bring `expected`
clicks, it is Gamma(1 + clicks, 1 + expected).
"""

import numpy as np

from shortlist_index.arrays import Floats, Offsets

ENOUGH_EXPECTED = 10
"""An item is little-shown until its impressions would usually have brought this many clicks."""

_DRAWS = 32


def promise(clicks: Floats, expected: Floats) -> Floats:
    """Two deviations above the mean, or zero for an item that is no longer little-shown."""
    return (1 + clicks + 2 * np.sqrt(1 + clicks)) / (1 + expected) * (expected < ENOUGH_EXPECTED)


def choose(
    clicks: Floats, expected: Floats, count: int, wanted: float, random: np.random.Generator
) -> tuple[Offsets, Floats]:
    """Which `count` items win, and the chance that each had. `count` is `wanted`, rounded by lot.

    The lot is drawn many times, and the first draw stands. Any other might as well have come
    first, so an item's share of the wins is its exact chance, given the draws.
    """
    rates = random.standard_gamma(1 + clicks, (_DRAWS, len(clicks))) / (1 + expected)
    counts = (wanted + random.random(_DRAWS)).astype(np.int64)
    counts[0] = count
    places = (-rates).argsort(axis=1)
    wins = np.bincount(places[np.arange(len(clicks)) < counts[:, None]])
    chosen = places[0, :count]
    return chosen, (wins[chosen] / _DRAWS).astype(np.float32)
