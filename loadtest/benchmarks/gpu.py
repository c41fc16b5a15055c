"""Exact filtered top-K on a GPU: our search against PyTorch's matmul, masked_fill and topk."""

import statistics
from collections.abc import Callable
from time import perf_counter
from typing import Annotated, Any

import numpy as np
import torch
import typer

from benchmarks.harness.output import print_table, run_benchmark
from shortlist_index.arrays import Mask, Matrix, Rows
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.search.backend import HOST, Backend, open_gpu
from shortlist_index.search.batched_exact import BatchedExactSearch, SearchRequest

WIDTH = 128
FILTERS = 4
ELIGIBLE_SHARE = 0.1
BATCHES = (1, 16, 256)
RUNS = 15
COLUMNS = ("batch", "search", "ms a batch", "queries/s", "ratio", "recall")
FORMATS = (".2f", ",.0f", ".2f", ".4f")

Searcher = Callable[[Matrix], list[Rows]]


def make_vectors(count: int, backend: Backend, seed: int) -> Any:
    """Random directions, made on the device. An exact scan costs the same on any vectors."""
    xp = backend.xp
    random, vectors = xp.random.default_rng(seed), xp.empty((count, WIDTH), backend.precision)
    for start in range(0, count, 1_000_000):
        chunk = random.standard_normal((min(1_000_000, count - start), WIDTH), dtype=np.float32)
        vectors[start : start + len(chunk)] = chunk / xp.linalg.norm(chunk, axis=1, keepdims=True)
    return vectors


def ours(vectors: Any, backend: Backend, masks: list[Mask], k: int) -> Searcher:
    searcher, bitmaps = BatchedExactSearch(vectors, backend), [Bitmap.of(mask) for mask in masks]
    return lambda queries: searcher.candidates(
        [SearchRequest(query, k, bitmaps[number % FILTERS]) for number, query in enumerate(queries)]
    )


def pytorch(vectors: torch.Tensor, masks: list[Mask], k: int) -> Searcher:
    refused = ~torch.from_numpy(np.array(masks)).to(vectors.device)

    def search(queries: Matrix) -> list[Rows]:
        scores = torch.from_numpy(queries).to(vectors) @ vectors.T
        for number in range(FILTERS):
            scores[number::FILTERS].masked_fill_(refused[number], -torch.inf)
        return [*scores.topk(k, sorted=False).indices.cpu().numpy()]

    return search


def median_seconds(search: Searcher, queries: Matrix) -> float:
    """Both sides end by copying rows to the host, which waits for the device."""
    times = []
    for _ in range(RUNS):
        started = perf_counter()
        search(queries)
        times.append(perf_counter() - started)
    return statistics.median(times)


def main(
    items: Annotated[int, typer.Option(min=20_000)] = 10_000_000,
    k: Annotated[int, typer.Option("-k", min=1)] = 1000,
    seed: int = 0,
    cpu: Annotated[bool, typer.Option("--cpu", help="Try the benchmark with no GPU.")] = False,
) -> None:
    backend = HOST if cpu else open_gpu()
    vectors = make_vectors(items, backend, seed)
    shared = torch.utils.dlpack.from_dlpack(vectors)
    random = np.random.default_rng(seed + 1)
    masks = [random.random(items) < ELIGIBLE_SHARE for _ in range(FILTERS)]
    queries = random.standard_normal((max(BATCHES), WIDTH), np.float32)
    truth = pytorch(shared.float(), masks, k)(queries[:16])
    searchers = {
        "PyTorch": pytorch(shared, masks, k),
        "Shortlist": ours(vectors, backend, masks, k),
    }

    rows = []
    for batch in BATCHES:
        seconds = {
            name: median_seconds(search, queries[:batch]) for name, search in searchers.items()
        }
        for name, took in seconds.items():
            found = searchers[name](queries[:batch])
            recall = np.mean([np.isin(*pair).mean() for pair in zip(truth, found, strict=False)])
            figures = 1000 * took, batch / took, seconds["PyTorch"] / took, recall
            rows.append([str(batch), name, *map(format, figures, FORMATS)])
    device = "the CPU" if cpu else torch.cuda.get_device_name()
    print(f"{items:,} x {WIDTH} on {device}, k = {k:,}, {ELIGIBLE_SHARE:.0%} eligible.\n")
    print_table(COLUMNS, rows)


if __name__ == "__main__":
    run_benchmark(main)
