"""Training examples: a history, and the item that the user chose next."""

from typing import NamedTuple

import numpy as np

from shortlist_index.arrays import Floats, Offsets, Rows
from shortlist_index.errors import InputError
from shortlist_models.counts.popularity import TrendClock
from shortlist_models.data.dataset import Events
from shortlist_models.data.timeline import (
    is_discovery,
    latest_mark,
    starts_instant,
    starts_user,
    strongest_weight,
)
from shortlist_models.onnx.feeds import damped

PADDING = -1
WEEK_US = 7 * 86_400 * 1_000_000
WEEKS = 128
"""How many of the latest weeks have a trend of their own. Older events count as week WEEKS."""
HEAVIEST_LABEL = 10
"""In median weights, so that one order of 80,000 pieces does not swamp its batch."""


class Batch(NamedTuple):
    """A batch of examples, shortest history first."""

    history: Rows
    """Item rows [batch, length], oldest first, with `PADDING` on the left."""
    history_weights: Floats
    """As a server gives them, and 0 for padding."""
    target: Rows
    weeks_ago: Rows
    weight: Floats
    event: Offsets
    """Where each target is in the log."""


class Examples:
    """The training examples of a log.

    A user's first positive for an item is a target, and their earlier positives are its history.
    A repeat is history but no target, because answers leave out seen items by default. Its weight
    still counts: an item that was viewed and then bought weighs as a purchase.
    """

    def __init__(
        self,
        events: Events,
        item_count: int,
        keeps_first: bool = False,
        week_end: int | None = None,
    ) -> None:
        """`keeps_first` keeps the targets with no history. `week_end` is that of an earlier run."""
        positives = np.flatnonzero(events.is_positive())
        if not len(positives):
            raise InputError("The log has no positive events to learn from. Check --where.")
        events = events.where(events.is_positive())
        targets = np.flatnonzero(is_discovery(events, item_count))
        start = latest_mark(starts_user(events))[targets]
        end = latest_mark(starts_instant(events))[targets]
        has_past = end > start
        if has_past.any() and not keeps_first:  # With none, popularity is all there is to learn.
            targets, start, end = targets[has_past], start[has_past], end[has_past]
        self._item, self._history_start, self._history_end = events.item, start, end
        self._event_weights = damped(events.weight)
        self.target, self.event = events.item[targets], positives[targets]
        self.has_events = np.bincount(events.item, minlength=item_count) > 0
        weight = strongest_weight(events, item_count)[targets]
        self._weight = np.minimum(weight, HEAVIEST_LABEL * np.median(weight.astype(np.float64)))
        self._weight = (self._weight / self._weight.max()).astype(np.float32)

        self.week_end, self._weeks_ago = week_end, np.full(len(targets), WEEKS, np.int32)
        if events.time is not None:
            newest = TrendClock.of(events.time, events.user).newest
            # Weeks keep their bounds from run to run, and the newest holds 7 to 14 days.
            self.week_end = newest - (0 if week_end is None else (newest - week_end) % WEEK_US)
            self._weeks_ago[:] = np.clip(
                (self.week_end - events.time[targets]) // WEEK_US, 0, WEEKS
            )
        is_first_of_week = (np.diff(start, prepend=-1) | np.diff(self._weeks_ago, prepend=-1)) != 0
        self.weekly_users = np.bincount(self._weeks_ago[is_first_of_week], minlength=WEEKS + 1)
        self.weekly_users[WEEKS] = 0  # That is no week, but all that is older or undated.

    def __len__(self) -> int:
        return len(self.target)

    def history_lengths(self, chosen: Offsets) -> Offsets:
        return self._history_end[chosen] - self._history_start[chosen]

    def batch(self, chosen: Offsets, length: int) -> Batch:
        chosen = chosen[np.argsort(self.history_lengths(chosen), kind="stable")]
        start = self._history_start[chosen, None]
        places = self._history_end[chosen, None] + np.arange(-length, 0)
        history = np.where(places >= start, self._item[np.maximum(places, start)], PADDING)
        weights = self._event_weights[np.maximum(places, start)] * (places >= start)
        target, event = self.target[chosen], self.event[chosen]
        return Batch(history, weights, target, self._weeks_ago[chosen], self._weight[chosen], event)


def in_batches(chosen: Offsets, size: int) -> list[Offsets]:
    """Of nearly equal sizes, and at most `size`."""
    return np.array_split(chosen, -(-len(chosen) // size)) if len(chosen) else []
