"""Summing the item-to-item lists of a history, and joining lists of rows, through hash tables."""

from typing import NamedTuple

import numpy as np

from shortlist_index.arrays import Bytes, Counts, Floats, Matrix, Offsets, Rows
from shortlist_index.compiled import kernel, prefetch
from shortlist_models.cooccurrence import AFTER, BEFORE, MAX_NEIGHBOURS, TOGETHER

CHANNELS = 6
"""Each relation's sum twice: led by the last item or two, and over the longer past."""

_DIRECTED_ITEMS = 10
_EMPTY = -1


class Reach(NamedTuple):
    """How much of the table one request reads."""

    items: int
    each: int
    """Neighbours of each item, in each relation."""


QUICK, DEEP = Reach(5, 20), Reach(150, MAX_NEIGHBOURS)


class Neighbourhood(NamedTuple):
    rows: Rows
    scores: Floats
    """The source's own: all the channels in one."""
    sums: Matrix
    """[rows, CHANNELS]."""
    slots: Rows
    """A hash table of positions in `rows`."""


@kernel
def _empty_slots(capacity: int) -> Rows:
    slot_count = 64
    while slot_count < 3 * capacity:
        slot_count *= 2
    return np.full(slot_count, _EMPTY, np.int32)


@kernel
def _slot(slots: Rows, rows: Rows, row: int) -> int:
    """Where the row's position is, or else where it would go."""
    slot = (row * 0x9E3779B1 >> 15) & (len(slots) - 1)
    while slots[np.uint64(slot)] != _EMPTY and rows[np.uint64(slots[np.uint64(slot)])] != row:
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@kernel
def merge(rows: Rows, lengths: Counts, bits: Bytes) -> tuple[Rows, Rows, Bytes]:
    """Join lists that are given end to end, each with a bit of its own.

    Returns the distinct rows in order of first sight, where each given row is among them, and for
    each the bits of the lists that hold it.
    """
    slots = _empty_slots(len(rows))
    distinct, places = np.empty(len(rows), np.int32), np.empty(len(rows), np.int32)
    origins = np.zeros(len(rows), np.uint8)
    count = start = 0
    for source, length in enumerate(lengths):
        for position in range(start, start + length):
            slot = _slot(slots, distinct, rows[position])
            if slots[slot] == _EMPTY:
                slots[slot], distinct[count] = count, rows[position]
                count += 1
            places[position] = slots[slot]
            origins[slots[slot]] |= bits[source]
        start += length
    return distinct[:count], places, origins[:count]


@kernel
def sum_neighbours(
    offsets: Offsets, rows: Rows, scores: Floats, history: Rows, seeds: Rows, items: int, each: int
) -> tuple[Rows, Floats, Matrix, Rows]:
    """The fields of a Neighbourhood. Every seed counts as the latest item."""
    count = min(len(seeds) + len(history), max(items, min(len(seeds), 200)))
    lists = np.empty(count, np.int64)
    capacity = 0
    for at in range(count):
        item = seeds[len(seeds) - 1 - at] if at < len(seeds) else history[len(seeds) - 1 - at]
        lists[at] = 3 * item if 3 * item < len(offsets) - 1 else _EMPTY  # Newer than the table.
        for relation in range(3 * (lists[at] != _EMPTY)):
            prefetch(rows, offsets[lists[at] + relation])
            prefetch(scores, offsets[lists[at] + relation])
            capacity += each
    capacity = min(capacity, len(offsets) // 3)
    slots, met = _empty_slots(capacity), np.empty(capacity, np.int32)
    sums = np.empty((capacity, CHANNELS), np.float32)
    found = 0
    for at in range(count):
        age = max(at - max(len(seeds) - 1, 0), 0)
        quick, slow = np.float32(1 / (1 + age) ** 2), np.float32(1 / (1 + age / 20))
        for relation in range(0 if age < _DIRECTED_ITEMS else TOGETHER, 3 * (lists[at] != _EMPTY)):
            start = offsets[lists[at] + relation]
            for entry in range(start, min(offsets[lists[at] + relation + 1], start + each)):
                slot = np.uint64(_slot(slots, met, rows[np.uint64(entry)]))
                if slots[slot] == _EMPTY:
                    slots[slot], met[found] = found, rows[entry]
                    for channel in range(CHANNELS):
                        sums[np.uint64(found), channel] = 0
                    found += 1
                sums[np.uint64(slots[slot]), relation] += quick * scores[np.uint64(entry)]
                sums[np.uint64(slots[slot]), 3 + relation] += slow * scores[np.uint64(entry)]
    combined = np.empty(found, np.float32)
    for at in range(found):
        directed = sums[at, AFTER] + np.float32(0.4) * sums[at, BEFORE]
        combined[at] = directed + sums[at, TOGETHER] + np.float32(2) * sums[at, 3 + TOGETHER]
    return met[:found], combined, sums[:found], slots


@kernel
def sums_of(
    wanted: Rows, channels: int, rows: Rows, scores: Floats, sums: Matrix, slots: Rows
) -> Matrix:
    """[1 + channels, wanted]: the score and the first sums of each wanted row, or zeros."""
    table = np.zeros((1 + channels, len(wanted)), np.float32)
    for position, row in enumerate(wanted):
        place = slots[_slot(slots, rows, row)]
        if place != _EMPTY:
            table[0, position] = scores[place]
            for channel in range(channels):
                table[1 + channel, position] = sums[place, channel]
    return table
