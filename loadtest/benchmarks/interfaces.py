"""What each way of calling Shortlist from Python costs, a request at a time and in batches."""

import asyncio
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import Annotated

import httpx
import typer

from benchmarks.harness.output import print_table, run_benchmark
from benchmarks.harness.processes import pinned, python, require, serving, two_cores
from shortlist import AsyncClient, Client, Engine
from shortlist.arguments import Request

BATCH = 64

Way = Callable[[Sequence[Request]], object]
"""Asks each request, and decodes its answer."""


@contextmanager
def ways(url: str, engine: Engine) -> Iterator[dict[str, Way]]:
    bare, bare_async = httpx.Client(trust_env=False), httpx.AsyncClient(trust_env=False)
    client, async_client, path = Client(url), AsyncClient(url), f"{url}/v1/retrieve"

    async def by_bare_async(requests: Sequence[Request]) -> object:
        return [(await bare_async.post(path, json=it)).json() for it in requests]

    async def by_async_client(requests: Sequence[Request]) -> object:
        return [await async_client.retrieve(**it) for it in requests]

    with bare, client, asyncio.Runner() as loop:
        yield {
            "httpx": lambda requests: [bare.post(path, json=it).json() for it in requests],
            "Client": lambda requests: [client.retrieve(**it) for it in requests],
            "httpx, async": lambda requests: loop.run(by_bare_async(requests)),
            "AsyncClient": lambda requests: loop.run(by_async_client(requests)),
            "Engine": lambda requests: [engine.retrieve(**it) for it in requests],
            f"Engine, batches of {BATCH}": engine.retrieve_batch,
        }
        loop.run(bare_async.aclose())
        loop.run(async_client.aclose())


def microseconds(ways: dict[str, Way], engine: Engine, k: int, rounds: int) -> dict[str, float]:
    """The median round, per request. The ways take turns, each with users of its own."""
    took: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(rounds + 1):
        for name, way in ways.items():
            requests = [Request(user=it, k=k) for it in engine.sample(BATCH).users]
            started = perf_counter()
            way(requests)
            took[name].append(1e6 * (perf_counter() - started) / len(requests))
    return {name: statistics.median(it[1:]) for name, it in took.items()}  # The first warms up.


def main(
    home: Annotated[Path, typer.Argument(help="A home folder whose live release has users.")],
    rounds: Annotated[int, typer.Option(min=1, help=f"Of {BATCH} requests for each way.")] = 15,
    ks: Annotated[list[int] | None, typer.Option("-k", help="By default 10, 100, 1000.")] = None,
) -> None:
    require("taskset")
    (server_core, own_core), ks = two_cores(), ks or [10, 100, 1000]
    os.sched_setaffinity(0, {own_core})
    command = python("shortlist", "serve", "--home", home, "--workers", "1", "--device", "cpu")
    with (
        serving(pinned(server_core, command)) as server,
        Engine.open(home) as engine,
        ways(server.api.url, engine) as by_name,
    ):
        columns = [microseconds(by_name, engine, k, rounds) for k in ks]
    print_table(
        ["µs a request", *(f"k = {k:,}" for k in ks)],
        ([name, *(f"{it[name]:,.0f}" for it in columns)] for name in by_name),
    )


if __name__ == "__main__":
    run_benchmark(main)
