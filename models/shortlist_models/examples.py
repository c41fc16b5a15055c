"""Turns a log into training examples: what a user had done, and what they took up next."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shortlist_index.arrays import Mask, Offsets, Rows
from shortlist_index.errors import InputError
from shortlist_models.data.dataset import Events
from shortlist_models.timeline import is_discovery, starts_instant, starts_user

PADDING = -1
WEEK_US = 7 * 86_400 * 1_000_000
WEEKS = 128
"""How many weeks back from the newest event are told apart. Older events count as week WEEKS."""


class Batch(NamedTuple):
    """Examples, shortest history first."""

    history: Rows
    """Item rows [batch, length], oldest first, with `PADDING` on the left."""
    target: Rows
    weeks_ago: Rows


class Examples:
    """Each discovery is a target, and its history is the user's positives of earlier instants.

    A repeat is history but no target, because answers leave out seen items by default.
    """

    def __init__(self, events: Events, item_count: int) -> None:
        events = events.where(events.is_positive())
        if not len(events):
            raise InputError("The log has no positive events to learn from. Check --where.")
        targets = np.flatnonzero(is_discovery(events, item_count))
        start = _latest_mark(starts_user(events))[targets]
        end = _latest_mark(starts_instant(events))[targets]
        if (has_past := end > start).any():  # Otherwise popularity is all there is to learn.
            targets, start, end = targets[has_past], start[has_past], end[has_past]
        self._item, self._history_start, self._history_end = events.item, start, end
        self._target = events.item[targets]
        self._weeks_ago = _weeks_ago(events)[targets]
        self.target_share = np.bincount(self._target, minlength=item_count) / len(targets)
        self.has_events = np.bincount(events.item, minlength=item_count) > 0
        is_first_of_week = (np.diff(start, prepend=-1) | np.diff(self._weeks_ago, prepend=-1)) != 0
        self.weekly_users = np.bincount(self._weeks_ago[is_first_of_week], minlength=WEEKS + 1)
        self.weekly_users[WEEKS] = 0  # That is no week, but all that is older or undated.

    def __len__(self) -> int:
        return len(self._target)

    def batches(self, size: int, length: int, random: np.random.Generator) -> Iterator[Batch]:
        """Pass over the examples without end, in a new order each time, at most `size` at once."""
        while True:
            order = random.permutation(len(self))
            for chosen in np.array_split(order, -(-len(self) // size)):
                yield self._batch(chosen, length)

    def _batch(self, chosen: Offsets, length: int) -> Batch:
        lengths = self._history_end[chosen] - self._history_start[chosen]
        chosen = chosen[np.argsort(lengths, kind="stable")]
        start = self._history_start[chosen, None]
        places = self._history_end[chosen, None] + np.arange(-length, 0)
        history = np.where(places >= start, self._item[np.maximum(places, start)], PADDING)
        return Batch(history, self._target[chosen], self._weeks_ago[chosen])


def _latest_mark(marks: Mask) -> Offsets:
    """For each place, the latest marked place up to it."""
    return np.maximum.accumulate(np.where(marks, np.arange(len(marks)), 0))


def _weeks_ago(events: Events) -> Rows:
    if events.time is None:
        return np.full(len(events), WEEKS, np.int32)
    weeks: Rows = np.minimum((events.time.max() - events.time) // WEEK_US, WEEKS).astype(np.int32)
    return weeks
