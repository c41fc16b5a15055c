"""Filtered top-K on a GPU beside PyTorch, and then whole requests through HTTP beside the CPU.

The targets, which nobody has measured yet: the scan takes at most 1.2 ms for one query and 5 ms for
256, at twice PyTorch's speed and a recall of 0.99. The server answers 15,000 requests a second,
with p99 under 20 ms.
"""

import statistics
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from time import perf_counter
from typing import Annotated

import numpy as np
import torch
import typer

from benchmarks.harness import wrk
from benchmarks.harness.output import print_table, run_benchmark, say
from benchmarks.harness.processes import require, run, serve_command, serving, two_cores
from benchmarks.harness.recall import GroundTruth
from benchmarks.harness.releases import imported_home
from benchmarks.harness.workload import cached
from benchmarks.serve import served_recall
from shortlist.api.reports import Status
from shortlist.server.supervisor import usable_cores
from shortlist_index.arrays import Mask, Matrix, Rows
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.catalogue.eligibility import Eligible
from shortlist_index.errors import DeviceError
from shortlist_index.search.accelerated import Accelerator, accelerated
from shortlist_index.search.batched_exact import BatchedExactSearch, SearchRequest
from shortlist_index.search.builder import VECTORS
from shortlist_index.search.gpu import Gpu, open_gpu
from shortlist_index.search.partition import CHUNK_ROWS
from shortlist_index.search.planner import Search
from shortlist_index.store.files import load_array
from shortlist_index.store.releases import ReleaseStore

K = 1000
FILTERS = 4
ELIGIBLE_SHARE = 0.1
BATCHES = (1, 16, 256)
RUNS = 15
CHECKED_QUERIES = 16
SEARCH_COLUMNS = ("batch", "search", "ms a batch", "queries/s", "ratio", "recall")

HTTP_K = 100
CONNECTIONS = (1, 64, 256)
HTTP_COLUMNS = ("device", "connections", "req/s", "p50 ms", "p99 ms", "recall", "failed")

Searcher = Callable[[Matrix], list[Rows]]
"""Query n takes filter n % FILTERS. It ends by copying rows to the host, which waits for a GPU."""


def pytorch(vectors: Matrix, masks: list[Mask], on_gpu: bool) -> Searcher:
    device, dtype = ("cuda", torch.float16) if on_gpu else ("cpu", torch.float32)
    items = torch.empty(vectors.shape, dtype=dtype, device=device)
    for start in range(0, len(vectors), CHUNK_ROWS):
        items[start : start + CHUNK_ROWS] = torch.tensor(vectors[start : start + CHUNK_ROWS])
    refused = ~torch.from_numpy(np.array(masks)).to(device)

    def search(queries: Matrix) -> list[Rows]:
        scores = torch.from_numpy(queries).to(items) @ items.T
        for number in range(FILTERS):
            scores[number::FILTERS].masked_fill_(refused[number], -torch.inf)
        return [*scores.topk(K, sorted=False).indices.cpu().numpy()]

    return search


def ours(vectors: Matrix, masks: list[Mask], accelerator: Accelerator) -> dict[str, Searcher]:
    """The owner's part alone, and with the exact re-scoring that a server's workers share out."""
    filters = [Eligible(Bitmap.of(mask)) for mask in masks] * (max(BATCHES) // FILTERS)

    def scan(queries: Matrix) -> list[Rows]:
        pairs = zip(queries, filters, strict=False)
        requests = [SearchRequest(query, K, eligible.allowed) for query, eligible in pairs]
        return accelerator.candidates(requests)

    def rescored(queries: Matrix) -> list[Rows]:
        pairs = zip(queries, filters, strict=False)
        searches = [Search(query, K, eligible) for query, eligible in pairs]
        results = accelerated(accelerator, vectors, searches)
        return [result.hits.rows if result else np.empty(0, np.int32) for result in results]

    return {"Shortlist's scan": scan, "and re-scoring, on one core": rescored}


def median_seconds(search: Searcher, queries: Matrix) -> float:
    times = []
    for _ in range(RUNS):
        started = perf_counter()
        search(queries)
        times.append(perf_counter() - started)
    return statistics.median(times)


def time_searches(vectors: Matrix, queries: Matrix, gpu: Gpu | None) -> Iterator[list[str]]:
    random = np.random.default_rng(0)
    masks = [random.random(len(vectors)) < ELIGIBLE_SHARE for _ in range(FILTERS)]
    truth = [
        np.argpartition(np.where(masks[number % FILTERS], scores, -np.inf), -K)[-K:]
        for number, scores in enumerate(queries[:CHECKED_QUERIES] @ vectors.T)
    ]
    accelerator: Accelerator
    if gpu:
        from shortlist_index.search.fused_scan import FusedScan

        accelerator = FusedScan(vectors, gpu)
    else:
        accelerator = BatchedExactSearch(vectors)
    searchers = {"PyTorch": pytorch(vectors, masks, bool(gpu))} | ours(vectors, masks, accelerator)
    for batch in BATCHES:
        seconds = {}
        for name, search in searchers.items():
            pairs = zip(truth, search(queries[:batch]), strict=False)
            recall = np.mean([np.isin(*pair).mean() for pair in pairs])
            took = seconds[name] = median_seconds(search, queries[:batch])
            figures = f"{1000 * took:.2f}", f"{batch / took:,.0f}"
            yield [str(batch), name, *figures, f"{seconds['PyTorch'] / took:.2f}", f"{recall:.4f}"]


def time_requests(
    home: Path, device: str, workers: int, truth: GroundTruth, seconds: int
) -> Iterator[list[str]]:
    # wrk cannot recognise a degraded answer, which is cheaper, so the budget is too long for any.
    command = serve_command(home, f"--device={device}", "--budget-ms=5000", workers=workers)
    with serving(command) as server:
        server.await_workers(workers)
        recall = served_recall(server.api, truth, HTTP_K)
        for connections in CONNECTIONS:
            say(f"Timing HTTP on {device}, connections = {connections}")
            timing = wrk.measure(
                server.api.url,
                k=HTTP_K,
                connections=connections,
                seconds=seconds,
                core=two_cores()[1],
                seed=connections,
            )
            if reason := server.api.get("/v1/status", Status).placement.fallback_reason:
                raise DeviceError(f"These figures would not be the GPU's. {reason}")
            speed = f"{timing.requests_per_s:,.0f}", f"{timing.p50_ms:.2f}", f"{timing.p99_ms:.2f}"
            yield [device, str(connections), *speed, f"{recall:.3f}", str(timing.failed)]


def main(
    data: Annotated[Path, typer.Option(help="Keeps the workload.")] = Path("bench-data"),
    items: Annotated[int, typer.Option(min=20_000)] = 10_000_000,
    seed: Annotated[int, typer.Option(min=0, help="Picks the workload.")] = 0,
    seconds: Annotated[int, typer.Option(min=1, help="Length of each run of HTTP.")] = 10,
    cpu: Annotated[bool, typer.Option("--cpu", help="Try the benchmark with no GPU.")] = False,
) -> None:
    """Print a report on this machine's GPU, in Markdown."""
    require("wrk", "taskset")
    gpu = None if cpu else open_gpu()
    if gpu and not torch.cuda.is_available():
        raise DeviceError("This PyTorch cannot use the GPU. Install its build for CUDA 13.")
    say("Preparing the workload and its release")
    workload = cached(data, items, seed)
    home = imported_home(workload, reuse=True)
    vectors = load_array(ReleaseStore(home).live_folder() / VECTORS)

    workers = max(usable_cores() - 2, 1)  # wrk and the GPU's owner need a core each.
    card = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    packages = "shortlist", "torch", *(["numba-cuda"] if gpu else [])
    print(f"{run(card).strip() if gpu else 'No GPU'}; {usable_cores()} cores.")
    print(", ".join(f"{package} {version(package)}" for package in packages) + ".")
    print(f"\n{items:,} x {vectors.shape[1]}, k = {K:,}, {ELIGIBLE_SHARE:.0%} eligible.\n")
    print_table(SEARCH_COLUMNS, time_searches(vectors, np.load(workload.queries), gpu))
    if gpu:  # Leave the memory to the server.
        torch.cuda.empty_cache()
        gpu.free_bytes()

    truth, devices = GroundTruth.of(workload, HTTP_K), ["cuda", "cpu"] if gpu else ["cpu"]
    rows = [
        row for device in devices for row in time_requests(home, device, workers, truth, seconds)
    ]
    print(f"\nPOST /v1/retrieve at k = {HTTP_K}, --workers {workers}, {seconds} s a run.\n")
    print_table(HTTP_COLUMNS, rows)


if __name__ == "__main__":
    run_benchmark(main)
