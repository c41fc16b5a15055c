"""The item tower, which gives a vector to an item from its attributes alone.

It places the items that training never saw, and tells the blend which items look alike.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa

from shortlist_index.arrays import Matrix
from shortlist_index.store.files import load_json
from shortlist_models.onnx.session import open_session
from shortlist_models.tokens import Bags, Vocabulary

ITEM_TOWER_FILE = "item_tower.onnx"
"""Absent from a release whose items have no attributes to learn from."""
VOCABULARY_FILE = "item_tower.json"

_ITEMS_AT_ONCE = 256


class ItemTower:
    """The exported item tower and its vocabulary."""

    def __init__(self, folder: Path) -> None:
        self._vocabulary = load_json(folder / VOCABULARY_FILE, Vocabulary)
        self._session = open_session(folder / ITEM_TOWER_FILE)
        self._width: int = self._session.get_outputs()[0].shape[1]

    def embed(self, items: pa.Table) -> Matrix:
        """Unit vectors in the release's space, or zeros where no attribute is known.

        Columns may be missing, new, or of another type than in training.
        """
        bags = self._vocabulary.encode(items)
        vectors = np.zeros((len(items), self._width), np.float32)
        filled = np.flatnonzero(bags.is_filled()).astype(np.int32)
        for start in range(0, len(filled), _ITEMS_AT_ONCE):
            rows = filled[start : start + _ITEMS_AT_ONCE]
            vectors[rows] = self._run(bags.select(rows))
        return vectors

    def _run(self, bags: Bags) -> Matrix:
        counts = np.diff(bags.offsets)
        is_real = np.arange(counts.max()) < counts[:, None]
        tokens, weights = np.zeros(is_real.shape, np.int32), np.zeros(is_real.shape, np.float32)
        tokens[is_real], weights[is_real] = bags.tokens, bags.weights
        return self._session.run(None, {"tokens": tokens, "weights": weights})[0]


def embedder(folder: Path, width: int) -> Callable[[pa.Table], Matrix]:
    """Vectors for items that came with none: zeros, where there is nothing to go on."""
    if (folder / ITEM_TOWER_FILE).exists():
        return ItemTower(folder).embed
    return lambda items: np.zeros((len(items), width), np.float32)


Contents = np.ndarray[tuple[int, int], np.dtype[np.int8]]
"""The item tower's unit vectors, times 127."""

NO_CONTENTS: Contents = np.zeros((0, 0), np.int8)

CONTENT_SCALE = 127
_CONTENTS_AT_ONCE = 65_536


def contents_of(items: pa.Table, embed: Callable[[pa.Table], Matrix]) -> Contents:
    parts = (
        embed(items.slice(start, _CONTENTS_AT_ONCE))
        for start in range(0, len(items), _CONTENTS_AT_ONCE)
    )
    return np.vstack([np.rint(part * CONTENT_SCALE).astype(np.int8) for part in parts])
