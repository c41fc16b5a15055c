"""Open-loop load on bare sockets: cheap enough to offer twice a server's capacity from one core.

Like a real caller's pool, it opens a connection whenever none is free. It reads only what the two
benchmarked servers send: one answer a request, with a lower-case content-length.
"""

import gc
import random
import resource
import select
import socket
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np
from numpy.typing import NDArray

from benchmarks.harness.workload import USER_PREFIX, USERS
from shortlist_load.recording import CONNECTION_FAILED, UNANSWERED

CONNECTIONS = 1000
"""With all of them busy, requests wait their turn, and the wait is timed."""
GRACE_S = 5

_HEAD = (
    b"POST /v1/retrieve HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    b"Content-Length: %d\r\n\r\n"
)
_LENGTH = b"content-length: "


class Calls(NamedTuple):
    """The results of a run, with one entry for each request. Latency counts from its due time."""

    due_s: NDArray[np.float64]
    outcome: NDArray[np.int64]
    latency_ms: NDArray[np.float64]
    is_degraded: NDArray[np.bool_]

    def where(self, chosen: NDArray[np.bool_]) -> "Calls":
        return Calls._make(column[chosen] for column in self)

    def due_in(self, start_s: float, end_s: float) -> "Calls":
        return self.where((start_s <= self.due_s) & (self.due_s < end_s))

    def answered(self) -> "Calls":
        return self.where(self.outcome == 200)

    def quantile_ms(self, share: float) -> float:
        return float(np.quantile(self.latency_ms, share)) if len(self.due_s) else np.inf


def arrivals(*phases: tuple[float, float]) -> NDArray[np.float64]:
    """Random arrival times, as from independent callers. Each phase is a rate and its seconds."""
    rng, start_s, times = np.random.default_rng(0), 0.0, []
    for rate, seconds in phases:
        times.append(np.sort(rng.uniform(start_s, start_s + seconds, round(rate * seconds))))
        start_s += seconds
    return np.concatenate(times)


def offer(url: str, due_s: NDArray[np.float64], k: int, users: int = USERS) -> Calls:
    """Request a random user's items at each of these times from now."""
    files, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(files, 2 * CONNECTIONS), most_files))
    pool, schedule, sent = _Pool(url, len(due_s)), due_s.tolist(), 0
    gc.freeze()
    start = perf_counter()
    while (now := perf_counter() - start) < schedule[-1] + GRACE_S:
        if sent < len(schedule) and schedule[sent] <= now and pool.has_room():
            body = f'{{"user":"{USER_PREFIX}{random.randrange(users)}","k":{k}}}'.encode()
            pool.send(sent, _HEAD % len(body) + body)
            sent += 1
        elif sent == len(schedule) and not pool.held:
            break
        pool.collect()
    pool.close()
    latency_ms = 1000 * (np.minimum(np.array(pool.ended) - start, now) - due_s)
    return Calls(due_s, np.array(pool.outcomes), latency_ms, np.array(pool.degraded))


class _Pool:
    """A pool of connections, and the outcome of each request sent on them."""

    def __init__(self, url: str, requests: int) -> None:
        self._address = urlsplit(url).hostname, urlsplit(url).port
        self._poll = select.epoll()
        self._sockets: dict[int, socket.socket] = {}
        self._idle: dict[int, None] = {}
        self._partial: dict[int, bytes] = {}
        self.held: dict[int, int] = {}
        """The number of the request that each busy connection waits on."""
        self.outcomes, self.ended = [UNANSWERED] * requests, [np.inf] * requests
        self.degraded = [False] * requests

    def has_room(self) -> bool:
        return len(self.held) < CONNECTIONS

    def send(self, number: int, request: bytes) -> None:
        try:
            descriptor = self._idle.popitem()[0] if self._idle else self._connect()
            self._sockets[descriptor].sendall(request)
            self.held[descriptor] = number
        except ConnectionError:
            self._end(number, CONNECTION_FAILED)

    def collect(self) -> None:
        """Read whatever has arrived. It never sleeps, since waking would add to the latency."""
        for descriptor, _ in self._poll.poll(0):
            try:
                data = self._sockets[descriptor].recv(65536)
            except ConnectionError:
                data = b""
            if not data:
                self._drop([descriptor])
            elif _is_whole(data := self._partial.pop(descriptor, b"") + data):
                number, self._idle[descriptor] = self.held.pop(descriptor), None
                self._end(number, int(data[9:12]))
                self.degraded[number] = b'"degraded"' in data[-100:]
            else:
                self._partial[descriptor] = data

    def close(self) -> None:
        self.held.clear()
        self._drop([*self._sockets])
        self._poll.close()

    def _connect(self) -> int:
        connection = socket.socket()
        connection.connect(self._address)
        self._sockets[connection.fileno()] = connection
        self._poll.register(connection, select.EPOLLIN)
        return connection.fileno()

    def _drop(self, descriptors: Sequence[int]) -> None:
        for descriptor in descriptors:
            self._sockets.pop(descriptor).close()
            self._idle.pop(descriptor, None)
            self._partial.pop(descriptor, None)
            if descriptor in self.held:
                self._end(self.held.pop(descriptor), CONNECTION_FAILED)

    def _end(self, number: int, outcome: int) -> None:
        self.outcomes[number], self.ended[number] = outcome, perf_counter()


def _is_whole(answer: bytes) -> bool:
    if (head := answer.find(b"\r\n\r\n")) < 0:
        return False
    start = answer.index(_LENGTH) + len(_LENGTH)
    return len(answer) >= head + 4 + int(answer[start : answer.index(b"\r", start)])
