"""A query's match: the rows that it finds, in tiers from the best match to the poorest."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from shortlist_index.arrays import Bits, Counts, Rows
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.catalogue.eligibility import Eligible
from shortlist_index.kernels.compiler import kernel
from shortlist_index.text.inverted import Bitmaps


class Match(NamedTuple):
    """The matching rows, and the criteria that rank them.

    Each criterion is a bitmap. Of two rows, the better match is the one that meets the first
    criterion on which they differ. Rows that differ on none are in the same tier.
    """

    rows: Bitmap
    criteria: Bitmaps
    as_typed: Bitmap
    """The rows that hold the words as they were typed, and not only their plurals or singulars."""

    @classmethod
    def of(cls, rows: Bitmap, criteria: Sequence[Bits], as_typed: Bitmap) -> Self:
        stacked = np.array(criteria, np.uint64).reshape(len(criteria), len(rows.bits))
        return cls(rows, stacked, as_typed)

    def leading(self, eligible: Eligible, count: int) -> tuple[Rows, Bitmap]:
        """The tier in which the best `count` eligible rows end, after the rows of better tiers.

        `eligible` must allow only matching rows.
        """
        size = eligible.allowed.size
        better, last = _leading(
            self.criteria, eligible.allowed.bits, eligible.blocked_rows(), count
        )
        return Bitmap(better, size).rows(), Bitmap(last, size)

    def tiers(self, rows: Rows) -> Counts:
        """Number the tiers that these rows are in, from 0 for the best."""
        return _tiers(self.criteria, rows)


@kernel
def _leading(criteria: Bitmaps, allowed: Bits, blocked: Rows, count: int) -> tuple[Bits, Bits]:
    """Most words of a match's bitmap are empty, so it lists the others and reads only those."""
    better, undecided = np.zeros_like(allowed), allowed.copy()
    for row in blocked:
        undecided[row >> 6] &= ~(np.uint64(1) << np.uint64(row & 63))
    words, length = np.empty(len(allowed), np.uint32), 0
    for word in range(len(allowed)):
        words[length], length = word, length + (undecided[word] != 0)
    for criterion in criteria:
        meeting = 0
        for word in words[:length]:
            bits = undecided[word] & criterion[word]
            while bits:  # LLVM turns this loop into one instruction.
                bits, meeting = bits & (bits - np.uint64(1)), meeting + 1
        is_enough, listed, length = meeting >= count, words[:length], 0
        count -= 0 if is_enough else meeting
        for word in listed:
            met = undecided[word] & criterion[word]
            better[word] |= np.uint64(0) if is_enough else met
            undecided[word] = met if is_enough else undecided[word] ^ met
            words[length], length = word, length + (undecided[word] != 0)
    return better, undecided


@kernel
def _tiers(criteria: Bitmaps, rows: Rows) -> Counts:
    """Each criterion splits every tier in two, and then the empty tiers are closed up."""
    tiers, tier_count = np.zeros(len(rows), np.int32), 1
    for criterion in criteria:
        renumbered = np.zeros(2 * tier_count, np.int32)
        for position, row in enumerate(rows):
            fails = not (criterion[row >> 6] >> np.uint64(row & 63)) & np.uint64(1)
            tiers[position] = 2 * tiers[position] + fails
            renumbered[tiers[position]] = 1
        tier_count = 0
        for tier in range(len(renumbered)):
            renumbered[tier], tier_count = tier_count, tier_count + renumbered[tier]
        for position in range(len(rows)):
            tiers[position] = renumbered[tiers[position]]
    return tiers
