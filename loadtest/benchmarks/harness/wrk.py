"""Closed-loop throughput and latency of `POST /v1/retrieve`, measured by wrk."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median

import msgspec

from benchmarks.harness.processes import pinned, run
from benchmarks.harness.workload import USER_PREFIX, USERS

SCRIPT = Path(__file__).with_name("wrk.lua")


class Timing(msgspec.Struct, frozen=True):
    """The figures of one run of wrk."""

    requests_per_s: float
    p50_ms: float
    p99_ms: float
    failed: int


def measure(url: str, *, k: int, connections: int, seconds: int, core: int, seed: int) -> Timing:
    """Request items for random users of the workload, as fast as each connection is answered."""
    options = ["--threads=1", f"--connections={connections}", f"--duration={seconds}s"]
    script_arguments = map(str, (USER_PREFIX, USERS, k, seed))
    command = ["wrk", *options, f"--script={SCRIPT}", f"{url}/v1/retrieve", "--", *script_arguments]
    return msgspec.json.decode(run(pinned(core, command)).splitlines()[-1], type=Timing)


def in_turns(
    urls: Mapping[str, str], measure: Callable[..., Timing], runs: int
) -> dict[str, Timing]:
    """Each server's typical timing. The servers take turns, so that noise affects them alike."""
    turns = [{name: measure(url, seed=seed) for name, url in urls.items()} for seed in range(runs)]
    return {name: typical([turn[name] for turn in turns]) for name in urls}


def typical(runs: Sequence[Timing]) -> Timing:
    """The median of each figure, and every run's failures."""
    return Timing(
        requests_per_s=median(timing.requests_per_s for timing in runs),
        p50_ms=median(timing.p50_ms for timing in runs),
        p99_ms=median(timing.p99_ms for timing in runs),
        failed=sum(timing.failed for timing in runs),
    )
