"""The basket table: which items are bought in the same visit."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from shortlist_index.arrays import Floats, Mask, Offsets, Rows
from shortlist_index.kernels.compiler import lazy_kernel
from shortlist_models.counts.neighbours import (
    NO_NEIGHBOURS,
    Neighbours,
    group_by_item,
    shuffle_within,
)
from shortlist_models.counts.popularity import TrendClock, slow_fading
from shortlist_models.data.dataset import Events
from shortlist_models.data.event_weights import EventWeight, buying_types, is_purchase, type_weights
from shortlist_models.data.timeline import mark_first, starts_visit

MAX_NEIGHBOURS = 100
_WINDOW = 100
"""How many lines of a large basket, on a side, an item is paired with."""
_PRIOR_BASKETS = 3
_POPULARITY_DAMPING = 0.3


def is_bought(events: Events, event_weights: Mapping[str, EventWeight]) -> Mask:
    """Mark the positive events that count as buying. `events` must be weighed."""
    buying = buying_types(events.type_names, event_weights)
    by_type = np.array([name in buying or is_purchase(name) for name in events.type_names])
    return np.asarray(by_type[events.type] & events.is_positive())


def is_in_basket(events: Events, event_weights: Mapping[str, EventWeight], user_count: int) -> Mask:
    """Mark the positive events that count towards baskets. `events` must be weighed.

    Where a log has carts or purchases, its views do not count: shoppers view items to compare
    them. Without times, only an anonymous session is known to be one visit.
    """
    is_heavy = (type_weights(events.type_names, event_weights) > 1)[events.type]
    is_counted = (is_heavy & events.is_positive()) | is_bought(events, event_weights)
    is_counted = is_counted if is_counted.any() else events.is_positive()
    return is_counted & (events.user >= user_count) if events.time is None else is_counted


def basket_neighbours(
    events: Events, in_basket: Mask, item_count: int, user_count: int, clock: TrendClock | None
) -> Neighbours:
    """For each item, the share of its baskets that hold each other item, damped by popularity.

    Recent and small baskets count most.
    """
    if not in_basket.any():
        return NO_NEIGHBOURS
    visit = np.cumsum(starts_visit(events, user_count), dtype=np.int32)
    is_line = mark_first(visit, events.item, in_basket, item_count)
    events, visit = events.where(is_line), visit[is_line]
    basket = np.cumsum(np.diff(visit, prepend=visit[0]) != 0, dtype=np.int32)
    sizes = np.bincount(basket)
    order = shuffle_within(events.item, basket)
    item = events.item[order]
    weight = (slow_fading(events, clock)[order] / np.sqrt(sizes[basket])).astype(np.float32)
    counts = np.bincount(item, minlength=item_count)
    partners = np.bincount(item, np.minimum(sizes[basket] - 1, 2 * _WINDOW), item_count)
    # Memory that is reserved here but never written costs nothing.
    capacity = int(np.minimum(partners, MAX_NEIGHBOURS).sum())
    rows, scores = np.empty(capacity, np.int32), np.empty(capacity, np.float32)
    mass = (np.bincount(item, weight, item_count) + _PRIOR_BASKETS * weight.mean()).astype(
        np.float32
    )
    bounds = np.append(0, np.cumsum(sizes))
    offsets = _fill_table(basket, bounds, item, weight, counts, mass, rows, scores)
    return Neighbours(offsets, rows[: offsets[-1]], scores[: offsets[-1]])


@lazy_kernel
def _fill_table(
    basket: Rows,
    bounds: Offsets,
    item: Rows,
    weight: Floats,
    counts: NDArray[np.intp],
    mass: Floats,
    rows: Rows,
    scores: Floats,
) -> Offsets:
    damping = (mass / mass.max()) ** np.float32(-_POPULARITY_DAMPING)
    starts, by_item = group_by_item(item, counts)
    totals, met = np.zeros(len(counts), np.float32), np.empty(len(counts) + 1, np.int32)
    offsets = np.zeros(len(counts) + 1, np.int64)
    for source in range(len(counts)):
        met_count = 0
        for line in by_item[starts[source] : starts[source + 1]]:
            first, stop = bounds[basket[line]], bounds[basket[line] + 1]
            for other in range(max(line - _WINDOW, first), min(line + _WINDOW + 1, stop)):
                if other != line:
                    met[met_count] = item[other]
                    met_count += totals[item[other]] == 0
                    totals[item[other]] += weight[line]
        partners = met[:met_count]
        found = totals[partners] * damping[partners] / mass[source]
        totals[partners] = 0
        best = np.argsort(-found, kind="mergesort")[:MAX_NEIGHBOURS]
        start, end = offsets[source], offsets[source] + len(best)
        rows[start:end], scores[start:end], offsets[source + 1] = partners[best], found[best], end
    return offsets
