"""`make bench`: times each feature through each interface, on small, large and real catalogues."""

import random
import shutil
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Annotated, Any, NamedTuple

import msgspec
import typer

from benchmarks.harness.connection import Call, Send, connected
from benchmarks.harness.output import print_table, run_benchmark, say
from benchmarks.harness.processes import Command, python, run, serve_command, serving
from benchmarks.harness.releases import import_release
from benchmarks.harness.workload import cached
from shortlist import Engine

Body = dict[str, Any]

SECONDS_A_CELL = 0.12
BATCH = 32

Column = dict[str, str]
"""A figure for each feature."""


class Shop(NamedTuple):
    """A sample of a catalogue's users, items and fields, from which requests are drawn."""

    rng: random.Random
    users: list[str]
    items: list[str]
    samples: list[Body]
    """Some items' fields."""
    label: str
    """The text attribute with the fewest values."""
    number: str | None

    def user(self, **more: Any) -> Body:
        return {"user": self.rng.choice(self.users), "k": 100, **more}

    def some(self, count: int) -> list[str]:
        return self.rng.choices(self.items, k=count)

    def value(self, name: str) -> Any:
        return self.rng.choice([fields[name] for fields in self.samples if name in fields])


def shop_of(engine: Engine, rng: random.Random) -> Shop:
    sample = engine.sample(10_000)
    fields = [engine.get_item(item_id).fields for item_id in sample.items[:200]]
    texts = [name for name, value in fields[0].items() if isinstance(value, str)]
    numbers = [name for name, value in fields[0].items() if isinstance(value, float)]
    label = min(texts, key=lambda name: len({item.get(name) for item in fields}))
    return Shop(rng, sample.users, sample.items, fields, label, next(iter(numbers), None))


def scenarios(shop: Shop) -> str:
    label, value = (
        msgspec.json.encode(part).decode() for part in (shop.label, shop.value(shop.label))
    )
    return f"""
[defaults]
following = {label}
[scenarios.rules]
cap = {{ {label} = 10 }}
boost = [{{ filter = {{ {label} = {value} }}, by = 2 }}]
pin = [{{ id = {msgspec.json.encode(shop.items[0]).decode()}, position = 1 }}]
diversity = 0.2
[scenarios.explore]
explore = 0.1
"""


def requests(shop: Shop) -> dict[str, Callable[[], Body]]:
    user, label, number = shop.user, shop.label, shop.number
    one_label = {label: shop.value(label)}
    cases: dict[str, Callable[[], Body]] = {
        f"k = {k:,}": partial(user, k=k) for k in (10, 100, 1000, 10_000)
    }
    for source in ("ann", "related", "popular", "trending", "fresh", "again"):
        cases[f"`{source}` alone"] = partial(user, sources=[source])
    cases |= {
        "unknown user": lambda: user(user="nobody"),
        "one seed": lambda: {"seed": shop.some(1), "k": 100},
        "10 seeds": lambda: user(seed=shop.some(10)),
        "history of 100": lambda: user(history=shop.some(100)),
        "history of 1,000": lambda: user(history=shop.some(1000)),
        "1,000 excluded": lambda: user(exclude=shop.some(1000)),
        "text filter, repeated": lambda: user(filter=one_label),
        "500 ids, new": lambda: user(filter={"id": {"$in": shop.some(500)}}),
    }
    if number:
        below = {number: {"$lte": shop.value(number)}}
        cases["number filter, repeated"] = lambda: user(filter=below)
        cases["number filter, new"] = lambda: user(
            filter={number: {"$lte": shop.value(number) + shop.rng.random()}}
        )
    return cases | {
        "`fields`": lambda: user(fields=[*shop.samples[0]][:3]),
        "`explain`": lambda: user(explain=True),
        "four rules, k = 20": lambda: user(scenario="rules", k=20),
        "`explore`": lambda: user(scenario="explore"),
    }


def _events(count: int) -> Callable[[Shop], list[Body]]:
    return lambda shop: [
        {"user": shop.user()["user"], "item": item_id} for item_id in shop.some(count)
    ]


def _items(count: int) -> Callable[[Shop], list[Body]]:
    return lambda shop: [
        {"id": item_id, "fields": {shop.label: shop.value(shop.label)}}
        for item_id in shop.some(count)
    ]


WRITES = {
    "write 1 event": ("POST", "events", "add_events", _events(1)),
    "write 100 events": ("POST", "events", "add_events", _events(100)),
    "write 1,000 events": ("POST", "events", "add_events", _events(1000)),
    "write 1 item": ("PUT", "items", "put_items", _items(1)),
    "write 100 items": ("PUT", "items", "put_items", _items(100)),
    "write 1 user": ("PUT", "users", "put_users", lambda shop: [{"id": shop.user()["user"]}]),
}


def microseconds(make: Callable[[], Any], call: Callable[[Any], object], each: int = 1) -> str:
    """The median time of a call on fresh inputs. Making the inputs is not timed."""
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
    command = serve_command(home, "--budget-ms=9999")
    started, column = perf_counter(), {}
    with serving(command) as server:
        column["`serve`, until ready"] = f"{perf_counter() - started:.1f} s"
        with Engine.open(home) as engine, connected(server.api.url) as send:
            for name, make in requests(shop).items():
                figures = (
                    microseconds(make, lambda body: engine.retrieve(**body)),
                    microseconds(batches_of(make), engine.retrieve_batch, BATCH),
                    microseconds(make, lambda body: send(Call.of("POST", "/v1/retrieve", body))),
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
        lambda: rows(shop), lambda body: send(Call.of(method, f"/v1/{noun}", {noun: body}))
    )
    return f"{in_process} / - / {by_http}"


def time_catalogue(source: Path, scratch: Path, rng: random.Random) -> Column:
    """Time every feature on a copy of the home, so that no write reaches a real journal."""
    home = scratch / "home"
    shutil.copytree(source / "releases", home / "releases")
    with Engine.open(home) as engine:
        shop = shop_of(engine, rng)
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
    """Yield each catalogue's name and home, and the time that it took to build."""
    shop, small, large = scratch / "shop", scratch / "small", scratch / "large"
    run(python("shortlist", "demo", "--write-data", shop))
    files: list[str | Path] = [shop / "events.csv", "--items", shop / "items.csv", "--home", small]
    built = {
        f"`{verb}`": seconds(python("shortlist", verb, *files)) for verb in ("train", "evaluate")
    }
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
