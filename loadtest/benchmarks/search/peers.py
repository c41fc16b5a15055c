"""The libraries that we compare with. Each builds its indexes once, and offers search methods."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import faiss
import numpy as np

from benchmarks.harness.output import say
from benchmarks.harness.workload import cached_folder
from benchmarks.search.datasets import UNFILTERED, Case, SearchSet
from shortlist_index.arrays import Floats, Matrix, Rows
from shortlist_index.search.partition import sample_rows

GRAPH_LINKS, GRAPH_BUILD_QUEUE = 32, 64
RESCORES = (1.5, 2.0, 3.0, 5.0)

Searcher = Callable[[Floats], Rows]


class Method(NamedTuple):
    """An index with all settings fixed but one, the effort (probes or ef), which buys recall."""

    label: str
    """With {} for the effort."""
    least: int
    most: int
    searcher: Callable[[int], Searcher]


Peer = Callable[[Case], Iterator[Method]]


def open_peers(data: SearchSet) -> dict[str, Peer]:
    peers = {
        "Faiss IVF SQ8": faiss_ivf(data, fast_scan=False),
        "Faiss IVF fast-scan": faiss_ivf(data, fast_scan=True),
        "Faiss flat": faiss_flat(data),
        "Faiss HNSW": faiss_hnsw(data),
        "hnswlib": hnswlib(data),
    }
    if find_spec("scann"):
        return peers | {"ScaNN": scann(data)}
    say("ScaNN is left out: it is installed only on Linux x86-64.")
    return peers


def hnswlib(data: SearchSet) -> Peer:
    new_index = partial(import_module("hnswlib").Index, "ip", data.vectors.shape[1])

    def build(folder: Path) -> None:
        built = new_index()
        built.init_index(len(data.vectors), GRAPH_LINKS, GRAPH_BUILD_QUEUE)
        built.add_items(data.vectors, num_threads=faiss.omp_get_max_threads())
        built.save_index(str(folder / "index"))

    index = new_index()
    index.load_index(str(_built(data, "hnswlib", build) / "index"))

    def searcher(k: int, queue: int) -> Searcher:
        index.set_ef(queue)
        return lambda query: index.knn_query(query, k, 1)[0][0].view(np.int64)

    def methods(case: Case) -> Iterator[Method]:
        if case.name == UNFILTERED:
            yield Method(
                f"M {GRAPH_LINKS}, ef {{}}", case.k, 16 * case.k, partial(searcher, case.k)
            )

    return methods


def scann(data: SearchSet) -> Peer:
    library = import_module("scann").scann_ops_pybind
    leaves = _list_counts(data.vectors)[1]

    def build(folder: Path, dimensions: int) -> None:
        builder = library.builder(data.vectors, 100, "dot_product")
        builder.tree(leaves, 1, training_sample_size=64 * leaves, quantize_centroids=True)
        builder.score_ah(dimensions, anisotropic_quantization_threshold=0.2).reorder(200)
        builder.build().serialize(str(folder), relative_path=True)

    indexes = {
        size: library.load_searcher(
            str(_built(data, f"scann-{size}", partial(build, dimensions=size)))
        )
        for size in (1, 2)
    }

    def searcher(index: Any, k: int, rescore: float, probes: int) -> Searcher:
        rescored = round(k * rescore)
        return lambda query: index.search(query, k, rescored, probes)[0]

    def methods(case: Case) -> Iterator[Method]:
        for dimensions, index in indexes.items():
            for rescore in RESCORES if case.name == UNFILTERED else ():
                label = f"{{}} of {leaves} leaves, AH{dimensions}, {rescore:g}x re-scored"
                yield Method(label, 1, leaves, partial(searcher, index, case.k, rescore))

    return methods


def faiss_hnsw(data: SearchSet) -> Peer:
    def build() -> Any:
        width = data.vectors.shape[1]
        index = faiss.IndexHNSWFlat(width, GRAPH_LINKS, faiss.METRIC_INNER_PRODUCT)
        index.hnsw.efConstruction = GRAPH_BUILD_QUEUE
        return index

    index = _faiss_index(data, "HNSW", build)

    def searcher(case: Case, queue: int) -> Searcher:
        settings = faiss.SearchParametersHNSW(efSearch=queue, **_selecting(case))
        return _faiss_searcher(index, case.k, settings)

    def methods(case: Case) -> Iterator[Method]:
        most = 1_000 + 3 * case.k  # Past this a graph is slower than a scan.
        yield Method(f"M {GRAPH_LINKS}, ef {{}}", case.k // 2, most, partial(searcher, case))

    return methods


def faiss_ivf(data: SearchSet, fast_scan: bool) -> Peer:
    width, list_counts = data.vectors.shape[1], _list_counts(data.vectors)
    # Two dimensions to a 4-bit code is the usual choice, but narrow vectors need one.
    parts = width // 2 if width > 64 and width % 2 == 0 else width
    codec = f"PQ{parts}x4fs" if fast_scan else "SQ8"

    def write_centroids(folder: Path, lists: int) -> None:
        clusters = faiss.Kmeans(width, lists, niter=10, spherical=True, min_points_per_centroid=1)
        clusters.train(data.vectors[sample_rows(len(data.vectors), 64 * lists)])
        np.save(folder / "centroids.npy", clusters.centroids)

    def build(lists: int) -> Any:
        folder = _built(data, f"IVF{lists}", partial(write_centroids, lists=lists))
        index = faiss.index_factory(width, f"IVF{lists},{codec}", faiss.METRIC_INNER_PRODUCT)
        index.quantizer.add(np.load(folder / "centroids.npy"))
        index.train(data.vectors[sample_rows(len(data.vectors), 50_000)])
        return index

    indexes = {
        cells: _faiss_index(data, f"IVF{cells},{codec}", partial(build, cells))
        for cells in list_counts
    }
    exact = _flat(data.vectors) if fast_scan else None

    def searcher(case: Case, index: Any, rescore: float | None, probes: int) -> Searcher:
        settings = faiss.SearchParametersIVF(nprobe=probes, **_selecting(case))
        if rescore:
            index = faiss.IndexRefine(index, exact)
            settings = faiss.IndexRefineSearchParameters(
                k_factor=rescore, base_index_params=settings
            )
        return _faiss_searcher(index, case.k, settings)

    def methods(case: Case) -> Iterator[Method]:
        # Filters take many probes, so tuning is slow, and fewer and longer lists suit them.
        is_filtered = case.name != UNFILTERED
        rescores = RESCORES[1::2] if is_filtered else RESCORES
        for lists in list_counts[:1] if is_filtered else list_counts:
            for rescore in rescores if fast_scan else (None,):
                label = f"IVF{lists},{codec}, {{}} probes"
                label += f", {rescore:g}x re-scored" if rescore else ""
                yield Method(label, 1, lists, partial(searcher, case, indexes[lists], rescore))

    return methods


def faiss_flat(data: SearchSet) -> Peer:
    """An exact index of a filter's rows alone. Copying them is not timed."""

    def searcher(case: Case, _: int) -> Searcher:
        rows = np.flatnonzero(case.mask).astype(np.int32)
        search = _faiss_searcher(_flat(data.vectors[rows]), case.test.length, None)
        return lambda query: rows[search(query)]

    def methods(case: Case) -> Iterator[Method]:
        yield Method("a copy of the eligible rows", 1, 1, partial(searcher, case))

    return methods


def _list_counts(vectors: Matrix) -> list[int]:
    """About 1, 2 and 4 times the square root of the item count."""
    return [times * 2 ** round(math.log2(len(vectors)) / 2) for times in (1, 2, 4)]


def _built(data: SearchSet, name: str, build: Callable[[Path], None]) -> Path:
    if not (data.folder / name).exists():
        say(f"Building {name}")
    return cached_folder(data.folder / name, build)


def _faiss_index(data: SearchSet, name: str, trained: Callable[[], Any]) -> Any:
    def build(folder: Path) -> None:
        index = trained()
        index.add(data.vectors)
        faiss.write_index(index, str(folder / "index"))

    return faiss.read_index(str(_built(data, name, build) / "index"))


def _flat(vectors: Matrix) -> Any:
    index = faiss.IndexFlatIP(vectors.shape[1])
    index.add(vectors)
    return index


def _selecting(case: Case) -> dict[str, Any]:
    if case.name == UNFILTERED:
        return {}
    return {"sel": faiss.IDSelectorBitmap(np.packbits(case.mask, bitorder="little"))}


def _faiss_searcher(index: Any, k: int, settings: Any) -> Searcher:
    return lambda query: index.search(query[None], k, params=settings)[1][0]
