"""Logged impressions, replayed page by page with only what was known before each."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from shortlist.api.schema import Request
from shortlist.build.assemble import Plan
from shortlist.build.fitting import with_weights
from shortlist.build.replay import context_of, rows_by_id
from shortlist.retrieval.pipeline import Pipeline
from shortlist.retrieval.query import Proposal, Proposals, Query
from shortlist.state.users import UserHistory
from shortlist.state.view import View
from shortlist_index.arrays import Hits, Mask, Matrix, Offsets, Rows
from shortlist_models.data.dataset import Dataset
from shortlist_models.onnx.feeds import UserState
from shortlist_models.ranker.impressions import Impressions, impressions_of
from shortlist_models.ranker.model import Features

_MOST_PAGES, _MOST_IMPRESSIONS = 20_000, 500_000
_LONGEST_PAUSE = 10_000_000
"""Between two impressions of one page, in microseconds."""
_BATCH = 64


class Page(NamedTuple):
    user: UserState
    rows: Rows
    features: Features

    def table(self) -> Matrix:
        """[features, rows], with the user's last."""
        candidates, user, _ = self.features
        return np.vstack([candidates.T, np.repeat(user[:, None], len(candidates), axis=1)])


class Replay:
    """The held impressions, or a sample of their pages. `view` must know none of those events."""

    def __init__(self, view: View, dataset: Dataset, held: Mask, plan: Plan) -> None:
        events = self._events = dataset.events
        assert events.time is not None
        self._pipeline, self._users, self._time = Pipeline(view), dataset.users["id"], events.time
        self._rows = rows_by_id(view.release.items, dataset.items).astype(np.int32)
        self._types = np.array([*map(view.users.code_of, events.type_names)], np.uint16)
        shown = impressions_of(with_weights(dataset, plan).events)
        shown = shown.at(held[shown.event] & (self._rows[events.item[shown.event]] >= 0))

        starts = np.ones(len(shown.event), np.bool_)
        starts[1:] = np.diff(events.user[shown.event]) != 0
        starts[1:] |= np.diff(events.time[shown.event]) > _LONGEST_PAUSE
        page = starts.cumsum() - 1
        share = min(_MOST_PAGES / max(starts.sum(), 1), _MOST_IMPRESSIONS / max(len(page), 1))
        is_kept = (np.random.default_rng(0).random(starts.sum()) < share)[page]
        self.shown: Impressions = shown.at(is_kept)
        self.user, self.time = events.user[self.shown.event], events.time[self.shown.event]
        self._pages = np.split(self.shown.event, np.flatnonzero(starts[is_kept]))[1:]

    def pages(self) -> Iterator[Page]:
        """Their rows, end to end, are those of `shown`."""
        for start in range(0, len(self._pages), _BATCH):
            pages = self._pages[start : start + _BATCH]
            queries = self._pipeline.tower.embed([self._query_before(page[0]) for page in pages])
            yield from map(self._page, pages, queries, self._pipeline.sources.propose(queries))

    def _query_before(self, event: int) -> Query:
        events, user = self._events, self._events.user[event]
        name = self._users[int(user)].as_py() if user < len(self._users) else None
        first = events.user.searchsorted(user)
        past = slice(first, first + self._time[first:event].searchsorted(self._time[event]))
        rows, types = self._rows[events.item[past]], self._types[events.type[past]]
        earlier = UserHistory(rows, self._time[past], types, events.weight[past]).take(rows >= 0)
        request = Request(user=name, context=context_of(events, event))
        return self._pipeline.decoder.decode(request, events=earlier)

    def _page(self, page: Offsets, query: Query, proposals: Proposals) -> Page:
        """What was shown joins what the sources now propose, so that the blend scores it."""
        rows = self._rows[self._events.item[page]]
        proposed = np.concatenate([proposal.rows for proposal in proposals.values()])
        # The blend reads trends from their own table, so these need no scores.
        trending = np.concatenate([proposals["trending"].rows, rows])
        joined = {**proposals, "trending": Proposal(trending, np.zeros(len(trending), np.float32))}
        deep = replace(query, depth=len(proposed) + len(rows))
        (ranked,) = self._pipeline.blender.blend([deep], [joined])
        order = ranked.rows.argsort()
        scores = ranked.scores[order[ranked.rows.searchsorted(rows, sorter=order)]]
        best = ranked.scores[np.isin(ranked.rows, proposed).argmax()]
        features = self._pipeline.ranker.features(query, proposals, Hits(rows, scores), best)
        return Page(query.user, rows, features)
