"""The pre-ranker: one score for each candidate, from what all the sources say of it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shortlist.retrieval.merge import merge
from shortlist.retrieval.query import Query
from shortlist.retrieval.sources import SHARE, SOURCES
from shortlist.state.view import View
from shortlist_index.arrays import NO_HITS, Bytes, Counts, Floats, Hits, Matrix, Rows
from shortlist_index.compiled import kernel
from shortlist_index.vectors.selection import best_positions

ORIGINS = (*SOURCES, "fill")
"""What each bit of `Ranked.origins` stands for, lowest first."""
ORIGIN_NAMES = [
    [name for at, name in enumerate(ORIGINS) if bits >> at & 1] for bits in range(1 << len(ORIGINS))
]

_WEIGHTS = np.array([1.0, 0.5, 0.2], np.float32)
_ANN, _RELATED, _POPULAR = range(3)


class Ranked(NamedTuple):
    rows: Rows
    scores: Floats
    origins: Bytes
    parts: Matrix | None = None
    """With `explain`: each source's share of each score, [rows, sources]."""


def blend(view: View, query: Query, proposals: Sequence[Hits]) -> Ranked:
    """The best k of what the sources proposed, given in the order of SOURCES."""
    if len(query.sources) == 1:
        return _alone(query, proposals)
    all_rows, all_scores = zip(*proposals, strict=True)
    lengths = np.array([len(it) for it in all_rows], np.int32)
    rows, table, origins = merge(np.concatenate(all_rows), np.concatenate(all_scores), lengths)
    searched = len(all_rows[_ANN])
    if searched:
        assert query.vector is not None
        table[_ANN, searched:] = view.items.scores(rows[searched:], query.vector)
    popularity = view.release.popularity if "popular" in query.sources else NO_HITS.scores
    scores, parts = _score(rows, table, lengths, popularity, _WEIGHTS)
    order = best_positions(scores, query.request.k)
    explained = parts.T[order] if query.request.explain else None
    return Ranked(rows.take(order), scores.take(order), origins.take(order), explained)


def _alone(query: Query, proposals: Sequence[Hits]) -> Ranked:
    source = ORIGINS.index(query.sources[0])
    rows, scores = proposals[source]
    parts = None
    if query.request.explain:
        parts = np.zeros((len(rows), len(SOURCES)), np.float32)
        parts[:, source] = scores
    return Ranked(rows, scores, np.full(len(rows), 1 << source, np.uint8), parts)


@kernel
def _score(
    rows: Rows, table: Matrix, lengths: Counts, popularity: Floats, weights: Floats
) -> tuple[Floats, Matrix]:
    """Scale each signal so that its best is 1, whatever the model's units, and add them up."""
    parts = np.zeros(table.shape, np.float32)
    if lengths[_ANN]:
        top, floor = table[_ANN, 0], table[_ANN, min(lengths[_ANN], SHARE) - 1]
        spread = max(top - floor, np.float32(1e-3) * abs(top), np.float32(1e-20))
        for at in range(len(rows)):
            # A long way below the search's results, how far no longer matters much.
            above = max((table[_ANN, at] - floor) / spread, np.float32(-1e6))
            parts[_ANN, at] = above if above > 0 else above / (np.float32(1) - above)
    for at in range(len(rows)):
        parts[_RELATED, at] = table[_RELATED, at]
    for at in range(len(rows) if len(popularity) else 0):
        parts[_POPULAR, at] = popularity[np.uint64(rows[at])]
    for source in (_RELATED, _POPULAR):
        highest = np.float32(1e-20)
        for at in range(len(rows)):
            highest = max(highest, parts[source, at])
        for at in range(len(rows)):
            parts[source, at] = np.sqrt(parts[source, at] / highest)

    scores = np.zeros(len(rows), np.float32)
    for source, weight in enumerate(weights):
        for at in range(len(rows)):
            parts[source, at] *= weight
            scores[at] += parts[source, at]
    return scores, parts
