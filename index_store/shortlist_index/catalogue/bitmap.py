"""Bitmaps of rows. A filter compiles to one."""

from typing import Self

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from shortlist_index.arrays import Bits, Bytes, Counts, Mask, Offsets, Rows
from shortlist_index.kernels.compiler import kernel


class Bitmap:
    """An immutable set of rows at one bit each, shared by all requests with the same filter."""

    def __init__(self, bits: Bits, size: int) -> None:
        """Take ownership of `bits`, and clear the bits from `size` on."""
        if size % 64:
            bits[-1] &= np.uint64((1 << size % 64) - 1)
        bits.flags.writeable = False
        self.bits = bits
        self.size = size
        self.count = int(np.bitwise_count(bits).sum())
        self._cached_rows: Rows | None = None

    @classmethod
    def of(cls, mask: Mask) -> Self:
        return cls.of_packed(np.packbits(mask, bitorder="little"), len(mask))

    @classmethod
    def of_packed(cls, packed: Bytes, size: int) -> Self:
        bits = np.zeros(-(-size // 64), np.uint64)
        packed = packed[: bits.nbytes]
        bits.view(np.uint8)[: len(packed)] = packed
        return cls(bits, size)

    @classmethod
    def of_rows(cls, rows: Rows, size: int) -> Self:
        bits = np.zeros(-(-size // 64), np.uint64)
        np.bitwise_or.at(bits, rows >> 6, np.uint64(1) << (rows & 63).astype(np.uint64))
        return cls(bits, size)

    def holds(self, rows: Rows) -> Mask:
        shifted = self.bits[rows >> 6] >> (rows & 63).astype(np.uint64)
        return (shifted & np.uint64(1)).astype(np.bool_)

    def assigned(self, rows: Rows, values: Mask, size: int) -> "Bitmap":
        """A copy that is `size` long, with those rows set or cleared."""
        return Bitmap(_assigned(self.bits, rows, values, -(-size // 64)), size)

    def __invert__(self) -> "Bitmap":
        return Bitmap(~self.bits, self.size)

    def __and__(self, other: "Bitmap") -> "Bitmap":
        return Bitmap(self.bits & other.bits, self.size)

    def __or__(self, other: "Bitmap") -> "Bitmap":
        return Bitmap(self.bits | other.bits, self.size)

    def rows(self) -> Rows:
        """The rows in rising order. The array is read-only, because a short one is cached."""
        if self._cached_rows is not None:
            return self._cached_rows
        whole, counts = np.array([0, self.size]), np.array([self.count], np.int32)
        rows = rows_in(self.bits, whole, counts, np.zeros(1, np.int32))
        rows.flags.writeable = False
        if 2 * rows.nbytes <= self.bits.nbytes:
            self._cached_rows = rows
        return rows

    def counts(self, boundaries: Offsets) -> Counts:
        """How many rows lie between each boundary and the next."""
        return _counts(self.bits, boundaries)


@kernel
def _assigned(bits: Bits, rows: Rows, values: Mask, word_count: int) -> Bits:
    copy = np.zeros(word_count, np.uint64)
    for word in range(len(bits)):
        copy[word] = bits[word]
    for position, row in enumerate(rows):
        bit = np.uint64(row & 63)
        copy[row >> 6] = (
            copy[row >> 6] & ~(np.uint64(1) << bit) | np.uint64(values[position]) << bit
        )
    return copy


@kernel
def rows_in(bits: Bits, boundaries: Offsets, counts: Counts, spans: Rows) -> Rows:
    """List the set rows of the spans. Span s starts at boundaries[s], and has counts[s] of them."""
    count = found = 0
    for span in spans:
        count += counts[span]
    rows = np.empty(count, np.int32)
    for span in spans:
        row, end, last = boundaries[span], boundaries[span + 1], found + counts[span]
        while found < last:
            width = min(64 - (row & 63), end - row)
            whole = ~np.uint64(0) >> np.uint64(64 - width)
            word = (bits[row >> 6] >> np.uint64(row & 63)) & whole
            if word == whole:
                for step in range(width):
                    rows[np.uint64(found + step)] = row + step
                found += width
            else:
                while word:
                    rows[np.uint64(found)] = row + np.int64(trailing_zeros(word))
                    found += 1
                    word &= word - np.uint64(1)
            row += width
    return rows


@kernel
def _counts(bits: Bits, boundaries: Offsets) -> Counts:
    counts = np.zeros(len(boundaries) - 1, np.int32)
    for span in range(len(counts)):
        row, end = boundaries[span], boundaries[span + 1]
        total = 0
        while row < end:
            width = min(64 - (row & 63), end - row)
            word = bits[row >> 6] >> np.uint64(row & 63) << np.uint64(64 - width)
            while word:  # LLVM turns this loop into one instruction.
                word &= word - np.uint64(1)
                total += 1
            row += width
        counts[span] = total
    return counts
