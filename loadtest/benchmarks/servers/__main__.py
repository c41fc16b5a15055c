"""The server's CPU time for a `vector` request: Shortlist beside Redis 8 and pgvector.

Each server has one core and one client, on loopback, and returns ids with their scores. The peers
are tuned to just reach the recall that Shortlist has by default.
"""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Annotated

import msgspec
import numpy as np
import psutil
import pyarrow.parquet as pq
import typer

from benchmarks.harness.connection import Call, connected
from benchmarks.harness.output import print_table, run_benchmark, say
from benchmarks.harness.processes import (
    pinned,
    python,
    require,
    run,
    serve_command,
    serving,
    two_cores,
)
from benchmarks.harness.workload import cached, cached_folder
from benchmarks.search import datasets
from benchmarks.search.datasets import UNFILTERED, Case, SearchSet
from benchmarks.search.peers import Method, Searcher
from benchmarks.search.timing import TunedMethod, fastest, tune_peers
from benchmarks.servers.peers import PeerServer, pgvector_server, redis_server
from shortlist_index.arrays import Floats, Rows
from shortlist_index.errors import InputError

K, RUNS = 100, 3
FILTERS = (UNFILTERED, "5%")
COLUMNS = ("filter", "server", "setting", "recall", "server CPU, µs", "Shortlist's lead")


@contextmanager
def shortlist_server(data: SearchSet, core: int) -> Iterator[PeerServer]:
    def build(folder: Path) -> None:
        say("Importing into Shortlist")
        items, vectors = folder / "items.parquet", folder / "vectors.npy"
        ids = np.arange(len(data.vectors)).astype(str)
        pq.write_table(data.items.select(["price"]).append_column("id", [ids]), items)
        np.save(vectors, data.vectors)
        run(python("shortlist", "import", "--items", items, "--vectors", vectors, "--home", folder))

    home = cached_folder(data.folder / "shortlist-home", build)
    with serving(pinned(core, serve_command(home))) as server, connected(server.api.url) as send:

        def searcher(case: Case) -> Searcher:
            request = {"k": case.k} | ({"filter": case.filter} if case.filter else {})

            def search(query: Floats) -> Rows:
                body = send(Call.of("POST", "/v1/retrieve", request | {"vector": query.tolist()}))
                return np.array([int(item["id"]) for item in msgspec.json.decode(body)["items"]])

            return search

        yield PeerServer(
            server.pid, lambda case: iter([Method("defaults", 1, 1, lambda _: searcher(case))])
        )


SERVERS: dict[str, Callable[[SearchSet, int], AbstractContextManager[PeerServer]]] = {
    "Shortlist": shortlist_server,
    "Redis": redis_server,
    "pgvector": pgvector_server,
}


def cpu_microseconds(pid: int, search: Searcher, case: Case, seconds: float) -> float:
    """The user and system time of a request, in all of the server's processes."""
    parent = psutil.Process(pid)
    processes = [parent, *parent.children(recursive=True)]

    def used() -> float:
        return float(sum(sum(process.cpu_times()[:2]) for process in processes))

    before, deadline = used(), time.monotonic() + seconds
    count, queries = 0, cycle(case.test.queries)
    while time.monotonic() < deadline:
        search(next(queries))
        count += 1
    return 1e6 * (used() - before) / count


def choose(name: str, server: PeerServer, data: SearchSet, case: Case) -> TunedMethod:
    if name == "Shortlist":
        return TunedMethod(name, next(server.methods(case)), 1)
    if tuned := tune_peers(data, {name: server.methods}, case):
        return fastest(tuned, case)
    raise InputError(f"{name} cannot reach the recall under the filter {case.name}.")


def rows_of(data: SearchSet, seconds: float) -> Iterator[list[str]]:
    server_core, client_core = two_cores()
    cases = [case for case in data.cases() if case.k == K and case.name in FILTERS]
    psutil.Process().cpu_affinity([client_core])
    ours: dict[str, float] = {}
    for name, start in SERVERS.items():
        with start(data, server_core) as server:
            for case in cases:
                say(f"Timing {name}, filter: {case.name}")
                chosen = choose(name, server, data, case)
                search = chosen.searcher()
                recall = case.test.recall(data.vectors, map(search, case.test.queries))
                cpu = median(
                    cpu_microseconds(server.pid, search, case, seconds) for _ in range(RUNS)
                )
                lead = cpu / ours.setdefault(case.name, cpu)
                yield [case.name, name, str(chosen), f"{recall:.3f}", f"{cpu:,.0f}", f"{lead:.1f}x"]


def main(
    data: Annotated[Path, typer.Option(help="Keeps workloads and indexes.")] = Path("bench-data"),
    items: Annotated[int, typer.Option(min=15_000, help="How many vectors.")] = 200_000,
    vectors: Annotated[
        Path | None, typer.Option(exists=True, help="Take them from this .npy file, by cosine.")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0.1, max=60, help="Of each of three runs.")] = 2,
    reuse: Annotated[bool, typer.Option("--reuse", help="Keep Shortlist's last release.")] = False,
) -> None:
    """Race Shortlist's server against Redis's vector sets and pgvector."""
    require("taskset", "redis-server", "postgres", "initdb")
    if vectors:
        searched = datasets.of_vectors(vectors, data, items)
    else:
        searched = datasets.of_workload(cached(data, items, seed=0))
    if not reuse:
        shutil.rmtree(searched.folder / "shortlist-home", ignore_errors=True)
    rows = sorted(rows_of(searched, seconds), key=lambda row: FILTERS.index(row[0]))
    count, width = searched.vectors.shape
    print(f"{searched.name}: the top {K} of {count:,} x {width}, one client.\n")
    print_table(COLUMNS, rows)


if __name__ == "__main__":
    run_benchmark(main)
