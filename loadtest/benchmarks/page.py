"""The cost of a page of five rows, as a share of five calls that exclude the rows above."""

import os
import random
import shutil
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Annotated, Any

import typer

import shortlist
from benchmarks.features import Body, Shop, shop_of
from benchmarks.harness.connection import Call, connected
from benchmarks.harness.output import print_table, run_benchmark
from benchmarks.harness.processes import pinned, require, serve_command, serving, two_cores
from shortlist import Client, Engine, PageAnswer
from shortlist.api.schema import Answer, parse

PAGES_A_ROUND = 20
DEMO_HOME = Path(shortlist.__file__).parent / "demo" / "home"

Interface = tuple[Callable[..., Answer], Callable[..., PageAnswer]]
"""Its `retrieve` and its `page`."""


def home_page(shop: Shop) -> list[Body]:
    """For you, buy again, trending, and for you within two filters."""
    field = shop.number or shop.label
    low, high = sorted(shop.samples[index].get(field, 0) for index in (0, 1))
    return [
        {},
        {"intent": "again"},
        {"sources": ["trending"]},
        {"filter": {field: {"$lte": low}}},
        {"filter": {field: {"$gte": high}}},
    ]


def product_page(shop: Shop) -> list[Body]:
    """Similar, bought together, similar but cheaper, for you, and trending."""
    seed, field = shop.some(1), shop.number or shop.label
    return [
        {"seed": seed},
        {"seed": seed, "intent": "together"},
        {"seed": seed, "filter": {field: {"$lt": {"$seed": field}}}},
        {},
        {"sources": ["trending"]},
    ]


def separately(retrieve: Callable[..., Answer], rows: list[Body], **shared: Any) -> None:
    shown: list[str] = []
    for row in rows:
        shown += [item.id for item in retrieve(**shared, **row, exclude=shown).items]


def interfaces(url: str, engine: Engine) -> Iterator[tuple[str, Interface]]:
    """Each connects only when its turn comes, since the server closes an idle connection."""
    with Client(url) as client:
        yield "Client", (client.retrieve, client.page)
    with connected(url) as send:

        def retrieve(**body: Any) -> Answer:
            return parse(send(Call.of("POST", "/v1/retrieve", body)), Answer)

        def page(rows: list[Body], **body: Any) -> PageAnswer:
            return parse(send(Call.of("POST", "/v1/page", body | {"rows": rows})), PageAnswer)

        yield "http.client", (retrieve, page)
    yield "Engine", (engine.retrieve, engine.page)


def microseconds(
    interface: Interface, layout: Callable[[Shop], list[Body]], shop: Shop, rounds: int
) -> tuple[float, float]:
    """For five calls and for one page, in the median round. They take turns, on fresh users."""
    retrieve, page = interface
    ways: list[Callable[..., object]] = [partial(separately, retrieve), page]
    took: list[list[float]] = [[], []]
    for _ in range(rounds + 1):
        for way, times in zip(ways, took, strict=True):
            asked = [(layout(shop), shop.user(k=12)) for _ in range(PAGES_A_ROUND)]
            started = perf_counter()
            for rows, shared in asked:
                way(rows, **shared)
            times.append(1e6 * (perf_counter() - started) / PAGES_A_ROUND)
    return statistics.median(took[0][1:]), statistics.median(took[1][1:])  # The first warms up.


def time_pages(home: Path, server_core: int, rounds: int) -> None:
    command = serve_command(home, "--device=cpu", "--budget-ms=9999")
    with serving(pinned(server_core, command)) as server, Engine.open(home) as engine:
        shop, table = shop_of(engine, random.Random(0)), []
        for name, interface in interfaces(server.api.url, engine):
            for title, layout in {"home": home_page, "product": product_page}.items():
                calls, page = microseconds(interface, layout, shop, rounds)
                table.append([name, title, f"{calls:,.0f}", f"{page:,.0f}", f"{page / calls:.2f}"])
    print_table(["Through", "Page", "Five calls, µs", "One page, µs", "Share"], table)


def main(
    home: Annotated[
        Path, typer.Argument(help="A home whose live release has users. By default, the demo's.")
    ] = DEMO_HOME,
    rounds: Annotated[int, typer.Option(min=1, help=f"Each has {PAGES_A_ROUND} pages.")] = 50,
) -> None:
    require("taskset")
    server_core, own_core = two_cores()
    os.sched_setaffinity(0, {own_core})
    with TemporaryDirectory() as scratch:
        shutil.copytree(home / "releases", Path(scratch, "releases"))
        time_pages(Path(scratch), server_core, rounds)


if __name__ == "__main__":
    run_benchmark(main)
