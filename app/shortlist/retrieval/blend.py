"""The blend, or pre-ranker: one score for each candidate, from what all the sources say of it.

Backfill follows it, and keeps the guarantee of min(k, eligible) items whatever the sources gave.
"""

from collections import defaultdict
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
from shortlist.retrieval.sources.registry import USUAL_SOURCES, SourceRegistry
from shortlist.state.ranked_items import RankedItems
from shortlist_index.arrays import Floats, Matrix, Offsets, Rows
from shortlist_index.kernels.compiler import kernel
from shortlist_index.kernels.top_k import best_positions
from shortlist_models.blend.model import BlendModel

_MOST_CACHED_SCORERS = 1000


class Scorer(NamedTuple):
    """All that is needed to score the candidates of one list of sources."""

    model: BlendModel
    """Its features are those that `groups` compute, in their order."""
    groups: list[FeatureGroup]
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
        alike: dict[tuple[tuple[str, ...], bool], list[int]] = defaultdict(list)
        for index, query in enumerate(queries):
            alike[query.sources, self.suits_learned(query)].append(index)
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
            and (sources is default or {*USUAL_SOURCES} <= {*sources} <= {*default})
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
        scorer = self._scorers.get(kind) or self._scorer(*kind)
        candidates = _merged(queries, proposals, scorer.source_bits)
        features = self._features(candidates, scorer)
        depths = np.array([query.depth for query in queries], np.int64)
        scored = candidates.rows, scorer.model.score(features), candidates.origins
        rows, scores, origins, positions, ends = _best_of_each(*scored, candidates.offsets, depths)
        ranked, start = [], 0
        for query, proposed, end in zip(queries, proposals, ends.tolist(), strict=True):
            own, parts, start = slice(start, end), None, end
            if query.request.explain:
                parts = (
                    scorer.part_of_feature @ scorer.model.shares(features[:, positions[own]])
                ).T
                parts[:, BASE] += scores[own] - parts.sum(axis=1)
            flags = _flags(query, proposed)
            ranked.append(Ranked(rows[own], scores[own], origins[own], "log_odds", flags, parts))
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
        tables = self._tables
        return np.concatenate(
            [compute(candidates, tables, len(names)) for names, compute in scorer.groups]
        )

    def _scorer(self, sources: tuple[str, ...], is_learned: bool) -> Scorer:
        if (sources, is_learned) in self._scorers:
            return self._scorers[sources, is_learned]
        model = self._learned if is_learned and self._learned else self.fixed(sources)
        groups = []
        for names, compute in (*GROUPS, *map(proposal_features, sources)):
            if wanted := [count for count, name in enumerate(names, 1) if name in model.features]:
                groups.append(FeatureGroup(names[: wanted[-1]], compute))
        features = [name for group in groups for name in group.names]
        scorer = Scorer(
            model.for_features(features),
            groups,
            np.array([FIRST_SOURCE << self._parts.index(name) for name in sources], np.uint32),
            np.array([[name.startswith(f"{part}.") for name in features] for part in self._parts]),
        )
        if len(self._scorers) < _MOST_CACHED_SCORERS:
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
    return Candidates(queries, proposals, *distinct_rows(np.concatenate(lists), lengths, bits))


def _flags(query: Query, proposals: Proposals) -> tuple[Flag, ...]:
    for proposal in proposals.values():
        if proposal.is_degraded and "degraded" not in query.flags:
            return (*query.flags, "degraded")
    return query.flags


@kernel
def _best_of_each(
    rows: Rows, scores: Floats, origins: Origins, offsets: Offsets, depths: Offsets
) -> tuple[Rows, Floats, Origins, Rows, Offsets]:
    """Each query's best, end to end; where they were among the candidates; and each one's end."""
    positions, ends = np.empty(len(rows), np.int32), np.empty(len(depths), np.int64)
    count = 0
    for query, depth in enumerate(depths):
        for position in best_positions(scores[offsets[query] : offsets[query + 1]], depth):
            positions[count] = offsets[query] + position
            count += 1
        ends[query] = count
    best_rows, best_scores = np.empty(count, np.int32), np.empty(count, np.float32)
    best_origins = np.empty(count, np.uint32)
    for place in range(count):
        position = np.uint32(positions[place])
        best_rows[place], best_scores[place] = rows[position], scores[position]
        best_origins[place] = origins[position]
    return best_rows, best_scores, best_origins, positions, ends
