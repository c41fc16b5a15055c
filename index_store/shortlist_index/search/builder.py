"""The index builder, which writes a release's vectors, index files and index.json."""

from pathlib import Path
from typing import Literal

import numpy as np

from shortlist_index.arrays import Matrix, Rows, unit_length
from shortlist_index.search.approximate import APPROXIMATE, IndexKind
from shortlist_index.search.params import IndexSettings
from shortlist_index.search.partition import Partition, chunks, partition
from shortlist_index.search.tuner import Tuner
from shortlist_index.store.files import load_array, save_json

VECTORS = "vectors.npy"
INDEX_SETTINGS = "index.json"

_EXACT_UP_TO_ITEMS = 20_000
_HNSW_FROM_MICROSECONDS = 500
"""HNSW takes ten times as long to build, and its searches are never much faster than this."""
_MIN_SPEEDUP = 1.2
"""`ivf-sq` is always kept for filters, so a second index must be this much faster to be kept."""


class IndexBuilder:
    """Builds a release's index in two steps: `write_vectors`, then `write_index`.

    The tuning queries come from the release itself, so between the steps it can be searched
    exactly.
    """

    def __init__(self, folder: Path, kind: IndexKind | Literal["auto"], recall: float) -> None:
        self._folder, self._kind, self._recall_target = folder, kind, recall
        self._cells: Partition | None = None

    def write_vectors(self, vectors: Matrix, normalise: bool) -> Rows:
        """Store the vectors cell by cell. Return the position of each stored row in the input."""

        def read(rows: Rows) -> Matrix:
            chunk = vectors[rows].astype(np.float32, copy=False)
            return unit_length(chunk) if normalise else chunk

        order = np.arange(len(vectors), dtype=np.int32)
        if self._kind != "exact" and (self._kind != "auto" or len(order) > _EXACT_UP_TO_ITEMS):
            order, self._cells = partition(len(vectors), read)
        with (self._folder / VECTORS).open("wb") as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": vectors.shape}
            np.lib.format.write_array_header_1_0(file, header)
            for rows in chunks(order):
                read(rows).tofile(file)
        save_json(self._folder / INDEX_SETTINGS, IndexSettings("exact", self._recall_target))
        return order

    def write_index(self, queries: Matrix) -> None:
        if self._cells is not None:
            save_json(self._folder / INDEX_SETTINGS, self._build_fastest(self._cells, queries))

    def _build_fastest(self, cells: Partition, queries: Matrix) -> IndexSettings:
        """Build and time each kind that could be chosen. Keep and tune the winner and `ivf-sq`."""
        vectors = load_array(self._folder / VECTORS)
        tuner = Tuner(vectors, queries, self._recall_target)
        times: dict[IndexKind, float] = {}
        sizes: dict[IndexKind, int] = {}
        chosen: IndexKind = "ivf-sq"
        for kind, index_type in APPROXIMATE.items():
            may_win = kind != "hnsw" or times[chosen] > _HNSW_FROM_MICROSECONDS
            if kind in ("ivf-sq", self._kind) or (self._kind == "auto" and may_win):
                index_type.build(self._folder, vectors, cells)
                times[kind] = tuner.microseconds(index_type(self._folder))
                sizes[kind] = (self._folder / index_type.FILE).stat().st_size
                if kind == self._kind or _MIN_SPEEDUP * times[kind] < times[chosen]:
                    chosen = kind
        kept = [kind for kind in times if kind in ("ivf-sq", chosen)]
        for loser in times.keys() - kept:
            (self._folder / APPROXIMATE[loser].FILE).unlink()
        efforts = {kind: tuner.tune(APPROXIMATE[kind](self._folder)) for kind in kept}
        return IndexSettings(chosen, self._recall_target, efforts, times, sizes)
