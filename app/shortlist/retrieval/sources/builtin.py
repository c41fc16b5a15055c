"""The sources that every release has."""

import math
import re
from collections.abc import Sequence

import numpy as np

from shortlist.config import ResolvedRequest
from shortlist.retrieval.neighbourhood import DEEP, QUICK, Neighbourhood, sum_neighbours
from shortlist.retrieval.query import CANDIDATES_PER_SOURCE, NO_PROPOSAL, Proposal, Query
from shortlist.retrieval.sources.protocol import ScoreScale, Source
from shortlist.state.items import Items
from shortlist.state.ranked_items import RankedItems
from shortlist.state.trends import Trends
from shortlist.state.users import UserHistory, Users
from shortlist.state.vectors import Vectors
from shortlist_index.arrays import Hits, Rows
from shortlist_index.catalogue.eligibility import Eligible
from shortlist_index.errors import InputError
from shortlist_index.search.planner import Search
from shortlist_models.counts.neighbours import Neighbours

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


class Related(Source):
    """The item-to-item neighbours of the seeds and of the history, the latest counting most."""

    score_scale: ScoreScale = "count"
    fixed_weight, cut_at = ("lead", 1.5), 0.5

    def __init__(self, neighbours: Neighbours, has_learned_blend: bool) -> None:
        self._neighbours = neighbours
        # Beside a search, fixed weights make little of the longer past. A learned blend does.
        self._limits_beside_search = DEEP if has_learned_blend else QUICK

    def propose(self, queries: Sequence[Query]) -> list[Proposal]:
        return [*map(self._propose, queries)]

    def _propose(self, query: Query) -> Proposal:
        user, limits = query.user, self._limits_beside_search if query.has_search else DEEP
        near = Neighbourhood(*sum_neighbours(*self._neighbours, user.history, user.seeds, *limits))
        best = query.eligible.best(Hits(near.rows, near.scores), query.limit)
        return RelatedProposal(*best, neighbourhood=near)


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


class Again(Source):
    """What the user bought most often, with recent purchases counting more."""

    score_scale: ScoreScale = "count"
    backfill, fixed_weight = False, _ASKED_FOR_BY_NAME
    _HALF_LIFE_PURCHASES = 100

    def __init__(self, users: Users) -> None:
        self._users = users

    def repeatable(self, events: UserHistory | None) -> Rows:
        return self._users.bought(events)

    def propose(self, queries: Sequence[Query]) -> list[Proposal]:
        return [*map(self._propose, queries)]

    def _propose(self, query: Query) -> Proposal:
        rows, purchases = np.unique(self._users.bought(query.events), return_inverse=True)
        recency = np.exp2(-np.arange(len(purchases))[::-1] / self._HALF_LIFE_PURCHASES)
        scores = np.bincount(purchases, recency, len(rows)).astype(np.float32)
        return Proposal(*query.eligible.best(Hits(rows, scores), query.limit))
