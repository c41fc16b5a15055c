"""Holding out the future. Events of one time are never split between the two sides."""

from typing import Literal

import numpy as np

from shortlist_index.arrays import Mask
from shortlist_models.data.dataset import Events
from shortlist_models.timeline import is_discovery, starts_instant, starts_user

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
    """Mark each user's events from the instant of their last new item, if they had one before."""
    if not len(events):
        return np.zeros(0, np.bool_)
    instant, is_new = np.cumsum(starts_instant(events)), is_discovery(events, item_count)
    starts = np.flatnonzero(starts_user(events))
    last = np.maximum.reduceat(np.where(is_new, instant, 0), starts)
    first = np.minimum.reduceat(np.where(is_new, instant, instant[-1] + 1), starts)
    cut = np.where(first < last, last, instant[-1] + 1)
    return instant >= np.repeat(cut, np.diff(starts, append=len(events)))


def hold_out(events: Events, item_count: int, split: Split) -> Mask:
    return latest_share(events) if split == "time" else each_users_last(events, item_count)
