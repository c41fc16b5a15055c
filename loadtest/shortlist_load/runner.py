"""Load tests, from a URL to a report, with locust in a subprocess."""

import math
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from shortlist_index.errors import InputError
from shortlist_load.api import Api, Status
from shortlist_load.queries import erase_writes, sample_calls
from shortlist_load.recording import Recording
from shortlist_load.report import Report, judge

MAX_REQUESTS = 100_000_000

Progress = Callable[[float], None]
"""A callback that receives the fraction of the run that has elapsed."""


@dataclass(frozen=True)
class LoadTest:
    """A load test of one server, checked by `prepare` and ready to run at any rate."""

    api: Api
    seconds: float
    k: int
    budget_ms: float
    write_share: float

    @classmethod
    def prepare(
        cls, url: str, seconds: float, k: int, budget_ms: float | None, write_share: float = 0
    ) -> "LoadTest":
        """Check the options and try each kind of call. With no budget, use the server's own."""
        _check_positive("--seconds", seconds)
        if not 0 <= write_share < 1:
            raise InputError(f"--writes is {write_share:g}. Give a share below 1, such as 0.1.")
        if find_spec("locust") is None:
            raise InputError("Load tests need locust. Install it: pip install '.[load]'")
        api = Api.from_url(url)
        if budget_ms is None:
            budget_ms = api.get("/v1/status", Status).latency.budget_ms
        _check_positive("--budget-ms", budget_ms)
        # A request that the server refuses is one clear error here, not thousands in the report.
        calls = {call.kind: call for call in sample_calls(api, k, write_share)}
        try:
            for call in calls.values():
                api.post(call.path, call.body, object)
        finally:
            erase_writes(api, write_share)
        return cls(api, seconds, k, budget_ms, write_share)

    def run(self, rate: float, progress: Progress = lambda _: None) -> Report:
        _check_positive("--rate", rate)
        if not 1 <= rate * self.seconds <= MAX_REQUESTS:
            raise InputError(
                f"--rate times --seconds is {rate * self.seconds:g} requests. "
                f"Choose them to make 1 to {MAX_REQUESTS:,}."
            )
        with TemporaryDirectory() as scratch:
            file, log = Path(scratch, "recording.npz"), Path(scratch, "log")
            options = [f"--rate={rate}", f"--top-k={self.k}", f"--writes={self.write_share}"]
            options += ["--record", str(round(rate * self.seconds)), str(file)]
            started, locust = time.monotonic(), _start_locust(self.api, options, log)
            try:
                while locust.poll() is None:
                    progress(min((time.monotonic() - started) / self.seconds, 0.99))
                    time.sleep(0.1)
            finally:
                locust.kill()
                erase_writes(self.api, self.write_share)
            if not file.exists():
                said = log.read_text()
                raise InputError(f"Locust stopped before the test ended. It said:\n{said}")
            return judge(Recording.read(file), self.budget_ms)


def _check_positive(option: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise InputError(f"{option} is {value:g}. Give a number above 0.")


def _start_locust(api: Api, options: list[str], log: Path) -> "subprocess.Popen[bytes]":
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("LOCUST_")
    }
    # gevent's default, epoll, rounds each sleep up to a millisecond, which would pass for latency.
    environment["GEVENT_BACKEND"] = "select"
    command = [sys.executable, "-m", "locust", "--headless", "--only-summary", "--users=1"]
    with log.open("w") as output:
        # From this folder, locust finds our locustfile, and none of the user's project settings.
        return subprocess.Popen(
            [*command, f"--host={api.url}", *options],
            cwd=Path(__file__).parent,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=output,
        )
