"""A column of numbers in 16 bits a row, so that a new bound reads a quarter of its bytes."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shortlist_index.arrays import Bits
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.kernels.blocks import BLOCK_SCORES, block_between
from shortlist_index.kernels.compiler import kernel

Levels = NDArray[np.int16]

_HIGHEST, _MISSING = 32_000, -1
_CHUNK_ROWS = 1 << 16


class CoarseColumn:
    """A number column, quantized to 16-bit levels.

    A larger value never has a lower level. So only rows at a bound's own level are in doubt.
    """

    def __init__(self, column: pa.Array) -> None:
        self._column = column
        sample = _floats(column.take(np.arange(0, len(column), 1 + len(column) // 2000)))
        known = np.sort(sample[np.isfinite(sample)]) if np.isfinite(sample).any() else np.zeros(1)
        # A few outliers would crowd all the other values into one level.
        self._low, high = known[len(known) // 200], known[-1 - len(known) // 200]
        self._step = max(high / _HIGHEST - self._low / _HIGHEST, np.finfo(float).tiny)
        self._levels = np.full(-(-len(column) // BLOCK_SCORES) * BLOCK_SCORES, _MISSING, np.int16)
        for start in range(0, len(column), _CHUNK_ROWS):
            values = _floats(column.slice(start, _CHUNK_ROWS))
            levels = np.where(np.isnan(values), _MISSING, self._level_of(values))
            self._levels[start : start + len(values)] = levels

    def compare(
        self, bound: float, keeps_lower: bool, exactly: Callable[[pa.Array], pa.Array]
    ) -> Bitmap | None:
        """The rows on one side of the bound. None if so many tie that a plain pass is quicker."""
        level, size = int(self._level_of(np.float64(bound))), len(self._column)
        low, high = (0, level) if keeps_lower else (level + 1, _HIGHEST + 1)
        sure, tied = _between_and_at(self._levels, low, high, level)
        doubtful = Bitmap(tied, size)
        if doubtful.count > size // 32:
            return None
        if not doubtful.count:
            return Bitmap(sure, size)
        rows = doubtful.rows()
        matches = exactly(self._column.take(rows)).to_numpy(zero_copy_only=False)
        return Bitmap(sure, size).assigned(rows, matches, size)

    def _level_of(self, values: NDArray[np.float64] | np.float64) -> NDArray[np.float64]:
        with np.errstate(over="ignore"):
            return np.minimum(np.maximum((values - self._low) / self._step, 0), _HIGHEST)


def _floats(column: pa.Array) -> NDArray[np.float64]:
    """NaN for a missing value."""
    return np.asarray(column.to_numpy(zero_copy_only=False), np.float64)


@kernel
def _between_and_at(levels: Levels, low: int, high: int, level: int) -> tuple[Bits, Bits]:
    words = len(levels) // BLOCK_SCORES
    between, at = np.empty(words, np.uint64), np.empty(words, np.uint64)
    for word in range(words):
        between[word] = block_between(levels, word * BLOCK_SCORES, low, high)
        at[word] = block_between(levels, word * BLOCK_SCORES, level, level + 1)
    return between, at
