"""The blend's features: each declared once, by name, with the function that computes it.

A name starts with the part of a score that the feature counts towards in `explain`. Each function
takes a batch's candidates and returns [features, candidates].
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from shortlist.retrieval.neighbourhood import related_features
from shortlist.retrieval.query import CANDIDATES_A_SOURCE, Proposals, Query
from shortlist.retrieval.ranked import Origins
from shortlist.retrieval.sources.builtin import RelatedProposal
from shortlist.state.ranked_items import RankedItems
from shortlist.state.trends import Trends
from shortlist.state.vectors import Vectors
from shortlist_index.arrays import NO_HITS, Floats, Matrix, Offsets, Rows
from shortlist_index.kernels.compiler import kernel, prefetch
from shortlist_models.onnx.item_tower import Contents, similarity


class ItemTables(NamedTuple):
    """What is known of every item, whoever asks."""

    vectors: Vectors
    popular: RankedItems
    trends: Trends
    contents: Contents


class Candidates(NamedTuple):
    """The distinct rows that were proposed for each query of a batch, end to end.

    The queries all have the same sources. A query's rows are in the order that they were proposed.
    """

    queries: Sequence[Query]
    proposals: Sequence[Proposals]
    rows: Rows
    origins: Origins
    offsets: Offsets
    """Query q's rows run from offsets[q] up to offsets[q + 1]."""
    positions: Rows
    """Where each proposed row is in `rows`, by query and then by source."""

    def each(self) -> Iterator[tuple[Query, Proposals, Rows]]:
        bounds = self.offsets.tolist()
        rows = [self.rows[bounds[index] : bounds[index + 1]] for index in range(len(self.queries))]
        return zip(self.queries, self.proposals, rows, strict=True)


class FeatureGroup(NamedTuple):
    """Features that are computed together. `compute` is told how many of the first are wanted."""

    names: tuple[str, ...]
    compute: Callable[[Candidates, ItemTables, int], Matrix]


def _search(candidates: Candidates, tables: ItemTables, count: int) -> Matrix:
    """The lead over the search's hundredth result; the score; and the gap to the search's best."""
    blocks = []
    for query, proposals, rows in candidates.each():
        searched = proposals["ann"].scores  # These rows come first, and have their scores already.
        others = NO_HITS.scores
        if query.vector is not None:
            others = tables.vectors.scores(rows[len(searched) :], query.vector)
        blocks.append(_search_features(searched, others, len(rows), count))
    return _side_by_side(blocks)


def _related(candidates: Candidates, _: ItemTables, count: int) -> Matrix:
    """The root of the source's score as a share of the best, and then the root of each sum."""
    blocks = []
    for _query, proposals, rows in candidates.each():
        related = proposals["related"]
        assert isinstance(related, RelatedProposal)
        blocks.append(related_features(rows, count, *related.neighbourhood))
    return _side_by_side(blocks)


def _popular(candidates: Candidates, tables: ItemTables, _: int, roots: int) -> Matrix:
    """Popularity as a share of the most popular item's, under that many square roots."""
    return _share_of_top(candidates.rows, tables.popular.by_row, tables.popular.top_score(), roots)


def _trending(candidates: Candidates, tables: ItemTables, _: int, roots: int) -> Matrix:
    return _share_of_top(candidates.rows, tables.trends.by_row, tables.trends.top_score(), roots)


def _like_latest(candidates: Candidates, tables: ItemTables, _: int) -> Matrix:
    """The dot product with the latest item's vector."""
    vectors = tables.vectors
    blocks = [
        vectors.scores(rows, vectors.take(query.recent[-1:])[0])
        for query, _proposals, rows in candidates.each()
    ]
    return _side_by_side(blocks)[None]


def _like_content(candidates: Candidates, tables: ItemTables, _: int) -> Matrix:
    """The mean cosine with the latest few items, by their attributes alone."""
    blocks = [
        similarity(tables.contents, rows, query.recent)
        for query, _proposals, rows in candidates.each()
    ]
    return _side_by_side(blocks)[None]


def _history_length(candidates: Candidates, _tables: ItemTables, _: int) -> Matrix:
    lengths = np.array([len(query.history) for query in candidates.queries], np.int64)
    return _log_of_each(lengths, candidates.offsets)


def _priors(candidates: Candidates, tables: ItemTables, count: int) -> Matrix:
    """A quicker trend, a slower one, and how lately the item had its first event."""
    return _columns_of(tables.trends.priors, candidates.rows, count)


def _proposed(candidates: Candidates, _: ItemTables, count: int, source: str) -> Matrix:
    """How early the source put the row, and its score as a share of the largest. Else zeros."""
    features, start = np.zeros((2, len(candidates.rows)), np.float32), 0
    for proposals in candidates.proposals:
        for name, proposal in proposals.items():
            rows, scores = proposal.rows, proposal.scores
            if name == source:
                positions = candidates.positions[start : start + len(rows)]
                features[0, positions] = 1 / (1 + np.arange(len(rows)) / 10)
                features[1, positions] = scores / np.abs(scores).max(initial=1e-30)
            start += len(rows)
    return features[:count]


_SUMS = [
    f"related.{span}_{relation}"
    for span in ("quick", "slow")
    for relation in ("after", "before", "with")
]

GROUPS = (
    FeatureGroup(("ann.lead", "ann.score", "ann.gap"), _search),
    FeatureGroup(("related.lead", *_SUMS), _related),
    FeatureGroup(("popular.share",), partial(_popular, roots=1)),
    FeatureGroup(("popular.damped_share",), partial(_popular, roots=2)),
    FeatureGroup(("trending.share",), partial(_trending, roots=1)),
    FeatureGroup(("trending.damped_share",), partial(_trending, roots=2)),
    FeatureGroup(("ann.like_latest",), _like_latest),
    FeatureGroup(("ann.like_content",), _like_content),
    FeatureGroup(("base.history",), _history_length),
    FeatureGroup(("trending.quick", "trending.slow", "fresh.first_event"), _priors),
)
LEARNED_FEATURES = tuple(
    name for group in GROUPS for name in group.names if not name.endswith(".share")
)
"""What a blend is fitted on, beside `proposal_features` of each of the user's sources."""


def proposal_features(source: str) -> FeatureGroup:
    """The features that any source has."""
    names = f"{source}.rank", f"{source}.scaled_score"
    return FeatureGroup(names, partial(_proposed, source=source))


def _side_by_side(blocks: Sequence[Floats]) -> Floats:
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=-1)


@kernel
def _search_features(searched: Floats, others: Floats, length: int, count: int) -> Matrix:
    features = np.zeros((count, length), np.float32)
    if not len(searched):
        return features
    scores = np.concatenate((searched, others))
    best, floor = searched[0], searched[min(len(searched), CANDIDATES_A_SOURCE) - 1]
    spread = max(best - floor, np.float32(1e-3) * abs(best), np.float32(1e-20))
    for column in range(length):
        # A long way below the search's results, how far no longer matters much.
        lead = min(max((scores[column] - floor) / spread, np.float32(-1e6)), np.float32(1e6))
        features[0, column] = lead if lead > 0 else lead / (np.float32(1) - lead)
    for feature in range(1, count):
        origin = best if feature == 2 else np.float32(0)
        for column in range(length):
            features[feature, column] = scores[column] - origin
    return features


@kernel
def _share_of_top(rows: Rows, by_row: Floats, top: float, roots: int) -> Matrix:
    shares, scale = np.zeros((1, len(rows)), np.float32), np.float32(1 / top if top else 0)
    for column, row in enumerate(rows):
        if row < len(by_row):
            shares[0, column] = by_row[row] * scale
    for _ in range(roots):
        for column in range(len(rows)):
            shares[0, column] = np.sqrt(shares[0, column])
    return shares


@kernel
def _log_of_each(values: Offsets, offsets: Offsets) -> Matrix:
    """log(1 + value) of each query, for each of its candidates."""
    features = np.empty((1, offsets[-1]), np.float32)
    for query, value in enumerate(values):
        features[0, offsets[query] : offsets[query + 1]] = np.log1p(value)
    return features


@kernel
def _columns_of(table: Matrix, rows: Rows, count: int) -> Matrix:
    """The transpose of the rows' lines, with zeros for a row past the table's end."""
    features, ahead = np.zeros((count, len(rows)), np.float32), 32
    for position, row in enumerate(rows):
        prefetch(table, rows[min(position + ahead, len(rows) - 1)] * table.shape[1])
        for feature in range(count if row < len(table) else 0):
            features[feature, position] = table[row, feature]
    return features
