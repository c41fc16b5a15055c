"""Open-loop load on a server, for `shortlist load` and for plain `locust`.

An ordinary locust user waits for each answer, so a slow server gets fewer requests and its backlog
goes unseen. Here a user sends `--rate` requests a second whatever happens, and each is timed from
when it was due. Importing locust patches the whole process, so only locust imports this file.
"""

import gc
import itertools
import json
import random
import re
import time
from argparse import Namespace
from collections.abc import Iterable
from http import HTTPStatus
from pathlib import Path

import gevent
from gevent.pool import Pool
from locust import FastHttpUser, events, task
from locust.argument_parser import LocustArgumentParser
from locust.exception import StopUser

from shortlist_load.api import Api
from shortlist_load.queries import KINDS, erase_writes, sample_calls
from shortlist_load.recording import CONNECTION_FAILED, Recording

CONNECTIONS = 256
"""Opened as needed. With all of them busy, requests wait their turn, and the wait is timed."""

GRACE_S = 5
"""How long a recorded run waits, after its last request was due, for the remaining answers."""

DEGRADED = re.compile(rb'"flags":\[[^]]*"degraded"')
"""Decoding each answer would take longer than the server took to make it."""


def add_options(parser: LocustArgumentParser) -> None:
    parser.add_argument("--rate", type=float, default=100, help="Requests a second, for each user")
    parser.add_argument("--top-k", type=int, default=100, help="Items to ask for")
    parser.add_argument("--writes", type=float, default=0, help="Share of calls that post an event")
    parser.add_argument(
        "--record",
        nargs=2,
        metavar=("REQUESTS", "FILE"),
        include_in_web_ui=False,
        help="With one user: send this many requests, save their raw times, and quit",
    )


events.init_command_line_parser.add_listener(add_options)  # type: ignore[no-untyped-call]


class Retriever(FastHttpUser):
    """A locust user that sends requests on a fixed schedule, without waiting for answers."""

    concurrency = CONNECTIONS
    insecure = False
    max_redirects = 0

    def on_start(self) -> None:
        self.options: Namespace = self.environment.parsed_options
        self.api = api = Api.from_url(str(self.host))
        self.url = api.url
        self.headers = api.headers
        calls = sample_calls(api, self.options.top_k, self.options.writes)
        self.calls = [(KINDS.index(kind), path, json.dumps(body)) for kind, path, body in calls]
        self.in_flight = Pool(CONNECTIONS)
        self.recording: Recording | None = None

    def on_stop(self) -> None:
        self.in_flight.kill()
        if not self.options.record:  # `shortlist load` does it, even if this process is killed.
            erase_writes(self.api, self.options.writes)

    @task
    def hold_rate(self) -> None:
        if self.options.record:
            requests, file = self.options.record
            self.record(int(requests)).save(Path(file))
            gevent.spawn(self.environment.runner.quit)
            raise StopUser
        self.send_on_schedule(itertools.count(), time.perf_counter())

    def record(self, requests: int) -> Recording:
        # Connecting, first-use imports and our own garbage collection are not the server's time.
        self.call(0, time.perf_counter())
        self.recording = recording = Recording.blank(requests, self.options.rate)
        gc.freeze()
        start_s, start_cpu_s = time.perf_counter(), time.process_time()
        with gevent.Timeout(requests / self.options.rate + GRACE_S, False):
            self.send_on_schedule(range(requests), start_s)
            self.in_flight.join()
        recording.close(time.perf_counter() - start_s, time.process_time() - start_cpu_s)
        return recording

    def send_on_schedule(self, numbers: Iterable[int], start_s: float) -> None:
        for number in numbers:
            due_s = start_s + number / self.options.rate
            gevent.sleep(max(0, due_s - time.perf_counter()))
            self.in_flight.spawn(self.call, number, due_s)

    def call(self, number: int, due_s: float) -> None:
        kind, path, body = random.choice(self.calls)
        if self.recording:
            self.recording.kind[number] = kind
        sent_s = time.perf_counter()
        with self.client.post(
            self.url + path, body, headers=self.headers, name=path, catch_response=True
        ) as response:
            latency_ms = 1000 * (time.perf_counter() - due_s)
            response.request_meta["response_time"] = latency_ms
            if self.recording:
                status = response.status_code
                broke_off = status == HTTPStatus.OK and response.request_meta["exception"]
                outcome = CONNECTION_FAILED if broke_off or not status else status
                self.recording.add(number, outcome, latency_ms, 1000 * (sent_s - due_s))
                self.recording.degraded += bool(DEGRADED.search(response.content or b""))
