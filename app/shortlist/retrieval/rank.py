"""The ranker: the blend's leading candidates, put in order by their probability of a click."""

import logging
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from shortlist.retrieval.features import ItemTables
from shortlist.retrieval.intents import CANDIDATES_PER_SOURCE
from shortlist.retrieval.neighbourhood import related_scores
from shortlist.retrieval.query import NO_PROPOSAL, Proposals, Query
from shortlist.retrieval.ranked import RANKER, Ranked
from shortlist.retrieval.sources.builtin import RelatedProposal
from shortlist.state.users import Users
from shortlist_index.arrays import Floats, Hits, Rows, values_at
from shortlist_index.kernels.compiler import kernel
from shortlist_index.kernels.top_k import best_positions
from shortlist_models.onnx.feeds import Tables
from shortlist_models.onnx.session import ModelError
from shortlist_models.ranker.impressions import ImpressionCounts, usual_rate
from shortlist_models.ranker.model import Features, Ranker

logger = logging.getLogger(__name__)

CANDIDATE_FEATURES = (
    *("blend.score", "blend.gap", "ann.score", "ann.lead", "related.score"),
    *("cross.like_latest", "cross.shown", "cross.taken"),
    *("item.popularity", "item.trend", "item.shown", "item.click_rate"),
)
"""None depends on how many candidates there are, so training and any `rank` see the same."""
USER_FEATURES = ("user.history", "user.shown")

_PRIOR_CLICKS = 3


class RankStage:
    """Runs the release's ranker for the queries with a `rank_count`."""

    def __init__(
        self,
        model: Ranker | None,
        feeds: Tables,
        items: ItemTables,
        users: Users,
        impressions: ImpressionCounts,
    ) -> None:
        self._model, self._feeds, self._items, self._users = model, feeds, items, users
        self._impressions = impressions
        self._click_rate = usual_rate(impressions.clicks.sum(), impressions.shown.sum())

    def rank(
        self, queries: Sequence[Query], proposals: Sequence[Proposals], ranked: Sequence[Ranked]
    ) -> list[Ranked]:
        """Where the ranker fails, the blend's order and scores stand."""
        return [*map(self._rank, queries, proposals, ranked)]

    def _rank(self, query: Query, proposals: Proposals, ranked: Ranked) -> Ranked:
        if not (self._model and (count := min(query.rank_count, len(ranked.rows)))):
            return ranked
        rows, scores = ranked.rows[:count], ranked.scores
        features = self.features(query, proposals, Hits(rows, scores[:count]), scores[0])
        try:
            probabilities = self._model.probabilities(query.user, rows, features, self._feeds)
        except ModelError as error:
            logger.debug("%s", error)  # No louder, as it may quote the request.
            return ranked.flagged("degraded")
        order = best_positions(probabilities, count)
        if len(rest := scores[count:]):  # They follow, in the blend's order.
            rest = probabilities.min() * np.exp(np.minimum(rest - scores[count - 1], 0))
            probabilities = np.concatenate([probabilities, rest])
            order = np.concatenate([order, np.arange(count, len(scores), dtype=np.int32)])
        return replace(ranked.rescored(probabilities, RANKER).take(order), scale="probability")

    def features(
        self, query: Query, proposals: Proposals, blended: Hits, best_score: float
    ) -> Features:
        """For rows with their scores from the blend. Training calls this too."""
        rows, (vectors, popular, trends, *_) = blended.rows, self._items
        vector = np.zeros(vectors.width, np.float32) if query.vector is None else query.vector
        tower = vectors.scores(rows, vector)
        searched = proposals.get("ann", NO_PROPOSAL).scores[:CANDIDATES_PER_SOURCE]
        related, latest = proposals.get("related"), query.recent[-1:]
        near = related.neighbourhood if isinstance(related, RelatedProposal) else None
        shown_to_user = self._users.shown(query.events)
        shown, clicks = (values_at(counts, rows) for counts in self._impressions)
        columns = {
            "blend.score": blended.scores,
            "blend.gap": blended.scores - best_score,
            "ann.score": tower,
            "ann.lead": tower - searched[-1] if len(searched) else 0,
            "related.score": np.sqrt(related_scores(rows, *near)) if near else 0,
            "cross.like_latest": vectors.scores(rows, vectors.take(latest)[0])
            if len(latest)
            else 0,
            "cross.shown": np.log1p(_count_in_sorted(rows, np.sort(shown_to_user))),
            "cross.taken": np.log1p(_count_in_sorted(rows, np.sort(query.history))),
            "item.popularity": np.log1p(values_at(popular.by_row, rows)),
            "item.trend": np.sqrt(values_at(trends.by_row, rows) / (trends.top_score() or 1)),
            "item.shown": np.log1p(shown),
            "item.click_rate": np.log(
                (_PRIOR_CLICKS + clicks) / (_PRIOR_CLICKS + self._click_rate * shown)
            ),
        }
        table = np.empty((len(rows), len(CANDIDATE_FEATURES)), np.float32)
        for column, name in enumerate(CANDIDATE_FEATURES):
            table[:, column] = columns[name]
        of_user = np.log1p(np.array([len(query.history), len(shown_to_user)], np.float32))
        return Features(table, of_user, vector)


@kernel
def _count_in_sorted(rows: Rows, among: Rows) -> Floats:
    """Few of the rows are there, and a table of the low bits spares the others their search."""
    may_be_there = np.zeros(4096, np.bool_)
    for row in among:
        may_be_there[row & 4095] = True
    counts = np.zeros(len(rows), np.float32)
    for position, row in enumerate(rows):
        if may_be_there[row & 4095]:
            counts[position] = np.searchsorted(among, row + 1) - np.searchsorted(among, row)
    return counts
