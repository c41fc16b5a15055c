"""Trends as of now: the release's, plus the journal's latest events.

Only a fixed number of positions count, so that every worker has the same trends, whenever it
started, and none replays the journal.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shortlist.journal.database import Row
from shortlist.journal.reading import RECENT_EVENTS
from shortlist.release import Release
from shortlist.state.attributes import LiveIds
from shortlist.state.orders import Order
from shortlist_models.meanings import UNDO, Meaning, type_weights


@dataclass(slots=True)
class _Counted:
    position: int
    pair: tuple[str, int]
    """The user's id and the item's row."""
    value: float


class Trends(Order):
    def __init__(self, release: Release, meanings: Mapping[str, Meaning]) -> None:
        super().__init__(release.trending)
        self._released, self._clock = release.trending.by_row, release.about.clock
        self._meanings = meanings
        self._window: deque[_Counted] = deque()
        self._by_pair: dict[tuple[str, int], list[_Counted]] = {}
        self._sums: dict[int, tuple[int, float]] = {}
        """By row: how many events are counted, and what they add up to."""

    def absorb(self, recent: Sequence[Row], head: int, ids: LiveIds) -> None:
        if self._clock is None:
            return
        touched = self._count(recent, ids) if recent else set()
        while self._window and self._window[0].position <= head - RECENT_EVENTS:
            oldest = self._window.popleft()
            if (own := self._by_pair.get(oldest.pair)) and own[0] is oldest:
                touched.add(self._uncount(oldest.pair, 0))
        rows = np.fromiter(touched, np.int32, len(touched))
        scores = np.array([self._sums.get(row, (0, 0.0))[1] for row in touched])
        is_released = rows < len(self._released)
        scores[is_released] += self._released[rows[is_released]]
        self.set(rows, scores.astype(np.float32))

    def _count(self, recent: Sequence[Row], ids: LiveIds) -> set[int]:
        assert self._clock
        positions, users, items, types, times, weights = zip(*recent, strict=True)
        names = [*{*types}]
        meaning = dict(zip(names, type_weights(names, self._meanings).tolist(), strict=True))
        rows, values = ids.rows(items).tolist(), self._clock.decay(np.array(times)).tolist()
        touched = set()
        for position, user, row, name, weight, value in zip(
            positions, users, rows, types, weights, values, strict=True
        ):
            if row >= 0 and meaning[name] > 0 and weight > 0:
                self._window.append(counted := _Counted(position, (user, row), value))
                self._by_pair.setdefault(counted.pair, []).append(counted)
                count, total = self._sums.get(row, (0, 0.0))
                self._sums[row] = count + 1, total + value
                touched.add(row)
            elif meaning[name] == UNDO and (user, row) in self._by_pair:
                touched.add(self._uncount((user, row), -1))
        return touched

    def _uncount(self, pair: tuple[str, int], which: int) -> int:
        own, row = self._by_pair[pair], pair[1]
        value = own.pop(which).value
        if not own:
            del self._by_pair[pair]
        count, total = self._sums.pop(row)
        if count > 1:
            self._sums[row] = count - 1, max(total - value, 0)
        return row
