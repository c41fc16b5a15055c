"""The blend's features: each declared once, by name, with the function that computes it.

A name starts with the part of a score that the feature counts towards in `explain`. Each function
takes a batch's candidates, and writes its features into `out`, which is [features, candidates] and
starts as zeros.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from shortlist.retrieval.batches import bounds_of, joined
from shortlist.retrieval.intents import CANDIDATES_PER_SOURCE, Intent
from shortlist.retrieval.interaction import (
    DENSE_ITEMS,
    HEADS,
    SPARSE_ITEMS,
    attend_by_content,
    attend_by_tfidf,
    attend_by_vector,
)
from shortlist.retrieval.neighbourhood import related_features
from shortlist.retrieval.query import Proposals, Query
from shortlist.retrieval.ranked import Origins
from shortlist.retrieval.repeats import REPEAT_FEATURES, repeat_features
from shortlist.retrieval.sources.builtin import RelatedProposal
from shortlist.state.ranked_items import RankedItems
from shortlist.state.text import TextSearch
from shortlist.state.trends import Trends
from shortlist.state.vectors import Vectors
from shortlist_index.arrays import Floats, Matrix, Offsets, Rows, values_at
from shortlist_index.kernels.compiler import kernel
from shortlist_index.kernels.dot import dot_rows
from shortlist_models.counts.content import ContentIndex
from shortlist_models.onnx.item_tower import Contents

HAD = "history.had"
"""The feature that is 1 for an item of the user's history, and else 0."""
_USERS_FOR_HALF_TRUST = 20
_AVERAGED_ITEMS = 5


class ItemTables(NamedTuple):
    """What is known of every item, whoever asks."""

    vectors: Vectors
    popular: RankedItems
    trends: Trends
    contents: Contents
    content_index: ContentIndex
    repeat_rates: Floats
    text: TextSearch


class Latest(NamedTuple):
    """The latest items of each query of a batch, oldest first and end to end."""

    items: Rows
    weights: Floats
    bounds: Offsets


class Candidates(Struct, frozen=True):
    """The distinct rows that were proposed for each query of a batch, end to end.

    The queries all have the same sources. A query's rows are in the order that they were proposed.
    """

    queries: Sequence[Query]
    proposals: Sequence[Proposals]
    rows: Rows
    origins: Origins
    bounds: Offsets
    """Query q has the rows from bounds[q] up to bounds[q + 1]."""
    positions: Rows
    """Where each proposed row is in `rows`, by query and then by source."""
    _latest: dict[int, Latest] = {}

    @property
    def by_query(self) -> Iterator[tuple[Query, Proposals, int, int]]:
        """Each query and its proposals, with where its rows start and end."""
        bounds = self.bounds.tolist()
        return zip(self.queries, self.proposals, bounds, bounds[1:], strict=False)

    def latest(self, count: int) -> Latest:
        """Up to that many for each query. Seeds follow the history."""
        if count not in self._latest:
            items = [query.user.history_then_seeds(count) for query in self.queries]
            weights = [query.user.weights_then_seeds(count) for query in self.queries]
            self._latest[count] = Latest(joined(items), joined(weights), bounds_of(items))
        return self._latest[count]


class FeatureGroup(NamedTuple):
    """Features that are computed together. `out` has a line for only as many as are wanted."""

    names: tuple[str, ...]
    compute: Callable[[Candidates, ItemTables, Matrix], None]


def _search(candidates: Candidates, tables: ItemTables, out: Matrix) -> None:
    """The lead over the search's hundredth result; the score; and the gap to the search's best."""
    searched = [proposals["ann"].scores for proposals in candidates.proposals]
    with_found = compress(candidates.queries, map(len, searched))
    if vectors := [query.vector for query in with_found if query.vector is not None]:
        located, scores = tables.vectors.locate(candidates.rows), joined(searched)
        _search_features(
            *located, candidates.bounds, joined(vectors), scores, bounds_of(searched), out
        )


def _related(candidates: Candidates, _: ItemTables, out: Matrix, source: str) -> None:
    """The root of the source's score as a share of the best, and then the root of each sum."""
    for _query, proposals, start, end in candidates.by_query:
        related = proposals[source]
        assert isinstance(related, RelatedProposal)
        related_features(candidates.rows[start:end], *related.neighbourhood, out, start)


def _counts(candidates: Candidates, tables: ItemTables, out: Matrix, roots: int) -> None:
    """Popularity and trend as shares of the top item's, under that many square roots.

    After them come a quicker trend, a slower one, and how lately the item had its first event.
    """
    popular, trends = tables.popular, tables.trends
    shares = popular.by_row, popular.top_score(), trends.by_row, trends.top_score()
    _count_features(candidates.rows, *shares, roots, trends.priors, out)


def _by_vector(candidates: Candidates, tables: ItemTables, out: Matrix) -> None:
    """The dot product with the latest item's vector, and then target attention by vectors."""
    vectors, (items, weights, bounds) = tables.vectors, candidates.latest(DENSE_ITEMS)
    located = vectors.locate(candidates.rows)
    attend_by_vector(*located, candidates.bounds, vectors.take(items), weights, bounds, out)


def _by_content(candidates: Candidates, tables: ItemTables, out: Matrix) -> None:
    """By attributes alone: the mean cosine with the latest few items, and then target attention."""
    averaged = [min(len(query.recent), _AVERAGED_ITEMS) for query in candidates.queries]
    latest = *candidates.latest(DENSE_ITEMS), np.array(averaged, np.int32)
    attend_by_content(tables.contents, candidates.rows, candidates.bounds, *latest, out)


def _by_tfidf(candidates: Candidates, tables: ItemTables, out: Matrix) -> None:
    tfidf, latest = tables.content_index.vectors, candidates.latest(SPARSE_ITEMS)
    attend_by_tfidf(*tfidf, candidates.rows, candidates.bounds, *latest, out)


def _request(candidates: Candidates, tables: ItemTables, out: Matrix) -> None:
    """The logs of the numbers of history items and of seeds, and how well known the seeds are."""
    for query, _, start, end in candidates.by_query:
        out[0, start:end] = math.log1p(len(query.user.history))
        if len(out) > 1:
            out[1, start:end] = math.log1p(len(query.seeds))
            out[2:, start:end] = _evidence(query, tables)


def _evidence(query: Query, tables: ItemTables) -> float:
    """From 0 for seeds with no users, towards 1."""
    users = sum(values_at(tables.popular.by_row, query.recent[-10:]).tolist())
    return users / (users + _USERS_FOR_HALF_TRUST)


def _taste(candidates: Candidates, tables: ItemTables, out: Matrix) -> None:
    """The dot product with the user's own vector, and that as a z-score from -2 to 2."""
    for query, _, start, end in candidates.by_query:
        taste = query.vector if query.subject is query.user else query.taste
        if taste is not None and end > start:
            _taste_features(tables.vectors.scores(candidates.rows[start:end], taste), out, start)


def _content(candidates: Candidates, tables: ItemTables, out: Matrix) -> None:
    """The TF-IDF cosine with the seeds; its cube, in which one word in common counts for little;
    and that again as far as the seeds lack events.
    """
    for query, _, start, end in candidates.by_query:
        cosines = tables.content_index.cosines(candidates.rows[start:end], query.recent)
        out[0, start:end] = cosines
        if len(out) > 1:
            out[1, start:end] = cubes = cosines * cosines * cosines
            out[2:, start:end] = cubes * (1 - _evidence(query, tables))


def _repeats(candidates: Candidates, tables: ItemTables, out: Matrix) -> None:
    for query, _, start, end in candidates.by_query:
        features = repeat_features(candidates.rows[start:end], query.user, tables.repeat_rates)
        out[:, start:end] = features[: len(out)]


def _match(candidates: Candidates, tables: ItemTables, out: Matrix) -> None:
    """The log of the query's length as a share of the title's; whether the words are there as
    they were typed; and the tier of the match.
    """
    for query, _, start, end in candidates.by_query:
        assert query.match
        rows, request = candidates.rows[start:end], query.request
        lengths = tables.text.title_lengths(rows, request.search_fields)
        out[0, start:end] = np.log(len(request.query) / np.maximum(lengths, len(request.query)))
        out[1:2, start:end] = query.match.as_typed.holds(rows)
        out[2:, start:end] = query.match.tiers(rows)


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
    FeatureGroup(("related.lead", *_SUMS), partial(_related, source="related")),
    FeatureGroup(("basket.lead", "basket.mean", "basket.best"), partial(_related, source="basket")),
    FeatureGroup(("popular.share", "trending.share"), partial(_counts, roots=1)),
    FeatureGroup(
        ("popular.damped_share", "trending.damped_share", *_PRIORS), partial(_counts, roots=2)
    ),
    FeatureGroup(("ann.like_latest", *(f"ann.vector_{head}" for head in HEADS)), _by_vector),
    FeatureGroup(("ann.like_content", *(f"ann.content_{head}" for head in HEADS)), _by_content),
    FeatureGroup(tuple(f"content.tfidf_{head}" for head in HEADS), _by_tfidf),
    FeatureGroup(("base.history", "base.seeds", "base.evidence"), _request),
    FeatureGroup(("ann.taste", "ann.relative_taste"), _taste),
    FeatureGroup(("content.cosine", "content.near_match", "content.when_unknown"), _content),
    FeatureGroup(tuple(f"history.{name}" for name in REPEAT_FEATURES), _repeats),
    FeatureGroup(("query.coverage", "query.as_typed", "query.tier"), _match),
)


def learned_features(intent: Intent, sources: Sequence[str]) -> list[str]:
    """What an intent's blend is fitted on, with those of any sources beyond its own."""
    prefixes = tuple(name for name in intent.features if name.endswith((".", "_")))
    known = (name for group in GROUPS for name in group.names)
    own = [name for name in known if name in intent.features or name.startswith(prefixes)]
    others = (source for source in sources if source not in intent.sources)
    return own + [name for source in others for name in proposal_features(source).names]


def proposal_features(source: str) -> FeatureGroup:
    """The features that any source has."""
    names = f"{source}.rank", f"{source}.scaled_score"
    return FeatureGroup(names, partial(_proposed, source=source))


@kernel
def _search_features(
    table: Matrix,
    rows: Rows,
    bounds: Offsets,
    vectors: Floats,
    searched: Floats,
    searched_bounds: Offsets,
    out: Matrix,
) -> None:
    """`vectors` holds, end to end, those of the queries whose search found something.

    The search's rows come first among a query's, and have their scores already.
    """
    width, used = table.shape[1], 0
    for query in range(len(bounds) - 1):
        found = searched[searched_bounds[query] : searched_bounds[query + 1]]
        if not len(found):
            continue
        start, end = bounds[query], bounds[query + 1]
        others = dot_rows(table, rows[start + len(found) : end], vectors[used : used + width])
        scores, used = np.empty(end - start, np.float32), used + width
        for column in range(len(scores)):
            scores[column] = found[column] if column < len(found) else others[column - len(found)]
        best, floor = found[0], found[min(len(found), CANDIDATES_PER_SOURCE) - 1]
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
def _taste_features(scores: Floats, out: Matrix, start: int) -> None:
    out[0, start : start + len(scores)] = scores
    if len(out) > 1:
        relative = (scores - scores.mean()) / max(scores.std(), 1e-20)
        out[1, start : start + len(scores)] = np.minimum(np.maximum(relative, -2), 2)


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
    for feature in range(min(len(out), 2)):
        by_row, top = (trend, top_trend) if feature else (popularity, top_popularity)
        shares, scale = out[feature], np.float32(1 / top if top else 0)
        for column in range(len(rows)):
            if rows[column] < len(by_row):
                shares[column] = by_row[np.uint32(rows[column])] * scale
        for _ in range(roots):
            for column in range(len(rows)):
                shares[column] = np.sqrt(shares[column])
    for prior in range(len(out) - 2):
        values = out[2 + prior]
        for column in range(len(rows)):
            if rows[column] < len(priors):
                values[column] = priors[np.uint32(rows[column]), prior]
