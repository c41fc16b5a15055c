"""The users of a View, and what each has done."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shortlist.release import Release
from shortlist_index import times
from shortlist_index.arrays import NO_ROWS, Floats, Rows, Times
from shortlist_index.compiled import kernel
from shortlist_index.errors import InputError
from shortlist_models.data.dataset import IMPRESSION

ExcludeSeen = bool | list[str] | Mapping[str, bool | str]
_ALWAYS = -times.NEVER


class Past(NamedTuple):
    history: Rows
    """The items of positive events, oldest first."""
    seen: Rows


NO_PAST = Past(NO_ROWS, NO_ROWS)


class Users:
    def __init__(self, release: Release) -> None:
        self.catalogue = release.users
        self.ids = release.users.ids
        self._histories = release.histories
        self._types = release.about.event_types
        self._seen_by_default = self._since({name: name != IMPRESSION for name in self._types})

    def past(self, row: int, exclude_seen: ExcludeSeen) -> Past:
        seen_since = self._seen_by_default if exclude_seen is True else self._since(exclude_seen)
        if row < 0:
            return NO_PAST
        offsets, item, time, type_, weight = self._histories
        return Past(*_split(item, time, type_, weight, offsets[row], offsets[row + 1], seen_since))

    def _since(self, exclude_seen: ExcludeSeen) -> Times:
        """For each event type, the time from which such an event makes its item seen."""
        if not isinstance(exclude_seen, Mapping):
            exclude_seen = dict.fromkeys(exclude_seen or (), True)  # type: ignore[arg-type]
        since = {name.lower(): _start_of(name, span) for name, span in exclude_seen.items()}
        return np.array([since.get(name, times.NEVER) for name in self._types], np.int64)


def _start_of(name: str, span: bool | str) -> int:
    if isinstance(span, bool):
        return _ALWAYS if span else times.NEVER
    try:
        return times.now() - times.parse_span(span)
    except ValueError as error:
        raise InputError(f"`exclude_seen.{name}`: {error}.") from None


@kernel
def _split(
    item: Rows,
    time: Times,
    type_: NDArray[np.uint8],
    weight: Floats,
    start: int,
    end: int,
    seen_since: Times,
) -> tuple[Rows, Rows]:
    history, seen = np.empty(end - start, np.int32), np.empty(end - start, np.int32)
    history_count = seen_count = 0
    for event in range(start, end):
        history[history_count] = seen[seen_count] = item[event]
        history_count += weight[event] > 0
        seen_count += time[event] >= seen_since[type_[event]]
    return history[:history_count], seen[:seen_count]
