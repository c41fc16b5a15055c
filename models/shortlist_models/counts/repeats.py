"""Repeat rates: how readily each item's users come back to it."""

import numpy as np

from shortlist_index.arrays import Floats, Offsets
from shortlist_models.counts.popularity import TrendClock, slow_fading
from shortlist_models.data.dataset import Events
from shortlist_models.data.timeline import (
    is_discovery,
    latest_mark,
    mark_first,
    starts_instant,
    starts_user,
)

_PRIOR_REPEATS = 3


def repeat_rates(events: Events, item_count: int, clock: TrendClock | None) -> Floats:
    """The log of each item's repeats, over what its users' other repeats would lead one to expect.

    So a new item, which has had few chances to be repeated, is not taken for one that never is.
    """
    instant = np.cumsum(starts_instant(events), dtype=np.int32)
    events = events.where(mark_first(instant, events.item, events.is_positive(), item_count))
    is_new = is_discovery(events, item_count)
    if is_new.all():
        return np.zeros(0, np.float32)
    weight = slow_fading(events, clock)
    user_start, instant_start = (
        latest_mark(starts(events)) for starts in (starts_user, starts_instant)
    )
    discovered: Offsets = np.cumsum(is_new) - is_new
    owned = discovered[instant_start] - discovered[user_start]
    # Each repeat might as well have been of any item that its user then had.
    expected = np.append(np.cumsum((weight * ~is_new / owned.clip(1))[::-1])[::-1], 0)
    instant_end = instant_start.searchsorted(instant_start, "right")
    later = expected[instant_end] - expected[user_start.searchsorted(user_start, "right")]
    observed = np.bincount(events.item, weight * ~is_new, item_count)
    usual = np.bincount(events.item, later * is_new, item_count)
    return np.log((observed + _PRIOR_REPEATS) / (usual + _PRIOR_REPEATS)).astype(np.float32)
