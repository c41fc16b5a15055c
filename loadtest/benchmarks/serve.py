"""A whole request, on one core: Shortlist beside the baseline server, at the same ANN recall."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
import typer

from benchmarks.baseline import indexes
from benchmarks.harness import wrk
from benchmarks.harness.output import print_table, run_benchmark, say
from benchmarks.harness.processes import (
    Command,
    Server,
    pinned,
    python,
    require,
    serve_command,
    serving,
    two_cores,
)
from benchmarks.harness.recall import TARGET_RECALL, GroundTruth
from benchmarks.harness.releases import imported_home, train_on
from benchmarks.harness.workload import ITEM_PREFIX, USER_PREFIX, Workload, cached, cached_folder
from shortlist_index.arrays import Rows
from shortlist_index.search.builder import INDEX_SETTINGS
from shortlist_index.search.params import IndexSettings
from shortlist_index.store.files import load_json
from shortlist_index.store.releases import ReleaseStore
from shortlist_load.api import Api

KS = (100, 1_000)
CONNECTIONS = (16, 1)
RUNS = 3
WARM_UP_S = 1
BASELINE, SHORTLIST = "baseline", "Shortlist"

COLUMNS = ("k", "connections", "server", "req/s", "ratio", "p50 ms", "p99 ms", "recall", "failed")


class Item(msgspec.Struct):
    """An item of an answer from either server."""

    id: str


class Answer(msgspec.Struct):
    """The part of an answer that both servers share."""

    items: list[Item]


class Result(msgspec.Struct, frozen=True):
    """One server's figures at one k and one number of connections."""

    k: int
    connections: int
    server: str
    timing: wrk.Timing
    ratio: float
    """Requests a second, as a multiple of the baseline's."""
    recall: float

    def cells(self) -> list[str]:
        return [
            f"{self.k:,}",
            str(self.connections),
            self.server,
            f"{self.timing.requests_per_s:,.0f}",
            f"{self.ratio:.2f}",
            f"{self.timing.p50_ms:.2f}",
            f"{self.timing.p99_ms:.2f}",
            f"{self.recall:.3f}",
            str(self.timing.failed),
        ]


def baseline_command(workload: Workload, truth: GroundTruth) -> Command:
    """The command that starts the baseline server. Its indexes are built if they are not cached."""
    build = partial(indexes.build, workload=workload, truth=truth, ks=KS)
    folder = cached_folder(workload.folder / BASELINE, build)
    return python("benchmarks.baseline.server", workload.folder, folder)


def served_recall(api: Api, truth: GroundTruth, k: int) -> float:
    """The recall of the ANN source as a client gets it: tower, search and exclusion together."""

    def answer(user: int) -> Rows:
        query = {"user": f"{USER_PREFIX}{user}", "k": k, "sources": ["ann"]}
        items = api.post("/v1/retrieve", query, Answer).items
        return np.array([int(item.id.removeprefix(ITEM_PREFIX)) for item in items], np.int32)

    return truth.recall(map(answer, range(len(truth.queries))), k)


def compare(
    servers: Mapping[str, Server], truth: GroundTruth, seconds: int, core: int
) -> Iterator[Result]:
    """Measure each server's recall and speed, at each k and each number of connections."""
    for k in KS:
        recalls = {name: served_recall(server.api, truth, k) for name, server in servers.items()}
        for connections in CONNECTIONS:
            say(f"Timing k = {k}, connections = {connections}")
            measure = partial(wrk.measure, k=k, connections=connections, core=core)
            for server in servers.values():
                measure(server.api.url, seconds=WARM_UP_S, seed=RUNS)
            urls = {name: server.api.url for name, server in servers.items()}
            timings = wrk.in_turns(urls, partial(measure, seconds=seconds), RUNS)
            for name, timing in timings.items():
                ratio = timing.requests_per_s / timings[BASELINE].requests_per_s
                yield Result(k, connections, name, timing, ratio, recalls[name])


def benchmark(
    data: Path, items: int, seed: int, seconds: int, reuse: bool, trained: bool
) -> list[Result]:
    require("wrk", "taskset")
    server_core, client_core = two_cores()
    say("Preparing the workload and the baseline")
    workload = cached(data, items, seed)
    if trained:
        folder = workload.folder.with_name(f"{workload.folder.name}-trained")
        workload = Workload(cached_folder(folder, partial(train_on, source=workload)))
    truth = GroundTruth.of(workload, max(KS))
    theirs = baseline_command(workload, truth)
    home = imported_home(workload, reuse or trained)
    # wrk cannot recognise a degraded answer, which is cheaper, so the budget is too long for any.
    ours = serve_command(home, "--budget-ms=5000")
    with (
        serving(pinned(server_core, theirs)) as baseline,
        serving(pinned(server_core, ours)) as shortlist,
    ):
        servers = {BASELINE: baseline, SHORTLIST: shortlist}
        results = list(compare(servers, truth, seconds, client_core))
        memory = [f"{name} {server.private_mb():,.0f} MB" for name, server in servers.items()]

    with serving(pinned(server_core, python("benchmarks.baseline.empty"))) as empty:
        floor = wrk.measure(empty.api.url, k=1, connections=16, seconds=2, core=client_core, seed=0)

    print(f"{items:,} items, seed {seed}, one core; the median of {RUNS} runs of {seconds} s.\n")
    print_table(COLUMNS, [result.cells() for result in results])
    print(f"\nA worker's private memory: {', '.join(memory)}.")
    index = load_json(ReleaseStore(home).live_folder() / INDEX_SETTINGS, IndexSettings)
    print(
        f"The floor at k = 100: an empty route on uvicorn takes {1e6 / floor.requests_per_s:.0f} "
        f"µs a request, and our search alone {index.microseconds.get(index.kind, 0):.0f} µs."
    )
    for k, plan in indexes.read_plans(workload.folder / BASELINE).items():
        print(f"The baseline's index at k = {k:,}: {plan}.")
    return results


def main(
    data: Annotated[Path, typer.Option(help="Keeps workloads and indexes.")] = Path("bench-data"),
    items: Annotated[int, typer.Option(min=10_000, help="Size of the catalogue.")] = 1_000_000,
    seed: Annotated[int, typer.Option(min=0, help="Picks the workload.")] = 0,
    seconds: Annotated[int, typer.Option(min=1, help="Length of each timed run.")] = 5,
    reuse: Annotated[bool, typer.Option("--reuse", help="Keep the last run's release.")] = False,
    trained: Annotated[
        bool, typer.Option("--trained", help="Race on the tower and blend that `train` builds.")
    ] = False,
) -> None:
    """Race Shortlist against the baseline server. Exits with 1 if the race was not a fair one."""
    results = benchmark(data, items, seed, seconds, reuse, trained)
    if any(result.timing.failed or result.recall < TARGET_RECALL for result in results):
        say(f"These figures do not count: requests failed, or recall was under {TARGET_RECALL}.")
        raise typer.Exit(1)


if __name__ == "__main__":
    run_benchmark(main)
