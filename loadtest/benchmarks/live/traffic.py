"""Traffic for the live benchmark: request bodies, and clients that send them on a schedule."""

import secrets
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter, sleep
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness.connection import Call, connected
from benchmarks.harness.workload import ITEM_PREFIX, USER_PREFIX, USERS, WIDTH

RETRIEVES_A_SECOND = 400
K = 100


class CallFactory:
    """Makes random calls, encoded ahead of time so that the client's own work is not timed."""

    def __init__(self, items: int, seed: int) -> None:
        self._items, self._rng = items, np.random.default_rng(seed)

    def retrieve(self, user: str | None = None) -> Call:
        user = user or f"{USER_PREFIX}{self._rng.integers(USERS)}"
        return Call.of("POST", "/v1/retrieve", {"user": user, "k": K})

    def event_rows(self, count: int, user: str | None = None) -> list[dict[str, str]]:
        users, items = (
            self._rng.integers(limit, size=count).tolist() for limit in (USERS, self._items)
        )
        return [
            {
                "user": user or f"{USER_PREFIX}{u}",
                "item": f"{ITEM_PREFIX}{i}",
                "id": secrets.token_hex(8),
            }
            for u, i in zip(users, items, strict=True)
        ]

    def events(self, count: int, user: str | None = None) -> Call:
        return Call.of("POST", "/v1/events", {"events": self.event_rows(count, user)})

    def items(self, count: int) -> Call:
        """New prices, and one in ten a new item with its vector."""
        changes: list[dict[str, Any]] = [
            {"id": f"{ITEM_PREFIX}{row}", "fields": {"price": self._rng.uniform(1, 99)}}
            for row in self._rng.integers(self._items, size=count)
        ]
        for change in changes[::10]:
            vector = self._rng.normal(0, WIDTH**-0.5, WIDTH).round(4).tolist()
            change |= {"id": secrets.token_hex(8), "vector": vector}
        return Call.of("PUT", "/v1/items", {"items": changes})


def send_all(url: str, calls: Sequence[Call], connections: int) -> float:
    """Send the calls as fast as they are answered, and return the seconds taken."""

    def send_share(first: int) -> None:
        with connected(url) as send:
            for call in calls[first::connections]:
                send(call)

    started = perf_counter()
    with ThreadPoolExecutor(connections) as threads:
        [*threads.map(send_share, range(connections))]
    return perf_counter() - started


class Task(NamedTuple):
    """Background work during the retrieves: one step every `period` seconds."""

    step: Callable[[int], object]
    period: float


class Timings(NamedTuple):
    """The latencies of one run's retrieves."""

    all_ms: list[float]
    during_ms: list[float]
    """Of the retrieves that were due while a task's step ran."""


def retrieve_beside(url: str, calls: Sequence[Call], tasks: Sequence[Task] = ()) -> Timings:
    """Send retrieves at a fixed rate while the tasks run. A late one counts from its due time."""
    started, is_done = perf_counter(), threading.Event()
    spans: list[tuple[float, float]] = []

    def repeat(task: Task) -> None:
        count = 0
        while not is_done.wait(started + (count + 0.5) * task.period - perf_counter()):
            begun = perf_counter()
            task.step(count)
            spans.append((begun, perf_counter()))
            count += 1

    samples = []
    with ThreadPoolExecutor() as threads, connected(url) as send:
        running = [threads.submit(repeat, task) for task in tasks]
        try:
            for number, call in enumerate(calls):
                due = started + number / RETRIEVES_A_SECOND
                if (wait := due - perf_counter()) > 0:
                    sleep(wait)
                    due = perf_counter()
                send(call)
                samples.append((due, 1000 * (perf_counter() - due)))
        finally:
            is_done.set()
    for future in running:
        future.result()
    during = [ms for due, ms in samples if any(start <= due <= end for start, end in spans)]
    return Timings([ms for _, ms in samples], during)
