"""The blend's features: each declared once, by name, with the function that computes it.

A name starts with the part of a score that the feature counts towards in `explain`. Each function
takes a batch's candidates, and writes its features into `out`, which is [features, candidates] and
starts as zeros.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from shortlist.retrieval.neighbourhood import related_features
from shortlist.retrieval.query import CANDIDATES_PER_SOURCE, Proposals, Query
from shortlist.retrieval.ranked import Origins
from shortlist.retrieval.sources.builtin import RelatedProposal
from shortlist.state.ranked_items import RankedItems
from shortlist.state.trends import Trends
from shortlist.state.vectors import Vectors
from shortlist_index.arrays import Floats, Matrix, Rows
from shortlist_index.kernels.compiler import kernel, prefetch
from shortlist_models.onnx.item_tower import Contents, similarity


class ItemTables(NamedTuple):
    """What is known of every item, whoever asks."""

    vectors: Vectors
    popular: RankedItems
    trends: Trends
    contents: Contents


class Candidates(Struct, frozen=True):
    """The distinct rows that were proposed for each query of a batch, end to end.

    The queries all have the same sources. A query's rows are in the order that they were proposed.
    """

    rows: Rows
    origins: Origins
    positions: Rows
    """Where each proposed row is in `rows`, by query and then by source."""
    by_query: Sequence[tuple[Query, Proposals, int, int]]
    """Each query and its proposals, with where its rows start and end."""


class FeatureGroup(NamedTuple):
    """Features that are computed together. `out` has a line for only as many as are wanted."""

    names: tuple[str, ...]
    compute: Callable[[Candidates, ItemTables, Matrix], None]


def _search(candidates: Candidates, tables: ItemTables, out: Matrix) -> None:
    """The lead over the search's hundredth result; the score; and the gap to the search's best."""
    for query, proposals, start, end in candidates.by_query:
        searched = proposals["ann"].scores  # These rows come first, and have their scores already.
        if len(searched) and query.vector is not None:
            others = candidates.rows[start + len(searched) : end]
            _search_features(searched, tables.vectors.scores(others, query.vector), out, start)


def _related(candidates: Candidates, _: ItemTables, out: Matrix) -> None:
    """The root of the source's score as a share of the best, and then the root of each sum."""
    for _query, proposals, start, end in candidates.by_query:
        related = proposals["related"]
        assert isinstance(related, RelatedProposal)
        related_features(candidates.rows[start:end], *related.neighbourhood, out, start)


def _counts(candidates: Candidates, tables: ItemTables, out: Matrix, roots: int) -> None:
    """Popularity and trend as shares of the top item's, under that many square roots.

    After them come a quicker trend, a slower one, and how lately the item had its first event.
    """
    _, popular, trends, _ = tables
    shares = popular.by_row, popular.top_score(), trends.by_row, trends.top_score()
    _count_features(candidates.rows, *shares, roots, trends.priors, out)


def _history(candidates: Candidates, tables: ItemTables, out: Matrix) -> None:
    """The dot product with the latest item's vector; the mean cosine with the latest few items,
    by their attributes alone; and the log of the history's length.
    """
    vectors = tables.vectors
    for query, _, start, end in candidates.by_query:
        rows, recent = candidates.rows[start:end], query.recent
        out[0, start:end] = vectors.scores(rows, vectors.take(recent[-1:])[0])
        out[1, start:end] = similarity(tables.contents, rows, recent)
        out[2, start:end] = math.log1p(len(query.user.history))


def _proposed(candidates: Candidates, _: ItemTables, out: Matrix, source: str) -> None:
    """How early the source put the row, and its score as a share of the largest."""
    start = 0
    for _query, proposals, *_bounds in candidates.by_query:
        for name, proposal in proposals.items():
            scores = proposal.scores
            if name == source:
                rank = 1 / (1 + np.arange(len(scores)) / 10)
                features = rank, scores / np.abs(scores).max(initial=1e-30)
                out[:, candidates.positions[start : start + len(scores)]] = features[: len(out)]
            start += len(scores)


_SUMS = [
    f"related.{span}_{relation}"
    for span in ("quick", "slow")
    for relation in ("after", "before", "with")
]

_PRIORS = "trending.quick", "trending.slow", "fresh.first_event"

GROUPS = (
    FeatureGroup(("ann.lead", "ann.score", "ann.gap"), _search),
    FeatureGroup(("related.lead", *_SUMS), _related),
    FeatureGroup(("popular.share", "trending.share"), partial(_counts, roots=1)),
    FeatureGroup(
        ("popular.damped_share", "trending.damped_share", *_PRIORS), partial(_counts, roots=2)
    ),
    FeatureGroup(("ann.like_latest", "ann.like_content", "base.history"), _history),
)
LEARNED_FEATURES = tuple(
    name for group in GROUPS for name in group.names if not name.endswith(".share")
)
"""What a blend is fitted on, beside `proposal_features` of each of the user's sources."""


def proposal_features(source: str) -> FeatureGroup:
    """The features that any source has."""
    names = f"{source}.rank", f"{source}.scaled_score"
    return FeatureGroup(names, partial(_proposed, source=source))


@kernel
def _search_features(searched: Floats, others: Floats, out: Matrix, start: int) -> None:
    scores = np.concatenate((searched, others))
    best, floor = searched[0], searched[min(len(searched), CANDIDATES_PER_SOURCE) - 1]
    spread = max(best - floor, np.float32(1e-3) * abs(best), np.float32(1e-20))
    leads = out[0, start:]
    for column in range(len(scores)):
        # A long way below the search's results, how far no longer matters much.
        lead = min(max((scores[column] - floor) / spread, np.float32(-1e6)), np.float32(1e6))
        leads[column] = lead if lead > 0 else lead / (np.float32(1) - lead)
    for feature in range(1, len(out)):
        values, origin = out[feature, start:], best if feature == 2 else np.float32(0)
        for column in range(len(scores)):
            values[column] = scores[column] - origin


@kernel
def _count_features(
    rows: Rows,
    popularity: Floats,
    top_popularity: float,
    trend: Floats,
    top_trend: float,
    roots: int,
    priors: Matrix,
    out: Matrix,
) -> None:
    """A row past the end of a table keeps its zero."""
    for row in rows[: len(rows) * (len(out) > 2)]:
        prefetch(priors, row * priors.shape[1])
    for feature in range(min(len(out), 2)):
        by_row, top = (trend, top_trend) if feature else (popularity, top_popularity)
        shares, scale = out[feature], np.float32(1 / top if top else 0)
        for column, row in enumerate(rows):
            if row < len(by_row):
                shares[column] = by_row[np.uint32(row)] * scale
        for _ in range(roots):
            for column in range(len(rows)):
                shares[column] = np.sqrt(shares[column])
    for column, row in enumerate(rows):
        for feature in range(2, len(out) if row < len(priors) else 0):
            out[feature, column] = priors[np.uint32(row), feature - 2]
