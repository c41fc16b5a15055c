"""What a browser token and CORS add to a request, against the same request with a key.

It runs on the demo, whose small catalogue makes that share as large as it gets.
"""

import os
import random
import secrets
import socket
import statistics
import time
from collections import defaultdict
from typing import Annotated, Any
from urllib.parse import urlsplit

import jwt
import msgspec
import typer

from benchmarks.harness.output import print_table, run_benchmark
from benchmarks.harness.processes import pinned, python, require, serving, two_cores
from shortlist.demo.shop import SHOPPERS
from shortlist.server.auth import READ_KEY
from shortlist.server.tokens import TOKEN_SECRET
from shortlist_index.errors import InputError

ORIGIN = "https://shop.example"
ROWS = [{"scenario": name} for name in ("home", "small-gifts", "new-in")]
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "10 ids": ("/v1/retrieve", {"scenario": "search", "fields": []}),
    "10 items with fields and rules": ("/v1/retrieve", {"scenario": "home"}),
    "the same, with a filter": (
        "/v1/retrieve",
        {"scenario": "home", "filter": {"price": {"$lte": 80}}},
    ),
    "a search": ("/v1/retrieve", {"scenario": "search", "query": "running shoes"}),
    "a page of three rows": ("/v1/page", {"rows": ROWS}),
}


def seconds(connection: socket.socket, path: str, headers: str, body: object) -> float:
    """On a bare socket, since a client library's own time would shrink the share."""
    text = msgspec.json.encode(body)
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\n{headers}Content-Length: {len(text)}\r\n\r\n"
    request, started = head.encode() + text, time.perf_counter()
    connection.sendall(request)
    answer = connection.recv(1 << 20)  # On loopback, one this small arrives whole.
    took = time.perf_counter() - started
    if not (answer.startswith(b"HTTP/1.1 200") and answer.endswith(b"}")):
        raise InputError(f"{path} answered {answer[:400]!r}.")
    return took


def main(
    rounds: Annotated[int, typer.Option(min=1, max=100_000, help="For each cell.")] = 4000,
    seed: Annotated[int, typer.Option(min=0, help="Picks the users and the order.")] = 0,
) -> None:
    require("taskset")
    (server_core, own_core), rng = two_cores(), random.Random(seed)
    os.sched_setaffinity(0, {own_core})
    key, secret, expiry = secrets.token_hex(32), secrets.token_hex(32), int(time.time()) + 3600

    def as_browser(user: str, **claims: str) -> str:
        token = jwt.encode({"sub": user, "exp": expiry, **claims}, secret, "HS256")
        return f"Origin: {ORIGIN}\r\nAuthorization: Bearer {token}\r\n"

    users = [f"u{number}" for number in range(1, SHOPPERS + 1)]
    known = {user: as_browser(user) for user in users}
    command = python("shortlist", "demo", "--allow-origin", ORIGIN, "--budget-ms=9999")
    took: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in CASES}
    with serving(pinned(server_core, command), **{READ_KEY: key, TOKEN_SECRET: secret}) as server:
        address = urlsplit(server.api.url)
        with socket.create_connection((address.hostname, address.port or 0), 30) as connection:
            for user in users:  # It warms the server up too.
                seconds(connection, "/v1/page", known[user], {"rows": ROWS})
            for _ in range(rounds):
                for name, (path, body) in CASES.items():
                    user = rng.choice(users)
                    ways = [
                        ("key", f"Authorization: Bearer {key}\r\n"),
                        ("token", known[user]),
                        ("first use", as_browser(user, jti=secrets.token_hex(8))),
                    ]
                    for way, headers in rng.sample(ways, len(ways)):
                        time_taken = seconds(connection, path, headers, {"user": user, **body})
                        took[name][way].append(time_taken)

    def cells(times: dict[str, list[float]]) -> list[str]:
        by_key, *others = (statistics.median(times[way]) for way in ("key", "token", "first use"))
        return [f"{1e6 * by_key:,.0f} µs", *(f"{other / by_key - 1:+.1%}" for other in others)]

    header = ["request", "with a key", "with a token", "a token's first use"]
    print_table(header, ([name, *cells(times)] for name, times in took.items()))


if __name__ == "__main__":
    run_benchmark(main)
