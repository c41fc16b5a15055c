"""A release's `ivf-pq` index on a GPU, for catalogues whose 8-bit codes do not fit there."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import faiss
import numpy as np

from shortlist_index.arrays import NO_ROWS, Rows
from shortlist_index.search.accelerated import FAISS_GPU_LIMIT
from shortlist_index.search.approximate import IvfPqIndex
from shortlist_index.search.batched_exact import SearchRequest
from shortlist_index.search.gpu import FAISS_SCRATCH_BYTES, Gpu
from shortlist_index.search.params import IndexSettings, params_for


class GpuIvfPq:
    """An accelerator that searches the index with Faiss. Use it from one thread only.

    It passes Faiss no selector, since most of Faiss's GPU indexes accept one and ignore it.
    """

    exact = False

    def __init__(self, folder: Path, settings: IndexSettings, gpu: Gpu) -> None:
        self._index = gpu.copy_ivf_pq(unpacked(folder / IvfPqIndex.FILE))
        self._curve = settings.efforts["ivf-pq"]

    @staticmethod
    def suits(settings: IndexSettings) -> bool:
        """Whether there is such an index, which reached its recall target at an everyday k."""
        return params_for(settings.efforts.get("ivf-pq", []), 100) is not None

    @staticmethod
    def bytes_for(folder: Path) -> int:
        """The device memory that it takes, at most: the file's ids are twice as wide."""
        return (folder / IvfPqIndex.FILE).stat().st_size + FAISS_SCRATCH_BYTES

    def candidates(self, requests: Sequence[SearchRequest]) -> list[Rows]:
        """As many rows as tuning says to re-score, or none if Faiss cannot return that many."""
        # One call for each rounded depth, so that no answer depends on the rest of its batch.
        groups: dict[int, list[int]] = defaultdict(list)
        for position, request in enumerate(requests):
            step = 1 << max(request.count.bit_length() - 2, 0)
            groups[-(-request.count // step) * step].append(position)
        found = [NO_ROWS] * len(requests)
        for depth, group in groups.items():
            if not (params := params_for(self._curve, depth)):
                continue
            # Recall is lowest among the last results, which a filter may need, so scan more.
            probes = 2 + 2 * params.scan_size * self._index.nlist // self._index.ntotal
            if max(probes, params.candidates) > FAISS_GPU_LIMIT:
                continue
            probing = faiss.SearchParametersIVF(nprobe=min(probes, self._index.nlist))
            queries = np.array([requests[position].query for position in group])
            labels = self._index.search(queries, params.candidates, params=probing)[1]
            for position, rows in zip(group, labels.astype(np.int32), strict=True):
                found[position] = rows[rows >= 0]
        return found


def unpacked(file: Path) -> faiss.Index:
    """The file's codes as a plain `IndexIVFPQ`, since Faiss cannot copy fast-scan's to a GPU."""
    packed = faiss.read_index(str(file))
    quantizer = faiss.clone_index(packed.quantizer)
    index = faiss.IndexIVFPQ(
        quantizer, packed.d, packed.nlist, packed.M, packed.nbits, packed.metric_type
    )
    index.pq, index.by_residual = packed.pq, packed.by_residual
    index.is_trained, index.ntotal = True, packed.ntotal
    packed.orig_invlists = index.invlists
    packed.reconstruct_orig_invlists()
    return index
