"""Thompson sampling over items' click rates, each as a multiple of the usual rate.

That multiple has a Gamma(1, 1) prior. After impressions that would usually bring `expected`
clicks, it is Gamma(1 + clicks, 1 + expected).
"""

import numpy as np

from shortlist_index.arrays import Floats, Offsets

ENOUGH_EXPECTED = 10
"""An item is little-shown until its impressions would usually have brought this many clicks."""

_DRAWS = 32


def upper_confidence_bound(clicks: Floats, expected: Floats) -> Floats:
    """An upper confidence bound (mean + 2 sd) for a little-shown item, and zero for any other."""
    return (1 + clicks + 2 * np.sqrt(1 + clicks)) / (1 + expected) * (expected < ENOUGH_EXPECTED)


def choose(
    clicks: Floats, expected: Floats, count: int, wanted: float, random: np.random.Generator
) -> tuple[Offsets, Floats]:
    """Sample `count` items, with their propensities. `count` is `wanted`, rounded at random.

    Many samples are drawn, and the first is used. Any other could equally have come first, so an
    item's share of the wins is its exact propensity, given the samples.
    """
    rates = random.standard_gamma(1 + clicks, (_DRAWS, len(clicks))) / (1 + expected)
    counts = (wanted + random.random(_DRAWS)).astype(np.int64)
    counts[0] = count
    places = (-rates).argsort(axis=1)
    wins = np.bincount(places[np.arange(len(clicks)) < counts[:, None]])
    chosen = places[0, :count]
    return chosen, (wins[chosen] / _DRAWS).astype(np.float32)
