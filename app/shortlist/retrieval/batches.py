"""Laying the arrays of a batch end to end, so that one call of a kernel serves all its queries."""

from collections.abc import Sequence, Sized
from itertools import accumulate

import numpy as np

from shortlist_index.arrays import Array, Offsets


def joined(arrays: Sequence[Array]) -> Array:
    """A lone request's array is not copied."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)  # type: ignore[return-value]


def bounds_of(arrays: Sequence[Sized]) -> Offsets:
    """Array i is at bounds[i] : bounds[i + 1] once they are joined."""
    return np.array([0, *accumulate(map(len, arrays))], np.int64)
