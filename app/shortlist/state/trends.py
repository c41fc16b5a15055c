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
from shortlist.release import Release
from shortlist.state.attributes import LiveIds
from shortlist.state.ranked_items import RankedItems
from shortlist_index.arrays import NO_ROWS, Floats, Offsets, Rows, Times, distinct, values_at
from shortlist_index.kernels.compiler import kernel
from shortlist_models.counts.popularity import SortedScores, TrendCounts, last_visits
from shortlist_models.data.dataset import Events
from shortlist_models.data.event_weights import UNDO, EventWeight, type_weights, weighed

_SCATTER = 0x2545F4914F6CDD1D
_CHECKPOINT_POSITIONS = 1024
_MOST_HALF_LIVES = 40
"""The release's trends fade no further, so that scores stay finite."""


class _Window(NamedTuple):
    """One entry for each position."""

    meaning: Floats
    """Above zero for a positive event, UNDO for an undo, and zero for anything else."""
    user: Offsets
    item: Offsets
    """Both are hashes of the ids."""
    row: Rows
    """Negative until the item is put."""
    time: Times
    value: Floats


class Trends(RankedItems):
    def __init__(self, release: Release, event_weights: Mapping[str, EventWeight]) -> None:
        self._clock, released, self.priors = (
            release.metadata.clock,
            release.trending,
            release.priors,
        )
        if self._clock and not self._clock.users_a_half_life:
            self._clock, trend, _, self.priors = _recounted(release, event_weights)
            released = SortedScores.of(trend)
            released.by_row.flags.writeable = False  # As if mapped, so that Order copies it.
        super().__init__(released)
        self._released, self._event_weights = released.by_row, event_weights
        self.user_weight = 1.0
        """What a user of now adds to a score. It grows, rather than every released score fade."""
        self._weight_of: dict[str, float] = {}
        types = np.float32, np.int64, np.int64, np.int32, np.int64, np.float32
        self._window = _Window._make(np.zeros(RECENT_EVENTS, dtype) for dtype in types)
        self._absorbed: int | None = None
        self._first = self._checkpoint = self._length = 0
        """The window holds `_length` positions from `_first` on."""
        self._visits = np.zeros(0, np.int64)

    def apply(self, changes: Changes, known: int, ids: LiveIds) -> None:
        """`known` is the position of the last update, which at first is the release's."""
        if self._clock is None:
            return
        if self._absorbed is None:
            self._absorbed = known
        head = changes.head.position
        checkpoint = self._absorbed + _last_checkpoint(head - self._absorbed)
        if is_due := checkpoint != self._checkpoint or bool(changes.retracted):
            counted_before = self._rows_in(slice(self._length))
            self._move_to(checkpoint, self._absorbed)
        self._length = head + 1 - self._first
        added = self._add(changes.recent, ids) if changes.recent else NO_ROWS
        found = self._find([item.id for item in changes.items], ids) if changes.items else NO_ROWS
        if is_due:
            retracted = np.array(changes.retracted, np.int64) - self._first
            self._window.meaning[retracted[(retracted >= 0) & (retracted < self._length)]] = 0
            self._age()
            self._score(np.append(counted_before, self._rows_in(slice(self._length))))
        elif len(added) or len(found):
            self._window.value[added] = self._values(self._window.time[added])
            self._score(np.append(found, self._rows_in(added)))

    def _move_to(self, checkpoint: int, absorbed: int) -> None:
        """Leave room for the positions up to the next checkpoint."""
        first = max(absorbed, checkpoint + _CHECKPOINT_POSITIONS - RECENT_EVENTS) + 1
        kept = max(self._first + self._length - first, 0)
        for column in self._window:
            column[:kept] = column[self._length - kept : self._length]
        self._window.meaning[kept:] = 0
        self._first, self._checkpoint = first, checkpoint

    def _add(self, recent: Sequence[Row], ids: LiveIds) -> Offsets:
        """Returns the places of those that count."""
        # zip(*recent) would make an iterator for each row, and so set off the garbage collector.
        columns = ([*map(itemgetter(column), recent)] for column in range(6))
        positions, users, items, types, times, weights = columns
        if new := [*{*types} - self._weight_of.keys()]:
            self._weight_of |= zip(
                new, type_weights(new, self._event_weights).tolist(), strict=True
            )
        event_weights = np.array([*map(self._weight_of.__getitem__, types)], np.float32)
        places = np.array(positions, np.int64) - self._first
        counts = (places >= 0) & (
            (event_weights == UNDO) | (event_weights > 0) & (np.array(weights, np.float64) > 0)
        )
        places, window = places[counts], self._window
        window.meaning[places], window.row[places] = event_weights[counts], ids.rows(items)[counts]
        window.user[places] = np.fromiter(map(hash, users), np.int64)[counts]
        window.item[places] = np.fromiter(map(hash, items), np.int64)[counts]
        window.time[places] = np.array(times, np.int64)[counts]
        return places

    def _find(self, items: Sequence[str], ids: LiveIds) -> Rows:
        """Give their rows to the events that came before these items. Returns those rows."""
        window = self._window
        places = np.flatnonzero((window.row < 0) & (window.meaning != 0))
        if not len(places):
            return NO_ROWS
        row_of = dict(zip(map(hash, items), ids.rows(items).tolist(), strict=True))
        places = places[np.isin(window.item[places], [*row_of])]
        window.row[places] = [row_of[item] for item in window.item[places].tolist()]
        return window.row[places]

    def _age(self) -> None:
        """By the users who came after the release's log, up to the checkpoint."""
        assert self._clock
        window, newest = self._window, np.array([self._clock.newest])
        is_later = (window.meaning > 0) & (window.time > newest)
        places = np.flatnonzero(is_later[: self._checkpoint + 1 - self._first])
        users = np.unique(window.user[places], return_inverse=True)[1]
        self._visits = np.append(newest, last_visits(window.time[places], users))
        self.user_weight = 2 ** min(self._clock.ages(newest, self._visits).item(), _MOST_HALF_LIVES)
        window.value[: self._length] = self._values(window.time[: self._length])

    def _values(self, times: Times) -> NDArray[np.float64]:
        assert self._clock
        if len(times) and times.min() > self._visits[-1]:  # The usual case, between checkpoints.
            return np.full(len(times), self.user_weight)
        return np.multiply(self.user_weight, np.exp2(-self._clock.ages(times, self._visits)))

    def _rows_in(self, places: slice | NDArray[np.integer]) -> Rows:
        rows = self._window.row[places]
        return rows[(rows >= 0) & (self._window.meaning[places] != 0)]

    def _score(self, rows: Rows) -> None:
        rows, window = distinct(rows), self._window
        live = _sums(rows, window.meaning[: self._length], window.user, window.row, window.value)
        self.set(rows, live + values_at(self._released, rows))


def _last_checkpoint(positions: int) -> int:
    """They come more often while there are few positions, each of which then matters more."""
    step = min(1 << max(positions.bit_length() - 5, 0), _CHECKPOINT_POSITIONS)
    return positions - positions % step


def _recounted(release: Release, event_weights: Mapping[str, EventWeight]) -> TrendCounts:
    """An older version counted every event, so one user or row may have taken its trends over."""
    offsets, item, time, type_, weight = release.histories
    users = np.repeat(np.arange(len(offsets) - 1, dtype=np.int32), np.diff(offsets))
    events = Events(users, item, time, type_, weight, release.metadata.event_types)
    return TrendCounts.of(weighed(events, event_weights), len(release.items.ids))


@kernel
def _sums(wanted: Rows, meaning: Floats, user: Offsets, row: Rows, value: Floats) -> Floats:
    """For each wanted row, the sum over users of their best event that no undo took back."""
    mask = 4095
    while mask < 4 * len(wanted):
        mask = 2 * mask + 1
    place_of = np.full(mask + 1, -1, np.int32)
    for place in range(len(wanted)):
        slot = (wanted[place] * _SCATTER >> 32) & mask
        while place_of[slot] >= 0:
            slot = (slot + 1) & mask
        place_of[slot] = place
    events, places, count = np.empty(len(meaning), np.int32), np.empty(len(meaning), np.int32), 0
    for event in range(len(meaning)):
        slot = (row[event] * _SCATTER >> 32) & mask
        while place_of[slot] >= 0 and wanted[place_of[slot]] != row[event]:
            slot = (slot + 1) & mask
        if place_of[slot] >= 0 and meaning[event] != 0:
            events[count], places[count] = event, place_of[slot]
            count += 1

    mask = 15
    while mask < 2 * count:
        mask = 2 * mask + 1
    pairs, undos = np.zeros(mask + 1, np.int64), np.zeros(mask + 1, np.int32)
    best, sums = np.zeros(mask + 1, np.float32), np.zeros(len(wanted), np.float64)
    for found in range(count - 1, -1, -1):
        event = events[found]
        pair = (user[event] + row[event] * _SCATTER) | 1
        slot = (pair >> 32) & mask
        while pairs[slot] and pairs[slot] != pair:
            slot = (slot + 1) & mask
        pairs[slot] = pair
        if meaning[event] == UNDO:
            undos[slot] += 1
        elif undos[slot]:
            undos[slot] -= 1
        elif value[event] > best[slot]:
            sums[places[found]] += value[event] - best[slot]
            best[slot] = value[event]
    return sums.astype(np.float32)
