"""From an item's attributes to its vector, for items that training never saw."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from shortlist_index.arrays import Matrix
from shortlist_index.store.files import load_json
from shortlist_models.features import Bags, Vocabulary
from shortlist_models.runtime.session import open_session

ITEM_TOWER_FILE = "item_tower.onnx"
"""Absent from a release whose items have no attributes to learn from."""
VOCABULARY_FILE = "item_tower.json"

_ITEMS_AT_ONCE = 256


class ItemTower:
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
