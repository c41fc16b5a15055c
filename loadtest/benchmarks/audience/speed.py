"""The time that an audience takes over many users, and what it costs the retrieves beside it."""

import os
from collections import defaultdict
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np

from benchmarks.harness.connection import Call, connected
from benchmarks.harness.output import print_table, say
from benchmarks.harness.processes import pinned, require, serve_command, serving, two_cores
from benchmarks.harness.releases import import_release
from benchmarks.harness.workload import EVENTS_PER_USER, ITEM_PREFIX, cached_folder, generate
from benchmarks.live.traffic import RETRIEVES_A_SECOND, CallFactory, Task, retrieve_beside

ITEMS = 100_000
SIZES = (1000, 100_000)
ROUNDS, SECONDS = 3, 4


def speed(data: Path, users: int, is_pinned: bool) -> None:
    require("taskset")
    server_core, client_core = two_cores()
    say("Preparing the workload")
    home = cached_folder(data / f"audience-{users}", partial(_build, users=users))
    calls, rng = CallFactory(ITEMS, 0), np.random.default_rng(0)
    retrieves, seconds = defaultdict[int, list[float]](list), defaultdict[int, list[float]](list)
    command = serve_command(home)
    with serving(pinned(server_core, command) if is_pinned else command) as server:
        if is_pinned:
            os.sched_setaffinity(0, {client_core})

        def ask(k: int, _: int) -> None:
            body = {"seed": f"{ITEM_PREFIX}{rng.integers(ITEMS)}", "k": k}
            with connected(server.api.url) as send:
                started = perf_counter()
                send(Call.of("POST", "/v1/audience", body))
                seconds[k].append(perf_counter() - started)

        def retrieve(*tasks: Task) -> list[float]:
            batch = [calls.retrieve() for _ in range(SECONDS * RETRIEVES_A_SECOND)]
            timings = retrieve_beside(server.api.url, batch, tasks)
            return timings.during_ms if tasks else timings.all_ms

        retrieve()
        for _ in range(ROUNDS):  # They take turns, so noise affects them alike.
            retrieves[0] += retrieve()
            for k in SIZES:
                retrieves[k] += retrieve(Task(partial(ask, k), 1))

    print(
        f"{users:,} users with {EVENTS_PER_USER} events each, and {RETRIEVES_A_SECOND} retrieves "
        f"a second. One worker, {'on one core' if is_pinned else 'free to use any core'}.\n"
    )
    quiet = np.percentile(retrieves[0], 99)
    rows = [
        [
            f"an audience of {k:,}" if k else "nothing",
            f"{np.median(seconds[k]):.2f}, {max(seconds[k]):.2f}" if k else "",
            *(f"{ms:.2f}" for ms in np.percentile(times, [50, 99])),
            f"{np.percentile(times, 99) / quiet:.2f}",
        ]
        for k, times in retrieves.items()
    ]
    header = "beside the retrieves", "its median, worst s", "p50 ms", "p99 ms", "p99 ratio"
    print_table(header, rows)


def _build(home: Path, users: int) -> None:
    import_release(home, generate(home / "workload", ITEMS, 0, users))
