"""The users of a View, and what each has done."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from shortlist.release import Release
from shortlist.schema import ExcludeSeen
from shortlist_index import times
from shortlist_index.arrays import NO_ROWS, Floats, Rows, Times, Types
from shortlist_index.compiled import kernel
from shortlist_index.errors import InputError
from shortlist_models.data.dataset import IMPRESSION
from shortlist_models.meanings import HIDE, UNDO, Meaning, standing, type_weights

_ALWAYS = -times.NEVER


class Trail(NamedTuple):
    """One user's events, oldest first."""

    item: Rows
    time: Times
    type: Types
    weight: Floats


class Past(NamedTuple):
    history: Rows
    """The items of positive events, oldest first."""
    seen: Rows
    """Those that `exclude_seen` names, and those that the user hid."""


NO_PAST = Past(NO_ROWS, NO_ROWS)


class Users:
    def __init__(self, release: Release, meanings: Mapping[str, Meaning]) -> None:
        self.catalogue = release.users
        self.ids = release.users.ids
        self._histories = release.histories
        self._types = release.about.event_types
        self._type_weights = type_weights(self._types, meanings)
        self._has_undo = UNDO in self._type_weights
        self._seen_by_default = self._since({name: name != IMPRESSION for name in self._types})

    def trail(self, row: int) -> Trail | None:
        """The events that stand: an undo is left out, with the event that it took back."""
        if row < 0:
            return None
        offsets, item, time, type_, weight = self._histories
        span = slice(offsets[row], offsets[row + 1])
        trail = Trail(item[span], time[span], type_[span], weight[span])
        if self._has_undo and UNDO in (type_weight := self._type_weights.take(trail.type)):
            stands = standing(trail.item, trail.weight, type_weight)
            return Trail(*(column[stands] for column in trail))
        return trail

    def past(self, trail: Trail | None, exclude_seen: ExcludeSeen) -> Past:
        seen_since = self._seen_by_default if exclude_seen is True else self._since(exclude_seen)
        return Past(*_split(*trail, self._type_weights, seen_since)) if trail else NO_PAST

    def bought(self, trail: Trail | None) -> Rows:
        """The items of the weightiest type of event, oldest first, less any that are hidden."""
        if not trail:
            return NO_ROWS
        type_weight = self._type_weights[trail.type]
        is_purchase = (type_weight == self._type_weights.max()) & (type_weight * trail.weight > 0)
        return trail.item[is_purchase & ~np.isin(trail.item, trail.item[type_weight == HIDE])]

    def _since(self, exclude_seen: ExcludeSeen) -> Times:
        """For each event type, the time from which such an event makes its item seen."""
        if not isinstance(exclude_seen, Mapping):
            exclude_seen = dict.fromkeys(exclude_seen or (), True)  # type: ignore[arg-type]
        since = {name.lower(): _start_of(name, span) for name, span in exclude_seen.items()}
        starts = np.array([since.get(name, times.NEVER) for name in self._types], np.int64)
        starts[self._type_weights == HIDE] = _ALWAYS
        return starts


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
