"""The blend, or pre-ranker: one score for each candidate, from what all the sources say of it.

Backfill follows it, and keeps the guarantee of min(k, eligible) items whatever the sources gave.
"""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from shortlist.api.schema import SCORE_PARTS, Flag
from shortlist.retrieval.batches import bounds_of, joined
from shortlist.retrieval.features import (
    GROUPS,
    HAD,
    Candidates,
    FeatureGroup,
    ItemTables,
    proposal_features,
)
from shortlist.retrieval.intents import INTENTS, TIER_GAP, Intent
from shortlist.retrieval.neighbourhood import distinct_rows
from shortlist.retrieval.query import Proposals, Query
from shortlist.retrieval.ranked import BASE, FILLED, FIRST_SOURCE, Origins, Ranked
from shortlist.retrieval.sources.registry import SourceRegistry
from shortlist.state.ranked_items import RankedItems
from shortlist_index.arrays import Counts, Floats, Mask, Matrix, Offsets, Rows
from shortlist_index.kernels.compiler import kernel
from shortlist_index.kernels.top_k import best_positions
from shortlist_models.blend.model import BlendModel

_MAX_CACHED_SCORERS = 1000
_PROPOSALS_AT_ONCE = 1600
"""Of each source. More features would leave the cache, and cost page faults in every batch."""
_limit_of = attrgetter("limit")


class Scorer(NamedTuple):
    """All that is needed to score the candidates of one list of sources."""

    model: BlendModel
    """Its features are those that `groups` compute, in their order."""
    groups: list[tuple[FeatureGroup, slice]]
    """Each with the place of its features among the model's."""
    source_bits: Origins
    part_of_feature: Matrix
    """[parts, features]: 1 where the feature counts towards that part of a score."""
    of_new_items: Mask | None
    """Marks any features that are set to zero for the items that the user has had."""
    tier: int | None = None
    """The place of the feature that numbers the tiers, if the intent has one."""

    def score(self, features: Matrix) -> Floats:
        """The blend's part is bounded, so that nothing it has learned can cross a tier."""
        scores = self.model.score(features)
        if self.tier is None:
            return scores
        steps = np.float32(TIER_GAP) * features[self.tier]
        return scores.clip(-TIER_GAP / 4, TIER_GAP / 4) - steps

    def parts(self, features: Matrix, average: Floats) -> Matrix:
        """[candidates, parts]: how far each part moves a score from the average candidate's."""
        shares = self.model.shares(features, average)
        if self.of_new_items is not None:  # Their zeros say only that the user has had the item.
            had = self.model.features.index(HAD)
            shares[had] += shares[self.of_new_items].sum(axis=0) * features[had]
            shares[self.of_new_items] *= 1 - features[had]
        if self.tier is not None:
            shares[self.tier] -= TIER_GAP * features[self.tier]
        return (self.part_of_feature @ shares).T


Kind = tuple[str, tuple[str, ...], bool, bool]
"""Queries that are scored alike: the intent, the sources, `is_blended`, and `suits_learned`."""


class Blender:
    """Scores candidates by the intent's learned blend where it applies, else by fixed weights."""

    def __init__(
        self, learned: Mapping[str, BlendModel], sources: SourceRegistry, tables: ItemTables
    ) -> None:
        self._learned, self._sources, self._tables = learned, sources, tables
        self._parts = (*sources.names, *SCORE_PARTS)
        self._scorers: dict[Kind, Scorer] = {}

    def blend(self, queries: Sequence[Query], proposals: Sequence[Proposals]) -> list[Ranked]:
        """For each query, the best `depth` of what its sources proposed."""
        alike: dict[Kind, list[int]] = {}
        for index, query in enumerate(queries):
            name = query.intent.name
            is_learned = name in self._learned and self.suits_learned(query)
            alike.setdefault((name, query.sources, query.is_blended, is_learned), []).append(index)
        at_once = max(_PROPOSALS_AT_ONCE // max(map(_limit_of, queries), default=1), 1)
        if len(alike) == 1 and len(queries) <= at_once:
            return self._blend_alike(queries, proposals, *alike)
        ranked: dict[int, Ranked] = {}
        for kind, all_indexes in alike.items():
            for start in range(0, len(all_indexes), at_once):
                indexes = all_indexes[start : start + at_once]
                some = [queries[i] for i in indexes], [proposals[i] for i in indexes]
                ranked.update(zip(indexes, self._blend_alike(*some, kind), strict=True))
        return [ranked[index] for index in range(len(queries))]

    def suits_learned(self, query: Query) -> bool:
        """A blend is fitted on its intent's own sources, for a subject that the tower had read."""
        intent, sources = query.intent, query.sources
        default = self._sources.defaults[intent.name]
        return (
            (sources is default or {*intent.sources} <= {*sources} <= {*default})
            and (query.vector is not None or "ann" not in sources)
            and query.request.vector is None
            and (len(query.user.history) > 0 or query.subject is not query.user)
        )

    def describe(
        self, queries: Sequence[Query], proposals: Sequence[Proposals], names: Sequence[str]
    ) -> tuple[Candidates, Matrix]:
        """The candidates of queries of one kind, and those features of them."""
        model = BlendModel.linear_only(dict.fromkeys(names, 0))
        scorer = self._scorer_of(model, queries[0].intent, queries[0].sources)
        candidates = _merged(queries, proposals, scorer.source_bits)
        order = [*map(scorer.model.features.index, names)]
        return candidates, self._features(candidates, scorer)[order]

    def fixed(self, intent: Intent, sources: Sequence[str]) -> BlendModel:
        """Its features are scaled to each answer, so it suits any model. Scores are log-odds."""
        own = {name: self._sources.by_name[name].fixed_weight for name in sources}
        weights = {f"{name}.{feature}": weight for name, (feature, weight) in own.items()}
        return BlendModel.linear_only(weights | _applicable(intent.fixed_weights, intent, sources))

    def _blend_alike(
        self, queries: Sequence[Query], proposals: Sequence[Proposals], kind: Kind
    ) -> list[Ranked]:
        if not queries[0].is_blended:
            return [*map(self._from_one_source, queries, proposals)]
        scorer = self._scorers.get(kind) or self._scorer(kind)
        candidates = _merged(queries, proposals, scorer.source_bits)
        features = self._features(candidates, scorer)
        scores, depths = scorer.score(features), np.array([q.depth for q in queries], np.int32)
        rows, best_scores, origins, columns = _best_of(
            candidates.rows, scores, candidates.origins, candidates.bounds, depths
        )
        ranked, last = [], 0
        for query, proposed, start, end in candidates.by_query:
            own = slice(last, last := last + min(query.depth, end - start))
            parts = None
            if query.request.explain:
                average = features[:, start:end].sum(axis=1) / max(end - start, 1)
                parts = scorer.parts(features[:, columns[own]], average)
                parts[:, BASE] += best_scores[own] - parts.sum(axis=1)
            flags = _flags(query, proposed)
            ranked.append(
                Ranked(rows[own], best_scores[own], origins[own], "log_odds", flags, parts)
            )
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
        if scorer.of_new_items is not None:
            features[scorer.of_new_items] *= 1 - features[scorer.model.features.index(HAD)]
        return features

    def _scorer(self, kind: Kind) -> Scorer:
        name, sources, _, is_learned = kind
        intent = INTENTS[name]
        model = self._learned[name] if is_learned else self.fixed(intent, sources)
        added = _applicable(intent.tilt, intent, sources) | (
            {intent.tier: 0} if intent.tier else {}
        )
        scorer = self._scorer_of(model.plus(added), intent, sources)
        if intent.tier:
            scorer = scorer._replace(tier=scorer.model.features.index(intent.tier))
        if len(self._scorers) < _MAX_CACHED_SCORERS:
            self._scorers[kind] = scorer
        return scorer

    def _scorer_of(self, model: BlendModel, intent: Intent, sources: tuple[str, ...]) -> Scorer:
        groups, features = [], list[str]()
        for group in (*GROUPS, *map(proposal_features, sources)):
            wanted = [count for count, name in enumerate(group.names, 1) if name in model.features]
            if wanted:
                groups.append((group, slice(len(features), len(features) + wanted[-1])))
                features += group.names[: wanted[-1]]
        of_new_items = np.array([name.startswith(intent.only_for_new) for name in features])
        return Scorer(
            model.for_features(features),
            groups,
            np.array([FIRST_SOURCE << self._parts.index(name) for name in sources], np.uint32),
            np.array([[name.startswith(f"{part}.") for name in features] for part in self._parts]),
            of_new_items if of_new_items.any() and HAD in features else None,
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


def _applicable(
    weights: Mapping[str, float], intent: Intent, sources: Sequence[str]
) -> dict[str, float]:
    """Without the weights of those of the intent's sources that are not asked."""
    unasked = {*intent.sources} - {*sources}
    return {name: weight for name, weight in weights.items() if name.split(".")[0] not in unasked}


def _merged(queries: Sequence[Query], proposals: Sequence[Proposals], bits: Origins) -> Candidates:
    lists = [proposal.rows for proposed in proposals for proposal in proposed.values()]
    merged = distinct_rows(joined(lists), bounds_of(lists), bits)
    return Candidates(queries, proposals, *merged)


def _flags(query: Query, proposals: Proposals) -> tuple[Flag, ...]:
    for proposal in proposals.values():
        if proposal.is_degraded and "degraded" not in query.flags:
            return (*query.flags, "degraded")
    return query.flags


@kernel
def _best_of(
    rows: Rows, scores: Floats, origins: Origins, bounds: Offsets, depths: Counts
) -> tuple[Rows, Floats, Origins, Rows]:
    """The best candidates of each query, end to end, and where each was."""
    columns, count = np.empty(len(rows), np.int32), 0
    for query, depth in enumerate(depths):
        for position in best_positions(scores[bounds[query] : bounds[query + 1]], depth):
            columns[np.uint64(count)], count = bounds[query] + position, count + 1
    best_rows, best_scores = np.empty(count, np.int32), np.empty(count, np.float32)
    best_origins = np.empty(count, np.uint32)
    for place in range(count):
        column = np.uint32(columns[place])
        best_rows[place], best_scores[place] = rows[column], scores[column]
        best_origins[place] = origins[column]
    return best_rows, best_scores, best_origins, columns
