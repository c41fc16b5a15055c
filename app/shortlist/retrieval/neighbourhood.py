"""Summing the item-to-item lists of a history, and merging lists of rows, through hash tables."""

from typing import NamedTuple

import numpy as np

from shortlist.retrieval.ranked import Origins
from shortlist_index.arrays import Floats, Matrix, Offsets, Rows
from shortlist_index.kernels.compiler import kernel, prefetch
from shortlist_index.kernels.hash_table import EMPTY, empty_slots, hash_table, insert, slot_of
from shortlist_models.counts.neighbours import AFTER, BEFORE, MAX_NEIGHBOURS, TOGETHER

CHANNELS = 6
"""Each relation's sum twice: led by the last item or two, and over the longer past."""

MOST_SEEDS = 200
_BEFORE_WEIGHT, _SLOW_WEIGHT = np.float32(0.4), np.float32(2)
SEED_WEIGHTS = np.array([1, _BEFORE_WEIGHT, 1 + _SLOW_WEIGHT], np.float32)
"""What each relation's list counts in the score of a lone seed's neighbours."""
_DIRECTED_ITEMS = 10


class NeighbourLimits(NamedTuple):
    """How much of the table one request reads."""

    items: int
    each: int
    """Neighbours of each item, in each relation."""


QUICK, DEEP = NeighbourLimits(5, 20), NeighbourLimits(150, MAX_NEIGHBOURS)


class Neighbourhood(NamedTuple):
    """Every item that the lists of a history's items hold, with its summed scores."""

    rows: Rows
    scores: Floats
    """The source's own: all the channels in one."""
    sums: Matrix
    """[rows, channels]."""
    slots: Rows
    """A hash table of positions in `rows`."""


@kernel
def distinct_rows(
    rows: Rows, bounds: Offsets, bits: Origins
) -> tuple[Rows, Origins, Offsets, Rows]:
    """Merge each query's lists, which are given end to end, one for each of `bits`.

    Returns each query's distinct rows in order of first sight; the bits of the lists that hold
    each; the bounds of the queries; and where each given row is among the distinct ones.
    """
    distinct, positions = np.empty(len(rows), np.int32), np.empty(len(rows), np.int32)
    origins = np.zeros(len(rows), np.uint32)
    offsets, count = np.zeros(len(bounds[1:]) // len(bits) + 1, np.int64), 0
    for query in range(len(offsets) - 1):
        starts = bounds[query * len(bits) : (query + 1) * len(bits) + 1]
        slots = empty_slots(2 * (starts[-1] - starts[0]))
        for source, bit in enumerate(bits):
            for given in range(np.uint64(starts[source]), np.uint64(starts[source + 1])):
                position = positions[given] = insert(slots, distinct, count, rows[given])
                origins[np.uint32(position)] |= bit
                count += position == count
        offsets[query + 1] = count
    return distinct[:count], origins[:count], offsets, positions


@kernel
def sum_neighbours(
    offsets: Offsets,
    rows: Rows,
    scores: Floats,
    history: Rows,
    weights: Floats,
    seeds: Rows,
    items: int,
    each: int,
) -> tuple[Rows, Floats, Matrix, Rows]:
    """The fields of a Neighbourhood. Every seed counts as the latest item, of average weight."""
    count = min(len(seeds) + len(history), max(items, min(len(seeds), MOST_SEEDS)))
    mean_weight = weights[len(weights) - (count - len(seeds)) :].mean() if count > len(seeds) else 1
    starts, ends = np.zeros((count, 3), np.int64), np.zeros((count, 3), np.int64)
    capacity, last_seed = 0, max(len(seeds) - 1, 0)
    for index in range(count):
        latest = len(seeds) - 1 - index
        item = seeds[latest] if latest >= 0 else history[latest]
        if 3 * item >= len(offsets) - 1:  # Newer than the table.
            continue
        for relation in range(0 if index - last_seed < _DIRECTED_ITEMS else TOGETHER, 3):
            start = offsets[3 * item + relation]
            end = min(offsets[3 * item + relation + 1], start + each)
            starts[index, relation], ends[index, relation] = start, end
            capacity += end - start
            for entry in range(start, end + 15, 16):
                prefetch(rows, entry)
                prefetch(scores, entry)
    capacity = min(capacity, len(offsets) // 3)
    slots, met = empty_slots(capacity), np.empty(capacity + 1, np.int32)
    sums, found = np.empty((capacity + 1, CHANNELS), np.float32), 0
    for index in range(count):
        age, latest = max(index - last_seed, 0), len(seeds) - 1 - index
        weight = 1 if latest >= 0 else weights[latest] / mean_weight
        quick, slow = np.float32(weight / (1 + age) ** 2), np.float32(weight / (1 + age / 20))
        for relation in range(3):
            for entry in range(
                np.uint64(starts[index, relation]), np.uint64(ends[index, relation])
            ):
                for channel in range(CHANNELS):
                    sums[np.uint64(found), channel] = 0
                position = np.uint32(insert(slots, met, found, rows[entry]))
                found += position == found
                sums[position, relation] += quick * scores[entry]
                sums[position, 3 + relation] += slow * scores[entry]
    combined = np.empty(found, np.float32)
    for line in range(found):
        directed = sums[line, AFTER] + _BEFORE_WEIGHT * sums[line, BEFORE]
        combined[line] = directed + sums[line, TOGETHER] + _SLOW_WEIGHT * sums[line, 3 + TOGETHER]
    return met[:found], combined, sums[:found], slots


@kernel
def sum_lists(
    offsets: Offsets, rows: Rows, scores: Floats, lists: Rows, weights: Floats
) -> tuple[Rows, Floats, Matrix, Rows]:
    """The Neighbourhood of some lists. Its channels are the weighted sum and the largest score."""
    capacity = 0
    for number in lists:
        if number < len(offsets) - 1:  # Or else it is newer than the table.
            capacity += offsets[number + 1] - offsets[number]
    slots, met, found = empty_slots(capacity), np.empty(capacity, np.int32), 0
    sums = np.zeros((capacity, 2), np.float32)
    for index, number in enumerate(lists):
        if number < len(offsets) - 1:
            for entry in range(offsets[number], offsets[number + 1]):
                score = scores[np.uint64(entry)]
                position = np.uint32(insert(slots, met, found, rows[np.uint64(entry)]))
                found += position == found
                sums[position, 0] += weights[index] * score
                sums[position, 1] = max(sums[position, 1], score)
    return met[:found], sums[:found, 0].copy(), sums[:found], slots


@kernel
def sums_by_item(
    offsets: Offsets,
    rows: Rows,
    scores: Floats,
    bounds: Offsets,
    lists: Rows,
    weights: Floats,
    wanted: Rows,
) -> Matrix:
    """[items, wanted]: each distinct wanted row's weighted sum over each item's own lists."""
    sums = np.zeros((len(bounds) - 1, len(wanted)), np.float32)
    slots = hash_table(wanted, 4 * len(wanted))
    for item in range(len(sums) if len(wanted) else 0):
        for index in range(bounds[item], bounds[item + 1]):
            if lists[index] < len(offsets) - 1:  # Or else it is newer than the table.
                for entry in range(offsets[lists[index]], offsets[lists[index] + 1]):
                    column = slots[np.uint64(slot_of(slots, wanted, rows[np.uint64(entry)]))]
                    if column != EMPTY:
                        sums[item, column] += weights[index] * scores[np.uint64(entry)]
    return sums


@kernel
def related_scores(wanted: Rows, rows: Rows, scores: Floats, _: Matrix, slots: Rows) -> Floats:
    """The score of each wanted row in a Neighbourhood, or zero."""
    found = np.zeros(len(wanted), np.float32)
    if not len(rows):
        return found
    for column, row in enumerate(wanted):
        position = slots[slot_of(slots, rows, row)]
        if position != EMPTY:
            found[column] = scores[position]
    return found


@kernel
def related_features(
    wanted: Rows, rows: Rows, scores: Floats, sums: Matrix, slots: Rows, out: Matrix, start: int
) -> None:
    """From column `start`: the roots of each score as a share of the highest, and of its sums."""
    if not len(rows):
        return
    positions, is_held = np.empty(len(wanted), np.uint32), np.empty(len(wanted), np.float32)
    highest, leads = np.float32(0), out[0, start:]
    for column, row in enumerate(wanted):
        position = slots[np.uint64(slot_of(slots, rows, row))]
        positions[column], is_held[column] = max(position, 0), position != EMPTY
    for column, position in enumerate(positions):
        leads[column] = scores[position] * is_held[column]
        highest = max(highest, leads[column])
    scale = np.float32(1 / highest if highest else 1)
    for column in range(len(wanted)):
        leads[column] = np.sqrt(leads[column] * scale)
    for channel in range(len(out) - 1):
        values = out[1 + channel, start:]
        for column in range(len(wanted)):
            values[column] = sums[positions[column], channel]
        for column in range(len(wanted)):
            values[column] = np.sqrt(values[column] * is_held[column])
