"""Top-K selection by bisecting on a threshold.

Counting the scores above a threshold handles sixteen scores an instruction and never branches. So a
dozen bisection steps cost less than one pass of a heap or a quickselect.
"""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from shortlist_index.arrays import Counts, Floats, Hits, Rows
from shortlist_index.kernels.blocks import BLOCK_SCORES, block_between
from shortlist_index.kernels.compiler import kernel

ABOVE_ALL = float(np.finfo(np.float32).max)

_RANK_UP_TO = 200
UNWEIGHTED = np.empty(0, np.int32)


def best(hits: Hits, k: int) -> Hits:
    """The k highest, best first. Equal scores keep their order."""
    rows, scores = hits
    order = best_positions(scores, k)
    return Hits(rows.take(order), scores.take(order))


@kernel
def _ordered(pattern: int) -> int:
    """Turn a float's bits into an integer that sorts as the float does, or back again."""
    return np.int32(pattern ^ (pattern >> 31 & 0x7FFFFFFF))  # type: ignore[return-value]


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
    # LLVM vectorises the least and the greatest of integers, and not those of floats.
    patterns: Counts = scores.view(np.int32)
    least = most = _ordered(patterns[0])
    for position in range(len(scores)):
        key = _ordered(patterns[position])
        least, most = min(least, key), max(most, key)
    low = np.int32(_ordered(least)).view(np.float32)
    high = np.int32(_ordered(most)).view(np.float32)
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
    return low  # type: ignore[return-value]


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
    return positions_between(scores, threshold(maxima, UNWEIGHTED, k) - margin, ABOVE_ALL)


@kernel
def top_positions(scores: Floats, k: int) -> Rows:
    """The positions of the k highest scores and a few runners-up, in rising order."""
    return positions_near_top(scores, k, 0.0)


@kernel
def _byte(key: int, digit: int) -> int:
    """A digit of the radix sort, from the high half of a signed key."""
    return ((key >> 32) + (1 << 31)) >> 8 * digit & 255


@kernel
def best_positions(scores: Floats, k: int) -> Rows:
    """The positions of the k highest scores, best first. Equal scores keep their order."""
    # Sorting a few too many costs less than selecting first.
    positions = top_positions(scores, k if len(scores) > k + k // 4 else len(scores))
    patterns = scores.view(np.int32)
    # The high half of a key rises as the score falls. The low half is the position.
    keys: Any = np.empty(len(positions), np.int64)
    for index, position in enumerate(positions):
        keys[index] = ~np.int64(_ordered(patterns[np.uint64(position)])) << 32 | position
    if len(keys) <= _RANK_UP_TO:  # Comparing every pair takes eight at a time, with no branch.
        for index in range(len(keys)):
            key, rank = keys[index], 0
            for other in range(len(keys)):
                rank += keys[other] < key
            positions[np.uint64(rank)] = np.int32(key)
        return positions[:k]
    starts, spare = np.zeros((4, 256), np.uint32), np.empty_like(keys)
    for key in keys:
        for digit in range(4):
            starts[digit, _byte(key, digit)] += 1
    for digit in range(4):
        total = 0
        for value in range(256):
            starts[digit, value], total = total, total + starts[digit, value]
        for key in keys:
            spare[starts[digit, _byte(key, digit)]] = key
            starts[digit, _byte(key, digit)] += 1
        keys, spare = spare, keys
    for index in range(min(k, len(keys))):
        positions[index] = np.int32(keys[index])
    return positions[:k]
