"""A hash table from rows to their positions in an array, for kernels."""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from shortlist_index.arrays import Rows
from shortlist_index.kernels.compiler import kernel

EMPTY = -1


@kernel
def empty_slots(capacity: int) -> Rows:
    slot_count = 64
    while slot_count < 3 * capacity:
        slot_count *= 2
    return np.full(slot_count, EMPTY, np.int32)


@kernel
def slot_of(slots: Rows, rows: Rows, row: int) -> int:
    """The slot where the row's position is, or else where it would go. `rows` is never empty.

    Whether a row is there is a coin toss to the processor, so one test covers both cases. The
    kernels that call this avoid that branch too.
    """
    slot = (row * 0x9E3779B1 >> 15) & (len(slots) - 1)
    while True:
        position = slots[np.uint64(slot)]
        difference = rows[np.uint32(max(position, 0))] ^ row
        if not min(np.uint32(difference), np.uint32(position - EMPTY)):
            return slot
        slot = (slot + 1) & (len(slots) - 1)


@register_jitable  # type: ignore[untyped-decorator]
def insert(slots: Rows, rows: Rows, count: int, row: Any) -> int:
    """The row's position among the first `count`. A new row is appended, and so gets `count`."""
    slot = np.uint64(slot_of(slots, rows, row))
    position = min(np.uint32(slots[slot]), np.uint32(count))  # EMPTY is the largest, unsigned.
    slots[slot], rows[position] = position, row
    return np.int64(position)  # type: ignore[return-value]


@kernel
def hash_table(rows: Rows, capacity: int) -> Rows:
    """The slots of the positions of some distinct rows, with room for `capacity` in all."""
    slots = empty_slots(capacity)
    for position, row in enumerate(rows):
        slots[slot_of(slots, rows, row)] = position
    return slots
