"""The users of a View, and what each has done."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from shortlist.api.schema import ExcludeSeen
from shortlist.journal.changes import Changes
from shortlist.journal.records import StoredUser
from shortlist.release import Release
from shortlist.state.attributes import LiveIds
from shortlist.state.recent_events import NO_EVENTS, RecentEventCache, RecentEvents, UserHistory
from shortlist_index import times
from shortlist_index.arrays import NO_ROWS, Floats, Mask, Rows, Times, Types
from shortlist_index.catalogue.ids import UNKNOWN
from shortlist_index.errors import InputError
from shortlist_index.kernels.compiler import kernel
from shortlist_models.data.dataset import IMPRESSION
from shortlist_models.data.event_weights import (
    HIDE,
    UNDO,
    EventWeight,
    buying_types,
    concerns_order,
    is_purchase,
    standing,
    type_weights,
)
from shortlist_models.data.ratings import is_cancelled, yields_to_rating
from shortlist_models.onnx.feeds import damped

_CACHED_RECORD_ENTRIES = 50_000
_ALWAYS = -times.NEVER
_SAMPLED_EVENTS = 100_000


class User(NamedTuple):
    """One user's record and events, merged from the release, the journal and any aliases."""

    id: str | None = None
    """The user's own id, even if the request named an alias."""
    row: int = UNKNOWN
    events: UserHistory | None = None
    """All their events. An item that is not in the catalogue has a negative row."""
    written: Mapping[str, Any] = {}
    """The fields that were put."""
    follows: Sequence[str] = ()
    aliases: Sequence[str] = ()
    unknown_items: Sequence[str] = ()
    """The ids of the items with negative rows, in the order of the events."""


NOBODY = User()


class Past(NamedTuple):
    """What a user's events mean for one request: a history for the model, and items to exclude."""

    history: Rows
    """The items of positive events, oldest first."""
    weights: Floats
    times: Times
    """0 for an event that has none."""
    seen: Rows
    """Those that `exclude_seen` names, and those that the user hid."""


NO_PAST = Past(NO_ROWS, NO_EVENTS.weight, NO_EVENTS.time, NO_ROWS)


class Users:
    """The users of the release, plus the journal's records for those of the latest batch."""

    def __init__(
        self,
        release: Release,
        journal_identity: str | None,
        items: LiveIds,
        event_weights: Mapping[str, EventWeight],
    ) -> None:
        self.catalogue, self.ids = release.users, release.users.ids
        self._histories, self._items = release.histories, items
        self._absorbed = release.metadata.lineage.absorbed_of(journal_identity)
        self._event_weights = event_weights
        self._ratings, self._rating_scale = release.ratings, release.metadata.rating_scale
        self._buying_types = buying_types(_usual_types(release), event_weights)
        self.merged = release.metadata.lineage.wholly_absorbed_of(journal_identity)
        """The position up to which the release has decided between its users file and writes."""
        self.types: list[str] = []
        self._codes: dict[str, int] = {}
        self._add_types(release.metadata.event_types)
        self.recent_events = RecentEventCache(self._absorbed, items)
        self._groups: dict[str, list[StoredUser]] = {}
        """The records of the batch's users, each with their aliases'."""
        self._cached_groups: LRUCache[str, list[StoredUser]] = LRUCache(
            _CACHED_RECORD_ENTRIES, _entries
        )
        self._person_position = 0
        """The position of the latest write to any user's record, as of which those are cached."""

    def begin_batch(self, user_ids: Collection[str], is_current: bool) -> Collection[str]:
        """Returns the users to read: all of them, unless the View is known to be current."""
        self.recent_events.begin_batch()
        self._groups = {}
        if not is_current:
            return user_ids
        return [user_id for user_id in user_ids if not self._load_cached(user_id)]

    def _load_cached(self, user_id: str) -> bool:
        """Take a user from the caches, and return whether those held everything."""
        if not self._person_position:
            return self.recent_events.is_up_to_date(user_id)
        if (group := self._cached_groups.get(user_id)) is None:
            return False
        if group:
            self._groups[user_id] = group
        return all(map(self.recent_events.is_up_to_date, _ids_in(group, user_id)))

    def apply(self, changes: Changes, user_ids: Collection[str]) -> set[str]:
        """Returns those of these users whose events have not all been read yet."""
        if changes.head.person_position != self._person_position:
            self._person_position = changes.head.person_position
            self._cached_groups = LRUCache(_CACHED_RECORD_ENTRIES, _entries)
        erased: dict[str, int] = {}
        for user_id in user_ids:
            self._groups.pop(user_id, None)
            if group := changes.user_groups.get(user_id, []):
                self._groups[user_id] = group
                if len(group) == 1:  # A tombstone has no id of its own.
                    group[0].id = user_id
                erased |= {member.id or "": member.erased_position for member in group}
            if self._person_position:
                self._cached_groups[user_id] = group
        unfinished = self.recent_events.apply(changes, {*user_ids, *erased}, erased, self.code_of)
        return unfinished and {
            user_id
            for user_id in user_ids
            if not unfinished.isdisjoint(_ids_in(self._groups.get(user_id), user_id))
        }

    def find(self, user_id: str) -> User:
        group = self._groups.get(user_id)
        if group is None and self.recent_events.of(user_id) is None:
            row = self.ids.rows([user_id]).item()
            return User(user_id, row, self.released_events(row))
        members = sorted(group or [StoredUser("", "", user_id)], key=_owner_first)
        names = [member.id or "" for member in members]
        is_erased = [member.erased_position > self._absorbed for member in members]
        rows = np.where(is_erased, UNKNOWN, self.ids.rows(names)).tolist()
        recents = [recent for name in names if (recent := self.recent_events.of(name))]
        histories = [*filter(None, map(self.released_events, rows))]
        histories += [recent.events(self._items) for recent in recents]
        fields = members[0].fields.items()
        written = {name: field.value for name, field in fields if field.position > self.merged}
        record = written, members[0].follows, names[1:]
        if not histories:
            return User(names[0], rows[0], None, *record)
        events = UserHistory.joined(histories)
        if any(recent.ratings for recent in recents):
            events = self._with_ratings_applied(events, rows, recents)
        unknown = [item_id for recent in recents for item_id in recent.unknown.values()]
        if (events.time[1:] < events.time[:-1]).any():
            ranks = events.time[events.item < 0].argsort(kind="stable").tolist()
            events = events.take(events.time.argsort(kind="stable"))
            unknown = [unknown[rank] for rank in ranks]
        return User(names[0], rows[0], events, *record, unknown)

    def _with_ratings_applied(
        self, events: UserHistory, rows: Sequence[int], recents: Sequence[RecentEvents]
    ) -> UserHistory:
        """`events` are those of the release's user `rows`, and then the recent ones."""
        offsets = self._histories.offsets
        spans = [slice(offsets[row], offsets[row + 1]) for row in rows if row >= 0]
        parts = [] if self._ratings is None else [self._ratings[span] for span in spans]
        known = np.concatenate([*parts, *(recent.rating_of_each() for recent in recents)])
        ratings = np.full(len(events.item), np.nan, np.float32)
        ratings[-len(known) :] = known
        order = events.time.argsort(kind="stable")
        cancelled = order[is_cancelled(events.item[order], ratings[order], self._rating_scale)]
        weight = events.weight.copy()
        weight[cancelled[self._yields_to_rating[events.type[cancelled]]]] = 0
        return events._replace(weight=weight)

    def identities(self, user_id: str) -> dict[str, int]:
        """The user's id and then their aliases, each with the position of its erasure, or 0."""
        if (group := self._groups.get(user_id)) is None:
            return {user_id: 0}
        return {
            member.id or "": member.erased_position for member in sorted(group, key=_owner_first)
        }

    def released_events(self, row: int) -> UserHistory | None:
        if row < 0:
            return None
        offsets, item, time, type_, weight = self._histories
        span = slice(offsets[row], offsets[row + 1])
        return UserHistory(item[span], time[span], type_[span], weight[span])

    def value(self, row: int, written: Mapping[str, Any], name: str) -> Any:
        """What was written for a user wins over the users file."""
        if name in written or row < 0 or name not in self.catalogue.fields:
            return written.get(name)
        return self.catalogue.column(name)[row].as_py()

    def standing(self, user: User) -> UserHistory | None:
        """The events on known items, less each undo and the event that it took back."""
        events = user.events
        if events and user.unknown_items:
            events = events.take(events.item >= 0)
        if events and self._has_undo and UNDO in self._type_weights.take(events.type):
            return events.take(self.is_standing(events))
        return events

    def is_standing(self, events: UserHistory) -> Mask:
        weights, is_order = self._type_weights[events.type], self._concerns_order[events.type]
        return standing(events.item, events.weight, weights, is_order)

    def past(self, events: UserHistory | None, exclude_seen: ExcludeSeen) -> Past:
        seen_since = self._seen_by_default if exclude_seen is True else self._cutoffs(exclude_seen)
        if not events:
            return NO_PAST
        history, weights, times, seen = _split(*events, self._type_weights, seen_since)
        if len(seen) > len(self._items):  # A crawler's are mostly repeats, and slow to hash.
            is_seen = np.zeros(len(self._items), np.bool_)
            is_seen[seen] = True
            seen = np.flatnonzero(is_seen).astype(np.int32)
        return Past(history, weights, times, seen)

    def bought(self, events: UserHistory | None) -> Rows:
        """The items of the events that count as buying, oldest first, less any that are hidden."""
        if not events:
            return NO_ROWS
        type_weight = self._type_weights[events.type]
        is_bought = self._is_buying[events.type] & (type_weight * events.weight > 0)
        bought, hidden = events.item[is_bought], events.item[type_weight == HIDE]
        return bought[~np.isin(bought, hidden)] if len(hidden) else bought

    def shown(self, events: UserHistory | None) -> Rows:
        """The items of the impressions."""
        return events.item[events.type == self._codes.get(IMPRESSION, -1)] if events else NO_ROWS

    def code_of(self, name: str) -> int:
        if name not in self._codes:
            self._add_types([name])
        return self._codes[name]

    def _add_types(self, names: Sequence[str]) -> None:
        self.types += names
        self._codes = {name: code for code, name in enumerate(self.types)}
        self._type_weights = type_weights(self.types, self._event_weights)
        self._is_buying = np.array(
            [name in self._buying_types or is_purchase(name) for name in self.types], np.bool_
        )
        self._yields_to_rating = yields_to_rating(self.types, self._event_weights)
        self._concerns_order = concerns_order(self.types, self._buying_types)
        self._has_undo = UNDO in self._type_weights
        self._seen_by_default = self._cutoffs({name: name != IMPRESSION for name in self.types})

    def _cutoffs(self, exclude_seen: ExcludeSeen) -> Times:
        """For each event type, the time from which such an event makes its item seen."""
        if not isinstance(exclude_seen, Mapping):
            names = [] if isinstance(exclude_seen, bool) else exclude_seen
            exclude_seen = dict.fromkeys(names, True)
        since = {name.lower(): _start_of(name, span) for name, span in exclude_seen.items()}
        starts = np.array([since.get(name, times.NEVER) for name in self.types], np.int64)
        starts[self._type_weights == HIDE] = _ALWAYS
        return starts


def _usual_types(release: Release) -> Sequence[str]:
    """The release's event types, less those that only one user has."""
    histories, names = release.histories, release.metadata.event_types
    sample = np.arange(0, len(histories.type), 1 + len(histories.type) // _SAMPLED_EVENTS)
    users, types = histories.offsets.searchsorted(sample, "right"), histories.type[sample]
    one_of_its_users = np.zeros(len(names), users.dtype)
    one_of_its_users[types] = users
    return [names[code] for code in np.unique(types[users != one_of_its_users[types]])] or names


def _ids_in(group: Sequence[StoredUser] | None, user_id: str) -> list[str]:
    return [member.id or "" for member in group] if group else [user_id]


def _entries(group: Sequence[StoredUser]) -> int:
    """Roughly its size in memory, in units of 150 bytes."""
    fields = (len(repr(written)) // 10 for member in group for written in member.fields.values())
    size = 1 + sum(4 + len(member.follows) for member in group) + sum(fields)
    return min(size, _CACHED_RECORD_ENTRIES)


def _owner_first(user: StoredUser) -> tuple[bool, str | None]:
    return user.digest != user.owner, user.id


def _start_of(name: str, span: bool | str) -> int:
    if isinstance(span, bool):
        return _ALWAYS if span else times.NEVER
    try:
        return times.now() - times.parse_span(span)
    except ValueError as error:
        raise InputError(f"`exclude_seen.{name}`: {error}.") from None


@kernel
def _split(
    item: Rows, time: Times, type_: Types, weight: Floats, type_weights: Floats, seen_since: Times
) -> tuple[Rows, Floats, Times, Rows]:
    history, seen = np.empty(len(item), np.int32), np.empty(len(item), np.int32)
    weights, times = np.empty(len(item), np.float32), np.empty(len(item), np.int64)
    count = seen_count = 0
    for event in range(len(item)):
        history[count] = seen[seen_count] = item[event]
        weights[count], times[count] = weight[event] * type_weights[type_[event]], time[event]
        count += weight[event] > 0 and type_weights[type_[event]] > 0
        seen_count += time[event] >= seen_since[type_[event]]
    return history[:count], damped(weights[:count]), times[:count], seen[:seen_count]
