"""Turns a log into training examples: what a user had done, and what they took up next."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shortlist_index.arrays import Mask, Offsets, Rows
from shortlist_index.errors import InputError
from shortlist_models.data.dataset import Events
from shortlist_models.timeline import is_discovery, starts_instant, starts_user

PADDING = -1


class Batch(NamedTuple):
    """Item rows of examples, shortest history first."""

    history: Rows
    """[batch, length], oldest first, with `PADDING` on the left."""
    targets: Rows
    """[batch, 1 + later]: a discovery of the next instant, then some from that instant on."""


class Examples:
    """One example for each discovery that has a past. Seen items are not served by default."""

    def __init__(self, events: Events, item_count: int) -> None:
        events = events.where(events.is_positive())
        if not len(events):
            raise InputError("The log has no positive events to learn from. Check --where.")
        self._item = events.item
        self._discoveries = np.flatnonzero(is_discovery(events, item_count))
        self._user_start = _run_starts(starts_user(events))[self._discoveries]
        self._history_end = _run_starts(starts_instant(events))[self._discoveries]
        has_past = self._history_end > self._user_start
        self._anchors = np.flatnonzero(has_past if has_past.any() else ~has_past)
        targets = self._item[self._discoveries[self._anchors]]
        self.target_share = np.bincount(targets, minlength=item_count) / len(targets)
        self.has_events = np.bincount(self._item, minlength=item_count) > 0

    def __len__(self) -> int:
        return len(self._anchors)

    def batches(
        self, size: int, length: int, later: int, random: np.random.Generator
    ) -> Iterator[Batch]:
        """Pass over the examples without end, in a new order each time."""
        while True:
            order = random.permutation(self._anchors)
            for start in range(0, len(order) - size + 1, size):
                yield self._batch(order[start : start + size], length, later, random)

    def _batch(
        self, anchors: Offsets, length: int, later: int, random: np.random.Generator
    ) -> Batch:
        lengths = self._history_end[anchors] - self._user_start[anchors]
        anchors = anchors[np.argsort(lengths, kind="stable")]
        start, end = self._user_start[anchors, None], self._history_end[anchors, None]
        places = end + np.arange(-length, 0)
        history = np.where(places >= start, self._item[np.maximum(places, start)], PADDING)
        first = np.searchsorted(self._history_end, end)
        stop = np.searchsorted(self._user_start, start, side="right")
        drawn = random.integers(first, stop, (len(anchors), later))
        return Batch(history, self._item[self._discoveries[np.hstack([anchors[:, None], drawn])]])


def _run_starts(starts: Mask) -> Offsets:
    """For each place, the latest marked place up to it."""
    return np.maximum.accumulate(np.where(starts, np.arange(len(starts)), 0))
