"""The users of a View, and what each has done."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shortlist.journal.entries import PersonState
from shortlist.journal.reading import Update
from shortlist.release import Release
from shortlist.schema import ExcludeSeen
from shortlist.state.attributes import LiveIds
from shortlist.state.tails import Tails, Trail
from shortlist_index import times
from shortlist_index.arrays import NO_ROWS, Floats, Rows, Times, Types
from shortlist_index.catalogue.ids import UNKNOWN
from shortlist_index.compiled import kernel
from shortlist_index.errors import InputError
from shortlist_models.data.dataset import IMPRESSION
from shortlist_models.meanings import (
    HIDE,
    UNDO,
    Meaning,
    buying_types,
    is_purchase,
    standing,
    type_weights,
)

_ALWAYS = -times.NEVER
_SAMPLED_EVENTS = 100_000


class User(NamedTuple):
    id: str | None = None
    """Of the user, even if the request named an alias."""
    row: int = UNKNOWN
    events: Trail | None = None
    """All of them. An item that has no row is negative."""
    written: Mapping[str, Any] = {}
    """The fields that were put."""
    follows: Sequence[str] = ()
    aliases: Sequence[str] = ()
    unknown_items: Sequence[str] = ()
    """The ids of those items, in the order of the events."""


NOBODY = User()


class Past(NamedTuple):
    history: Rows
    """The items of positive events, oldest first."""
    seen: Rows
    """Those that `exclude_seen` names, and those that the user hid."""


NO_PAST = Past(NO_ROWS, NO_ROWS)


class Users:
    """Of the journal it knows only the users of the latest batch."""

    def __init__(
        self, release: Release, absorbed: int, items: LiveIds, meanings: Mapping[str, Meaning]
    ) -> None:
        self.catalogue, self.ids = release.users, release.users.ids
        self._histories, self._absorbed, self._items = release.histories, absorbed, items
        self._meanings = meanings
        self._buying_types = buying_types(_usual_types(release), meanings)
        self._merged = absorbed if release.about.lineage.is_complete else 0
        """The position up to which the release has decided between its users file and writes."""
        self.types: list[str] = []
        self._codes: dict[str, int] = {}
        self._add_types(release.about.event_types)
        self.tails = Tails(absorbed, items)
        self._people: Mapping[str, list[PersonState]] = {}

    def absorb(self, update: Update) -> set[str]:
        """Returns the users of the batch whose events have not all been read yet."""
        self._people = update.people
        for asked, group in update.people.items():
            if len(group) == 1:  # A tombstone has no id of its own.
                group[0].id = asked
        groups = self._people.values()
        erased = {it.id or "": it.erased_position for group in groups for it in group}
        unfinished = self.tails.absorb(update.events, erased, self.code_of)
        return unfinished | {
            asked
            for asked, group in self._people.items()
            if any(it.id in unfinished for it in group)
        }

    def find(self, user_id: str) -> User:
        group = self._people.get(user_id)
        if group is None and self.tails.of(user_id) is None:
            row = self.ids.rows([user_id]).item()
            return User(user_id, row, self.released_events(row))
        members = sorted(group or [PersonState("", "", user_id)], key=_owner_first)
        names = [it.id or "" for it in members]
        is_erased = [it.erased_position > self._absorbed for it in members]
        rows = np.where(is_erased, UNKNOWN, self.ids.rows(names)).tolist()
        tails = [tail for name in names if (tail := self.tails.of(name))]
        trails = [*filter(None, map(self.released_events, rows))]
        trails += [tail.trail(self._items) for tail in tails]
        fields = members[0].fields.items()
        written = {name: it.value for name, it in fields if it.position > self._merged}
        record = written, members[0].follows, names[1:]
        if not trails:
            return User(names[0], rows[0], None, *record)
        events = Trail.joined(trails)
        unknown = [it for tail in tails for it in tail.unknown.values()]
        if (events.time[1:] < events.time[:-1]).any():
            ranks = events.time[events.item < 0].argsort(kind="stable").tolist()
            events = events.at(events.time.argsort(kind="stable"))
            unknown = [unknown[at] for at in ranks]
        return User(names[0], rows[0], events, *record, unknown)

    def identities(self, user_id: str) -> dict[str, int]:
        """The user's id and then their aliases, each with the position of its erasure, or 0."""
        if (group := self._people.get(user_id)) is None:
            return {user_id: 0}
        return {it.id or "": it.erased_position for it in sorted(group, key=_owner_first)}

    def released_events(self, row: int) -> Trail | None:
        if row < 0:
            return None
        offsets, item, time, type_, weight = self._histories
        span = slice(offsets[row], offsets[row + 1])
        return Trail(item[span], time[span], type_[span], weight[span])

    def value(self, row: int, written: Mapping[str, Any], name: str) -> Any:
        """What was written for a user wins over the users file."""
        if name in written or row < 0 or name not in self.catalogue.fields:
            return written.get(name)
        return self.catalogue.column(name)[row].as_py()

    def standing(self, user: User) -> Trail | None:
        """The events on known items, less each undo and the event that it took back."""
        trail = user.events
        if trail and user.unknown_items:
            trail = trail.at(trail.item >= 0)
        if trail and self._has_undo and UNDO in (weights := self._type_weights.take(trail.type)):
            return trail.at(standing(trail.item, trail.weight, weights))
        return trail

    def past(self, trail: Trail | None, exclude_seen: ExcludeSeen) -> Past:
        seen_since = self._seen_by_default if exclude_seen is True else self._since(exclude_seen)
        if not trail:
            return NO_PAST
        history, seen = _split(*trail, self._type_weights, seen_since)
        if len(seen) > len(self._items):  # A crawler's are mostly repeats, and slow to hash.
            is_seen = np.zeros(len(self._items), np.bool_)
            is_seen[seen] = True
            seen = np.flatnonzero(is_seen).astype(np.int32)
        return Past(history, seen)

    def bought(self, trail: Trail | None) -> Rows:
        """The items of the events that count as buying, oldest first, less any that are hidden."""
        if not trail:
            return NO_ROWS
        type_weight = self._type_weights[trail.type]
        is_bought = self._is_buying[trail.type] & (type_weight * trail.weight > 0)
        return trail.item[is_bought & ~np.isin(trail.item, trail.item[type_weight == HIDE])]

    def shown(self, trail: Trail | None) -> Rows:
        """The items of the impressions."""
        return trail.item[trail.type == self._codes.get(IMPRESSION, -1)] if trail else NO_ROWS

    def code_of(self, name: str) -> int:
        if name not in self._codes:
            self._add_types([name])
        return self._codes[name]

    def _add_types(self, names: Sequence[str]) -> None:
        self.types += names
        self._codes = {name: code for code, name in enumerate(self.types)}
        self._type_weights = type_weights(self.types, self._meanings)
        self._is_buying = np.array(
            [name in self._buying_types or is_purchase(name) for name in self.types], np.bool_
        )
        self._has_undo = UNDO in self._type_weights
        self._seen_by_default = self._since({name: name != IMPRESSION for name in self.types})

    def _since(self, exclude_seen: ExcludeSeen) -> Times:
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
    histories, names = release.histories, release.about.event_types
    sample = np.arange(0, len(histories.type), 1 + len(histories.type) // _SAMPLED_EVENTS)
    users, types = histories.offsets.searchsorted(sample, "right"), histories.type[sample]
    one_of_its_users = np.zeros(len(names), users.dtype)
    one_of_its_users[types] = users
    return [names[code] for code in np.unique(types[users != one_of_its_users[types]])] or names


def _owner_first(person: PersonState) -> tuple[bool, str | None]:
    return person.digest != person.owner, person.id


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
) -> tuple[Rows, Rows]:
    history, seen = np.empty(len(item), np.int32), np.empty(len(item), np.int32)
    history_count = seen_count = 0
    for event in range(len(item)):
        history[history_count] = seen[seen_count] = item[event]
        history_count += weight[event] > 0 and type_weights[type_[event]] > 0
        seen_count += time[event] >= seen_since[type_[event]]
    return history[:history_count], seen[:seen_count]
