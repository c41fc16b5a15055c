"""Picking the best scores by a threshold.

Counting the scores above a threshold runs sixteen to an instruction with no branch, so a dozen
halvings cost less than one pass of a heap or a quickselect.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from shortlist_index.arrays import Counts, Floats, Hits, Rows
from shortlist_index.kernels.compiler import kernel

ABOVE_ALL = float(np.finfo(np.float32).max)

_UNWEIGHTED = np.empty(0, np.int32)
_BLOCK = 64


def best(hits: Hits, k: int) -> Hits:
    """The k highest, best first. Equal scores keep their order."""
    rows, scores = hits
    order = best_positions(scores, k)
    return Hits(rows.take(order), scores.take(order))


def _emit_block_between(_: Any, scores: Any, at: Any, lowest: Any, below: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        floats, lanes = (ir.VectorType(it, _BLOCK) for it in (ir.FloatType(), ir.IntType(32)))
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), floats.as_pointer())
        block = builder.load(address, align=4)

        def compare(operator: str, bound: Any) -> Any:
            first = builder.insert_element(floats(None), bound, ir.IntType(32)(0))
            everywhere = builder.shuffle_vector(first, first, lanes(None))
            return builder.fcmp_ordered(operator, block, everywhere)

        within = builder.and_(compare(">=", arguments[2]), compare("<", arguments[3]))
        return builder.bitcast(within, ir.IntType(_BLOCK))

    return types.uint64(scores, types.int64, types.float32, types.float32), emit


_block_between: Callable[[Floats, int, float, float], np.uint64] = intrinsic(_emit_block_between)
"""Bit i says whether lowest <= scores[at + i] < below."""


@kernel
def positions_between(scores: Floats, lowest: float, below: float) -> Rows:
    """Where lowest <= scores < below, in order."""
    positions = np.empty(len(scores), np.int32)
    found, whole_blocks = 0, len(scores) - len(scores) % _BLOCK
    for at in range(0, whole_blocks, _BLOCK):
        word = _block_between(scores, at, lowest, below)
        while word:
            positions[np.uint64(found)] = at + np.int64(trailing_zeros(word))
            found += 1
            word &= word - np.uint64(1)
    for position in range(whole_blocks, len(scores)):
        positions[found] = position
        found += lowest <= scores[position] < below
    return positions[:found]


@kernel
def threshold(scores: Floats, weights: Counts, at_least: int) -> float:
    """A score that `at_least` in weight reach, and few more. With no weights, each weighs 1."""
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
    """Where the k highest scores are, those within `margin` of them, and a few more, in order."""
    if len(scores) <= k:
        return np.arange(len(scores), dtype=np.int32)
    # A score that k groups' maxima reach is one that k scores reach, and takes less finding.
    groups = min(len(scores), 16 * max(k, 1))
    maxima = scores[:groups].copy()
    for start in range(groups, len(scores), groups):
        layer = scores[start : start + groups]
        for group in range(len(layer)):
            maxima[group] = max(maxima[group], layer[group])
    return positions_between(scores, threshold(maxima, _UNWEIGHTED, k) - margin, ABOVE_ALL)


@kernel
def leading_positions(scores: Floats, k: int) -> Rows:
    """Where the k highest scores are, and a few runners-up, in their given order."""
    return positions_near_top(scores, k, 0.0)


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
