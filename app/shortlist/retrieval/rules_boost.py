"""`boost`: multiplying the odds of the items that match a filter, whatever a score stands for."""

import math

import numpy as np

from shortlist.retrieval.blend import FIXED_SEARCH_WEIGHT, Ranked
from shortlist.retrieval.query import Query
from shortlist.retrieval.sources import SHARE
from shortlist.state.view import View
from shortlist_index.arrays import Bits, Floats, Rows
from shortlist_index.compiled import kernel
from shortlist_index.vectors.selection import best_positions

_TINY = np.float32(1e-30)


def boosted(view: View, query: Query, ranked: Ranked) -> Ranked:
    """The same candidates, best first by their new scores."""
    lifts = np.zeros(len(ranked.rows), np.float32)
    for boost in query.recipe.boost:
        lifts = _lifted(
            lifts, ranked.rows, view.items.filters.allowed(boost.filter).bits, math.log(boost.by)
        )
    if not np.count_nonzero(lifts):
        return ranked
    scores = ranked.scores
    if query.has_probabilities:
        odds = scores * np.exp(lifts)
        keys = scores = odds / (odds + (1 - scores))
    elif len(query.sources) > 1:
        keys = scores = scores + lifts
    elif query.sources == ("ann",):  # A model's scale is its own, so take the fixed blend's.
        spread = max(scores[0] - scores[:SHARE][-1], 1e-3 * abs(scores[0]), _TINY)
        keys = scores = scores + lifts * np.float32(spread / FIXED_SEARCH_WEIGHT)
    else:  # A count is in proportion to the odds. Those of zero can only pass one another.
        keys, scores = np.log(np.maximum(scores, _TINY)) + lifts, scores * np.exp(lifts)
    return ranked.rescored(scores, "boost").at(best_positions(keys, len(keys)))


@kernel
def _lifted(lifts: Floats, rows: Rows, matching: Bits, lift: float) -> Floats:
    """Log-odds to add. Their sum is held where float32 can take its exponential."""
    summed = np.empty(len(rows), np.float32)
    for at, row in enumerate(rows):
        is_match = (matching[row >> 6] >> np.uint64(row & 63)) & np.uint64(1)
        summed[at] = min(max(lifts[at] + (lift if is_match else 0), -30), 30)
    return summed
