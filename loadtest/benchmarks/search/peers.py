"""The libraries that we compare with. Each builds its indexes once, and offers search methods."""

import math
from collections.abc import Callable, Collection, Iterator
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
from shortlist_index.errors import InputError
from shortlist_index.search.partition import sample_rows

COPY_OF_ROWS = "Faiss flat"
GRAPH_LINKS, GRAPH_BUILD_QUEUE = 32, 64
RESCORES = (1.5, 2.0, 3.0, 5.0)
ONE_BIT_RESCORES = (2.0, 4.0, 8.0, 16.0)

Searcher = Callable[[Floats], Rows]


class Method(NamedTuple):
    """An index with all settings fixed but one, the effort (probes or ef), which buys recall."""

    label: str
    """With {} for the effort."""
    least: int
    most: int
    searcher: Callable[[int], Searcher]


Peer = Callable[[Case], Iterator[Method]]


def open_peers(data: SearchSet, left_out: Collection[str]) -> dict[str, Peer]:
    """Every peer but those named. Some are installed only on Linux x86-64."""
    openers: dict[str, tuple[str, Callable[[SearchSet], Peer]]] = {
        "ScaNN": ("scann", scann),
        COPY_OF_ROWS: ("faiss", faiss_flat),
        "Faiss IVF SQ8": ("faiss", partial(faiss_ivf, codec="SQ8")),
        "Faiss IVF fast-scan": ("faiss", partial(faiss_ivf, codec=_product_codec(data.vectors))),
        "Faiss IVF RaBitQ": ("faiss", partial(faiss_ivf, codec="RaBitQfs")),
        "SymphonyQG": ("rabitqlib", symphony_qg),
        "SVS": ("svs", svs),
        "Faiss HNSW": ("faiss", faiss_hnsw),
        "hnswlib": ("hnswlib", hnswlib),
    }
    optional = [name for name in openers if name != COPY_OF_ROWS]
    if unknown := set(left_out).difference(optional):
        raise InputError(f"--without takes {', '.join(optional)}, and not {min(unknown)!r}.")
    peers = {}
    for name, (module, opener) in openers.items():
        if name not in left_out and find_spec(module):
            peers[name] = opener(data)
        else:
            say(f"{name} is left out.")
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

    return partial(_graph_methods, searcher)


def symphony_qg(data: SearchSet) -> Peer:
    """It takes 64 dimensions or more, so narrower vectors get zeros."""
    index_type, width = import_module("rabitqlib").SymqgIndex, data.vectors.shape[1]
    padded_width = max(width, 64)

    def build(folder: Path) -> None:
        built = index_type(
            padded_width,
            max_degree=GRAPH_LINKS,
            ef_construction=GRAPH_BUILD_QUEUE,
            metric="ip",
            seed=0,
        )
        built.add(np.pad(data.vectors, [(0, 0), (0, padded_width - width)]))
        built.save(str(folder / "index"))

    index = index_type.load(str(_built(data, "SymphonyQG", build) / "index"))
    padded = np.zeros((1, padded_width), np.float32)

    def search(k: int, queue: int, query: Floats) -> Rows:
        padded[0, :width] = query
        return index.search(padded, k, queue)[0][0]

    return partial(_graph_methods, lambda k, queue: partial(search, k, queue))


def svs(data: SearchSet) -> Peer:
    """A Vamana graph over 16-bit floats. SVS's own compressions run only on Intel's CPUs."""
    library = import_module("svs")
    parts, metric = ("config", "graph", "data"), library.DistanceType.MIP

    def build(folder: Path) -> None:
        settings = library.VamanaBuildParameters(
            graph_max_degree=GRAPH_LINKS, window_size=GRAPH_BUILD_QUEUE
        )
        halves = data.vectors.astype(np.float16)
        built = library.Vamana.build(settings, halves, metric, faiss.omp_get_max_threads())
        built.save(*(str(folder / part) for part in parts))

    config, graph, vectors = (str(_built(data, "SVS", build) / part) for part in parts)
    loaders = library.GraphLoader(graph), library.VectorDataLoader(vectors, library.float16)
    index = library.Vamana(config, *loaders, metric)

    def searcher(k: int, queue: int) -> Searcher:
        index.search_window_size = queue
        return lambda query: index.search(query, k)[0][0].view(np.int64)

    return partial(_graph_methods, searcher)


def _graph_methods(searcher: Callable[[int, int], Searcher], case: Case) -> Iterator[Method]:
    if case.name == UNFILTERED:
        yield Method(f"M {GRAPH_LINKS}, ef {{}}", case.k, 16 * case.k, partial(searcher, case.k))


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


def faiss_ivf(data: SearchSet, codec: str) -> Peer:
    """The candidates of any codec but SQ8 are re-scored exactly."""
    width, list_counts = data.vectors.shape[1], _list_counts(data.vectors)
    is_rabitq = codec.startswith("RaBitQ")
    depths = () if codec == "SQ8" else ONE_BIT_RESCORES if is_rabitq else RESCORES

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
    exact = _flat(data.vectors) if depths else None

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
        if is_filtered and is_rabitq:
            return
        rescores = depths[1::2] if is_filtered else depths
        for lists in list_counts[:1] if is_filtered else list_counts:
            for rescore in rescores or (None,):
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


def _product_codec(vectors: Matrix) -> str:
    """Two dimensions to a 4-bit code is the usual choice, but narrow vectors need one."""
    width = vectors.shape[1]
    return f"PQ{width // 2 if width > 64 and width % 2 == 0 else width}x4fs"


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
