"""The largest value of some vectors, and whether they are small enough to multiply."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shortlist_index.arrays import LARGEST_VALUE, Floats
from shortlist_index.kernels.compiler import kernel

_LARGEST_FLOAT32 = float(np.float32(LARGEST_VALUE))
_TINY_BITS = np.float32(1e-30).view(np.int32)


def is_usable(values: NDArray[Any]) -> bool:
    """Whether a vector, or a matrix of them, holds no NaN, infinite or huge value."""
    if values.dtype != np.float32:
        with np.errstate(over="ignore"):
            values = values.astype(np.float32)
    return largest_magnitude(values.ravel()) <= _LARGEST_FLOAT32


@kernel
def largest_magnitude(values: Floats) -> float:
    """It is NaN if any value is, and at least 1e-30, so that one may divide by it.

    It compares bits, since kernels assume no NaN, and since LLVM vectorises that.
    """
    patterns, largest = values.view(np.int32), _TINY_BITS
    for position in range(len(patterns)):
        largest = max(largest, np.int32(patterns[position] & 0x7FFFFFFF))
    return np.int32(largest).view(np.float32)  # type: ignore[return-value]
