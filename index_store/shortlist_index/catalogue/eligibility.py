"""The set of items that one request may receive. Every source checks its rows against it."""

import numpy as np
from numpy.typing import NDArray

from shortlist_index.arrays import NO_ROWS, Bits, Floats, Hits, Mask, Matrix, Offsets, Rows
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.kernels.compiler import kernel
from shortlist_index.kernels.dot import dot_rows
from shortlist_index.kernels.hash_table import EMPTY, empty_slots, insert, slot_of
from shortlist_index.kernels.top_k import best_positions

_NONE_BLOCKED = np.full(1, EMPTY, np.int32), np.zeros(1, np.int32), 0


class Eligible:
    """The rows that a request's filter allows, less those that it has seen or excluded.

    The allowed rows are a bitmap that requests share. The blocked rows are a small hash set.
    """

    __slots__ = ("_sets", "allowed", "blocked_count", "count")

    def __init__(self, allowed: Bitmap, blocked: Rows = NO_ROWS) -> None:
        """`blocked` may repeat rows, and hold rows that are not allowed anyway."""
        self.allowed, bits = allowed, allowed.bits
        slots, rows, self.blocked_count = (
            _hash_set(blocked, bits) if len(blocked) else _NONE_BLOCKED
        )
        self._sets = bits, slots, rows
        self.count = allowed.count - self.blocked_count

    def blocked_rows(self) -> Rows:
        return self._sets[2][: self.blocked_count]

    def blocked_among(self, rows: Rows) -> int:
        return _count_blocked(rows, *self._sets[1:])

    def without(self, rows: Rows) -> "Eligible":
        return Eligible(self.allowed, np.concatenate([self.blocked_rows(), rows]))

    def holds(self, rows: NDArray[np.integer]) -> Mask:
        """Mark the eligible rows. Integers that are out of range are not eligible."""
        return _holds(rows.astype(np.int64), self.allowed.size, *self._sets)

    def first(self, hits: Hits, limit: int) -> Hits:
        """The first `limit` eligible hits, in their order."""
        rows, scores = hits
        if _starts_eligible(rows, limit, *self._sets):
            return Hits(rows[:limit], scores[:limit])  # Two views cost less than one new array.
        return Hits(*_first(rows, scores, limit, *self._sets))

    def best(self, hits: Hits, k: int) -> Hits:
        """The k highest eligible hits, best first. Equal scores keep their order."""
        return Hits(*_best(hits.rows, hits.scores, k, *self._sets))

    def best_of(self, vectors: Matrix, rows: Rows, query: Floats, k: int) -> Hits:
        """The same, of rows that it first scores exactly."""
        return Hits(*_best_of(vectors, rows, query, k, *self._sets))


@kernel
def _is_set(bits: Bits, row: int) -> bool:
    return (bits[np.uint64(row >> 6)] >> np.uint64(row & 63)) & np.uint64(1) != 0


@kernel
def _is_eligible(row: int, bits: Bits, slots: Rows, blocked: Rows) -> bool:
    return _is_set(bits, row) and slots[np.uint64(slot_of(slots, blocked, row))] == EMPTY


@kernel
def _hash_set(rows: Rows, bits: Bits) -> tuple[Rows, Rows, int]:
    """The slots, the distinct allowed rows with some spare room after them, and their count."""
    slots = empty_slots(max(len(rows), 128))  # Mostly empty, so that a look-up rarely mispredicts.
    blocked, count = np.zeros(len(rows) + 1, np.int32), 0
    for row in rows:
        if _is_set(bits, row):
            count += insert(slots, blocked, count, row) == count
    return slots, blocked, count


@kernel
def _holds(rows: Offsets, size: int, bits: Bits, slots: Rows, blocked: Rows) -> Mask:
    found = np.empty(len(rows), np.bool_)
    for position, row in enumerate(rows):
        found[position] = 0 <= row < size and _is_eligible(row, bits, slots, blocked)
    return found


@kernel
def _count_blocked(rows: Rows, slots: Rows, blocked: Rows) -> int:
    count = 0
    for row in rows:
        count += slots[np.uint64(slot_of(slots, blocked, row))] != EMPTY
    return count


@kernel
def _starts_eligible(rows: Rows, limit: int, bits: Bits, slots: Rows, blocked: Rows) -> bool:
    position, limit = 0, min(limit, len(rows))
    while position < limit and _is_eligible(rows[position], bits, slots, blocked):
        position += 1
    return position == limit


@kernel
def _first(
    rows: Rows, scores: Floats, limit: int, bits: Bits, slots: Rows, blocked: Rows
) -> tuple[Rows, Floats]:
    limit = min(limit, len(rows))
    kept_rows, kept_scores = np.empty(limit, np.int32), np.empty(limit, np.float32)
    kept = 0
    for position, row in enumerate(rows):
        if kept == limit:
            break
        if _is_eligible(row, bits, slots, blocked):
            kept_rows[kept], kept_scores[kept] = row, scores[position]
            kept += 1
    return kept_rows[:kept], kept_scores[:kept]


@kernel
def _in_order(rows: Rows, scores: Floats, k: int) -> tuple[Rows, Floats]:
    order = best_positions(scores, k)
    best_scores = np.empty(len(order), np.float32)
    for rank in range(len(order)):
        order[rank], best_scores[rank] = rows[order[rank]], scores[order[rank]]
    return order, best_scores


@kernel
def _best(
    rows: Rows, scores: Floats, k: int, bits: Bits, slots: Rows, blocked: Rows
) -> tuple[Rows, Floats]:
    kept_rows, kept_scores = _first(rows, scores, len(rows), bits, slots, blocked)
    return _in_order(kept_rows, kept_scores, k)


@kernel
def _best_of(
    vectors: Matrix, rows: Rows, query: Floats, k: int, bits: Bits, slots: Rows, blocked: Rows
) -> tuple[Rows, Floats]:
    kept, count = np.empty(len(rows), np.int32), 0
    for row in rows:
        if _is_eligible(row, bits, slots, blocked):
            kept[np.uint64(count)], count = row, count + 1
    return _in_order(kept[:count], dot_rows(vectors, kept[:count], query), k)
