"""The ranker: the blend's leading candidates, put in order by their chance of a click."""

import logging

import numpy as np

from shortlist.retrieval.blend import Ranked
from shortlist.retrieval.neighbours import sums_of
from shortlist.retrieval.query import Query
from shortlist.retrieval.sources import SHARE
from shortlist.state.view import View
from shortlist_index.arrays import NO_HITS, Floats, Hits, Rows, values_at
from shortlist_index.compiled import kernel
from shortlist_index.vectors.selection import best_positions
from shortlist_models.ranking.serving import Features
from shortlist_models.runtime.session import ModelError

logger = logging.getLogger(__name__)

CANDIDATE_FEATURES = (
    *("blend.score", "blend.gap", "ann.score", "ann.lead", "related.score"),
    *("cross.like_latest", "cross.shown", "cross.taken"),
    *("item.popularity", "item.trend", "item.shown", "item.click_rate"),
)
"""None depends on how many candidates there are, so training and any `rank` see the same."""
USER_FEATURES = ("user.history", "user.shown")

_PRIOR_CLICKS = 3


def rank(view: View, query: Query, ranked: Ranked) -> Ranked:
    """If the ranker fails, the blend's order and scores stand."""
    ranker, count = view.release.ranker, min(query.recipe.rank, len(ranked.rows))
    if not (ranker and count):
        return ranked
    rows, scores = ranked.rows[:count], ranked.scores
    features = features_of(view, query, Hits(rows, scores[:count]), scores[0])
    try:
        chances = ranker.chances(query, rows, features, view)
    except ModelError as error:
        logger.debug("%s", error)  # No louder, as it may quote the request.
        query.flag("degraded")
        return ranked
    order = best_positions(chances, count)
    if len(rest := scores[count:]):  # They follow, in the blend's order.
        rest = chances.min() * np.exp(np.minimum(rest - scores[count - 1], 0))
        chances = np.concatenate([chances, rest])
        order = np.concatenate([order, np.arange(count, len(scores), dtype=np.int32)])
    query.has_probabilities = True
    return ranked.rescored(chances, "ranker").at(order)


def features_of(view: View, query: Query, blended: Hits, best_score: float) -> Features:
    """For rows with their scores from the blend. Training calls this too."""
    rows, vectors, release = blended.rows, view.items.vectors, view.release
    vector = np.zeros(view.items.width, np.float32) if query.vector is None else query.vector
    tower = vectors.scores(rows, vector)
    searched = query.found.hits.scores[:SHARE] if query.found else NO_HITS.scores
    latest = query.seeds if len(query.seeds) else query.history
    own, near = view.users.shown(query.trail), query.neighbourhood
    shown, clicks = (values_at(it, rows) for it in release.showings)
    columns = (
        blended.scores,
        blended.scores - best_score,
        tower,
        tower - searched[-1] if len(searched) else 0,
        np.sqrt(sums_of(rows, 0, *near)[0]) if near else 0,
        vectors.scores(rows, vectors.take(latest[-1:])[0]) if len(latest) else 0,
        np.log1p(_occurrences(rows, own)),
        np.log1p(_occurrences(rows, query.history)),
        np.log1p(values_at(view.items.popular.by_row, rows)),
        np.sqrt(values_at(view.trends.by_row, rows) / (view.trends.top_score() or 1)),
        np.log1p(shown),
        np.log((_PRIOR_CLICKS + clicks) / (_PRIOR_CLICKS + release.click_rate * shown)),
    )
    table = np.empty((len(rows), len(CANDIDATE_FEATURES)), np.float32)
    for at, column in enumerate(columns):
        table[:, at] = column
    return Features(table, np.log1p(np.array([len(query.history), len(own)], np.float32)), vector)


def _occurrences(rows: Rows, among: Rows) -> Floats:
    return _count_in_sorted(rows, np.sort(among))


@kernel
def _count_in_sorted(rows: Rows, among: Rows) -> Floats:
    """Few of the rows are there, and a table of the low bits spares the others their search."""
    may_be_there = np.zeros(4096, np.bool_)
    for row in among:
        may_be_there[row & 4095] = True
    counts = np.zeros(len(rows), np.float32)
    for at, row in enumerate(rows):
        if may_be_there[row & 4095]:
            counts[at] = np.searchsorted(among, row + 1) - np.searchsorted(among, row)
    return counts
