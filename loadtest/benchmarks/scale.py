"""Scaling to ten times the items: the build's memory, a worker's start-up, and request latency."""

import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
import psutil
import typer

from benchmarks.harness import wrk
from benchmarks.harness.output import print_table, run_benchmark, say
from benchmarks.harness.processes import (
    environment,
    failure,
    pinned,
    require,
    serve_command,
    serving,
    two_cores,
)
from benchmarks.harness.releases import import_command
from benchmarks.harness.workload import Workload, cached, cached_folder
from shortlist_index.search.builder import INDEX_SETTINGS
from shortlist_index.search.params import IndexSettings
from shortlist_index.store.files import load_json, save_json
from shortlist_index.store.releases import ReleaseStore

K = 100
RUNS = 3
BUILD_FILE = "build.json"


class Build(msgspec.Struct):
    """The CPU time and peak memory of one import."""

    cpu_s: float = 0
    private_gb: float = 0
    resident_gb: float = 0
    """With the pages of mapped files, which the kernel takes back when memory is short."""


def measured_import(home: Path, workload: Workload) -> None:
    """Run `shortlist import`, and keep the peaks of its memory beside the release."""
    command, build = import_command(home, workload), Build()
    with psutil.Popen(command, env=environment(), stdout=2) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                memory = process.memory_info()
                build.private_gb = max(build.private_gb, (memory.rss - memory.shared) / 1e9)
                build.resident_gb = max(build.resident_gb, memory.rss / 1e9)
                build.cpu_s = sum(process.cpu_times()[:2])
            time.sleep(0.05)
    if process.returncode:
        raise failure(command, f"exited with status {process.returncode}")
    save_json(home / BUILD_FILE, build)


def built_home(data: Path, items: int, seed: int) -> Path:
    say(f"Preparing {items:,} items")
    workload = cached(data, items, seed)
    return cached_folder(workload.folder / "scale", partial(measured_import, workload=workload))


def build_figures(home: Path, items: int) -> dict[str, str]:
    build = load_json(home / BUILD_FILE, Build)
    index = load_json(ReleaseStore(home).live_folder() / INDEX_SETTINGS, IndexSettings)
    return {
        "build, CPU seconds": f"{build.cpu_s:,.0f}",
        "build, peak private GB": f"{build.private_gb:.1f}",
        "build, peak GB with mapped files": f"{build.resident_gb:.1f}",
        "index chosen": index.kind,
        "file bytes an item": ", ".join(
            f"{kind} {size / items:.0f}" for kind, size in index.file_bytes.items()
        ),
    }


def benchmark(data: Path, sizes: tuple[int, int], seed: int, seconds: int) -> None:
    require("wrk", "taskset")
    server_core, client_core = two_cores()
    homes = {items: built_home(data, items, seed) for items in sizes}
    figures = {items: build_figures(home, items) for items, home in homes.items()}
    measure = partial(wrk.measure, k=K, connections=1, seconds=seconds, core=client_core)
    with ExitStack() as stack:
        servers = {}
        for items, home in homes.items():
            started = time.perf_counter()
            command = serve_command(home)
            servers[items] = stack.enter_context(serving(pinned(server_core, command)))
            figures[items]["seconds to ready"] = f"{time.perf_counter() - started:.1f}"
        # In turns, so that a noisy minute falls on both. The first turn warms up.
        turns = [
            {items: measure(server.api.url, seed=turn) for items, server in servers.items()}
            for turn in range(1 + RUNS)
        ]
        for items, server in servers.items():
            timing = wrk.typical([turn[items] for turn in turns[1:]])
            figures[items] |= {
                "worker, private MB": f"{server.private_mb():,.0f}",
                "p50 ms": f"{timing.p50_ms:.2f}",
                "p99 ms": f"{timing.p99_ms:.2f}",
                "p99 ms while warming up": f"{turns[0][items].p99_ms:.2f}",
                "failed requests": str(timing.failed),
            }
    print(f"k = {K}, one connection, one core; the median of {RUNS} runs of {seconds} s.\n")
    rows = [[name, *(figures[items][name] for items in sizes)] for name in figures[sizes[0]]]
    print_table(["items", *(f"{items:,}" for items in sizes)], rows)


def main(
    data: Annotated[Path, typer.Option(help="Keeps workloads and releases.")] = Path("bench-data"),
    items: Annotated[int, typer.Option(min=100_000, help="The larger catalogue.")] = 10_000_000,
    seed: Annotated[int, typer.Option(min=0, help="Picks the workload.")] = 0,
    seconds: Annotated[int, typer.Option(min=1, help="Length of each timed run.")] = 3,
) -> None:
    """Build and serve a catalogue beside one a tenth its size. Each is built only once."""
    benchmark(data, (items // 10, items), seed, seconds)


if __name__ == "__main__":
    run_benchmark(main)
