"""Returns by quantity: a purchase is taken back once nothing of it remains."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from shortlist_index.arrays import Floats, Mask, Offsets
from shortlist_models.data.dataset import Events
from shortlist_models.data.event_weights import (
    PARTIAL_RETURN,
    RETURN,
    UNDO,
    EventWeight,
    buying_types,
    is_purchase,
    type_weights,
)

_ROUNDING = 1e-4
"""Goods sold by weight have quantities with fractions."""


def with_returns(events: Events, table: Mapping[str, EventWeight]) -> tuple[Events, Offsets]:
    """Turn quantities into event types. Also gives how many events each row stands for.

    A return that leaves some of the purchase becomes a `partial_return`, which has no effect. Any
    other is an undo, and stands for one event for each purchase that it empties.
    """
    assert events.quantity is not None
    quantity, names = events.quantity, events.type_names
    weights = type_weights(names, table)
    buying = buying_types(names, table)
    is_bought = np.array([name in buying or is_purchase(name) for name in names])[events.type]
    is_refund = np.array(["return" in name or "refund" in name for name in names])
    is_refund = (is_refund & (weights == UNDO))[events.type] & (np.abs(quantity) > 0)
    is_reversed = (quantity < 0) & (weights > 0)[events.type]
    is_return = is_refund | (is_reversed & is_bought)
    is_cancel = (weights == UNDO)[events.type] & np.array(["cancel" in n for n in names])[
        events.type
    ]
    emptied = _emptied(
        events.pairs(), np.abs(quantity), is_bought & ~is_return, is_return, is_cancel
    )

    types = events.type.astype(np.uint16)
    for name, rows in ((RETURN, is_reversed), (PARTIAL_RETURN, emptied == 0)):
        if rows.any():
            names = tuple(dict.fromkeys([*names, name]))
            types[rows] = names.index(name)
    weight = np.where(is_reversed, np.abs(events.weight), events.weight)
    return replace(events, type=types, type_names=names, weight=weight, quantity=None), emptied


def repeated(events: Events, counts: Offsets) -> Events:
    """Each event that many times, and at least once. Only the first keeps the value."""
    if counts.max(initial=1) == 1:
        return events
    rows = np.repeat(np.arange(len(events)), np.maximum(counts, 1))
    events = events.where(rows)
    if events.value is not None:
        events.value[np.diff(rows, prepend=-1) == 0] = np.nan
    return events


def _emptied(
    pairs: Offsets, quantity: Floats, is_bought: Mask, is_return: Mask, is_cancel: Mask
) -> Offsets:
    """How many purchases each return empties, latest first. It is 1 for any other event."""
    emptied = np.ones(len(pairs), np.int64)
    rows = np.flatnonzero(is_bought | is_return | is_cancel)
    rows = rows[np.isin(pairs[rows], pairs[is_return])]
    held: defaultdict[int, list[float]] = defaultdict(list)
    for row, pair, units in zip(
        rows.tolist(), pairs[rows].tolist(), quantity[rows].tolist(), strict=True
    ):
        purchases = held[pair]
        if is_bought[row]:
            purchases.append(units if units > 0 else 1)
        elif is_cancel[row]:
            del purchases[-1:]
        elif count := len(purchases):  # With none, it may undo a purchase that the API was sent.
            while purchases and units >= purchases[-1] - _ROUNDING:
                units -= purchases.pop()
            if purchases:
                purchases[-1] -= units
            emptied[row] = count - len(purchases)
    return emptied
