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

_EXACT_UP_TO_ITEMS = 10_000
_HNSW_FROM_MICROSECONDS = 500
"""HNSW takes ten times as long to build, and its searches are never much faster than this."""
_MIN_SPEEDUP = 1.2
"""Timings are noisy, so another kind must be this much faster than `ivf-sq4` to replace it."""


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
        """Build and time each kind that could be chosen. Keep the winner and `ivf-sq`."""
        vectors = load_array(self._folder / VECTORS)
        tuner = Tuner(vectors, queries, self._recall_target)
        times: dict[IndexKind, float] = {}
        sizes: dict[IndexKind, int] = {}

        def build(kind: IndexKind) -> None:
            APPROXIMATE[kind].build(self._folder, vectors, cells)
            times[kind] = tuner.microseconds(APPROXIMATE[kind](self._folder))
            sizes[kind] = sum(file.stat().st_size for file in self._files(kind))

        chosen: IndexKind = "ivf-sq4" if self._kind == "auto" else self._kind
        build("ivf-sq")
        if chosen != "ivf-sq":
            build(chosen)
        if self._kind == "auto":
            if min(times.values()) > _HNSW_FROM_MICROSECONDS:
                build("hnsw")
            fastest = min(times, key=times.__getitem__)
            chosen = fastest if _MIN_SPEEDUP * times[fastest] < times[chosen] else chosen
        for loser in times.keys() - {"ivf-sq", chosen}:
            for file in self._files(loser):
                file.unlink()
        tuned: set[IndexKind] = {chosen} if chosen == "ivf-sq4" else {"ivf-sq", chosen}
        efforts = {kind: tuner.tune(APPROXIMATE[kind](self._folder)) for kind in sorted(tuned)}
        return IndexSettings(chosen, self._recall_target, efforts, times, sizes)

    def _files(self, kind: IndexKind) -> list[Path]:
        return [*self._folder.glob(f"{kind}.*")]
