"""Type aliases for the arrays that pass between packages, and a few operations on them."""

from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int32]
"""Positions in a table. An *id* is the user's own string; a *row* is our integer."""

Floats = NDArray[np.float32]
Matrix = np.ndarray[tuple[int, int], np.dtype[np.float32]]
Counts = NDArray[np.int32]
Offsets = NDArray[np.int64]
Times = NDArray[np.int64]
"""Microseconds since 1970, in UTC."""

Bits = NDArray[np.uint64]
"""A bitmap: one bit for each row, starting from the lowest bit."""

Types = NDArray[np.uint16]
"""Event types, by their position in a list of names."""

Bytes = NDArray[np.uint8]
Mask = NDArray[np.bool_]


class Hits(NamedTuple):
    """Distinct rows and their scores."""

    rows: Rows
    scores: Floats


NO_ROWS: Rows = np.empty(0, np.int32)
NO_HITS = Hits(NO_ROWS, np.empty(0, np.float32))

LARGEST_VALUE = 1e15
"""The bound on a vector's components, below which no dot product overflows float32."""


def unit_length(vectors: Floats) -> Floats:
    """Scale each vector, along the last axis, to length 1. A zero vector stays zero."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.divide(vectors, lengths, out=np.zeros_like(vectors), where=lengths > 0)


def values_at(by_row: Floats, rows: Rows) -> Floats:
    """Look up the value of each row. A row past the end has the value zero."""
    if not len(by_row):
        return np.zeros(len(rows), np.float32)
    return by_row.take(rows, mode="clip") * (rows < len(by_row))


def distinct(rows: Rows) -> Rows:
    """The unique rows, sorted. `np.unique` hashes, which takes ten times as long as this sort."""
    rows = np.sort(rows)
    return rows[np.concatenate([[True], rows[1:] != rows[:-1]])] if len(rows) else rows


Array = TypeVar("Array", bound=np.ndarray[Any, Any])


def grown(array: Array, size: int) -> Array:
    """The same array if it is writable and long enough, or else a copy with zeros after it."""
    if len(array) >= size and array.flags.writeable:
        return array
    size = max(size, len(array))
    larger = np.zeros((size + size // 4 + 64, *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    return larger  # type: ignore[return-value]
