"""Reading an event log from CSV, nested Parquet and PostgreSQL, beside bare DuckDB."""

import resource
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Annotated
from uuid import uuid4

import duckdb
import numpy as np
import psycopg
import typer

from benchmarks.harness.output import print_table, run_benchmark
from shortlist_models.data.options import ReadOptions
from shortlist_models.data.read import read_dataset
from shortlist_models.data.sql import literal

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


def nest(flat: Path, nested: Path) -> None:
    """The same rows as GA4 lays them out, with the item inside a list."""
    rows = f"""SELECT user_id, timestamp, event_type, [{{'item_id': item_id}}] AS items
        FROM read_csv({literal(str(flat))})"""
    bare(f"COPY ({rows}) TO $path (FORMAT parquet)", nested)


@contextmanager
def table_of(flat: Path, url: str) -> Iterator[str]:
    """Copy the rows into a new table of PostgreSQL, which is dropped afterwards."""
    table = f"shortlist_bench_{uuid4().hex}"
    columns = "user_id text, item_id text, timestamp timestamp, event_type text"
    with psycopg.connect(url, autocommit=True) as connection, flat.open("rb") as file:
        connection.execute(f"CREATE UNLOGGED TABLE {table} ({columns})")
        try:
            with connection.cursor().copy(f"COPY {table} FROM STDIN (FORMAT csv, HEADER)") as copy:
                shutil.copyfileobj(file, copy)
            connection.execute(f"VACUUM {table}")
            yield table
        finally:
            connection.execute(f"DROP TABLE {table}")


def read(place: Path | str, sql: str | None = None) -> None:
    read_dataset([str(place)], None, None, ReadOptions(sql=sql))


def measured(job: Callable[[], object]) -> tuple[float, float]:
    """Seconds, and this process's peak memory in GB."""
    start = perf_counter()
    job()
    return perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def main(
    rows: Annotated[int, typer.Option(min=1000)] = 5_000_000,
    runs: Annotated[int, typer.Option(min=1, help="They alternate; the median counts.")] = 3,
    postgres: Annotated[str | None, typer.Option(help="A URL, to time a query too.")] = None,
) -> None:
    # Each job has a new process, so that the peak memory is its own.
    with ExitStack() as stack, ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        pool.submit(generate, flat := folder / "events.csv", rows).result()
        pool.submit(nest, flat, nested := folder / "events.parquet").result()
        jobs: dict[str, Callable[[], object]] = {
            "Shortlist: flat CSV": partial(read, flat),
            "Shortlist: nested Parquet": partial(read, nested),
        }
        if postgres:
            table = stack.enter_context(table_of(flat, postgres))
            jobs["Shortlist: PostgreSQL"] = partial(read, postgres, f"SELECT * FROM {table}")
        jobs["DuckDB: load the CSV"] = partial(bare, LOAD, flat)
        jobs["DuckDB: load and sort it"] = partial(
            bare, f"{LOAD} ORDER BY user_id, timestamp", flat
        )
        rounds = [
            [pool.submit(measured, job).result() for job in jobs.values()] for _ in range(runs)
        ]
    medians = np.median(rounds, axis=0)
    print_table(
        (f"{rows:,} rows", "seconds", "against flat CSV", "peak GB"),
        [
            (name, f"{seconds:.2f}", f"{seconds / medians[0, 0]:.2f}", f"{peak:.2f}")
            for name, (seconds, peak) in zip(jobs, medians, strict=True)
        ],
    )


if __name__ == "__main__":
    run_benchmark(main)
