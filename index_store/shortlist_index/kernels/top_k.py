"""Top-K selection by bisecting on a threshold.

Counting the scores above a threshold handles sixteen scores an instruction and never branches. So a
dozen bisection steps cost less than one pass of a heap or a quickselect.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from shortlist_index.arrays import Counts, Floats, Hits, Rows
from shortlist_index.kernels.compiler import BLOCK_SCORES, block_between, kernel

ABOVE_ALL = float(np.finfo(np.float32).max)

_UNWEIGHTED = np.empty(0, np.int32)


def best(hits: Hits, k: int) -> Hits:
    """The k highest, best first. Equal scores keep their order."""
    rows, scores = hits
    order = best_positions(scores, k)
    return Hits(rows.take(order), scores.take(order))


@kernel
def positions_between(scores: Floats, low: float, high: float) -> Rows:
    """The positions where low <= score < high, in rising order."""
    positions = np.empty(len(scores), np.int32)
    found, whole_blocks = 0, len(scores) - len(scores) % BLOCK_SCORES
    for start in range(0, whole_blocks, BLOCK_SCORES):
        word = block_between(scores, start, low, high)
        while word:
            positions[np.uint64(found)] = start + np.int64(trailing_zeros(word))
            found += 1
            word &= word - np.uint64(1)
    for position in range(whole_blocks, len(scores)):
        positions[found] = position
        found += low <= scores[position] < high
    return positions[:found]


@kernel
def threshold(scores: Floats, weights: Counts, at_least: int) -> float:
    """Find a threshold such that the scores that reach it weigh `at_least`, or slightly more.

    If `weights` is empty, each score weighs 1.
    """
    low = high = scores[0]
    for position in range(len(scores)):
        low, high = min(low, scores[position]), max(high, scores[position])
    reach_low, reach_high = len(scores), 0
    while reach_low - reach_high > 1:
        middle = np.float32(0.5) * (low + high)
        if not low < middle < high:
            break
        count = weight = np.int32(0)
        if len(weights):
            for position in range(len(scores)):
                reaches = scores[position] >= middle
                count = np.int32(count + reaches)
                weight = np.int32(weight + weights[position] * reaches)
        else:
            for position in range(len(scores)):
                count = np.int32(count + (scores[position] >= middle))
            weight = count
        if weight < at_least:
            high, reach_high = middle, int(count)
        else:
            low, reach_low = middle, int(count)
            if weight <= at_least + at_least // 32:
                break
    return low


@kernel
def positions_near_top(scores: Floats, k: int, margin: float) -> Rows:
    """The positions of the top k, of scores within `margin` of those, and of a few more, rising."""
    if len(scores) <= k:
        return np.arange(len(scores), dtype=np.int32)
    # If the maxima of k groups reach a threshold, so do k scores, and there are fewer maxima.
    groups = min(len(scores), 16 * max(k, 1))
    maxima = scores[:groups].copy()
    for start in range(groups, len(scores), groups):
        layer = scores[start : start + groups]
        for group in range(len(layer)):
            maxima[group] = max(maxima[group], layer[group])
    return positions_between(scores, threshold(maxima, _UNWEIGHTED, k) - margin, ABOVE_ALL)


@kernel
def top_positions(scores: Floats, k: int) -> Rows:
    """The positions of the k highest scores and a few runners-up, in rising order."""
    return positions_near_top(scores, k, 0.0)


@kernel
def best_positions(scores: Floats, k: int) -> Rows:
    """The positions of the k highest scores, best first, by a radix sort of `top_positions`."""
    positions = top_positions(scores, k)
    bit_patterns = scores.view(np.uint32)
    # The high half of a key rises as the score falls. The low half is the position.
    keys, spare = np.empty(len(positions), np.uint64), np.empty(len(positions), np.uint64)
    starts = np.zeros((4, 256), np.uint32)
    for index, position in enumerate(positions):
        pattern = np.uint64(bit_patterns[position])
        sortable = pattern if pattern >> np.uint64(31) else pattern ^ np.uint64(0x7FFFFFFF)
        keys[index] = sortable << np.uint64(32) | np.uint64(position)
        for digit in range(4):
            starts[digit, (sortable >> np.uint64(8 * digit)) & np.uint64(255)] += 1
    for digit in range(4):
        total = 0
        for value in range(256):
            starts[digit, value], total = total, total + starts[digit, value]
        for key in keys:
            byte = (key >> np.uint64(32 + 8 * digit)) & np.uint64(255)
            spare[starts[digit, byte]] = key
            starts[digit, byte] += 1
        keys, spare = spare, keys
    for index in range(min(k, len(keys))):
        positions[index] = np.int32(keys[index] & np.uint64(0x7FFFFFFF))
    return positions[:k]
