"""The source `query`: the items that best match what a shopper typed."""

import math
from collections.abc import Sequence

import numpy as np

from shortlist.config import ResolvedRequest
from shortlist.retrieval.intents import TIER_GAP
from shortlist.retrieval.query import Proposal, Query
from shortlist.retrieval.sources.protocol import ScoreScale, Source
from shortlist.state.items import Items
from shortlist.state.trends import Trends
from shortlist_index.arrays import Hits, Rows, distinct, values_at
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.catalogue.eligibility import Eligible
from shortlist_index.errors import InputError
from shortlist_index.kernels.top_k import best

_LARGEST_WHOLE_TIER = 300
_COMPARED_WITH_TASTE = 1000
_EACH_KIND = 100


class TextQuery(Source):
    """The best tiers of the query's match, the most popular of each first.

    For a blend it proposes more than `limit`, since the items of one tier all match equally well.
    """

    score_scale: ScoreScale = "log_odds"
    backfill, needs_vector, fixed_weight, cut_at = False, True, ("coverage", 1.0), math.inf

    def __init__(self, items: Items, trends: Trends) -> None:
        self._items, self._trends = items, trends

    def check(self, request: ResolvedRequest) -> None:
        if not request.query.strip():
            raise InputError("The source `query` searches for the request's `query`. Give one.")

    def propose(self, queries: Sequence[Query]) -> list[Proposal]:
        return [*map(self._propose, queries)]

    def _propose(self, query: Query) -> Proposal:
        assert query.match
        better, last = query.match.leading(query.eligible, query.limit)
        is_small = last.count <= max(query.limit, _LARGEST_WHOLE_TIER)
        rows = np.append(better, last.rows() if is_small else self._likeliest(query, last))
        popularity = np.log1p(values_at(self._items.popular.by_row, rows))
        scores = popularity - np.float32(TIER_GAP) * query.match.tiers(rows).astype(np.float32)
        return Proposal(*best(Hits(rows, scores), len(rows) if query.is_blended else query.limit))

    def _likeliest(self, query: Query, tier: Bitmap) -> Rows:
        """Of a large tier: the popular, the trending, the user's own, and those to their taste."""
        within, count = Eligible(tier), max(query.limit, _COMPARED_WITH_TASTE)
        popular = self._items.popular.first(within, count, with_zeros=True).rows
        own = query.history[within.holds(query.history)][-_LARGEST_WHOLE_TIER:]
        chosen = [popular[: query.limit], self._trends.leaders(within, _EACH_KIND).rows, own]
        if query.vector is not None:
            scores = self._items.vectors.scores(popular, query.vector)
            chosen.append(best(Hits(popular, scores), _EACH_KIND).rows)
        return distinct(np.concatenate(chosen))
