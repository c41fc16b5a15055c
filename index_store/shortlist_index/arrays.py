"""Names for the arrays that pass between packages."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int32]
"""Positions in a table. An *id* is the user's own string; a *row* is our integer."""

Floats = NDArray[np.float32]
Offsets = NDArray[np.int64]
Bytes = NDArray[np.uint8]
Mask = NDArray[np.bool_]


class Hits(NamedTuple):
    """Distinct rows and their scores."""

    rows: Rows
    scores: Floats


NO_ROWS: Rows = np.empty(0, np.int32)
NO_HITS = Hits(NO_ROWS, np.empty(0, np.float32))
