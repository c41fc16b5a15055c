"""Audiences: the users who are likeliest to take up some items, and have not yet."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shortlist.api.audience import AudienceRequest, ScoredUser
from shortlist.api.schema import encode_json
from shortlist.journal.journal import Journal
from shortlist.retrieval.decode import as_id
from shortlist.state.population import Population
from shortlist.state.view import View
from shortlist_index import times
from shortlist_index.arrays import NO_HITS, Floats, Hits, Mask, Rows
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.catalogue.eligibility import Eligible
from shortlist_index.errors import InputError
from shortlist_index.search.planner import Search
from shortlist_models import lookalike
from shortlist_models.data.dataset import IMPRESSION
from shortlist_models.data.event_weights import HIDE, type_weights
from shortlist_models.lookalike import Interests

ENOUGH_USERS = 20
"""A seed with fewer users borrows the rest from the items whose vectors are nearest to its own."""
_NEAREST_ITEMS = 20
_HELD_OUT = 0.1
"""The latest share of events, on which the effect of recency is measured."""


def seed_rows(view: View, request: AudienceRequest) -> Rows:
    given = request.seed if isinstance(request.seed, list) else [request.seed]
    ids = [*dict.fromkeys(map(as_id, given))]
    rows = view.items.ids.rows(ids)
    for item_id, row in zip(ids, rows.tolist(), strict=True):
        if not view.items.is_present(row):
            raise InputError(f"`seed` names {item_id!r}, which is no item. Put the item first.")
    return rows


class AudienceSearch:
    """One request's work. It takes `lock` only to search the View's vectors."""

    def __init__(self, view: View, lock: AbstractContextManager[Any], journal: Journal) -> None:
        self._view, self._lock, self._item_count = view, lock, len(view.items.ids)
        self._people = people = Population(view, self._item_count, journal, lock)
        self._type_weights = type_weights(people.types, view.config.events)

    def audience(self, seeds: Rows, request: AudienceRequest) -> bytes:
        """An Audience in JSON. It is encoded in slices, since the encoder keeps the GIL."""
        people = self._people
        is_eligible = people.matching(request.filter or {})
        is_eligible &= ~self._has_seen(seeds, request.exclude_seen)
        scores, rows = self._scores(seeds), is_eligible.nonzero()[0].astype(np.int32)
        if len(rows) > (wanted := request.k + people.erased_count):
            rows = rows[scores[rows] >= np.partition(scores[rows], -wanted)[-wanted]]
        rows = rows[np.argsort(-scores[rows], kind="stable")]
        parts, left = [], request.k
        for some in people.standing(rows):
            users = [ScoredUser(user, round(scores.item(row), 4)) for row, user in some[:left]]
            parts.append(encode_json(users)[1:-1])
            if not (left := left - len(users)):
                break
        return b'{"users":[%s]}' % b",".join(filter(None, parts))

    def _has_seen(self, seeds: Rows, exclude_seen: bool | list[str]) -> Mask:
        """Someone who hid a seed is always left out."""
        people, is_seed = self._people, np.zeros(self._item_count, np.bool_)
        is_seed[seeds] = True
        if isinstance(exclude_seen, bool):
            named = {*people.types} if exclude_seen else set()
        else:
            named = {name.lower() for name in exclude_seen}
        is_named = [name in named and name != IMPRESSION for name in people.types]
        is_type = np.array(is_named, np.bool_) | (self._type_weights == HIDE)
        return self._by_user(
            *(
                lookalike.has_any(events.offsets, events.item, events.type, is_seed, is_type)
                for events in (people.released, people.changed)
            )
        )

    def _scores(self, seeds: Rows) -> Floats:
        people, cutoff = self._people, self._cutoff()
        none = np.zeros(len(people.changed_rows), np.bool_)
        released, changed = blocks = [
            Interests(
                *lookalike.interests(
                    *events,
                    self._type_weights,
                    left_out,
                    self._item_count,
                    cutoff,
                    lookalike.room_for(len(events.item)),
                )
            )
            for events, left_out in (
                (people.released, people.is_superseded),
                (people.changed, none),
            )
        ]
        counts = lookalike.item_counts(blocks, self._item_count)
        weights = lookalike.fit(blocks, counts, self._target(seeds, counts), seeds)
        scores = self._by_user(released.dot(weights), changed.dot(weights))
        scores *= lookalike.recency_factors(
            self._by_user(released.latest, changed.latest),
            self._by_user(np.diff(released.offsets), np.diff(changed.offsets)),
            self._by_user(released.earlier_latest, changed.earlier_latest),
            self._by_user(released.earlier_count, changed.earlier_count),
        )
        # Where `exclude_seen` lets them in, those who have shown interest in a seed come first.
        is_seed = np.zeros(self._item_count, np.float32)
        is_seed[seeds] = 1
        is_interested = self._by_user(released.dot(is_seed), changed.dot(is_seed)) > 0
        scores /= np.maximum(scores, 0).sum() / max(np.count_nonzero(scores), 1) or 1
        scores[is_interested] = scores[is_interested].clip(0) + scores.max(initial=0) + 1
        return scores

    def _target(self, seeds: Rows, counts: Floats) -> Floats:
        target, has_users = np.zeros(self._item_count, np.float32), Bitmap.of(counts > 0)
        for seed in seeds[counts[seeds] < ENOUGH_USERS].tolist():
            nearest, similarity = self._nearest(seed, has_users)
            shares = similarity - similarity.min(initial=np.inf) + 1e-6
            target[nearest] += (
                (ENOUGH_USERS - counts[seed]) * shares / shares.sum() / counts[nearest]
            )
        target[seeds] = 1
        return target

    def _nearest(self, seed: int, among: Bitmap) -> Hits:
        items = self._view.items
        with self._lock:
            (vector,) = items.vectors.take(np.array([seed], np.int32))
            if not vector.any():
                return NO_HITS
            if among.size < len(items.ids):  # Items have been put meanwhile.
                among = Bitmap.of_packed(among.bits.view(np.uint8), len(items.ids))
            (found,) = items.vectors.search([Search(vector, _NEAREST_ITEMS, Eligible(among))])
        return found.hits

    def _cutoff(self) -> int:
        """No event is before it in a log without times, which has no recency to measure."""
        blocks = self._people.released.time, self._people.changed.time
        step = 1 + sum(map(len, blocks)) // 20_000
        sample = np.concatenate([time[::step] for time in blocks])
        if self._view.release.metadata.clock is None or not len(sample):
            return -times.NEVER
        return int(np.quantile(sample, 1 - _HELD_OUT, method="lower"))

    def _by_user(self, released: NDArray[Any], changed: NDArray[Any]) -> NDArray[Any]:
        """Join a figure for the two blocks of users. The anonymous sessions are left out."""
        ids = self._people.ids
        joined = np.zeros(len(ids), released.dtype)
        joined[: ids.released_count] = released[: ids.released_count]
        joined[self._people.changed_rows] = changed
        return joined
