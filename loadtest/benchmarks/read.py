"""Reading an event log, beside bare DuckDB on the same file."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Annotated

import duckdb
import typer

from benchmarks.harness.output import print_table, run_benchmark
from shortlist_models.data.options import ReadOptions
from shortlist_models.data.read import read_dataset

LOAD = "CREATE TABLE log AS FROM read_csv($path)"


def generate(path: Path, rows: int) -> None:
    """A year of events in no order: 20 a user and 50 an item, of which a few are far ahead."""
    events = f"""SELECT 'u' || hash(range, 1) % {rows // 20} AS user_id,
        'sku-' || ((hash(range, 2) / 2^64)^3 * {rows // 50})::INTEGER AS item_id,
        TIMESTAMP '2024-01-01' + to_seconds(hash(range, 3) % 31_536_000) AS timestamp,
        ['view', 'view', 'cart', 'purchase'][range % 4 + 1] AS event_type
        FROM range({rows})"""
    bare(f"COPY ({events}) TO $path", path)


def bare(sql: str, path: Path) -> None:
    with duckdb.connect() as db:
        db.execute("SET enable_progress_bar = false").execute(sql, {"path": str(path)})


def seconds(job: Callable[[], object]) -> float:
    start = perf_counter()
    job()
    return perf_counter() - start


def main(
    rows: Annotated[int, typer.Option(min=1000)] = 5_000_000,
    runs: Annotated[int, typer.Option(min=1, help="They alternate; the median counts.")] = 3,
) -> None:
    with TemporaryDirectory() as folder:
        generate(path := Path(folder) / "events.csv", rows)
        jobs: dict[str, Callable[[], object]] = {
            "Shortlist": partial(read_dataset, [str(path)], None, None, ReadOptions()),
            "DuckDB: load": partial(bare, LOAD, path),
            "DuckDB: load and sort": partial(bare, f"{LOAD} ORDER BY user_id, timestamp", path),
        }
        rounds = [[seconds(job) for job in jobs.values()] for _ in range(runs)]
    times = list(map(median, zip(*rounds, strict=True)))
    print_table(
        (f"{rows:,} rows", "seconds", "Shortlist's speed against it"),
        [(name, f"{s:.2f}", f"{s / times[0]:.2f}") for name, s in zip(jobs, times, strict=True)],
    )


if __name__ == "__main__":
    run_benchmark(main)
