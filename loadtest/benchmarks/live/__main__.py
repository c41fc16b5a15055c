"""Live writes on one core: their throughput, and what they and a long journal cost readers."""

import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, sleep
from typing import Annotated

import msgspec
import numpy as np
import typer

from benchmarks.harness.connection import Call, connected
from benchmarks.harness.output import print_table, run_benchmark, say
from benchmarks.harness.processes import Server, pinned, require, serve_command, serving, two_cores
from benchmarks.harness.releases import import_release
from benchmarks.harness.workload import cached, cached_folder
from benchmarks.live.journal import HEAVY_ONE_IN, HEAVY_USER, JOURNAL, bare_seconds, fill
from benchmarks.live.traffic import (
    RETRIEVES_A_SECOND,
    CallFactory,
    Task,
    Timings,
    retrieve_beside,
    send_all,
)
from shortlist_index.store.releases import ReleaseStore

BATCH, BULK = 100, 10_000
WRITERS = 4
ROUNDS = 3


class Part(StrEnum):
    """The parts of this benchmark, which can be run separately."""

    writes = "writes"
    latency = "latency"
    journal = "journal"


class Served(msgspec.Struct):
    """The field of an answer that shows when a swap is done."""

    release: str


@dataclass(frozen=True)
class Bench:
    """What the parts share: a built release, a scratch folder, traffic and the server's core."""

    built: Path
    scratch: Path
    calls: CallFactory
    items: int
    seconds: int
    core: int

    @contextmanager
    def home(self) -> Iterator[Path]:
        """Yield a home with no journal, and the release under two names to swap between."""
        with TemporaryDirectory(dir=self.scratch) as folder:
            store, release = ReleaseStore(Path(folder)), ReleaseStore(self.built).live_folder()
            for name in "ba":
                with store.building(name) as draft:
                    others = shutil.ignore_patterns("manifest.json")
                    shutil.copytree(release, draft, ignore=others, dirs_exist_ok=True)
                store.promote(name)
            yield store.home

    @contextmanager
    def serve(self, home: Path) -> Iterator[Server]:
        command = serve_command(home)
        with serving(pinned(self.core, command)) as server:
            yield server

    def retrieve(self, server: Server, *tasks: Task) -> Timings:
        calls = [self.calls.retrieve() for _ in range(self.seconds * RETRIEVES_A_SECOND)]
        return retrieve_beside(server.api.url, calls, tasks)


@contextmanager
def sending(server: Server, calls: Sequence[Call], period: float) -> Iterator[Task]:
    with connected(server.api.url) as send:
        yield Task(lambda step: send(calls[step % len(calls)]), period)


def writes(bench: Bench) -> None:
    count = 200 * bench.seconds
    batches = [bench.calls.event_rows(BATCH) for _ in range(count)]
    calls = [bench.calls.events(BATCH) for _ in range(count)]
    with bench.home() as home, bench.serve(home) as server:
        bare = bare_seconds(home / JOURNAL, home / "bare.sqlite", batches)
        ours = send_all(server.api.url, calls, WRITERS)
    rows = [
        [name, f"{count * BATCH / seconds:,.0f}", f"{bare / seconds:.2f}"]
        for name, seconds in [("SQLite alone", bare), (f"Shortlist, {WRITERS} connections", ours)]
    ]
    print_table([f"durable batches of {BATCH}", "events/s", "ratio"], rows)


def latency(bench: Bench) -> None:
    """Time retrieves under each kind of write. They take turns, so noise affects them alike."""
    calls, timed = bench.calls, defaultdict[str, list[float]](list)
    with bench.home() as home, bench.serve(home) as server:
        store = ReleaseStore(home)

        def swap(_: int) -> None:
            store.promote(wanted := store.promoted()[1])
            while server.api.get("/v1/retrieve?k=1", Served).release != wanted:
                sleep(0.02)

        bench.retrieve(server)
        for _ in range(ROUNDS):
            steps = range(10 * bench.seconds + 10)
            events = [calls.events(BATCH) for _ in steps]
            items = [calls.items(10) for _ in steps]
            bulk = [calls.events(BULK) for _ in steps[::10]]
            timed["nothing"] += bench.retrieve(server).all_ms
            # Each connection opens just before it is used, since the server closes idle ones.
            with sending(server, events, 0.1) as posting, sending(server, items, 0.1) as putting:
                steady = bench.retrieve(server, posting, putting)
            timed["1,000 events and 100 item changes a second"] += steady.all_ms
            timed["a swap, while it lasts"] += bench.retrieve(server, Task(swap, 1)).during_ms
            with sending(server, bulk, 1) as posting:
                bursts = bench.retrieve(server, posting)
            timed[f"{BULK:,} events, while it lasts"] += bursts.during_ms
        # Last, and once, since many more changed items would start a new index.
        with sending(server, [calls.items(BULK)], bench.seconds) as putting:
            bursts = bench.retrieve(server, putting)
        timed[f"{BULK:,} item changes, while it lasts"] += bursts.during_ms
    quiet = np.percentile(timed["nothing"], 99)
    rows = [
        [name, f"{len(times):,}", *_percentiles(times), f"{np.percentile(times, 99) / quiet:.1f}"]
        for name, times in timed.items()
    ]
    print_table(["beside the retrieves", "count", "p50 ms", "p99 ms", "p99 ratio"], rows)


def journal(bench: Bench, events: int) -> None:
    rows = []
    with bench.home() as home:
        with bench.serve(home):  # Makes the tables, and compiles what a first start must.
            pass
        write = partial(fill, home / JOURNAL, count=events, items=bench.items)
        filled = cached_folder(bench.scratch / f"journal-{events}", write)
        rows.append(["0", *_start_and_read(bench, home)])
        for path in home.glob(f"{JOURNAL}*"):
            path.unlink()
        shutil.copy(filled / JOURNAL, home)
        os.sync()
        rows.append([f"{events:,}", *_start_and_read(bench, home)])
    columns = "start s", "private MB", "p50 ms", "p99 ms", "heavy user's first answer s"
    print_table(["journalled events", *columns], rows)
    print(
        f"\nOne user holds 1 in {HEAVY_ONE_IN} of them, and posts and asks twice a second. "
        "The percentiles are the other users'."
    )


def _start_and_read(bench: Bench, home: Path) -> list[str]:
    started = perf_counter()
    with bench.serve(home) as server, connected(server.api.url) as send:
        start_seconds, waits = perf_counter() - started, list[float]()

        def be_heavy(_: int) -> None:
            send(bench.calls.events(1, HEAVY_USER))
            asked = perf_counter()
            send(bench.calls.retrieve(HEAVY_USER))
            waits.append(perf_counter() - asked)

        others = [
            ms for _ in range(ROUNDS) for ms in bench.retrieve(server, Task(be_heavy, 0.5)).all_ms
        ]
        memory = f"{server.private_mb():,.0f}"
    return [f"{start_seconds:.1f}", memory, *_percentiles(others), f"{waits[0]:.3f}"]


def _percentiles(samples_ms: Sequence[float]) -> list[str]:
    return [f"{ms:.2f}" for ms in np.percentile(samples_ms, [50, 99])]


def main(
    parts: Annotated[list[Part] | None, typer.Argument(help="By default, all.")] = None,
    data: Annotated[Path, typer.Option(help="Keeps workloads and journals.")] = Path("bench-data"),
    items: Annotated[int, typer.Option(min=1000, help="Size of the catalogue.")] = 100_000,
    events: Annotated[int, typer.Option(min=1, help="Length of the long journal.")] = 20_000_000,
    seed: Annotated[int, typer.Option(min=0, help="Picks the workload.")] = 0,
    seconds: Annotated[int, typer.Option(min=1, help="Length of each timed run.")] = 3,
) -> None:
    """Measure durable writes, retrieves beside writes and swaps, and a long journal."""
    require("taskset")
    server_core, client_core = two_cores()
    say("Preparing the workload")
    workload = cached(data, items, seed)
    built = cached_folder(workload.folder / "live", partial(import_release, workload=workload))
    os.sched_setaffinity(0, {client_core})
    bench = Bench(built, workload.folder, CallFactory(items, seed), items, seconds, server_core)
    measures: dict[str, Callable[[Bench], None]] = {
        "writes": writes,
        "latency": latency,
        "journal": partial(journal, events=events),
    }
    print(f"{items:,} items, one worker, {RETRIEVES_A_SECOND} retrieves a second.")
    for part in parts or Part:
        print()
        measures[part](bench)


if __name__ == "__main__":
    run_benchmark(main)
