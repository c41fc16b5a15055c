"""What a shared journal costs a replica: the same release and writes, on SQLite and PostgreSQL."""

import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks.harness import wrk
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
from benchmarks.harness.releases import imported_home
from benchmarks.harness.workload import ITEM_PREFIX, USER_PREFIX, USERS, cached
from shortlist_load.api import Api

MIN_SHARE = 0.7
RUNS = 3
CASES = ((100, 16), (100, 64), (1_000, 16), (100, 1))
"""k, and connections."""
EVENTS = 50_000
COLUMNS = ("k", "connections", "journal", "req/s", "of SQLite", "p50 ms", "p99 ms", "failed")


def write_events(api: Api, items: int) -> None:
    rng = np.random.default_rng(0)
    for pairs in rng.integers([USERS, items], size=(EVENTS // 5000, 5000, 2)).tolist():
        events = [{"user": f"{USER_PREFIX}{u}", "item": f"{ITEM_PREFIX}{i}"} for u, i in pairs]
        api.post("/v1/events", {"events": events}, dict)


def cells(timing: wrk.Timing, share: float) -> list[str]:
    times = f"{timing.p50_ms:.2f}", f"{timing.p99_ms:.2f}"
    return [f"{timing.requests_per_s:,.0f}", f"{share:.0%}", *times, str(timing.failed)]


def benchmark(url: str, data: Path, items: int, seconds: int, scratch: Path) -> bool:
    require("wrk", "taskset")
    server_core, client_core = two_cores()
    workload = cached(data, items, seed=0)
    built = imported_home(workload, reuse=True)
    home = scratch / "home"
    shutil.copytree(built / "releases", home / "releases")
    serve = serve_command(home, "--budget-ms=1000")
    rows, is_met = [], True
    with serving(pinned(server_core, serve)) as local:
        write_events(local.api, items)
        run(python("shortlist", "journal", "copy", url, "--home", home))
        with serving(pinned(server_core, serve), SHORTLIST_JOURNAL=url) as shared:
            urls = {"SQLite": local.api.url, "PostgreSQL": shared.api.url}
            for k, connections in CASES:
                say(f"Timing k = {k}, connections = {connections}")
                measure = partial(
                    wrk.measure, k=k, connections=connections, seconds=seconds, core=client_core
                )
                timings = wrk.in_turns(urls, measure, RUNS)
                for name, timing in timings.items():
                    share = timing.requests_per_s / timings["SQLite"].requests_per_s
                    is_met &= not timing.failed and (share >= MIN_SHARE or connections == 1)
                    rows.append([f"{k:,}", str(connections), name, *cells(timing, share)])
    print(f"{items:,} items, {EVENTS:,} events; the median of {RUNS} runs of {seconds} s.\n")
    print_table(COLUMNS, rows)
    return is_met


def main(
    url: Annotated[str, typer.Argument(help="An empty PostgreSQL database, which it fills.")],
    data: Annotated[Path, typer.Option(help="Keeps workloads and releases.")] = Path("bench-data"),
    items: Annotated[int, typer.Option(min=10_000, help="Size of the catalogue.")] = 100_000,
    seconds: Annotated[int, typer.Option(min=1, help="Length of each timed run.")] = 3,
) -> None:
    """Exits with 1 if a busy replica on PostgreSQL keeps under 70% of its throughput."""
    with tempfile.TemporaryDirectory() as scratch:
        is_met = benchmark(url, data, items, seconds, Path(scratch))
    raise typer.Exit(not is_met)


if __name__ == "__main__":
    run_benchmark(main)
