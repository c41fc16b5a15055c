"""Users' events after the release: what has been read of them, and whether more has come since."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache, TTLCache
from numpy.typing import NDArray

from shortlist.journal.changes import EVENTS_PER_READ, RECENT_EVENTS, Changes
from shortlist.journal.database import Row
from shortlist.state.attributes import LiveIds
from shortlist_index.arrays import Floats, Rows, Times, Types, grown

_SHORT_CACHE_BYTES, _LONG_CACHE_BYTES = 16 << 20, 32 << 20
_BYTES_PER_EVENT, _BYTES_PER_ID, _BYTES_PER_USER = 23, 150, 2000
_SLOTS = 1 << 18
_MOST_HELD, _HELD_SECONDS = 1000, 10


class UserHistory(NamedTuple):
    """One user's events, oldest first."""

    item: Rows
    time: Times
    type: Types
    weight: Floats

    @staticmethod
    def joined(histories: "Sequence[UserHistory]") -> "UserHistory":
        if len(histories) == 1:
            return histories[0]
        return UserHistory(*map(np.concatenate, zip(*histories, strict=True)))

    def take(self, indices: NDArray[Any] | slice) -> "UserHistory":
        return UserHistory(
            self.item[indices], self.time[indices], self.type[indices], self.weight[indices]
        )


NO_EVENTS = UserHistory._make(
    np.empty(0, dtype) for dtype in (np.int32, np.int64, np.uint16, np.float32)
)


class RecentEvents:
    """One id's events after the release, in the order that they were written."""

    def __init__(self, first_position: int) -> None:
        self.first_position = self.last_position = first_position
        self.read_to = first_position
        """The position up to which none of the id's events is missing."""
        self.unknown: dict[int, str] = {}
        """The ids of the items that have no row, by the event's index."""
        self.ratings: dict[int, float] = {}
        """Likewise by index."""
        self._columns = NO_EVENTS
        """With room to grow, so that one more event does not copy them all."""
        self._length = self._items_known = 0

    def extend(self, events: Sequence[Row], ids: LiveIds, type_of: Callable[[str], int]) -> None:
        _, positions, items, types, times, weights, ratings = zip(*events, strict=True)
        if ratings.count(None) < len(ratings):
            numbered = enumerate(ratings, self._length)
            self.ratings |= {index: rating for index, rating in numbered if rating is not None}
        rows = ids.rows(items)
        self.unknown |= {
            self._length + index: items[index] for index in (rows < 0).nonzero()[0].tolist()
        }
        codes = {name: type_of(name) for name in {*types}}
        start, self._length = self._length, self._length + len(events)
        columns = self._columns = UserHistory._make(
            grown(column, self._length) for column in self._columns
        )
        added = slice(start, self._length)
        columns.item[added], columns.time[added], columns.weight[added] = rows, times, weights
        columns.type[added] = [*map(codes.__getitem__, types)]
        self.last_position = max(positions)

    def events(self, ids: LiveIds) -> UserHistory:
        events = self._columns.take(slice(self._length))
        if self.unknown and self._items_known != len(ids):  # An item may follow its first event.
            self._items_known = len(ids)
            events.item[[*self.unknown]] = ids.rows([*self.unknown.values()])
            self.unknown = {
                index: item_id for index, item_id in self.unknown.items() if events.item[index] < 0
            }
        return events

    def rating_of_each(self) -> Floats:
        ratings = np.full(self._length, np.nan, np.float32)
        ratings[[*self.ratings]] = [*self.ratings.values()]
        return ratings

    def size(self) -> int:
        entries = len(self.unknown) + len(self.ratings)
        size = _BYTES_PER_USER + _BYTES_PER_EVENT * self._length + _BYTES_PER_ID * entries
        return min(size, _LONG_CACHE_BYTES // 4)

    def is_long(self) -> bool:
        return self._length >= EVENTS_PER_READ


class RecentEventCache:
    """The journal's events of the current batch's users, and of earlier ones in LRU caches.

    Long histories have a cache of their own, so that a crowd of short ones cannot push them out.
    """

    def __init__(self, absorbed: int, ids: LiveIds) -> None:
        self._absorbed, self._ids = absorbed, ids
        self._short: LRUCache[str, RecentEvents] = LRUCache(_SHORT_CACHE_BYTES, RecentEvents.size)
        self._long: LRUCache[str, RecentEvents] = LRUCache(_LONG_CACHE_BYTES, RecentEvents.size)
        self._held: TTLCache[str, RecentEvents] = TTLCache(_MOST_HELD, _HELD_SECONDS)
        """The long histories of a batch that must be tried again. A page needs all of its users'
        at once, and would never finish if they kept pushing each other out of the cache."""
        self._in_batch: dict[str, RecentEvents] = {}
        self._last_written = np.zeros(_SLOTS, np.int64)
        """By a hash of the user: a position that none of their noted events comes after."""
        self._noted_from = absorbed
        """Anyone may have events up to this position, since those were skipped."""

    def begin_batch(self) -> None:
        self._in_batch = {}
        self._held.expire()

    def note_written(self, changes: Changes, counted: int) -> None:
        """Note who has events among the changes, which follow the position `counted`."""
        if changes.counted - RECENT_EVENTS > counted:
            self._noted_from = changes.counted - RECENT_EVENTS
        users = np.fromiter(map(hash, map(itemgetter(1), changes.recent)), np.int64)
        self._last_written[users % _SLOTS] = changes.counted

    def is_up_to_date(self, user_id: str) -> bool:
        """Whether none of the events that were noted or skipped can be missing for this id."""
        recent = self._pinned(user_id)
        written = max(self._noted_from, self._last_written.item(hash(user_id) % _SLOTS))
        return written <= (recent.read_to if recent else self._absorbed)

    def applied_for(self, user_id: str) -> int:
        """The position to read a user's events from."""
        recent = self._pinned(user_id)
        return recent.last_position if recent else self._absorbed

    def apply(
        self,
        changes: Changes,
        user_ids: Iterable[str],
        erased: Mapping[str, int],
        type_of: Callable[[str], int],
    ) -> set[str]:
        """Returns the ids that have more to read. `erased` gives the positions of tombstones."""
        unfinished: set[str] = set()
        if changes.head.position == self._absorbed:
            return unfinished
        for user_id in user_ids:
            # Events stay behind a tombstone until they are purged.
            start = max(self._absorbed, erased.get(user_id, 0))
            recent = self._in_batch.get(user_id) or RecentEvents(start)
            rows = changes.events.get(user_id, ())
            if recent.first_position < start:
                self._long.pop(user_id, None)
                self._held.pop(user_id, None)
                recent, rows = RecentEvents(start), ()
                unfinished.add(user_id)
            elif len(rows) == EVENTS_PER_READ:
                unfinished.add(user_id)
            else:
                recent.read_to = changes.head.position
            if visible := [row for row in rows if row[1] > start]:
                recent.extend(visible, self._ids, type_of)
            self._in_batch[user_id] = recent
            if recent.is_long():
                self._short.pop(user_id, None)
            (self._long if recent.is_long() else self._short)[user_id] = recent
        if unfinished:
            self._held.update(pair for pair in self._in_batch.items() if pair[1].is_long())
        return unfinished

    def of(self, user_id: str) -> RecentEvents | None:
        recent = self._in_batch.get(user_id)
        return recent if recent and recent.last_position > recent.first_position else None

    def _pinned(self, user_id: str) -> RecentEvents | None:
        """What is cached for an id. It stays for this batch, whatever the caches drop."""
        for cache in (self._long, self._short, self._held):
            if user_id in cache:
                return self._in_batch.setdefault(user_id, cache[user_id])
        return self._in_batch.get(user_id)
