"""Impressions: which items were shown, at which position, and whether they were clicked."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from shortlist_index.arrays import Floats, Mask, Offsets, Rows
from shortlist_index.times import DAY
from shortlist_models.data.dataset import Events

CLICK_WINDOW = DAY // 48
"""A positive event is a click if it comes this soon after an impression: 30 minutes."""

SLOTS = 32
UNKNOWN_SLOT = SLOTS - 1
LARGEST_WEIGHT = 10

OWN_SLOTS = 16


class Impressions(NamedTuple):
    """A log's impressions, as parallel arrays."""

    event: Offsets
    """Where each is in the log."""
    clicked: Mask
    slot: Rows
    weight: Floats

    def select(self, places: NDArray[Any]) -> "Impressions":
        return Impressions._make(column[places] for column in self)


def impressions_of(events: Events) -> Impressions:
    """`events` must be weighed, so that only the positive ones weigh anything."""
    is_shown = events.is_impression()
    event = np.flatnonzero(is_shown)
    position, propensity = np.full(len(event), -1), np.ones(len(event))
    if events.exposure is not None:
        exposure = events.exposure.take(event)
        position = exposure["position"].fill_null(-1).to_numpy()
        propensity = exposure["propensity"].fill_null(1).to_numpy()
    clicked = _clicked(events, is_shown)[event]
    return Impressions(event, clicked, slots_of(position), weights_of(propensity))


def slots_of(position: NDArray[np.integer]) -> Rows:
    """The first positions have a slot each, and later ones share two for each doubling."""
    shared = OWN_SLOTS + np.ceil(2 * np.log2(np.maximum(position, 1) / OWN_SLOTS))
    slots = np.where(position <= OWN_SLOTS, position, np.minimum(shared, UNKNOWN_SLOT - 1))
    return np.where(position < 0, UNKNOWN_SLOT, slots).astype(np.int32)


def weights_of(propensity: NDArray[np.floating]) -> Floats:
    """Inverse propensity weights, clipped so that no single impression dominates."""
    return (1 / np.maximum(propensity, 1 / LARGEST_WEIGHT)).astype(np.float32)


def _clicked(events: Events, is_shown: Mask) -> Mask:
    """A click goes to the latest impression of its item to its user."""
    involved = np.flatnonzero(is_shown | events.is_positive())
    pair = events.pairs(involved)
    time = involved if events.time is None else events.time[involved]
    order = np.lexsort((~is_shown[involved], time, pair))
    involved, pair, time = involved[order], pair[order], time[order]
    is_click = ~is_shown[involved[1:]] & (np.diff(pair) == 0) & (np.diff(time) <= CLICK_WINDOW)
    clicked = np.zeros(len(events), np.bool_)
    clicked[involved[:-1][is_click]] = True
    return clicked


class ImpressionCounts(NamedTuple):
    """Impressions and clicks by item row. A row past the end has never been shown."""

    shown: Floats
    """An impression counts for more than 1 in a slot that draws more clicks than most."""
    clicks: Floats

    @classmethod
    def of(cls, events: Events, item_count: int) -> Self:
        event, clicked, slot, _ = impressions_of(events)
        rate = usual_rate(clicked.sum(), len(event))
        position_bias = (1 + np.bincount(slot, clicked)) / (1 + rate * np.bincount(slot))
        counts = (
            np.bincount(events.item[event], weights, item_count)
            for weights in (position_bias[slot], clicked)
        )
        return cls(*(count.astype(np.float32) for count in counts))


NO_IMPRESSIONS = ImpressionCounts(np.zeros(0, np.float32), np.zeros(0, np.float32))


def usual_rate(clicks: float, shown: float) -> float:
    """The click-through rate, smoothed towards 2%."""
    return float((clicks + 1) / (shown + 50))
