"""Vectors as 4-bit codes, in blocks of 16 rows that one pass scores together.

A block is a line of 16 words for each eight columns, and a word holds those columns of one row. So
each row has a lane of its own, and no sum ever crosses lanes. Value j of a row stands for
`scale * steps[j] * (code - 7.5)`. Each row has its own scale, so no value is ever clipped.
"""

from typing import NamedTuple

import numpy as np

from shortlist_index.arrays import Floats, Matrix, Offsets, Rows
from shortlist_index.kernels.blocks import NIBBLE_ROWS, Words, dot_nibbles
from shortlist_index.kernels.compiler import kernel, prefetch
from shortlist_index.kernels.magnitude import largest_magnitude

_MIDDLE = 7.5
_SIGN_BITS = 0x8000_8000
"""Flipping these makes each half of a word a signed number, which is what a CPU multiplies."""
_LARGEST_WEIGHT = 32767 // 17
_LINES_AHEAD = 64


class Codes(NamedTuple):
    """The codes of some cells of rows. Each cell starts a new block."""

    words: Words
    scales: Floats
    steps: Floats
    boundaries: Offsets
    """Cell c holds the rows from boundaries[c] up to boundaries[c + 1]."""
    first_blocks: Offsets


def encode(vectors: Matrix, rows: Rows, centroids: Matrix, boundaries: Offsets) -> Codes:
    """Encode what is left of each of the rows when the centroid of its cell is taken away."""
    sample = np.arange(0, len(rows), 1 + len(rows) // 256)
    cells = boundaries.searchsorted(sample, side="right") - 1
    spreads = np.abs(vectors[rows[sample]] - centroids[cells]).mean(axis=0)
    # The sample may miss the few rows that use a column, so no step is much below the others.
    steps = np.maximum(spreads / max(spreads.mean(), np.float32(1e-30)), np.float32(1 / 8))
    first_blocks = np.append(0, np.cumsum(-(-np.diff(boundaries) // NIBBLE_ROWS)))
    scales = np.zeros(first_blocks[-1] * NIBBLE_ROWS, np.float32)
    words = _aligned_zeros(len(scales) * -(-len(steps) // 8))
    _encode(vectors, rows, centroids, steps, boundaries, first_blocks, words, scales)
    return Codes(words, scales, steps, boundaries, first_blocks)


def decode(codes: Codes) -> Matrix:
    """What the codes of a single cell stand for."""
    count, width = codes.boundaries[-1], len(codes.steps)
    blocks = codes.words.reshape(codes.first_blocks[-1], -1, NIBBLE_ROWS) ^ np.uint32(_SIGN_BITS)
    nibbles = blocks.transpose(0, 2, 1)[..., None] >> np.arange(0, 32, 4) & 15
    values = nibbles.reshape(len(codes.scales), -1)[:count, :width] - _MIDDLE
    return (values * codes.scales[:count, None] * codes.steps).astype(np.float32)


def _aligned_zeros(count: int) -> Words:
    """A line that straddles two of the CPU's cache lines takes twice as long to load."""
    words = np.zeros(count + NIBBLE_ROWS, np.uint32)
    return words[-words.ctypes.data % 64 // 4 :][:count]


@kernel
def _encode(
    vectors: Matrix,
    rows: Rows,
    centroids: Matrix,
    steps: Floats,
    boundaries: Offsets,
    first_blocks: Offsets,
    out_words: Words,
    out_scales: Floats,
) -> None:
    width, lines = len(steps), (len(steps) + 7) // 8
    residual, nibbles = np.zeros(width, np.float32), np.zeros(8 * lines, np.uint8)
    eights = nibbles.view(np.uint64)
    for cell in range(len(boundaries) - 1):
        for position in range(boundaries[cell], boundaries[cell + 1]):
            for column in range(0, width, 16):
                prefetch(vectors, rows[min(position + 8, len(rows) - 1)] * width + column)
            row = np.uint64(rows[position])
            for column in range(width):
                residual[column] = (vectors[row, column] - centroids[cell, column]) / steps[column]
            scale = largest_magnitude(residual) / np.float32(7.99)
            for column in range(width):
                nibbles[column] = np.int32(residual[column] / scale + np.float32(8))
            place = first_blocks[cell] * NIBBLE_ROWS + position - boundaries[cell]
            out_scales[place] = scale
            first = place // NIBBLE_ROWS * lines * NIBBLE_ROWS + place % NIBBLE_ROWS
            for line in range(lines):
                word = np.int64(eights[line])
                word = (word | word >> 4) & 0x00FF_00FF_00FF_00FF
                word = (word | word >> 8) & 0x0000_FFFF_0000_FFFF
                out_words[np.uint64(first + line * NIBBLE_ROWS)] = (word | word >> 16) ^ _SIGN_BITS


@kernel
def _weights(query: Floats, steps: Floats, margin: float) -> tuple[Words, float, float]:
    """The weights for `dot_nibbles`, what one of them is worth, and the offset with the margin.

    Half a word is x = a + 16b + 256c + 4096d. Masking out each nibble would take longer than this:
    pa + qb + rc + sd = px + (q - 16p)(x >> 4) + (r - 16q)(x >> 8) + (s - 16r)(x >> 12).
    """
    scaled = np.zeros((len(query) + 7) // 8 * 8, np.float32)
    for column in range(len(query)):
        scaled[column] = query[column] * steps[column]
    unit = largest_magnitude(scaled) / np.float32(_LARGEST_WEIGHT)
    whole = np.empty(len(scaled), np.int32)
    total = length = squares = 0
    for column in range(len(scaled)):
        whole[column] = np.rint(scaled[column] / unit)
        weight = whole[column]
        total, length, squares = total + weight, length + abs(weight), squares + weight * weight
    weights, offset = np.empty(len(whole) // 2, np.uint32), -_MIDDLE * total
    for line in range(len(whole) // 8):
        low = high = 0
        for shift in range(4):
            new_low, new_high = whole[8 * line + shift], whole[8 * line + 4 + shift]
            pair = (new_low - 16 * low) & 0xFFFF | (new_high - 16 * high) << 16
            weights[4 * line + shift] = pair
            low, high = new_low, new_high
        offset += 8 * (low + high)  # For the flipped sign bits.
    # A code is off by at most half a step, and so is a weight, which multiplies at most 8.
    worst = 0.501 * length + 4.01 * len(query)
    offset += min(worst, margin * np.sqrt(squares / 12))
    return weights, unit, offset  # type: ignore[return-value]


@kernel
def dot_cells(
    words: Words,
    scales: Floats,
    steps: Floats,
    boundaries: Offsets,
    first_blocks: Offsets,
    cells: Rows,
    bases: Floats,
    query: Floats,
    margin: float,
) -> Floats:
    """Score each row of the cells in turn: `bases[cell] + query @ (row - centroid)`, roughly.

    Each score is raised by `margin` standard deviations of its error, or by the most that it can be
    wrong if that is less.
    """
    weights, unit, offset = _weights(query, steps, margin)
    lines = len(weights) // 4
    ahead, block_count = 1 + _LINES_AHEAD // lines, 0
    for cell in cells:
        block_count += first_blocks[cell + 1] - first_blocks[cell]
    # With the blocks listed first, the scan can prefetch across cells, and has no branch to miss.
    blocks = np.zeros(block_count + ahead, np.int32)
    places, block_bases = np.empty(block_count, np.int32), np.empty(block_count, np.float32)
    listed = row_count = 0
    for cell in cells:
        for step in range(first_blocks[cell + 1] - first_blocks[cell]):
            at = np.uint64(listed)
            blocks[at], places[at] = first_blocks[cell] + step, row_count + step * NIBBLE_ROWS
            block_bases[at] = bases[cell]
            listed += 1
        row_count += boundaries[cell + 1] - boundaries[cell]

    scores = np.empty(row_count + NIBBLE_ROWS, np.float32)  # The next cell overwrites any padding.
    for index in range(block_count):
        coming = blocks[np.uint64(index + ahead)]
        prefetch(scales, coming * NIBBLE_ROWS)
        terms = np.float32(offset), np.float32(unit), block_bases[index]
        dot_nibbles(words, scales, blocks[index], coming, weights, terms, scores, places[index])
    return scores[:row_count]
