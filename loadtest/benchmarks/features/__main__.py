"""Each feature through each interface, on a small, a large and a real catalogue."""

import random
import shutil
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Annotated, Any

import typer

from benchmarks.features.cases import WRITES, Shop, requests, scenarios, shop_of
from benchmarks.harness.connection import Call, Send, connected
from benchmarks.harness.output import print_table, run_benchmark, say
from benchmarks.harness.processes import Command, python, run, serving
from benchmarks.harness.releases import import_release
from benchmarks.harness.workload import cached
from shortlist import Engine

SECONDS_A_CELL = 0.12
BATCH = 32

Column = dict[str, str]
"""A figure for each feature."""


def microseconds(make: Callable[[], Any], call: Callable[[Any], object], each: int = 1) -> str:
    """The median over fresh inputs, whose making is not timed."""
    times: list[float] = []
    call(make())
    while sum(times) < SECONDS_A_CELL or len(times) < 5:
        given, started = make(), perf_counter()
        call(given)
        times.append(perf_counter() - started)
    return f"{1e6 * statistics.median(times) / each:,.0f}"


def seconds(command: Command) -> str:
    started = perf_counter()
    run(command)
    return f"{perf_counter() - started:.1f} s"


def time_calls(home: Path, shop: Shop) -> Column:
    """Microseconds in process, for each request of a batch, and over HTTP."""
    command = python("shortlist", "serve", "--home", home, "--workers", "1", "--budget-ms", "9999")
    started, column = perf_counter(), {}
    with serving(command) as server:
        column["`serve`, until ready"] = f"{perf_counter() - started:.1f} s"
        with Engine.open(home) as engine, connected(server.api.url) as send:
            for name, make in requests(shop).items():
                figures = (
                    microseconds(make, lambda it: engine.retrieve(**it)),
                    microseconds(batches_of(make), engine.retrieve_batch, BATCH),
                    microseconds(make, lambda it: send(Call.of("POST", "/v1/retrieve", it))),
                )
                column[name] = " / ".join(figures)
            for name, write in WRITES.items():
                column[name] = time_write(engine, send, shop, write)
    return column


def batches_of(make: Callable[[], Any]) -> Callable[[], list[Any]]:
    return lambda: [make() for _ in range(BATCH)]


def time_write(engine: Engine, send: Send, shop: Shop, write: Any) -> str:
    method, noun, call, rows = write
    in_process = microseconds(lambda: rows(shop), getattr(engine, call))
    by_http = microseconds(
        lambda: rows(shop), lambda it: send(Call.of(method, f"/v1/{noun}", {noun: it}))
    )
    return f"{in_process} / - / {by_http}"


def time_catalogue(source: Path, scratch: Path, dice: random.Random) -> Column:
    """On a home of its own, so that the writes touch nobody's journal."""
    home = scratch / "home"
    shutil.copytree(source / "releases", home / "releases")
    with Engine.open(home) as engine:
        shop = shop_of(engine, dice)
    (home / "shortlist.toml").write_text(scenarios(shop))
    recommend = python("shortlist", "recommend", "--home", home)
    column = {
        "`recommend --user`": seconds([*recommend, "--user", shop.users[0]]),
        "`recommend --all`": seconds([*recommend, "--all", "--output", scratch / "all.parquet"]),
    }
    return time_calls(home, shop) | column


def catalogues(
    scratch: Path, data: Path, items: int, seed: int, real: Path | None
) -> Iterator[tuple[str, Path, Column]]:
    """Each one's name and home, and what building it took."""
    shop, small, large = scratch / "shop", scratch / "small", scratch / "large"
    run(python("shortlist", "demo", "--write-data", shop))
    files: list[str | Path] = [shop / "events.csv", "--items", shop / "items.csv", "--home", small]
    built = {f"`{it}`": seconds(python("shortlist", it, *files)) for it in ("train", "evaluate")}
    yield "small", small, built
    if real:
        yield "real", real, {}
    workload, started = cached(data, items, seed), perf_counter()
    import_release(large, workload)
    yield "large", large, {"`import`": f"{perf_counter() - started:.1f} s"}


def main(
    data: Annotated[Path, typer.Option(help="Keeps workloads.")] = Path("bench-data"),
    items: Annotated[int, typer.Option(min=10_000, help="Of the large catalogue.")] = 1_000_000,
    seed: Annotated[int, typer.Option(min=0, help="Picks the workload and the requests.")] = 0,
    real: Annotated[Path | None, typer.Option(help="A home with a release of your own.")] = None,
) -> None:
    columns: dict[str, Column] = {}
    with TemporaryDirectory() as scratch:
        for name, home, built in catalogues(Path(scratch), data, items, seed, real):
            say(f"Timing the {name} catalogue")
            with TemporaryDirectory() as own:
                columns[name] = time_catalogue(home, Path(own), random.Random(seed)) | built
    features = dict.fromkeys(name for column in columns.values() for name in column)
    print("Microseconds: in process / for each of a batch / over HTTP.\n")
    rows = [[name, *(column.get(name, "") for column in columns.values())] for name in features]
    print_table(["feature", *columns], rows)


if __name__ == "__main__":
    run_benchmark(main)
