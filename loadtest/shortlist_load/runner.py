"""One load test, from a URL to a report, with locust in a subprocess."""

import math
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from shortlist_index.errors import InputError
from shortlist_load.api import Api
from shortlist_load.queries import sample_queries
from shortlist_load.recording import Recording
from shortlist_load.report import Report, judge

MAX_REQUESTS = 100_000_000


class Latency(msgspec.Struct):
    budget_ms: float


class Status(msgspec.Struct):
    latency: Latency


def run_load(url: str, rate: float, seconds: float, k: int, budget_ms: float | None) -> Report:
    """Hold `rate` requests a second for `seconds`. With no budget, use the server's own."""
    for option, value in {"--rate": rate, "--seconds": seconds, "--budget-ms": budget_ms}.items():
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{option} is {value:g}. Give a number above 0.")
    if not 1 <= rate * seconds <= MAX_REQUESTS:
        raise InputError(
            f"--rate times --seconds is {rate * seconds:g} requests. "
            f"Choose them to make 1 to {MAX_REQUESTS:,}."
        )
    if find_spec("locust") is None:
        raise InputError("Load tests need locust. Install it with: pip install 'shortlist[load]'")
    api = Api.at(url)
    if budget_ms is None:
        budget_ms = api.get("/v1/status", Status).latency.budget_ms
    # A request that the server refuses is one clear error here, not thousands in the report.
    api.post("/v1/retrieve", sample_queries(api, k)[0], object)
    return judge(record(api, rate, round(rate * seconds), k), budget_ms)


def record(api: Api, rate: float, requests: int, k: int) -> Recording:
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("LOCUST_")
    }
    # gevent's default, epoll, rounds each sleep up to a millisecond, which would pass for latency.
    environment["GEVENT_BACKEND"] = "select"
    with TemporaryDirectory() as scratch:
        file = Path(scratch, "recording.npz")
        command = [
            *(sys.executable, "-m", "locust", "--headless", "--only-summary", "--users=1"),
            *(f"--host={api.url}", f"--rate={rate}", f"--top-k={k}"),
            *("--record", str(requests), str(file)),
        ]
        # From this folder, locust finds our locustfile, and none of the user's project settings.
        locust = subprocess.run(
            command,
            cwd=Path(__file__).parent,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        if not file.exists():
            raise InputError(f"Locust stopped before the test ended. It said:\n{locust.stderr}")
        return Recording.read(file)
