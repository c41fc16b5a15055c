"""The pre-ranker: one score for each candidate, from what all the sources say of it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shortlist.retrieval.query import USUAL_SOURCES, Query
from shortlist.retrieval.signals import SIGNALS, Candidates, gather
from shortlist.retrieval.sources import SOURCES
from shortlist.state.view import View
from shortlist_index.arrays import Bytes, Floats, Hits, Matrix, Rows
from shortlist_index.vectors.selection import best_positions
from shortlist_models.network import Network

_PLACERS = ("fill", "pin", "explore")
ORIGINS: tuple[str, ...] = (*SOURCES, *_PLACERS)
ORIGIN_NAMES: list[list[str]] = [
    *([it for at, it in enumerate(ORIGINS) if bits >> at & 1] for bits in range(1 << len(SOURCES))),
    *([it] for it in _PLACERS),
]
"""What each value of `Ranked.origins` says: a bit for each source, or else what placed the item."""
FILLED, PINNED, EXPLORED = (ORIGIN_NAMES.index([it]) for it in _PLACERS)
PARTS = (*SOURCES, "ranker", "base", "boost")

FIXED_SEARCH_WEIGHT = 3.0
"""The log-odds between the best of a search and its hundredth."""
FIXED = Network.linear_only([FIXED_SEARCH_WEIGHT, 1.5, 0.4, 0.3])
"""Scaled like the log-odds that a learned blend gives."""
_ASKED_FOR_WEIGHT = 5.0
_PART_OF_SIGNAL = np.array([[it.startswith(f"{part}.") for it in SIGNALS] for part in PARTS])


class Ranked(NamedTuple):
    rows: Rows
    scores: Floats
    origins: Bytes
    parts: Matrix | None = None
    """With `explain`: what each score is the sum of, [rows, PARTS]."""

    def at(self, places: NDArray[np.integer] | slice) -> "Ranked":
        if not isinstance(places, slice):
            places = places.astype(np.intp)  # Once, or NumPy would do it for each array.
        parts = None if self.parts is None else self.parts[places]
        return Ranked(self.rows[places], self.scores[places], self.origins[places], parts)

    def beside(self, rows: Rows, score: float, origin: int) -> "Ranked":
        """Rows that no source proposed, in the same form as these."""
        parts = None
        if self.parts is not None:
            parts = np.zeros((len(rows), len(PARTS)), np.float32)
            parts[:, PARTS.index("base")] = score
        scores = np.full(len(rows), score, np.float32)
        return Ranked(rows, scores, np.full(len(rows), origin, np.uint8), parts)

    def followed_by(self, more: "Ranked") -> "Ranked":
        pairs = zip(self, more, strict=True)
        return Ranked._make(None if it is None else np.concatenate([it, to]) for it, to in pairs)

    def rescored(self, scores: Floats, part: str) -> "Ranked":
        """With the change put down to that part."""
        parts = None
        if self.parts is not None:
            parts = self.parts.copy()
            parts[:, PARTS.index(part)] += scores - self.scores
        return Ranked(self.rows, scores, self.origins, parts)


def blend(view: View, query: Query, proposals: Sequence[Hits]) -> Ranked:
    """The best `depth` of what the query's sources proposed."""
    if len(proposals) == 1:
        return _alone(query, proposals[0])
    learned = view.release.about.blend if suits_learned_blend(query) else None
    candidates = gather(view, query, proposals, every_signal=learned is not None)
    network = learned if learned and len(candidates.rows) else FIXED  # No rows, no more signals.
    scores = network.score(candidates.signals)
    bonuses = {} if query.sources is USUAL_SOURCES else _bonuses(query, proposals, candidates)
    for bonus in bonuses.values():
        scores += bonus
    order = best_positions(scores, query.depth)
    scores, parts = scores.take(order), None
    if query.recipe.explain:
        shares = network.shares(candidates.signals[:, order])
        parts = (_PART_OF_SIGNAL[:, : len(shares)] @ shares).T
        for name, bonus in bonuses.items():
            parts[:, PARTS.index(name)] += bonus[order]
        parts[:, PARTS.index("base")] += scores - parts.sum(axis=1)
    return Ranked(candidates.rows.take(order), scores, candidates.origins.take(order), parts)


def suits_learned_blend(query: Query) -> bool:
    """It was fitted on the usual sources, for a history that the tower had read."""
    is_usual = query.sources == USUAL_SOURCES and query.recipe.vector is None
    return (
        is_usual and query.found is not None and len(query.history) > 0 and query.eligible.count > 0
    )


def _bonuses(query: Query, proposals: Sequence[Hits], candidates: Candidates) -> dict[str, Floats]:
    """A source that has no signal of its own was asked for by name, so its first rows rank high."""
    bonuses, start = dict[str, Floats](), 0
    for name, hits in zip(query.sources, proposals, strict=True):
        count = len(hits.rows)
        if name not in USUAL_SOURCES:
            bonus = bonuses[name] = np.zeros(len(candidates.rows), np.float32)
            bonus[candidates.places[start : start + count]] = _ASKED_FOR_WEIGHT / (
                1 + np.arange(count) / 10
            )
        start += count
    return bonuses


def _alone(query: Query, hits: Hits) -> Ranked:
    source = ORIGINS.index(query.sources[0])
    parts = None
    if query.recipe.explain:
        parts = np.zeros((len(hits.rows), len(PARTS)), np.float32)
        parts[:, source] = hits.scores
    return Ranked(*hits, np.full(len(hits.rows), 1 << source, np.uint8), parts)
