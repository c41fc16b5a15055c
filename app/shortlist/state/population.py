"""All of a home's users, with their events and fields. An audience is drawn from them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow.compute as pc

from shortlist.api.schema import ERASED_PREFIX
from shortlist.journal import activity
from shortlist.journal.journal import Journal
from shortlist.journal.records import WrittenValue, user_digest
from shortlist.release import Histories
from shortlist.state.attributes import Attributes, LiveIds
from shortlist.state.filters import Filters
from shortlist.state.recent_events import NO_EVENTS, UserHistory
from shortlist.state.view import View
from shortlist_index.arrays import NO_ROWS, Mask, Offsets, Rows, Times
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_models.data.ratings import is_low, yields_to_rating

_USERS_AT_ONCE = 250

Step = TypeVar("Step")
Sliced = TypeVar("Sliced", Rows, list[int])


class Population:
    """The release's users, with the journal's events, logins, fields and erasures applied.

    A user's events are in `released`, unless `is_superseded` marks them. Then they are in
    `changed`, joined with their aliases' and the journal's. The release's arrays are not copied.
    """

    def __init__(
        self, view: View, item_count: int, journal: Journal, answering: AbstractContextManager[Any]
    ) -> None:
        """`answering` is the View's lock. It is not held, since what is read here never changes."""
        self._answering = answering
        self._view, self._digest = view, partial(user_digest, journal.identity)
        self.ids = LiveIds(view.release.users.ids)
        self.types = [*view.release.metadata.event_types]
        self.released = view.release.histories

        head, self._erased = journal.head().position, dict[str, int]()
        """By digest: the position of each erasure since the release."""
        self._written: dict[int, dict[str, WrittenValue]] = {}
        """By row: the fields of the users who have one that the release lacks."""
        self._merged = view.users.merged
        rows, owners = self._read_records(journal)
        users, events = self._read_events(journal, head, item_count)
        self._owner = np.arange(len(self.ids), dtype=np.int32)
        self._owner[rows] = owners
        self._is_known = np.zeros(len(self.ids), np.bool_)
        """Whether the journal has the id, so that any erasure of it has been applied here."""
        self._is_known[rows] = self._is_known[users] = True
        self._restarted = self._erased_among(self._is_known.nonzero()[0].astype(np.int32))
        """Users who were erased since the release, and have come back."""
        self.changed_rows, self.changed, self.is_superseded = self._joined(users, events)

    def matching(self, filter: Mapping[str, Any]) -> Mask:
        """Mark the users whose fields match. An alias is no user."""
        release, size = self._view.release, len(self.ids)
        is_user = ~self._is_alias()
        is_blank = pc.starts_with(release.users.column("id"), ERASED_PREFIX)
        is_user[: len(is_blank)] &= ~is_blank.to_numpy(zero_copy_only=False)
        if not filter:
            return is_user
        attributes = Attributes(release.users, release.field_types["users"], self.ids)
        filters = Filters(attributes, Bitmap.of(is_user[: len(release.users)]))
        cleared = dict.fromkeys({*attributes.fields} - {"id"}, WrittenValue(None, 1, 0))
        for row in self._restarted.tolist():
            attributes.write(row, cleared, 0)
        for some in self._slices([*self._written]):
            for row in some:
                attributes.write(row, self._written[row], self._merged)
        changed = {*self._written, *self._restarted.tolist(), *range(len(release.users), size)}
        filters.apply(np.array(sorted(changed), np.int32), Bitmap.of(is_user))
        is_match = np.zeros(size, np.bool_)
        is_match[filters.allowed(filter).rows()] = True
        return is_match

    @property
    def erased_count(self) -> int:
        """The most users that `standing` can leave out."""
        return len(self._erased)

    def standing(self, rows: Rows) -> Iterator[list[tuple[int, str]]]:
        """The rows and ids of those users who have not been erased, in slices.

        A tombstone has only a hash of its id, so this is for the few rows that are to be returned.
        """
        for some in self._slices(rows):
            pairs = zip(some.tolist(), self.ids.ids(some.tolist()), strict=True)
            yield [
                (row, user_id)
                for row, user_id in pairs
                if not self._erased or self._is_known[row] or not self._erased_at(user_id)
            ]

    def _slices(self, entries: Sliced) -> Iterator[Sliced]:
        starts = self._paced(range(0, len(entries), _USERS_AT_ONCE))
        return (entries[start : start + _USERS_AT_ONCE] for start in starts)

    def _paced(self, steps: Iterable[Step]) -> Iterator[Step]:
        """Wait out any batch of requests before each step, or it would queue for the GIL often."""
        for step in steps:
            with self._answering:
                pass
            yield step

    def _add(self, user_ids: Sequence[str]) -> Rows:
        """The row of each id, which is a new row if need be."""
        self.ids.add([*dict.fromkeys(user_ids)])
        return self.ids.rows(user_ids)

    def _read_records(self, journal: Journal) -> tuple[Rows, Rows]:
        """The rows of the ids that have a record, and those of the users whom they belong to."""
        row_of, owner_of = dict[str, int](), dict[int, str]()
        for users in self._paced(activity.stored_users(journal)):
            for user in users:
                if user.erased_position > self._view.absorbed:
                    self._erased[user.digest] = user.erased_position
            named = [user for user in users if user.id]
            rows = self._add([user.id or "" for user in named]).tolist()
            for row, user in zip(rows, named, strict=True):
                row_of[user.digest], owner_of[row] = row, user.owner
                if any(field.position > self._merged for field in user.fields.values()):
                    self._written[row] = user.fields
        # An owner may be missing only if a login was written between two slices.
        owners = (row_of.get(owner, row) for row, owner in owner_of.items())
        return np.fromiter(owner_of, np.int32), np.fromiter(owners, np.int32)

    def _erased_at(self, user_id: str) -> int:
        return self._erased.get(self._digest(user_id), 0)

    def _erased_among(self, rows: Rows) -> Rows:
        if not self._erased:
            return NO_ROWS
        ids = (user_id for some in self._slices(rows) for user_id in self.ids.ids(some.tolist()))
        return rows[np.fromiter(map(self._erased_at, ids), np.int64) > 0]

    def _read_events(
        self, journal: Journal, head: int, item_count: int
    ) -> tuple[Rows, UserHistory]:
        """The events after the release, with the row of the id that each was posted under."""
        view, users, parts = self._view, [NO_ROWS], [NO_EVENTS]
        for rows in self._paced(activity.actions(journal, view.absorbed, head)):
            if self._erased:  # Events stay behind a tombstone until they are purged.
                rows = [row for row in rows if row[0] > self._erased_at(row[1])]
            if not rows:
                continue
            _, user_ids, item_ids, names, times, weights, ratings = zip(*rows, strict=True)
            self.types += sorted({*names} - {*self.types})
            code_of = {name: code for code, name in enumerate(self.types)}
            events = UserHistory(
                view.items.ids.rows(item_ids),
                np.array(times, np.int64),
                np.array([code_of[name] for name in names], np.uint16),
                np.array(weights, np.float32),
            )
            is_disliked = is_low(np.array(ratings, np.float32), view.release.metadata.rating_scale)
            if is_disliked.any():
                yields = yields_to_rating(self.types, view.config.events)
                events.weight[is_disliked & yields[events.type]] = 0
            is_on_item = (events.item >= 0) & (events.item < item_count)
            users.append(self._add(user_ids)[is_on_item])
            parts.append(events.take(is_on_item))
        return np.concatenate(users), UserHistory.joined(parts)

    def _joined(self, users: Rows, events: UserHistory) -> tuple[Rows, Histories, Mask]:
        """The users whom the journal changes, their whole histories, and the rows they replace."""
        size, released_count = len(self.ids), self.ids.released_count
        is_changed = np.zeros(size, np.bool_)
        is_changed[self._owner[users]] = is_changed[self._owner[self._restarted]] = True
        is_changed[self._owner[:released_count][self._is_alias()[:released_count]]] = True
        is_superseded = np.zeros(len(self.released.offsets) - 1, np.bool_)
        is_superseded[:released_count] = is_changed[self._owner[:released_count]]

        kept = np.setdiff1d(is_superseded.nonzero()[0], self._restarted, assume_unique=True)
        starts, lengths = self.released.offsets[kept], np.diff(self.released.offsets)[kept]
        indices = np.arange(lengths.sum()) + (starts - lengths.cumsum() + lengths).repeat(lengths)
        events = UserHistory.joined([UserHistory(*self.released[1:]).take(indices), events])
        owners = self._owner[np.concatenate([kept.repeat(lengths), users])]
        order = _by_user_and_time(owners, events.time)
        rows = is_changed.nonzero()[0].astype(np.int32)
        offsets = np.append(owners[order].searchsorted(rows), len(order))
        return rows, Histories(offsets, *events.take(order)), is_superseded

    def _is_alias(self) -> Mask:
        return self._owner != np.arange(len(self._owner))


def _by_user_and_time(users: Rows, times: Times) -> Offsets:
    """A stable order. Most users' events are in time order already, and `lexsort` is slow."""
    order = users.argsort(kind="stable")
    users, times = users[order], times[order]
    is_late = (times[1:] < times[:-1]) & (users[1:] == users[:-1])
    unsorted = np.isin(users, users[1:][is_late]).nonzero()[0]
    order[unsorted] = order[unsorted][np.lexsort((times[unsorted], users[unsorted]))]
    return order
