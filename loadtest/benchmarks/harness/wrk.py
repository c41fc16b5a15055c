"""Closed-loop throughput and latency of `POST /v1/retrieve`, measured by wrk."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median

import msgspec

from benchmarks.harness.processes import pinned, run
from benchmarks.harness.workload import USER_PREFIX, USERS

SCRIPT = Path(__file__).with_name("wrk.lua")


class Timing(msgspec.Struct, frozen=True):
    requests_per_s: float
    p50_ms: float
    p99_ms: float
    failed: int


def measure(url: str, *, k: int, connections: int, seconds: int, core: int, seed: int) -> Timing:
    """Ask for random users of the workload, each connection as fast as it is answered."""
    options = ["--threads=1", f"--connections={connections}", f"--duration={seconds}s"]
    script_arguments = map(str, (USER_PREFIX, USERS, k, seed))
    command = ["wrk", *options, f"--script={SCRIPT}", f"{url}/v1/retrieve", "--", *script_arguments]
    return msgspec.json.decode(run(pinned(core, command)).splitlines()[-1], type=Timing)


def typical(runs: Sequence[Timing]) -> Timing:
    """The median of each figure, and every run's failures."""
    return Timing(
        requests_per_s=median(timing.requests_per_s for timing in runs),
        p50_ms=median(timing.p50_ms for timing in runs),
        p99_ms=median(timing.p99_ms for timing in runs),
        failed=sum(timing.failed for timing in runs),
    )
