"""Each item's content alone, without its id, so that the blend can tell which items look alike."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from shortlist_index.arrays import Floats, Matrix, Rows
from shortlist_index.compiled import kernel, prefetch

Contents = np.ndarray[tuple[int, int], np.dtype[np.int8]]
"""The item tower's unit vectors, times 127."""

NO_CONTENTS: Contents = np.zeros((0, 0), np.int8)
RECENT_ITEMS = 5

_SCALE = 127
_ITEMS_AT_ONCE = 65_536


def contents_of(items: pa.Table, embed: Callable[[pa.Table], Matrix]) -> Contents:
    parts = (embed(items.slice(at, _ITEMS_AT_ONCE)) for at in range(0, len(items), _ITEMS_AT_ONCE))
    return np.vstack([np.rint(it * _SCALE).astype(np.int8) for it in parts])


@kernel
def likeness(contents: Contents, rows: Rows, history: Rows) -> Floats:
    """Each row's mean cosine with the latest items. A row past the table's end counts as 0."""
    width, recent = contents.shape[1], history[-RECENT_ITEMS:]
    for row in rows:
        for column in range(0, width if row < len(contents) else 0, 64):
            prefetch(contents, row * width + column)
    total = np.zeros(width, np.float32)
    for row in recent:
        for column in range(width if row < len(contents) else 0):
            total[column] += contents[row, column]
    scores, scale = np.zeros(len(rows), np.float32), np.float32(1 / _SCALE**2 / max(len(recent), 1))
    for at in range(len(rows)):
        if rows[at] < len(contents):
            content, product = contents[rows[at]], np.float32(0)
            for column in range(width):
                product += total[column] * np.float32(content[column])
            scores[at] = product * scale
    return scores
