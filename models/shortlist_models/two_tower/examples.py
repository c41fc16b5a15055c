"""Training examples: a history, and the item that the user chose next."""

from typing import NamedTuple

import numpy as np

from shortlist_index.arrays import Floats, Mask, Matrix, Offsets, Rows
from shortlist_index.errors import InputError
from shortlist_index.kernels.compiler import kernel
from shortlist_models.counts.popularity import TrendClock
from shortlist_models.data.dataset import Events
from shortlist_models.data.timeline import (
    is_discovery,
    latest_mark,
    starts_instant,
    starts_user,
    strongest_weight,
)
from shortlist_models.onnx.feeds import damped, gaps_of
from shortlist_models.two_tower.options import LogShape

PADDING = -1
WEEK_US = 7 * 86_400 * 1_000_000
WEEKS = 128
"""How many of the latest weeks have a trend of their own. Older events count as week WEEKS."""
HEAVIEST_LABEL = 10
"""In median weights, so that one order of 80,000 pieces does not swamp its batch."""
MOST_OWN_ITEMS = 2000
"""How far back, and how far into the target's basket, a user's items are kept from negatives."""


class Batch(NamedTuple):
    """A batch of examples."""

    history: Rows
    """Item rows [batch, length], oldest first, with `PADDING` on the left."""
    history_weights: Floats
    """As a server gives them, and 0 for padding."""
    gaps: Floats
    """The seconds between each event of a history and the one before it."""
    history_bounds: Offsets
    """[batch, 2]: where each user's events start among the positives, and the history ends."""
    target: Rows
    weeks_ago: Rows
    weight: Floats
    event: Offsets
    """Where each target is in the log."""

    def take(self, examples: slice) -> "Batch":
        return Batch._make(values[examples] for values in self)

    def packed(self) -> "Packing":
        """The histories in a few rows. Examples that are near in the log share their events."""
        ends, length = self.history_bounds[:, 1], self.history.shape[1]
        row_ends, left = list[int](), np.sort(ends)
        while len(left):
            row_ends.insert(0, left[-1])
            left = left[left <= left[-1] - length]
        row = np.searchsorted(row_ends, ends)
        column = length - 1 - (np.array(row_ends)[row] - ends)
        columns = column[:, None] + np.arange(1 - length, 1)
        is_kept = (columns >= 0) & (self.history != PADDING)
        source = np.full((len(row_ends), length), PADDING)
        source.ravel()[(row[:, None] * length + columns)[is_kept]] = np.flatnonzero(is_kept)
        return Packing(source, self.history_bounds[source // length, 0], row * length + column)


class Packing(NamedTuple):
    """A batch's histories as stretches of the log, which may each hold several users."""

    source: Offsets
    """[rows, length]: where each event is in the batch's flattened histories, or `PADDING`."""
    user: Offsets
    """[rows, length]: a number for each event's user."""
    latest: Offsets
    """Where each example's latest event is in the flattened rows."""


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
        self._starts_instant, self._column_of = (
            starts_instant(events),
            np.zeros(item_count, np.int32),
        )
        end = latest_mark(self._starts_instant)[targets]
        has_past = end > start
        if has_past.any() and not keeps_first:  # With none, popularity is all there is to learn.
            targets, start, end = targets[has_past], start[has_past], end[has_past]
        self._item, self._history_start, self._history_end = events.item, start, end
        self._event_weights, self._gaps = damped(events.weight), np.zeros(len(events), np.float32)
        if events.time is not None:
            self._gaps = gaps_of(events.time) * ~starts_user(events)
        self.target, self.event = events.item[targets], positives[targets]
        self.shape = LogShape(
            *(len(own) / (1 + np.count_nonzero(np.diff(own))) for own in (start, end))
        )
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

    def shuffled(self, chosen: Offsets, window: int, random: np.random.Generator) -> Offsets:
        """In random order, but the examples of each stretch of `window` events stay together."""
        if window == 1:
            return random.permutation(chosen)
        chosen, shift = np.sort(chosen), random.integers(window)
        is_first = np.diff((self._history_end[chosen] + shift) // window, prepend=-1) != 0
        place = random.permutation(len(chosen))[latest_mark(is_first)]
        return chosen[np.argsort(place, kind="stable")]

    def batch(self, chosen: Offsets, length: int) -> Batch:
        start, end = self._history_start[chosen, None], self._history_end[chosen, None]
        places = end + np.arange(-length, 0)
        is_real, places = places >= start, np.maximum(places, start)
        return Batch(
            np.where(is_real, self._item[places], PADDING),
            self._event_weights[places] * is_real,
            self._gaps[places],
            np.hstack([start, end]),
            self.target[chosen],
            self._weeks_ago[chosen],
            self._weight[chosen],
            self.event[chosen],
        )

    def own_items(self, batch: Batch, candidates: Rows) -> Matrix:
        """[batch, candidates]: 1 for an item of the user's past or of the target's basket.

        Answers leave these out, however old. As negatives, they would teach the towers that the
        items which suit a user best are the least likely.
        """
        self._column_of[candidates] = np.arange(len(candidates))
        log, bounds = (self._item, self._starts_instant), batch.history_bounds.ravel()
        return _own_items(
            *log, bounds, np.ascontiguousarray(batch.target), candidates, self._column_of
        )


@kernel
def _own_items(
    items: Rows,
    starts_instant: Mask,
    bounds: Offsets,
    targets: Rows,
    candidates: Rows,
    column_of: Rows,
) -> Matrix:
    """`column_of` holds anything for an item that is no candidate."""
    is_own = np.zeros((len(targets), len(candidates)), np.float32)
    for line, target in enumerate(targets):
        start, end = bounds[2 * line], bounds[2 * line + 1]
        for event in range(max(start, end - MOST_OWN_ITEMS), min(end + MOST_OWN_ITEMS, len(items))):
            if event > end and starts_instant[event]:
                break
            item = items[event]
            column = min(column_of[item], len(candidates) - 1)
            if candidates[column] == item != target:
                is_own[line, column] = 1
    return is_own


def in_batches(chosen: Offsets, size: int) -> list[Offsets]:
    """Of nearly equal sizes, and at most `size`."""
    return np.array_split(chosen, -(-len(chosen) // size)) if len(chosen) else []
