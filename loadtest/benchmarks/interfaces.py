"""The cost of each Python interface to Shortlist, for single requests and for batches."""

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
from benchmarks.harness.processes import pinned, require, serve_command, serving, two_cores
from shortlist import AsyncClient, Client, Engine
from shortlist.arguments import Request

BATCH = 64

Interface = Callable[[Sequence[Request]], object]
"""Sends each request, and decodes its answer."""


@contextmanager
def interfaces(url: str, engine: Engine) -> Iterator[dict[str, Interface]]:
    bare, bare_async = httpx.Client(trust_env=False), httpx.AsyncClient(trust_env=False)
    client, async_client, path = Client(url), AsyncClient(url), f"{url}/v1/retrieve"

    async def by_bare_async(requests: Sequence[Request]) -> object:
        return [(await bare_async.post(path, json=body)).json() for body in requests]

    async def by_async_client(requests: Sequence[Request]) -> object:
        return [await async_client.retrieve(**body) for body in requests]

    with bare, client, asyncio.Runner() as loop:
        yield {
            "httpx": lambda requests: [bare.post(path, json=body).json() for body in requests],
            "Client": lambda requests: [client.retrieve(**body) for body in requests],
            "httpx, async": lambda requests: loop.run(by_bare_async(requests)),
            "AsyncClient": lambda requests: loop.run(by_async_client(requests)),
            "Engine": lambda requests: [engine.retrieve(**body) for body in requests],
            f"Engine, batches of {BATCH}": engine.retrieve_batch,
        }
        loop.run(bare_async.aclose())
        loop.run(async_client.aclose())


def microseconds(
    interfaces: dict[str, Interface], engine: Engine, k: int, rounds: int
) -> dict[str, float]:
    """The time of a request in the median round. The interfaces take turns, on fresh users."""
    took: dict[str, list[float]] = {name: [] for name in interfaces}
    for _ in range(rounds + 1):
        for name, interface in interfaces.items():
            requests = [Request(user=user, k=k) for user in engine.sample(BATCH).users]
            started = perf_counter()
            interface(requests)
            took[name].append(1e6 * (perf_counter() - started) / len(requests))
    # The first round only warms up.
    return {name: statistics.median(times[1:]) for name, times in took.items()}


def main(
    home: Annotated[Path, typer.Argument(help="A home folder whose live release has users.")],
    rounds: Annotated[int, typer.Option(min=1, help=f"Each has {BATCH} requests.")] = 15,
    ks: Annotated[list[int] | None, typer.Option("-k", help="By default 10, 100, 1000.")] = None,
) -> None:
    require("taskset")
    (server_core, own_core), ks = two_cores(), ks or [10, 100, 1000]
    os.sched_setaffinity(0, {own_core})
    command = serve_command(home, "--device=cpu")
    with (
        serving(pinned(server_core, command)) as server,
        Engine.open(home) as engine,
        interfaces(server.api.url, engine) as by_name,
    ):
        columns = [microseconds(by_name, engine, k, rounds) for k in ks]
    print_table(
        ["µs a request", *(f"k = {k:,}" for k in ks)],
        ([name, *(f"{column[name]:,.0f}" for column in columns)] for name in by_name),
    )


if __name__ == "__main__":
    run_benchmark(main)
