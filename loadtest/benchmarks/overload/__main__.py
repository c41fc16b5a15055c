"""What callers get from a server that is overloaded, that loses a worker, or that runs for long.

It needs Linux, two cores and wrk, and takes about 23 minutes, or 3 with --soak-minutes 0. Capacity
is wrk's throughput with 16 connections. Requests then arrive at random at twice that rate, and then
at half of it. The server's own p99 is a few milliseconds lower than the client's, since the kernel
records arrival times in ticks and the time to send an answer is not counted.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer

from benchmarks.harness import wrk
from benchmarks.harness.output import print_table, run_benchmark, say
from benchmarks.harness.processes import Server, pinned, require, serve_command, serving, two_cores
from benchmarks.harness.recall import GroundTruth
from benchmarks.harness.releases import imported_home
from benchmarks.harness.workload import Workload, cached
from benchmarks.overload.client import Calls, arrivals, offer
from benchmarks.overload.soak import soak
from benchmarks.serve import BASELINE, KS, SHORTLIST, baseline_command
from shortlist_load.api import Api, Status

K, BUDGET_MS = 100, 20
CAPACITY_S, CALM_S, KILL_AT_S = 2, 3, 1
BASELINE_S = 4
"""Its backlog grows for as long as the overload lasts, and takes twice that to clear."""
RECOVERY_STEP_S = 0.1
LONG_BUDGET = "--budget-ms=5000"
"""So that nothing is degraded or refused."""

COLUMNS = (
    *("server", "capacity", "seconds at 2x", "answered/s", "of capacity", "degraded"),
    *("p50 ms", "p99 ms", "its own p99", "503's p99", "recovery s"),
)

Checks = dict[str, bool]


class Overload(NamedTuple):
    """The result of offering one server twice its capacity."""

    capacity: float
    seconds: int
    calls: Calls
    """Those at twice the capacity, and then those at half of it."""
    reported_p99_ms: float | None

    @property
    def answered(self) -> Calls:
        return self.calls.due_in(0, self.seconds).answered()

    @property
    def answered_rate(self) -> float:
        """An answer that came after the overload had ended does not count."""
        came_s = self.answered.due_s + self.answered.latency_ms / 1000
        return float(np.sum(came_s < self.seconds)) / self.seconds

    @property
    def recovery_s(self) -> float:
        """Until a whole second in which 99% of requests are answered inside the budget."""
        for start_s in np.arange(self.seconds, self.calls.due_s[-1] - 1, RECOVERY_STEP_S).tolist():
            second = self.calls.due_in(start_s, start_s + 1)
            if np.mean((second.outcome == 200) & (second.latency_ms <= BUDGET_MS)) >= 0.99:
                return start_s - self.seconds
        return np.inf

    def cells(self) -> list[str]:
        answered, refused = self.answered, self.calls.where(self.calls.outcome == 503)
        watched_s = self.calls.due_s[-1] - 1 - self.seconds
        return [
            f"{self.capacity:,.0f}",
            str(self.seconds),
            f"{self.answered_rate:,.0f}",
            f"{self.answered_rate / self.capacity:.0%}",
            f"{answered.is_degraded.mean():.0%}",
            f"{answered.quantile_ms(0.5):,.1f}",
            f"{answered.quantile_ms(0.99):,.1f}",
            f"{self.reported_p99_ms:,.1f}" if self.reported_p99_ms else "",
            f"{refused.quantile_ms(0.99):,.1f}" if len(refused.due_s) else "",
            f"{self.recovery_s:.1f}" if self.recovery_s < np.inf else f"over {watched_s:.0f}",
        ]

    def checks(self) -> Checks:
        p99_ms, reported_ms = self.answered.quantile_ms(0.99), self.reported_p99_ms or 0
        return {
            "70% of capacity is still answered": self.answered_rate >= 0.7 * self.capacity,
            "p99 is at most 1.5x the budget": p99_ms <= 1.5 * BUDGET_MS,
            "/v1/status is within 25% of that p99": abs(reported_ms - p99_ms) <= 0.25 * p99_ms,
            "it recovers within 2 s": self.recovery_s <= 2,
            "the other requests get a 503": {*self.calls.outcome.tolist()} <= {200, 503},
        }


def capacity_of(server: Server, core: int) -> float:
    measure = partial(wrk.measure, server.api.url, k=K, connections=16, core=core, seed=0)
    measure(seconds=1)
    return measure(seconds=CAPACITY_S).requests_per_s


def overload(api: Api, capacity: float, seconds: int, is_ours: bool) -> Overload:
    def read_status() -> float | None:
        time.sleep(seconds)
        return api.get(f"/v1/status?seconds={min(seconds, 60)}", Status).latency.p99_ms

    calm_s = CALM_S if is_ours else CALM_S + 2 * seconds
    due_s = arrivals((2 * capacity, seconds), (capacity / 2, calm_s))
    with ThreadPoolExecutor() as thread:
        reported = thread.submit(read_status) if is_ours else None
        calls = offer(api.url, due_s, K)
    return Overload(capacity, seconds, calls, reported.result() if reported else None)


def kill_a_worker(server: Server, rate: float) -> Checks:
    victim, survivor = server.workers()

    def kill() -> float:
        time.sleep(KILL_AT_S)
        victim.kill()
        killed = time.monotonic()
        while victim.net_connections():
            time.sleep(0.002)
        return time.monotonic() - killed

    with ThreadPoolExecutor() as thread:
        dying = thread.submit(kill)
        calls = offer(server.api.url, arrivals((rate, KILL_AT_S + CALM_S)), K)
    lost = calls.where(calls.outcome != 200)
    late_s = lost.due_s.max(initial=KILL_AT_S) - KILL_AT_S
    print(
        f"\nOne of two workers killed at {rate:,.0f} requests a second: {len(lost.due_s)} of "
        f"{len(calls.due_s):,} were lost, the last due {1000 * late_s:.0f} ms after the kill."
    )
    return {
        "a killed worker costs only the requests that it held": late_s <= dying.result() + 0.1,
        "it is replaced": len({*server.workers()} - {victim, survivor}) == 1,
    }


def compare(workload: Workload, home: Path, seconds: int) -> Checks:
    server_core, client_core = two_cores()
    theirs = pinned(server_core, baseline_command(workload, GroundTruth.of(workload, max(KS))))
    ours = partial(serve_command, home, "--device=cpu")
    os.sched_setaffinity(0, {client_core})

    say("Overloading the baseline")
    with serving(theirs) as server:
        capacity = capacity_of(server, client_core)
        baseline = overload(server.api, capacity, min(seconds, BASELINE_S), is_ours=False)
    say("Overloading Shortlist")
    with serving(pinned(server_core, ours(f"--budget-ms={BUDGET_MS}"))) as server:
        shortlist = overload(server.api, capacity_of(server, client_core), seconds, is_ours=True)
    print_table(COLUMNS, [[BASELINE, *baseline.cells()], [SHORTLIST, *shortlist.cells()]])
    say("Killing a worker")
    with serving(pinned(server_core, ours(LONG_BUDGET, workers=2))) as server:
        server.await_workers(2)
        return shortlist.checks() | kill_a_worker(server, shortlist.capacity / 10)


def run_soak(workload: Workload, home: Path, minutes: float) -> Checks:
    statuses, private_mb = soak(home, workload, 60 * minutes)
    print(f"\n{minutes:g} minutes of reads and writes. Statuses: {dict(statuses)}.")
    print(f"Private memory in MB, evenly sampled: {' '.join(f'{mb:.0f}' for mb in private_mb)}.")
    halfway_mb = private_mb[len(private_mb) // 2]
    return {
        "no read or write gets a 5xx": max(statuses) < 500,
        "memory grows under 5% in the second half": private_mb[-1] < 1.05 * halfway_mb,
    }


def benchmark(workload: Workload, seconds: int, soak_minutes: float, reuse: bool) -> Checks:
    require("wrk", "taskset")
    home = imported_home(workload, reuse)
    checks = compare(workload, home, seconds)
    return checks | run_soak(workload, home, soak_minutes) if soak_minutes else checks


def main(
    data: Annotated[Path, typer.Option(help="Keeps workloads and indexes.")] = Path("bench-data"),
    items: Annotated[int, typer.Option(min=10_000, help="Size of the catalogue.")] = 100_000,
    seed: Annotated[int, typer.Option(min=0, help="Picks the workload.")] = 0,
    seconds: Annotated[int, typer.Option(min=1, help="Length of the overload.")] = 60,
    soak_minutes: Annotated[float, typer.Option(min=0, help="0 leaves the soak out.")] = 20,
    reuse: Annotated[bool, typer.Option("--reuse", help="Keep the last run's release.")] = False,
) -> None:
    """Overload Shortlist and the baseline, kill a worker, then soak. Exits with 1 on a miss."""
    checks = benchmark(cached(data, items, seed), seconds, soak_minutes, reuse)
    print("", *(f"{'met' if ok else 'MISSED':<7}{aim}" for aim, ok in checks.items()), sep="\n")
    if not all(checks.values()):
        raise typer.Exit(1)


if __name__ == "__main__":
    run_benchmark(main)
