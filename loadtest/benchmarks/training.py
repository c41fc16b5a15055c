"""The cost of a training step, and the trainer's peak memory, as the catalogue grows."""

import resource
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Annotated

import numpy as np
import pyarrow as pa
import typer

from benchmarks.harness.output import print_table, run_benchmark, say
from shortlist_index.times import DAY
from shortlist_models.data.dataset import Dataset, Events
from shortlist_models.data.timeline import latest_share
from shortlist_models.two_tower.launch import TrainingJob, train_towers
from shortlist_models.two_tower.options import TrainOptions

EVENTS_A_USER = 20
TOPICS = 200
COLUMNS = ("events", "items", "steps timed", "steps in all", "ms a step", "start, s", "peak GB")


class StopTrainingError(Exception):
    """Ends training once enough steps are timed."""


def generate(event_count: int, item_count: int, seed: int) -> Dataset:
    """A year of users who each keep to one topic, in which a few items are far ahead."""
    random, user_count = np.random.default_rng(seed), event_count // EVENTS_A_USER
    shape = user_count, EVENTS_A_USER
    rank = (random.random(shape) ** 3 * (item_count // TOPICS)).astype(np.int32)
    item = (rank * TOPICS + random.integers(TOPICS, size=(user_count, 1), dtype=np.int32)).ravel()
    events = Events(
        user=np.repeat(np.arange(user_count, dtype=np.int32), EVENTS_A_USER),
        item=item,
        time=np.sort(random.integers(365 * DAY, size=shape)).ravel(),
        type=np.zeros(len(item), np.uint8),
        weight=np.ones(len(item), np.float32),
        type_names=("view",),
    )
    items = {
        "id": pa.array(np.arange(item_count)).cast(pa.string()),
        "category": pa.array(np.arange(item_count) % TOPICS).cast(pa.string()),
        "price": random.lognormal(3, 1, item_count),
    }
    users = {"id": pa.array(np.arange(user_count)).cast(pa.string())}
    return Dataset(pa.table(items), pa.table(users), events)


def time_steps(dataset: Dataset, steps: int) -> list[str]:
    times, totals = [perf_counter()], []

    def progress(done: int, total: int, loss: float) -> None:
        times.append(perf_counter())
        totals.append(total)
        if done == steps:
            raise StopTrainingError

    with TemporaryDirectory() as folder, suppress(StopTrainingError):
        train_towers(
            TrainingJob(dataset, TrainOptions(), latest_share(dataset.events)),
            Path(folder),
            progress,
        )
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss  # Of the largest child so far.
    peak *= 1 if sys.platform == "darwin" else 1024
    gaps = np.diff(times)
    counts = len(dataset.events), len(dataset.items), len(totals), totals[0]
    figures = 1000 * np.median(gaps[1:]), gaps[0], peak / 1e9
    return [*(f"{value:,}" for value in counts), *(f"{value:.1f}" for value in figures)]


def main(
    events: int = 20_000_000,
    items: Annotated[int, typer.Option(min=10 * TOPICS)] = 1_000_000,
    steps: Annotated[int, typer.Option(min=2, help="Stop after this many.")] = 200,
    seed: int = 0,
) -> None:
    rows = []
    for item_count in (items // 10, items):
        say(f"{item_count:,} items")
        rows.append(time_steps(generate(events, item_count, seed), steps))
    print_table(COLUMNS, rows)


if __name__ == "__main__":
    run_benchmark(main)
