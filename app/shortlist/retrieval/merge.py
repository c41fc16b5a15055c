"""Joining lists of rows through a hash table, with no Python object for a candidate."""

import numpy as np

from shortlist_index.arrays import Bytes, Counts, Floats, Matrix, Offsets, Rows
from shortlist_index.compiled import kernel, prefetch

_RECENCY_DECAY = 0.8


@kernel
def _distinct(rows: Rows) -> tuple[Rows, Rows]:
    """The distinct rows in order of first sight, and where each given row is among them."""
    slot_count = 64
    while slot_count < 4 * len(rows):
        slot_count *= 2
    slots = np.full(slot_count, -1, np.int32)
    distinct, places = np.empty(len(rows), np.int32), np.empty(len(rows), np.int32)
    count = 0
    for position, row in enumerate(rows):
        slot = (row * 0x9E3779B1 >> 15) & (slot_count - 1)
        while slots[slot] >= 0 and distinct[slots[slot]] != row:
            slot = (slot + 1) & (slot_count - 1)
        if slots[slot] < 0:
            slots[slot], distinct[count] = count, row
            count += 1
        places[position] = slots[slot]
    return distinct[:count], places


@kernel
def merge(rows: Rows, scores: Floats, lengths: Counts) -> tuple[Rows, Matrix, Bytes]:
    """Join the sources' lists, given end to end.

    Returns the distinct rows, each source's score for them [sources, rows] or else zero, and a
    byte for each with the bits of the sources that hold it.
    """
    distinct, places = _distinct(rows)
    table = np.zeros((len(lengths), len(distinct)), np.float32)
    origins = np.zeros(len(distinct), np.uint8)
    start = 0
    for source, length in enumerate(lengths):
        for position in range(start, start + length):
            table[source, places[position]] = scores[position]
            origins[places[position]] |= 1 << source
        start += length
    return distinct, table, origins


@kernel
def sum_neighbours(
    offsets: Offsets, rows: Rows, scores: Floats, history: Rows, seeds: Rows, each: int
) -> tuple[Rows, Floats]:
    """Sum the first `each` neighbours of every seed, and of the history from its end, fading."""
    count = len(seeds) + len(history)
    for item in history:
        prefetch(rows, offsets[item])
        prefetch(scores, offsets[item])
    met, weighted = np.empty(count * each, np.int32), np.empty(count * each, np.float32)
    found, weight = 0, 1.0
    for age in range(count):
        item = seeds[age] if age < len(seeds) else history[count - 1 - age]
        if age and age >= len(seeds):
            weight = max(weight * _RECENCY_DECAY, 0.05)
        for entry in range(offsets[item], min(offsets[item + 1], offsets[item] + each)):
            met[found], weighted[found] = rows[entry], weight * scores[entry]
            found += 1
    distinct, places = _distinct(met[:found])
    sums = np.zeros(len(distinct), np.float32)
    for position in range(found):
        sums[places[position]] += weighted[position]
    return distinct, sums
