"""The `ivf-sq4` index: the cells of `ivf-sq`, with codes of half the size that scan in blocks."""

from pathlib import Path
from typing import ClassVar

import numpy as np

from shortlist_index.arrays import Counts, Floats, Matrix, Offsets, Rows
from shortlist_index.kernels.blocks import Words
from shortlist_index.kernels.compiler import kernel
from shortlist_index.kernels.four_bit import Codes, decode, dot_cells, encode
from shortlist_index.kernels.top_k import ABOVE_ALL, positions_between, threshold, top_positions
from shortlist_index.search.partition import Partition
from shortlist_index.store.files import load_arrays, save_arrays

_CENTROIDS, _ROWS = "ivf-sq4.centroids", "ivf-sq4.rows"


class IvfSq4Index:
    """An IVF index over 4-bit codes. A search scans `scan_size` rows, nearest cells first."""

    RESCORES: ClassVar[tuple[float, ...]] = (1.05, 1.25, 1.6, 4.0)
    RESCORE_COST: ClassVar = 20.0

    @classmethod
    def build(cls, folder: Path, vectors: Matrix, cells: Partition) -> None:
        mean = cells.centroids.mean(axis=0, keepdims=True)
        numbers = np.arange(len(cells.centroids), dtype=np.int32)
        centroids = encode(cells.centroids, numbers, mean, np.array([0, len(numbers)]))
        # The rows are encoded from the rounded centroids, so that rounding adds no error to them.
        every_row = np.arange(len(vectors), dtype=np.int32)
        rows = encode(vectors, every_row, mean + decode(centroids), cells.boundaries)
        save_arrays(folder / _CENTROIDS, centroids)
        save_arrays(folder / _ROWS, rows)

    def __init__(self, folder: Path) -> None:
        self._centroids = load_arrays(folder / _CENTROIDS, Codes)
        self._rows = load_arrays(folder / _ROWS, Codes)
        self._sizes = np.diff(self._rows.boundaries).astype(np.int32)

    def candidates(self, query: Floats, count: int, scan_size: int) -> Rows:
        return _candidates(*self._centroids, *self._rows, self._sizes, query, count, scan_size)


@kernel
def _candidates(
    centroid_words: Words,
    centroid_scales: Floats,
    centroid_steps: Floats,
    centroid_boundaries: Offsets,
    centroid_blocks: Offsets,
    words: Words,
    scales: Floats,
    steps: Floats,
    boundaries: Offsets,
    first_blocks: Offsets,
    sizes: Counts,
    query: Floats,
    count: int,
    scan_size: int,
) -> Rows:
    centroids = (
        centroid_words,
        centroid_scales,
        centroid_steps,
        centroid_boundaries,
        centroid_blocks,
    )
    bases = dot_cells(*centroids, np.zeros(1, np.int32), np.zeros(1, np.float32), query, 0.0)
    cells = positions_between(bases, threshold(bases, sizes, scan_size), ABOVE_ALL)
    scores = dot_cells(words, scales, steps, boundaries, first_blocks, cells, bases, query, 0.0)
    top = top_positions(scores, count)
    index = passed = 0
    for rank, position in enumerate(top):
        while position >= passed + sizes[cells[index]]:
            passed += sizes[cells[index]]
            index += 1
        top[rank] = boundaries[cells[index]] + position - passed
    return top
