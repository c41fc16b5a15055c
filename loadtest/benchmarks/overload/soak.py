"""The soak test: a long, light mix of reads and writes on one worker, to find 5xx and leaks."""

import random
import shutil
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec
import pyarrow.parquet as pq

from benchmarks.harness.output import say
from benchmarks.harness.processes import serve_command, serving
from benchmarks.harness.workload import ITEM_PREFIX, USER_PREFIX, USERS, WIDTH, Workload

READS_A_SECOND, WRITES_A_SECOND = 75, 25
SAMPLES = 20

Call = tuple[str, str, object]


class Soak(NamedTuple):
    """The result of a soak: the count of each HTTP status, and the worker's memory over time."""

    statuses: Counter[int]
    private_mb: list[float]
    """At the start, and after each twentieth of the run."""


class Traffic:
    """Makes random calls. Filters never repeat and half the users are new, so every cache fills."""

    def __init__(self, workload: Workload, seed: int) -> None:
        self._categories = pq.read_table(workload.items)["category"].to_pylist()
        self._rng = random.Random(seed)

    def read(self) -> Call:
        rng, query = self._rng, dict[str, object](user=self._user(), k=100)
        if rng.random() < 0.3:
            query["filter"] = {"price": {"$lt": rng.uniform(1, 200)}, "in_stock": True}
        elif rng.random() < 0.3:
            query["filter"] = {"category": rng.choice(self._categories)}
        if rng.random() < 0.2:
            query["seed"] = self._item()
        return "POST", "/v1/retrieve", query

    def write(self) -> Call:
        rng = self._rng
        events = [{"user": self._user(), "item": self._item(), "type": "view"} for _ in range(3)]
        repriced = {"id": self._item(), "fields": {"price": rng.uniform(1, 200)}}
        new = {"id": f"new-{rng.getrandbits(40)}", "vector": [rng.random() for _ in range(WIDTH)]}
        user = {"id": self._user(), "fields": {"tier": rng.randrange(5)}}
        weighted: list[tuple[Call, int]] = [
            (("POST", "/v1/events", {"events": events}), 76),
            (("PUT", "/v1/items", {"items": [repriced]}), 8),
            (("PUT", "/v1/items", {"items": [new]}), 3),
            (("DELETE", f"/v1/items/{self._item()}", None), 1),
            (("PUT", "/v1/users", {"users": [user]}), 10),
            (("DELETE", f"/v1/users/{self._user()}", None), 2),
        ]
        return rng.choices([call for call, _ in weighted], [weight for _, weight in weighted])[0]

    def _user(self) -> str:
        return f"{USER_PREFIX}{self._rng.randrange(2 * USERS)}"

    def _item(self) -> str:
        return f"{ITEM_PREFIX}{self._rng.randrange(len(self._categories))}"


def soak(home: Path, workload: Workload, seconds: float) -> Soak:
    """Run the soak on a copy of the home, so that the original's journal stays empty."""
    streams = [
        (Traffic(workload, seed=0).read, READS_A_SECOND),
        (Traffic(workload, seed=1).write, WRITES_A_SECOND),
    ]
    with TemporaryDirectory() as scratch:
        copy = shutil.copytree(home, Path(scratch, "home"))
        command = serve_command(copy, "--budget-ms=5000")
        with serving(command) as server, ThreadPoolExecutor() as threads:
            result = Soak(Counter(), [server.private_mb()])
            for _ in range(SAMPLES):
                span = server.api.url, seconds / SAMPLES
                for statuses in [threads.submit(_send, *span, *stream) for stream in streams]:
                    result.statuses.update(statuses.result())
                result.private_mb.append(server.private_mb())
                say(f"Soak: {result.private_mb[-1]:.1f} MB, statuses {dict(result.statuses)}")
    return result


def _send(url: str, seconds: float, next_call: Callable[[], Call], rate: int) -> Counter[int]:
    statuses, start = Counter[int](), time.monotonic()
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=60)) as connection:
        while (elapsed := time.monotonic() - start) < seconds:
            time.sleep(max(0, statuses.total() / rate - elapsed))
            method, path, body = next_call()
            connection.request(method, path, msgspec.json.encode(body) if body else None)
            with connection.getresponse() as response:
                response.read()
                statuses[response.status] += 1
    return statuses
