"""Exploration: a share of a page's slots goes to new and little-shown items."""

import math
import os

import numpy as np

from shortlist.retrieval.blend import EXPLORED, PARTS, PINNED, Ranked
from shortlist.retrieval.query import Query
from shortlist.retrieval.rules import within_caps
from shortlist.state.view import View
from shortlist_index.arrays import Rows
from shortlist_index.catalogue.eligibility import Eligible
from shortlist_models.ranking.thompson import choose

_RIVALS = 24
"""How many more items compete than there are slots."""

_random = np.random.default_rng()
os.register_at_fork(  # Or a backend's forked workers would all make the same draws.
    after_in_child=lambda: setattr(_random.bit_generator, "state", np.random.PCG64().state)
)


def explore(view: View, query: Query, page: Ranked) -> Ranked:
    """The page keeps its length, pins and caps. Other items move down, and the last drop out."""
    if view.showings is None or query.sources in (("again",), ("following",)):
        return page
    free = np.flatnonzero(page.origins != PINNED)
    wanted = query.recipe.explore * len(free)
    count = int(wanted + _random.random())
    if not count:
        return page
    pool = _pool(view, query, page.rows, math.ceil(wanted) + _RIVALS)
    if query.recipe.cap:
        fitting = within_caps(view, query, np.delete(page.rows, free[-count:]), pool)
        pool = fitting if len(fitting) >= count else within_caps(view, query, page.rows, pool)
    if not len(pool):
        return page
    chosen, chances = choose(*view.showings.counts(pool), count, wanted, _random)
    query.propensities = dict(zip(pool[chosen].tolist(), chances.tolist(), strict=True))

    is_taken = np.zeros(len(free), np.bool_)
    is_taken[_random.permutation(len(free))[: len(chosen)]] = True
    # A slot that is taken copies the item that it pushes down, so that scores stay in order.
    places = np.arange(len(page.rows), dtype=np.int32)
    places[free] = free[np.cumsum(~is_taken) - ~is_taken]
    page, taken = page.at(places), _random.permutation(free[is_taken])
    page.rows[taken], page.origins[taken] = pool[chosen], EXPLORED
    if page.parts is not None:
        page.parts[taken] = 0
        page.parts[taken, PARTS.index("base")] = page.scores[taken]
    return page


def _pool(view: View, query: Query, on_page: Rows, size: int) -> Rows:
    assert view.showings
    blocked = np.concatenate([query.eligible.blocked_rows(), on_page])
    eligible, order = Eligible(query.eligible.allowed, blocked), view.showings.promising
    rows = order.leaders(eligible, size).rows
    return rows if len(rows) > size - _RIVALS else order.first(eligible, size).rows
