"""The order of a log: where users and instants begin, and how its future is held out.

Events of one time are never split between the two sides.
"""

from typing import Literal

import numpy as np

from shortlist_index.arrays import Floats, Mask, Offsets, Rows
from shortlist_index.kernels.compiler import lazy_kernel
from shortlist_models.data.dataset import Events

LONGEST_PAUSE_IN_A_VISIT = 30 * 60 * 1_000_000
"""In microseconds."""


def starts_user(events: Events) -> Mask:
    return np.diff(events.user, prepend=np.int32(-1)) != 0


def starts_instant(events: Events) -> Mask:
    """A user's events of one time, such as a basket, are one instant, and have no order."""
    if events.time is None:
        return np.ones(len(events), np.bool_)
    starts = starts_user(events)
    starts[1:] |= events.time[1:] != events.time[:-1]
    return starts


def starts_visit(events: Events, user_count: int) -> Mask:
    """A visit ends at a long pause. An anonymous session, or a user with no times, is one."""
    starts = starts_user(events)
    if events.time is not None:
        is_paused = np.diff(events.time) > LONGEST_PAUSE_IN_A_VISIT
        starts[1:] |= is_paused & (events.user[1:] < user_count)
    return starts


def latest_mark(marks: Mask) -> Offsets:
    """For each place, the latest marked place up to it."""
    return np.maximum.accumulate(np.where(marks, np.arange(len(marks)), 0))


def is_discovery(events: Events, item_count: int) -> Mask:
    """Mark each user's first positive event for each item."""
    return mark_first(events.user, events.item, events.is_positive(), item_count)


@lazy_kernel
def mark_first(user: Rows, item: Rows, is_positive: Mask, item_count: int) -> Mask:
    """Mark the first positive event for each item in each run of one user, or of one visit."""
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


Split = Literal["time", "last"]

HELD_SHARE = 0.1


def latest_share(events: Events, share: float = HELD_SHARE) -> Mask:
    """Mark the events after the time by which all but that share of the positives had happened."""
    assert events.time is not None
    times = events.time[events.is_positive()]
    if not len(times):
        return np.zeros(len(events), np.bool_)
    return events.time > np.quantile(times, 1 - share, method="lower")


def each_users_last(events: Events, item_count: int) -> Mask:
    """Mark each user's events from the instant of their last new item, if they had one before.

    If all that followed their first instant were repeats, the last of those is marked.
    """
    if not len(events):
        return np.zeros(0, np.bool_)
    instant, is_new = np.cumsum(starts_instant(events)), is_discovery(events, item_count)
    starts = np.flatnonzero(starts_user(events))
    last = np.maximum.reduceat(np.where(is_new, instant, 0), starts)
    first = np.minimum.reduceat(np.where(is_new, instant, instant[-1] + 1), starts)
    last_repeat = np.maximum.reduceat(np.where(events.is_positive(), instant, 0), starts)
    last = np.where(first < last, last, last_repeat)
    cut = np.where(first < last, last, instant[-1] + 1)
    return instant >= np.repeat(cut, np.diff(starts, append=len(events)))


def hold_out(events: Events, item_count: int, split: Split) -> Mask:
    return latest_share(events) if split == "time" else each_users_last(events, item_count)
