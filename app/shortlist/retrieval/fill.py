"""The guarantee of min(k, eligible) items, whatever the sources gave."""

import numpy as np

from shortlist.retrieval.blend import FILLED, Ranked
from shortlist.retrieval.query import Query
from shortlist.state.view import View


def fill(view: View, query: Query, ranked: Ranked) -> Ranked:
    """Add the most popular of the remaining eligible items, with scores that keep the order."""
    count = query.depth
    if query.eligible.count < count:
        count = query.eligible.count
        if count < query.recipe.k:
            query.flag("exhausted")
    missing = count - len(ranked.rows)
    if not missing:
        return ranked
    if query.sources in (("again",), ("following",)):  # Nothing else was bought, or followed.
        return ranked
    spare = view.items.popular.first(query.eligible, count, with_zeros=True).rows
    spare = spare[~np.isin(spare, ranked.rows)][:missing]
    return ranked.followed_by(ranked.beside(spare, ranked.scores.min(initial=0), FILLED))
