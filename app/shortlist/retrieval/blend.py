"""The blend, or pre-ranker: one score for each candidate, from what all the sources say of it.

Backfill follows it, and keeps the guarantee of min(k, eligible) items whatever the sources gave.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shortlist.api.schema import SCORE_PARTS, Flag
from shortlist.retrieval.features import (
    GROUPS,
    Candidates,
    FeatureGroup,
    ItemTables,
    proposal_features,
)
from shortlist.retrieval.neighbourhood import distinct_rows
from shortlist.retrieval.query import Proposals, Query
from shortlist.retrieval.ranked import BASE, FILLED, FIRST_SOURCE, Origins, Ranked
from shortlist.retrieval.sources.registry import DEFAULT_SOURCES, SourceRegistry
from shortlist.state.ranked_items import RankedItems
from shortlist_index.arrays import Floats, Matrix, Rows
from shortlist_index.kernels.compiler import kernel
from shortlist_index.kernels.top_k import best_positions
from shortlist_models.blend.model import BlendModel

_MAX_CACHED_SCORERS = 1000


class Scorer(NamedTuple):
    """All that is needed to score the candidates of one list of sources."""

    model: BlendModel
    """Its features are those that `groups` compute, in their order."""
    groups: list[tuple[FeatureGroup, slice]]
    """Each with the place of its features among the model's."""
    source_bits: Origins
    part_of_feature: Matrix
    """[parts, features]: 1 where the feature counts towards that part of a score."""


class Blender:
    """Scores candidates by the learned blend where it applies, and else by fixed weights."""

    def __init__(
        self, learned: BlendModel | None, sources: SourceRegistry, tables: ItemTables
    ) -> None:
        self._learned, self._sources, self._tables = learned, sources, tables
        self._parts = (*sources.names, *SCORE_PARTS)
        self._scorers: dict[tuple[tuple[str, ...], bool], Scorer] = {}

    def blend(self, queries: Sequence[Query], proposals: Sequence[Proposals]) -> list[Ranked]:
        """For each query, the best `depth` of what its sources proposed."""
        alike: dict[tuple[tuple[str, ...], bool], list[int]] = {}
        for index, query in enumerate(queries):
            alike.setdefault((query.sources, self.suits_learned(query)), []).append(index)
        if len(alike) == 1:
            return self._blend_alike(queries, proposals, *alike)
        ranked: dict[int, Ranked] = {}
        for kind, indexes in alike.items():
            some = [queries[index] for index in indexes], [proposals[index] for index in indexes]
            ranked.update(zip(indexes, self._blend_alike(*some, kind), strict=True))
        return [ranked[index] for index in range(len(queries))]

    def suits_learned(self, query: Query) -> bool:
        """It was fitted on the default sources, for a history that the tower had read."""
        sources, default = query.sources, self._sources.default
        return (
            self._learned is not None
            and (sources is default or {*DEFAULT_SOURCES} <= {*sources} <= {*default})
            and query.vector is not None
            and query.request.vector is None
            and len(query.user.history) > 0
        )

    def describe(self, query: Query, proposals: Proposals) -> tuple[Rows, Matrix]:
        """A query's candidates and their features, in the learned blend's order, for fitting it."""
        assert self._learned
        scorer = self._scorer(query.sources, True)
        candidates = _merged([query], [proposals], scorer.source_bits)
        order = [*map(scorer.model.features.index, self._learned.features)]
        return candidates.rows, self._features(candidates, scorer)[order]

    def _blend_alike(
        self,
        queries: Sequence[Query],
        proposals: Sequence[Proposals],
        kind: tuple[tuple[str, ...], bool],
    ) -> list[Ranked]:
        if len(kind[0]) == 1:
            return [*map(self._from_one_source, queries, proposals)]
        scorer = self._scorer(*kind)
        candidates = _merged(queries, proposals, scorer.source_bits)
        features = self._features(candidates, scorer)
        scores, ranked = scorer.model.score(features), []
        for query, proposed, start, end in candidates.by_query:
            best = _best_of(candidates.rows, scores, candidates.origins, start, end, query.depth)
            parts = None
            if query.request.explain:
                columns = start + best_positions(scores[start:end], query.depth)
                parts = (scorer.part_of_feature @ scorer.model.shares(features[:, columns])).T
                parts[:, BASE] += scores[columns] - parts.sum(axis=1)
            ranked.append(Ranked(*best, "log_odds", _flags(query, proposed), parts))
        return ranked

    def _from_one_source(self, query: Query, proposals: Proposals) -> Ranked:
        """Its own order and scores stand."""
        ((name, proposal),) = proposals.items()
        number, parts = self._parts.index(name), None
        if query.request.explain:
            parts = np.zeros((len(proposal.rows), len(self._parts)), np.float32)
            parts[:, number] = proposal.scores
        origins = np.full(len(proposal.rows), FIRST_SOURCE << number, np.uint32)
        scale, flags = self._sources.by_name[name].score_scale, _flags(query, proposals)
        return Ranked(proposal.rows, proposal.scores, origins, scale, flags, parts)

    def _features(self, candidates: Candidates, scorer: Scorer) -> Matrix:
        features = np.zeros((len(scorer.model.features), len(candidates.rows)), np.float32)
        for group, lines in scorer.groups:
            group.compute(candidates, self._tables, features[lines])
        return features

    def _scorer(self, sources: tuple[str, ...], is_learned: bool) -> Scorer:
        if cached := self._scorers.get((sources, is_learned)):
            return cached
        model = self._learned if is_learned and self._learned else self.fixed(sources)
        groups, features = [], list[str]()
        for group in (*GROUPS, *map(proposal_features, sources)):
            wanted = [count for count, name in enumerate(group.names, 1) if name in model.features]
            if wanted:
                groups.append((group, slice(len(features), len(features) + wanted[-1])))
                features += group.names[: wanted[-1]]
        scorer = Scorer(
            model.for_features(features),
            groups,
            np.array([FIRST_SOURCE << self._parts.index(name) for name in sources], np.uint32),
            np.array([[name.startswith(f"{part}.") for name in features] for part in self._parts]),
        )
        if len(self._scorers) < _MAX_CACHED_SCORERS:
            self._scorers[sources, is_learned] = scorer
        return scorer

    def fixed(self, sources: Sequence[str]) -> BlendModel:
        """Its features are scaled to each answer, so it suits any model. Scores are log-odds."""
        weights = {name: self._sources.by_name[name].fixed_weight for name in sources}
        return BlendModel.linear_only(
            {f"{name}.{feature}": weight for name, (feature, weight) in weights.items()}
        )


def backfill(
    queries: Sequence[Query],
    ranked: Sequence[Ranked],
    sources: SourceRegistry,
    popular: RankedItems,
) -> list[Ranked]:
    """Fill each short list with the most popular eligible items, at scores that keep its order."""
    filled = []
    for query, own in zip(queries, ranked, strict=True):
        if len(own.rows) < query.depth:
            count = min(query.depth, query.eligible.count)
            if count < query.request.k:
                own = own.flagged("exhausted")
            if len(own.rows) < count and sources.allow_backfill(query.sources):
                spare = popular.first(query.eligible, count, with_zeros=True).rows
                spare = spare[~np.isin(spare, own.rows)][: count - len(own.rows)]
                own = own.followed_by(own.placed(spare, own.scores.min(initial=0), FILLED))
        filled.append(own)
    return filled


def _merged(queries: Sequence[Query], proposals: Sequence[Proposals], bits: Origins) -> Candidates:
    lists = [proposal.rows for proposed in proposals for proposal in proposed.values()]
    lengths = np.array([*map(len, lists)], np.int64)
    rows, origins, offsets, positions = distinct_rows(np.concatenate(lists), lengths, bits)
    bounds = offsets.tolist()
    by_query = [*zip(queries, proposals, bounds, bounds[1:], strict=False)]
    return Candidates(rows, origins, positions, by_query)


def _flags(query: Query, proposals: Proposals) -> tuple[Flag, ...]:
    for proposal in proposals.values():
        if proposal.is_degraded and "degraded" not in query.flags:
            return (*query.flags, "degraded")
    return query.flags


@kernel
def _best_of(
    rows: Rows, scores: Floats, origins: Origins, start: int, end: int, depth: int
) -> tuple[Rows, Floats, Origins]:
    """The best of one query's candidates."""
    positions = best_positions(scores[start:end], depth)
    best_rows, best_scores = np.empty_like(positions), np.empty(len(positions), np.float32)
    best_origins = np.empty(len(positions), np.uint32)
    for place in range(len(positions)):
        position = np.uint32(start + positions[place])
        best_rows[place], best_scores[place] = rows[position], scores[position]
        best_origins[place] = origins[position]
    return best_rows, best_scores, best_origins
