"""Users' events from the journal, as arrays. Only the long ones are kept between batches."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from shortlist.journal.database import Row
from shortlist.journal.reading import EVENTS_A_READ
from shortlist.state.attributes import LiveIds
from shortlist.state.growing import grown
from shortlist_index.arrays import Floats, Rows, Times, Types

_CACHE_BYTES = 32 << 20
_KEPT_FROM_EVENTS = 20
_BYTES_AN_EVENT, _BYTES_AN_ID, _BYTES_A_TAIL = 23, 150, 2000


class Trail(NamedTuple):
    """One user's events, oldest first."""

    item: Rows
    time: Times
    type: Types
    weight: Floats

    @staticmethod
    def joined(trails: "Sequence[Trail]") -> "Trail":
        if len(trails) == 1:
            return trails[0]
        return Trail(*map(np.concatenate, zip(*trails, strict=True)))

    def at(self, places: NDArray[Any] | slice) -> "Trail":
        return Trail(self.item[places], self.time[places], self.type[places], self.weight[places])


_NO_EVENTS = Trail._make(np.empty(0, it) for it in (np.int32, np.int64, np.uint16, np.float32))


class Tail:
    """One id's events after the release, in the order that they were written."""

    def __init__(self, first_position: int) -> None:
        self.first_position = self.last_position = first_position
        self.unknown: dict[int, str] = {}
        """The ids of the items that have no row, by the event's place."""
        self._columns = _NO_EVENTS
        """With room to grow, so that one more event does not copy them all."""
        self._length = self._items_known = 0

    def extend(self, events: Sequence[Row], ids: LiveIds, type_of: Callable[[str], int]) -> None:
        _, positions, items, types, times, weights = zip(*events, strict=True)
        rows = ids.rows(items)
        self.unknown |= {self._length + at: items[at] for at in (rows < 0).nonzero()[0].tolist()}
        codes = {name: type_of(name) for name in {*types}}
        start, self._length = self._length, self._length + len(events)
        columns = self._columns = Trail._make(grown(it, self._length) for it in self._columns)
        added = slice(start, self._length)
        columns.item[added], columns.time[added], columns.weight[added] = rows, times, weights
        columns.type[added] = [*map(codes.__getitem__, types)]
        self.last_position = max(positions)

    def trail(self, ids: LiveIds) -> Trail:
        trail = self._columns.at(slice(self._length))
        if self.unknown and self._items_known != len(ids):  # An item may follow its first event.
            self._items_known = len(ids)
            trail.item[[*self.unknown]] = ids.rows([*self.unknown.values()])
            self.unknown = {at: it for at, it in self.unknown.items() if trail.item[at] < 0}
        return trail

    def size(self) -> int:
        size = _BYTES_A_TAIL + _BYTES_AN_EVENT * self._length + _BYTES_AN_ID * len(self.unknown)
        return min(size, _CACHE_BYTES // 4)

    def is_long(self) -> bool:
        return self._length >= _KEPT_FROM_EVENTS


class Tails:
    def __init__(self, absorbed: int, ids: LiveIds) -> None:
        self._absorbed, self._ids = absorbed, ids
        self._kept: LRUCache[str, Tail] = LRUCache(_CACHE_BYTES, Tail.size)
        self._of_batch: dict[str, Tail] = {}

    def begin(self) -> None:
        self._of_batch = {}

    def known_of(self, user_id: str) -> int:
        """The position to read from. Asking holds on to the tail for this batch."""
        if user_id in self._kept:
            tail = self._of_batch[user_id] = self._kept[user_id]
            return tail.last_position
        return self._absorbed

    def absorb(
        self,
        events: Mapping[str, list[Row]],
        erased: Mapping[str, int],
        type_of: Callable[[str], int],
    ) -> set[str]:
        """Returns the ids that have more to read. `erased` gives the positions of tombstones."""
        unfinished = set()
        for user_id, position in erased.items():
            if user_id in self._of_batch and self._of_batch[user_id].first_position < position:
                del self._of_batch[user_id]
                self._kept.pop(user_id, None)
                unfinished.add(user_id)
        for user_id in events.keys() - unfinished:
            rows = events[user_id]
            if len(rows) == EVENTS_A_READ:
                unfinished.add(user_id)
            # Events stay behind a tombstone until they are purged.
            start = max(self._absorbed, erased.get(user_id, 0))
            tail = self._of_batch.setdefault(user_id, Tail(start))
            if standing := [row for row in rows if row[1] > start]:
                tail.extend(standing, self._ids, type_of)
            if tail.is_long() or user_id in unfinished:
                self._kept[user_id] = tail
        return unfinished

    def of(self, user_id: str) -> Tail | None:
        tail = self._of_batch.get(user_id)
        return tail if tail and tail.last_position > tail.first_position else None
