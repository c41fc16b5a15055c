"""Marks on a log: where users and instants begin, and where a user first takes up an item."""

import numpy as np

from shortlist_index.arrays import Floats, Mask, Rows
from shortlist_index.compiled import lazy_kernel
from shortlist_models.data.dataset import Events


def starts_user(events: Events) -> Mask:
    return np.diff(events.user, prepend=np.int32(-1)) != 0


def starts_instant(events: Events) -> Mask:
    """A user's events of one time, such as a basket, are one instant, and have no order."""
    if events.time is None:
        return np.ones(len(events), np.bool_)
    starts = starts_user(events)
    starts[1:] |= events.time[1:] != events.time[:-1]
    return starts


def is_discovery(events: Events, item_count: int) -> Mask:
    """Mark each user's first positive event for each item."""
    return _mark_first(events.user, events.item, events.is_positive(), item_count)


@lazy_kernel
def _mark_first(user: Rows, item: Rows, is_positive: Mask, item_count: int) -> Mask:
    latest_user = np.full(item_count, -1, np.int32)
    is_first = np.zeros(len(user), np.bool_)
    for event in range(len(user)):
        if is_positive[event] and latest_user[item[event]] != user[event]:
            latest_user[item[event]] = user[event]
            is_first[event] = True
    return is_first


def strongest_weight(events: Events, item_count: int) -> Floats:
    """For each event, the largest weight of it and of that user's later events on that item."""
    return _largest_from_here(events.user, events.item, events.weight, item_count)


@lazy_kernel
def _largest_from_here(user: Rows, item: Rows, weight: Floats, item_count: int) -> Floats:
    next_event = np.full(item_count, -1, np.int64)
    largest = weight.copy()
    for event in range(len(user) - 1, -1, -1):
        later = next_event[item[event]]
        if later >= 0 and user[later] == user[event]:
            largest[event] = max(largest[event], largest[later])
        next_event[item[event]] = event
    return largest
