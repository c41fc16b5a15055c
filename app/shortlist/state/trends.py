"""Trends as of now: the release's, plus the journal's latest events.

Only a fixed window of positions counts, so that every worker has the same trends, whenever it
started, and none replays the journal. The window moves, and its events age, at checkpoints whose
positions all workers agree on.
"""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shortlist.journal.changes import RECENT_EVENTS, Changes
from shortlist.journal.database import Row
from shortlist.journal.records import StoredItem
from shortlist.release import Release
from shortlist.state.attributes import LiveIds
from shortlist.state.ranked_items import RankedItems
from shortlist_index.arrays import NO_ROWS, Floats, Offsets, Rows, Times, distinct, values_at
from shortlist_index.kernels.compiler import kernel
from shortlist_index.kernels.hash_table import EMPTY, hash_table, slot_of
from shortlist_models.counts.popularity import SortedScores, TrendCounts, last_visits
from shortlist_models.data.dataset import Events
from shortlist_models.data.event_weights import UNDO, EventWeight, type_weights, weighed
from shortlist_models.data.ratings import is_cancelled, yields_to_rating

_HASH_MULTIPLIER = 0x2545F4914F6CDD1D
_CHECKPOINT_POSITIONS = 1024
_MAX_HALF_LIVES = 40
"""The release's trends fade no further, so that scores stay finite."""


class _Window(NamedTuple):
    """The journal's latest events, as columns with one entry for each position."""

    type_weight: Floats
    """Above zero for a positive event, UNDO for an undo, and zero for anything else."""
    user: Offsets
    item: Offsets
    """Both are hashes of the ids."""
    row: Rows
    """Negative until the item is put."""
    time: Times
    value: Floats
    rating: Floats
    """NaN unless it is a rating that a low one can cancel."""


class Trends(RankedItems):
    """The items in order of their trend: a time-decayed count of the users who liked them."""

    def __init__(self, release: Release, event_weights: Mapping[str, EventWeight]) -> None:
        self._clock, self.priors = release.metadata.clock, release.priors
        released = release.trending
        if self._clock and not self._clock.users_a_half_life:
            self._clock, trend, _, self.priors = _recounted(release, event_weights)
            released = SortedScores.of(trend)
            released.by_row.flags.writeable = False  # As if mapped, so that RankedItems copies it.
        super().__init__(released)
        self._released, self._event_weights = released.by_row, event_weights
        self.user_weight = 1.0
        """What one new user adds to a score. It grows, so that old scores need not be decayed."""
        self._weight_of: dict[str, float] = {}
        types = np.float32, np.int64, np.int64, np.int32, np.int64, np.float32, np.float32
        self._window = _Window._make(np.zeros(RECENT_EVENTS, dtype) for dtype in types)
        self._window.rating[:] = np.nan
        self._rating_scale = release.metadata.rating_scale
        self._absorbed: int | None = None
        self._first = self._checkpoint = self._length = 0
        """The window holds `_length` positions from `_first` on."""
        self._visits = np.zeros(0, np.int64)

    def apply(self, changes: Changes, since: int, ids: LiveIds) -> None:
        """`since` is the position that was counted up to, which at first is the release's."""
        if self._clock is None:
            return
        if self._absorbed is None:
            self._absorbed = since
        checkpoint = self._absorbed + _last_checkpoint(changes.counted - self._absorbed)
        if is_due := checkpoint != self._checkpoint or bool(changes.retracted):
            counted_before = self._rows_in(slice(self._length))
            self._move_to(checkpoint, self._absorbed)
        self._length = changes.counted + 1 - self._first
        added = self._add(changes.recent, ids) if changes.recent else NO_ROWS
        found = self._resolve_rows(changes.items, ids) if changes.items else NO_ROWS
        if any(event[-1] is not None for event in changes.recent):
            found = np.append(found, self._apply_ratings(changes.recent))
        if is_due:
            retracted = np.array(changes.retracted, np.int64) - self._first
            self._window.type_weight[retracted[(retracted >= 0) & (retracted < self._length)]] = 0
            self._age()
            self._score(np.append(counted_before, self._rows_in(slice(self._length))))
        elif len(added) or len(found):
            self._window.value[added] = self._values(self._window.time[added])
            self._score(np.append(found, self._rows_in(added)))

    def _move_to(self, checkpoint: int, absorbed: int) -> None:
        """Slide the window, leaving room for the positions up to the next checkpoint."""
        first = max(absorbed, checkpoint + _CHECKPOINT_POSITIONS - RECENT_EVENTS) + 1
        kept = max(self._first + self._length - first, 0)
        for column in self._window:
            column[:kept] = column[self._length - kept : self._length]
        self._window.type_weight[kept:], self._window.rating[kept:] = 0, np.nan
        self._first, self._checkpoint = first, checkpoint

    def _add(self, recent: Sequence[Row], ids: LiveIds) -> Offsets:
        """Put events in the window, and return the indices of those that count."""
        # zip(*recent) would make an iterator for each row, and so set off the garbage collector.
        columns = ([*map(itemgetter(column), recent)] for column in range(6))
        positions, users, items, types, times, weights = columns
        if new := [*{*types} - self._weight_of.keys()]:
            self._weight_of |= zip(
                new, type_weights(new, self._event_weights).tolist(), strict=True
            )
        event_weights = np.array([*map(self._weight_of.__getitem__, types)], np.float32)
        indices = np.array(positions, np.int64) - self._first
        is_counted = (indices >= 0) & (
            (event_weights == UNDO) | (event_weights > 0) & (np.array(weights, np.float64) > 0)
        )
        indices, window = indices[is_counted], self._window
        window.type_weight[indices] = event_weights[is_counted]
        window.row[indices] = ids.rows(items)[is_counted]
        window.user[indices] = np.fromiter(map(hash, users), np.int64)[is_counted]
        window.item[indices] = np.fromiter(map(hash, items), np.int64)[is_counted]
        window.time[indices] = np.array(times, np.int64)[is_counted]
        return indices

    def _apply_ratings(self, recent: Sequence[Row]) -> Rows:
        """Stop counting low ratings, and the ratings that they cancel. Returns their rows."""
        rated = [event for event in recent if event[-1] is not None and event[0] >= self._first]
        yields = yields_to_rating([event[3] for event in rated], self._event_weights)
        window = self._window
        indices = np.array([event[0] - self._first for event in rated], np.int64)[yields]
        window.rating[indices] = np.array([event[-1] for event in rated], np.float32)[yields]
        users = np.array([hash(event[1]) for event in rated], np.int64)
        window.user[indices] = users[yields]
        window.item[indices] = np.array([hash(event[2]) for event in rated], np.int64)[yields]
        own = np.flatnonzero(window.rating >= 0)
        own = own[np.isin(window.user[own], users)]
        pairs = window.user[own] + window.item[own] * _HASH_MULTIPLIER
        cancelled = own[is_cancelled(pairs, window.rating[own], self._rating_scale)]
        rows = self._rows_in(cancelled)
        window.type_weight[cancelled] = 0
        return rows

    def _resolve_rows(self, written: Sequence[StoredItem], ids: LiveIds) -> Rows:
        """Fill in the rows of events that arrived before their items. Returns those rows."""
        window = self._window
        indices = np.flatnonzero((window.row < 0) & (window.type_weight != 0))
        if not len(indices):
            return NO_ROWS
        items = [item.id for item in written]
        row_of = dict(zip(map(hash, items), ids.rows(items).tolist(), strict=True))
        indices = indices[np.isin(window.item[indices], [*row_of])]
        window.row[indices] = [row_of[item] for item in window.item[indices].tolist()]
        return window.row[indices]

    def _age(self) -> None:
        """Decay the events. Time is measured in users who came after the release's log ended."""
        assert self._clock
        window, newest = self._window, np.array([self._clock.newest])
        is_later = (window.type_weight > 0) & (window.time > newest)
        indices = np.flatnonzero(is_later[: self._checkpoint + 1 - self._first])
        users = np.unique(window.user[indices], return_inverse=True)[1]
        self._visits = np.append(newest, last_visits(window.time[indices], users))
        self.user_weight = 2 ** min(self._clock.ages(newest, self._visits).item(), _MAX_HALF_LIVES)
        window.value[: self._length] = self._values(window.time[: self._length])

    def _values(self, times: Times) -> NDArray[np.float64]:
        assert self._clock
        if len(times) and times.min() > self._visits[-1]:  # The usual case, between checkpoints.
            return np.full(len(times), self.user_weight)
        return np.multiply(self.user_weight, np.exp2(-self._clock.ages(times, self._visits)))

    def _rows_in(self, indices: slice | NDArray[np.integer]) -> Rows:
        rows = self._window.row[indices]
        return rows[(rows >= 0) & (self._window.type_weight[indices] != 0)]

    def _score(self, rows: Rows) -> None:
        rows, window = distinct(rows), self._window
        weights = window.type_weight[: self._length]
        live = _sums(rows, weights, window.user, window.row, window.value)
        self.set(rows, live + values_at(self._released, rows))


def _last_checkpoint(positions: int) -> int:
    """Checkpoints are closer together while there are few events, as each then matters more."""
    step = min(1 << max(positions.bit_length() - 5, 0), _CHECKPOINT_POSITIONS)
    return positions - positions % step


def _recounted(release: Release, event_weights: Mapping[str, EventWeight]) -> TrendCounts:
    """Count trends again for an old release, which counted events instead of distinct users."""
    offsets, item, time, type_, weight = release.histories
    users = np.repeat(np.arange(len(offsets) - 1, dtype=np.int32), np.diff(offsets))
    events = Events(users, item, time, type_, weight, release.metadata.event_types)
    return TrendCounts.of(weighed(events, event_weights), len(release.items.ids))


@kernel
def _sums(wanted: Rows, type_weight: Floats, user: Offsets, row: Rows, value: Floats) -> Floats:
    """For each wanted row, the sum over users of their best event that no undo took back."""
    # Spare slots make a miss quick, and most events miss.
    slots, count = hash_table(wanted, max(len(wanted), 1000)), 0
    events, indices = np.empty((2, len(type_weight)), np.int32)
    for event in range(len(type_weight) if len(wanted) else 0):
        index = slots[slot_of(slots, wanted, row[event])]
        if index != EMPTY and type_weight[event] != 0:
            events[count], indices[count] = event, index
            count += 1

    mask = 15
    while mask < 2 * count:
        mask = 2 * mask + 1
    pairs, undos = np.zeros(mask + 1, np.int64), np.zeros(mask + 1, np.int32)
    best, sums = np.zeros(mask + 1, np.float32), np.zeros(len(wanted), np.float64)
    for found in range(count - 1, -1, -1):
        event = events[found]
        pair = (user[event] + row[event] * _HASH_MULTIPLIER) | 1
        slot = (pair >> 32) & mask
        while pairs[slot] and pairs[slot] != pair:
            slot = (slot + 1) & mask
        pairs[slot] = pair
        if type_weight[event] == UNDO:
            undos[slot] += 1
        elif undos[slot]:
            undos[slot] -= 1
        elif value[event] > best[slot]:
            sums[indices[found]] += value[event] - best[slot]
            best[slot] = value[event]
    return sums.astype(np.float32)
