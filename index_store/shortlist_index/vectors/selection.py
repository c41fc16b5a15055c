"""Picking the best scores by a threshold.

Counting the scores above a threshold runs sixteen to an instruction with no branch, so a dozen
halvings cost less than one pass of a heap or a quickselect.
"""

import numpy as np

from shortlist_index.arrays import Counts, Floats, Hits, Rows
from shortlist_index.compiled import kernel

_UNWEIGHTED = np.empty(0, np.int32)


def best(hits: Hits, k: int) -> Hits:
    """The k highest, best first. Equal scores keep their order."""
    rows, scores = hits
    order = best_positions(scores, k)
    return Hits(rows.take(order), scores.take(order))


@kernel
def threshold(scores: Floats, weights: Counts, at_least: int) -> float:
    """A score that `at_least` in weight reach, and few more. With no weights, each weighs 1."""
    low = high = scores[0]
    for position in range(len(scores)):
        low, high = min(low, scores[position]), max(high, scores[position])
    for _ in range(64):
        middle = np.float32(0.5) * (low + high)
        if not low < middle < high:
            break
        reached = np.int32(0)
        if len(weights):
            for position in range(len(scores)):
                reached = np.int32(reached + weights[position] * (scores[position] >= middle))
        else:
            for position in range(len(scores)):
                reached = np.int32(reached + (scores[position] >= middle))
        if reached < at_least:
            high = middle
        else:
            low = middle
            if reached <= at_least + at_least // 16:
                break
    return low


@kernel
def leading_positions(scores: Floats, k: int) -> Rows:
    """Where the k highest scores are, and a few runners-up, in their given order."""
    cut = threshold(scores, _UNWEIGHTED, k) if len(scores) > k else -np.finfo(np.float32).max
    positions = np.empty(len(scores) + 1, np.int32)
    found = np.uint64(0)
    for position in range(len(scores)):
        positions[found] = position
        found += np.uint64(scores[position] >= cut)
    return positions[:found]


@kernel
def best_positions(scores: Floats, k: int) -> Rows:
    """Where the k highest scores are, best first: a radix sort of the leaders."""
    positions = leading_positions(scores, k)
    patterns = scores.view(np.uint32)
    # The high half of a key rises as the score falls. The low half is the position.
    keys, spare = np.empty(len(positions), np.uint64), np.empty(len(positions), np.uint64)
    starts = np.zeros((4, 256), np.uint32)
    for at, position in enumerate(positions):
        pattern = np.uint64(patterns[position])
        rising = pattern if pattern >> np.uint64(31) else pattern ^ np.uint64(0x7FFFFFFF)
        keys[at] = rising << np.uint64(32) | np.uint64(position)
        for digit in range(4):
            starts[digit, (rising >> np.uint64(8 * digit)) & np.uint64(255)] += 1
    for digit in range(4):
        total = 0
        for value in range(256):
            starts[digit, value], total = total, total + starts[digit, value]
        for key in keys:
            byte = (key >> np.uint64(32 + 8 * digit)) & np.uint64(255)
            spare[starts[digit, byte]] = key
            starts[digit, byte] += 1
        keys, spare = spare, keys
    for at in range(min(k, len(keys))):
        positions[at] = np.int32(keys[at] & np.uint64(0x7FFFFFFF))
    return positions[:k]
