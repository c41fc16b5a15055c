"""Trends as of now: the release's, plus the journal's latest events.

Only a fixed number of positions count, so that every worker has the same trends, whenever it
started, and none replays the journal.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from shortlist.journal.database import Row
from shortlist.journal.reading import RECENT_EVENTS, Update
from shortlist.release import Release
from shortlist.state.attributes import LiveIds
from shortlist.state.growing import grown
from shortlist.state.orders import Order
from shortlist_index.arrays import NO_ROWS, Offsets, Rows
from shortlist_models.meanings import UNDO, Meaning, standing, type_weights

_SLOT = np.dtype(
    [("position", "i8"), ("pair", "i8"), ("item", "i8"), ("value", "f8"), ("row", "i4")], align=True
)
"""A positive event. `pair` is a hash of its user and item, and position 0 marks a free slot.

Until its item is put, its row is negative, and it waits under the hash `item`.
"""


class Trends(Order):
    def __init__(self, release: Release, meanings: Mapping[str, Meaning]) -> None:
        super().__init__(release.trending)
        self._released, self._clock = release.trending.by_row, release.about.clock
        self._meanings = meanings
        self._weight_of: dict[str, float] = {}
        self._window = np.zeros(RECENT_EVENTS, _SLOT)
        """A ring: an event's slot is its position, modulo the length."""
        self._counts, self._sums = np.zeros(0, np.int32), np.zeros(0)

    def absorb(self, update: Update, known: int, ids: LiveIds) -> None:
        """`known` is the position of the last update."""
        if self._clock is None:
            return
        self._counts, self._sums = grown(self._counts, len(ids)), grown(self._sums, len(ids))
        head = update.head.position
        passed = np.arange(max(known, head - RECENT_EVENTS), head) + 1 - RECENT_EVENTS
        touched = [self._drop(passed)]
        if update.retracted:
            touched.append(self._drop(np.array(update.retracted)))
        if update.items:
            touched.append(self._count_waiting([it.id for it in update.items], ids))
        if update.recent:
            touched += self._count(update.recent, ids)
        rows = np.concatenate(touched)
        # Rounding must leave no trace of an item whose events have all passed.
        scores = self._sums[rows] = self._sums[rows].clip(0) * (self._counts[rows] > 0)
        is_released = rows < len(self._released)
        scores[is_released] += self._released[rows[is_released]]
        self.set(rows, scores.astype(np.float32))

    def _count(self, recent: Sequence[Row], ids: LiveIds) -> list[Rows]:
        assert self._clock
        positions, users, items, types, times, weights = zip(*recent, strict=True)
        if new := [*{*types} - self._weight_of.keys()]:
            self._weight_of |= zip(new, type_weights(new, self._meanings).tolist(), strict=True)
        meanings = np.array([*map(self._weight_of.__getitem__, types)], np.float32)
        events = np.empty(len(recent), _SLOT)
        events["position"], events["row"] = positions, ids.rows(items)
        events["pair"] = [*map(hash, zip(users, items, strict=True))]
        events["item"], events["value"] = [*map(hash, items)], self._clock.decay(np.array(times))
        counted = events[(meanings > 0) & (np.array(weights) > 0)]
        self._window[counted["position"] % RECENT_EVENTS] = counted
        rows = self._tally(counted["row"], counted["value"], 1)
        return [rows, self._undo(events[meanings == UNDO])] if UNDO in meanings else [rows]

    def _count_waiting(self, items: Sequence[str], ids: LiveIds) -> Rows:
        slots = np.flatnonzero((self._window["row"] < 0) & (self._window["position"] > 0))
        if not len(slots):
            return NO_ROWS
        row_of = dict(zip(map(hash, items), ids.rows(items).tolist(), strict=True))
        slots = slots[np.isin(self._window["item"][slots], [*row_of])]
        self._window["row"][slots] = [row_of[it] for it in self._window["item"][slots].tolist()]
        return self._tally(self._window["row"][slots], self._window["value"][slots], 1)

    def _undo(self, undos: NDArray[np.void]) -> Rows:
        is_involved = np.isin(self._window["pair"], undos["pair"]) & (self._window["position"] > 0)
        events = np.concatenate([self._window[is_involved], undos])
        order = events["position"].argsort()
        is_undo, events = order >= len(events) - len(undos), events[order]
        meanings = np.where(is_undo, UNDO, 1).astype(np.float32)
        stands = standing(events["pair"], np.ones_like(meanings), meanings)
        return self._drop(events["position"][~stands & ~is_undo])

    def _drop(self, positions: Offsets) -> Rows:
        """Stop counting what their slots hold, unless it came after them."""
        slots = positions % RECENT_EVENTS
        held = self._window["position"][slots]
        slots = slots[(held > 0) & (held <= positions)]
        self._window["position"][slots] = 0
        return self._tally(self._window["row"][slots], self._window["value"][slots], -1)

    def _tally(self, rows: Rows, values: NDArray[np.float64], sign: int) -> Rows:
        """Returns the rows that changed."""
        rows, values = rows[rows >= 0], values[rows >= 0]
        np.add.at(self._counts, rows, np.int32(sign))
        np.add.at(self._sums, rows, sign * values)
        return rows
