"""Writing the vectors and their index into a release."""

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
_GRAPH_FROM_MICROSECONDS = 500
"""A graph takes ten times as long to build, and is never much quicker than this to search."""
_CLEAR_WIN = 1.2
"""`ivf-sq` is there for filters anyway, so a second index must earn its memory."""


class IndexBuilder:
    """Two steps, since the queries to tune on come from the release. Between them it is exact."""

    def __init__(self, folder: Path, kind: IndexKind | Literal["auto"], recall: float) -> None:
        self._folder, self._kind, self._recall_target = folder, kind, recall
        self._cells: Partition | None = None

    def write_vectors(self, vectors: Matrix, normalise: bool) -> Rows:
        """Store the vectors cell by cell. Return where each row was in those given."""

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
            save_json(self._folder / INDEX_SETTINGS, self._race(self._cells, queries))

    def _race(self, cells: Partition, queries: Matrix) -> IndexSettings:
        vectors = load_array(self._folder / VECTORS)
        tuner = Tuner(vectors, queries, self._recall_target)
        times: dict[IndexKind, float] = {}
        sizes: dict[IndexKind, int] = {}
        chosen: IndexKind = "ivf-sq"
        for kind, index_type in APPROXIMATE.items():
            may_win = kind != "hnsw" or times[chosen] > _GRAPH_FROM_MICROSECONDS
            if kind in ("ivf-sq", self._kind) or (self._kind == "auto" and may_win):
                index_type.build(self._folder, vectors, cells)
                times[kind] = tuner.microseconds(index_type(self._folder))
                sizes[kind] = (self._folder / index_type.FILE).stat().st_size
                if kind == self._kind or _CLEAR_WIN * times[kind] < times[chosen]:
                    chosen = kind
        kept = [kind for kind in times if kind in ("ivf-sq", chosen)]
        for loser in times.keys() - kept:
            (self._folder / APPROXIMATE[loser].FILE).unlink()
        efforts = {kind: tuner.tune(APPROXIMATE[kind](self._folder)) for kind in kept}
        return IndexSettings(chosen, self._recall_target, efforts, times, sizes)
