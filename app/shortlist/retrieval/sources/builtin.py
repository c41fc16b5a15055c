"""The sources that every release has."""

import math
import re
from collections.abc import Sequence

import numpy as np

from shortlist.config import ResolvedRequest
from shortlist.retrieval.intents import CANDIDATES_PER_SOURCE
from shortlist.retrieval.neighbourhood import (
    DEEP,
    MOST_SEEDS,
    QUICK,
    SEED_WEIGHTS,
    Neighbourhood,
    sum_lists,
    sum_neighbours,
    sums_by_item,
)
from shortlist.retrieval.query import NO_PROPOSAL, Proposal, Query
from shortlist.retrieval.repeats import recency_weighted_counts
from shortlist.retrieval.sources.protocol import ScoreScale, Source
from shortlist.state.items import Items
from shortlist.state.ranked_items import RankedItems
from shortlist.state.recent_events import UserHistory
from shortlist.state.trends import Trends
from shortlist.state.users import Users
from shortlist.state.vectors import Vectors
from shortlist_index.arrays import Hits, Matrix, Rows, unit_length
from shortlist_index.catalogue.eligibility import Eligible
from shortlist_index.errors import InputError
from shortlist_index.search.planner import Search
from shortlist_models.counts.content import ContentIndex
from shortlist_models.counts.neighbours import Neighbours
from shortlist_models.onnx.feeds import UserState

_ASKED_FOR_BY_NAME = ("rank", 5.0)
"""A request names such a source to say what it is about, so its first rows lead a blend."""


class SearchProposal(Proposal, frozen=True, kw_only=True):
    """With how the search ran."""

    plan: str
    rounds: int


class RelatedProposal(Proposal, frozen=True, kw_only=True):
    """With the sums of every neighbour, which describe other sources' candidates too."""

    neighbourhood: Neighbourhood


class Ann(Source):
    """The items nearest to the query vector."""

    needs_vector, stage, fixed_weight, cut_at = True, "search", ("lead", 3.0), math.inf

    def __init__(self, vectors: Vectors) -> None:
        self._vectors = vectors

    def propose(self, queries: Sequence[Query]) -> list[Proposal]:
        searches = [
            Search(query.vector, query.limit, query.eligible)
            for query in queries
            if query.vector is not None
        ]
        results = (
            SearchProposal(*hits, plan=plan, rounds=rounds)
            for hits, plan, rounds in self._vectors.search(searches)
        )
        return [NO_PROPOSAL if query.vector is None else next(results) for query in queries]

    def affinity(self, items: Rows, rows: Rows) -> Matrix:
        own, others = (unit_length(self._vectors.take(some)) for some in (items, rows))
        return (own @ others.T).clip(0) ** 4  # The nearest item stands out.


class ItemToItem(Source):
    """The base of the sources that sum a stored list for each of some items."""

    score_scale: ScoreScale = "count"

    def neighbourhood(self, subject: UserState, is_quick: bool = False) -> Neighbourhood:
        raise NotImplementedError

    def is_quick(self, query: Query) -> bool:
        return False

    def propose(self, queries: Sequence[Query]) -> list[Proposal]:
        return [*map(self._propose, queries)]

    def _propose(self, query: Query) -> Proposal:
        near = query.memo(self.neighbourhood, query.subject, self.is_quick(query))
        best = query.eligible.best(Hits(near.rows, near.scores), query.limit)
        return RelatedProposal(*best, neighbourhood=near)


class Related(ItemToItem):
    """The item-to-item neighbours of the seeds and of the history, the latest counting most."""

    fixed_weight, cut_at = ("lead", 1.5), 0.5

    def __init__(self, neighbours: Neighbours, has_learned_blend: bool) -> None:
        self._neighbours, self._has_learned_blend = neighbours, has_learned_blend

    def is_quick(self, query: Query) -> bool:
        """Beside a search, fixed weights make little of the longer past. A learned blend does."""
        return not self._has_learned_blend and query.has_search and query.subject is query.user

    def neighbourhood(self, subject: UserState, is_quick: bool = False) -> Neighbourhood:
        past, limits = (subject.history, subject.weights), QUICK if is_quick else DEEP
        return Neighbourhood(*sum_neighbours(*self._neighbours, *past, subject.seeds, *limits))

    def affinity(self, items: Rows, rows: Rows) -> Matrix:
        lists = (3 * items[:, None] + np.arange(3)).astype(np.int32).ravel()
        bounds, weights = 3 * np.arange(len(items) + 1), np.tile(SEED_WEIGHTS, len(items))
        return sums_by_item(*self._neighbours, bounds, lists, weights, rows)


class Basket(ItemToItem):
    """The items that were bought in the same visit as the seeds, or else as the latest items."""

    fixed_weight, cut_at = ("lead", 3.0), math.inf

    def __init__(self, baskets: Neighbours) -> None:
        self._baskets = baskets

    def neighbourhood(self, subject: UserState, is_quick: bool = False) -> Neighbourhood:
        items = subject.seeds[-MOST_SEEDS:] if len(subject.seeds) else subject.history[-10:]
        shares = np.full(len(items), 1 / max(len(items), 1), np.float32)
        return Neighbourhood(*sum_lists(*self._baskets, items, shares))

    def affinity(self, items: Rows, rows: Rows) -> Matrix:
        bounds, weights = np.arange(len(items) + 1), np.ones(len(items), np.float32)
        return sums_by_item(*self._baskets, bounds, items, weights, rows)


class Content(ItemToItem):
    """The items that share the rarest words and values with the seeds, or the latest items."""

    fixed_weight = ("cosine", 2.0)

    def __init__(self, index: ContentIndex) -> None:
        self._index = index

    def neighbourhood(self, subject: UserState, is_quick: bool = False) -> Neighbourhood:
        mean = self._index.mean_vector(subject.seeds if len(subject.seeds) else subject.history)
        return Neighbourhood(*sum_lists(*self._index.postings, *mean))

    def affinity(self, items: Rows, rows: Rows) -> Matrix:
        vectors, sums = self._index.vectors, np.zeros((len(items), len(rows)), np.float32)
        is_known = items < len(vectors.offsets) - 1
        sums[is_known] = sums_by_item(*self._index.postings, *vectors.select(items[is_known]), rows)
        return sums


class Popular(Source):
    """The items that the most users took up."""

    score_scale: ScoreScale = "count"
    fixed_weight = ("share", 0.4)

    def __init__(self, items: RankedItems) -> None:
        self._items = items

    def propose(self, queries: Sequence[Query]) -> list[Proposal]:
        if not self._items.top_score():
            return [NO_PROPOSAL] * len(queries)
        return [
            # Beside a search only the very best can matter, and finding more can be slow.
            Proposal(*self._items.leaders(query.eligible, CANDIDATES_PER_SOURCE))
            if query.has_search
            else Proposal(*self._items.first(query.eligible, query.limit))
            for query in queries
        ]


class Trending(Popular):
    """The items that the most users took up lately."""

    fixed_weight = ("share", 0.3)

    def __init__(self, trends: Trends) -> None:
        super().__init__(trends)
        self._trends = trends

    def propose(self, queries: Sequence[Query]) -> list[Proposal]:
        proposals, one_user = super().propose(queries), self._trends.user_weight
        if one_user == 1:
            return proposals
        return [Proposal(found.rows, found.scores / np.float32(one_user)) for found in proposals]


class Fresh(Source):
    """The newest items."""

    score_scale: ScoreScale = "count"
    fixed_weight = _ASKED_FOR_BY_NAME

    def __init__(self, items: Items) -> None:
        self._items = items

    def check(self, request: ResolvedRequest) -> None:
        self._items.fresh(request.fresh)

    def propose(self, queries: Sequence[Query]) -> list[Proposal]:
        return [
            Proposal(*self._items.fresh(query.request.fresh).first(query.eligible, query.limit))
            for query in queries
        ]


class Following(Fresh):
    """The newest items of the authors, brands or shops that the user follows."""

    backfill = False

    def check(self, request: ResolvedRequest) -> None:
        if request.following not in self._items.attributes.fields:
            raise InputError(
                f"The source `following` matches the attribute {request.following!r}, which "
                'no item has. Name another in shortlist.toml, such as following = "brand".'
            )
        super().check(request)

    def propose(self, queries: Sequence[Query]) -> list[Proposal]:
        return [*map(self._propose, queries)]

    def _propose(self, query: Query) -> Proposal:
        attribute = query.request.following
        values: list[str] | list[int] = [*query.follows]
        if self._items.attributes.fields[attribute] not in ("text", "list"):
            values = [int(text) for text in query.follows if re.fullmatch(r"-?[0-9]{1,18}", text)]
        followed = self._items.filters.allowed({attribute: {"$in": values}})
        eligible = Eligible(followed & query.eligible.allowed, query.eligible.blocked_rows())
        newest = self._items.fresh(query.request.fresh)
        return Proposal(*newest.first(eligible, query.limit, with_zeros=True))


class History(Source):
    """The items of the user's own history, the most frequent first, with recent ones ahead."""

    score_scale: ScoreScale = "count"
    backfill, cut_at = False, math.inf

    def items_of(self, query: Query) -> Rows:
        return query.history

    def propose(self, queries: Sequence[Query]) -> list[Proposal]:
        counted = (Hits(*recency_weighted_counts(self.items_of(query))) for query in queries)
        return [
            Proposal(*query.eligible.best(hits, query.limit))
            for query, hits in zip(queries, counted, strict=True)
        ]

    def affinity(self, items: Rows, rows: Rows) -> Matrix:
        return np.equal.outer(items, rows).astype(np.float32)


class Again(History):
    """The same, of only what the user bought."""

    fixed_weight = _ASKED_FOR_BY_NAME

    def __init__(self, users: Users) -> None:
        self._users = users

    def repeatable(self, events: UserHistory | None) -> Rows:
        return self._users.bought(events)

    def items_of(self, query: Query) -> Rows:
        return self._users.bought(query.events)
