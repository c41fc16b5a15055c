"""A scan that reads few vectors: 4-bit codes of a filter's rows rule out most of them."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from shortlist_index.arrays import Floats, Matrix, Rows
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.kernels.compiler import kernel
from shortlist_index.kernels.dot import dot_rows
from shortlist_index.kernels.four_bit import Codes, dot_cells, encode
from shortlist_index.kernels.top_k import (
    ABOVE_ALL,
    UNWEIGHTED,
    positions_between,
    threshold,
    top_positions,
)

ANY_ERROR = 1e9
"""The margin that makes the search exact."""
MOST_ROWS = 20_000
CACHE_BYTES = 32 << 20
PACK_AT_USE = 12
"""Packing takes about as long as this many searches, so it can at most double their cost."""
_ONE_CELL = np.zeros(1, np.int32)
_MOST_VALUES = 256 * MOST_ROWS
"""Packing holds up a request, so wide vectors get fewer rows."""


class PackedRows(NamedTuple):
    """The codes of some rows, side by side."""

    codes: Codes
    rows: Rows
    mean: Matrix

    @classmethod
    def of(cls, vectors: Matrix, rows: Rows) -> "PackedRows":
        mean = vectors[rows[:: 1 + len(rows) // 256]].mean(axis=0, keepdims=True)
        return cls(encode(vectors, rows, mean, np.array([0, len(rows)])), rows, mean)

    def contenders(self, vectors: Matrix, query: Floats, k: int, margin: float) -> Rows:
        """The rows that an error of `margin` standard deviations could put in the top k, rising.

        Any k exact scores give a floor. A row is out if its upper bound is below that.
        """
        bounds = dot_cells(*self.codes, _ONE_CELL, _bound_on_dot(self.mean, query), query, margin)
        likely = top_positions(bounds, k + k // 4)
        scores = dot_rows(vectors, self.rows.take(likely), query)
        # The errors of sparse vectors share a sign, and so add up to more than any such margin.
        if margin < ANY_ERROR and not _are_bounded(scores, bounds, likely):
            return self.contenders(vectors, query, k, ANY_ERROR)
        floor = threshold(scores, UNWEIGHTED, k)
        return self.rows.take(positions_between(bounds, floor, ABOVE_ALL))


@kernel
def _are_bounded(scores: Floats, bounds: Floats, positions: Rows) -> bool:
    return bool((scores <= bounds[positions]).all())


@kernel
def _bound_on_dot(mean: Matrix, query: Floats) -> Floats:
    """The mean's score, raised by more than an exact score near it can be rounded."""
    total = np.float32(0)
    for column in range(len(query)):
        product = query[column] * mean[0, column]
        total += product + np.float32(1e-4) * abs(product)
    return np.full(1, total)


class PackedFilters:
    """Packs the rows of each small filter that is used often, and keeps them while it lives."""

    def __init__(self, vectors: Matrix, cache_bytes: int = CACHE_BYTES) -> None:
        self._vectors, self._cache_bytes, self._used_bytes = vectors, cache_bytes, 0
        self.most_rows = min(MOST_ROWS, _MOST_VALUES // vectors.shape[1])
        self._entries: WeakKeyDictionary[Bitmap, PackedRows | int] = WeakKeyDictionary()
        """Until a filter is packed, the number of its uses."""

    def use(self, allowed: Bitmap) -> PackedRows | None:
        entry = self._entries.get(allowed, 0)
        if not isinstance(entry, int):
            return entry
        if entry + 1 < PACK_AT_USE:
            self._entries[allowed] = entry + 1
            return None
        packed = PackedRows.of(self._vectors, allowed.rows())
        size = sum(array.nbytes for array in (*packed.codes, packed.rows, packed.mean))
        if self._used_bytes + size > self._cache_bytes:  # Those still in use are soon packed again.
            self._entries, self._used_bytes = WeakKeyDictionary(), 0
        self._entries[allowed] = packed
        self._used_bytes += size
        return packed
