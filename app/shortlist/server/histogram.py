"""Latency histograms and counters, for the last minute and for all time, across workers.

Each worker counts into mapped files of its own, so recording takes no lock and no system call,
and any worker can add up all the files.
"""

import math
import os
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

WINDOW_SECONDS = 60
COUNTERS = 16

_BUCKETS_PER_DOUBLING = 16
_BUCKETS = 27 * _BUCKETS_PER_DOUBLING  # From one microsecond to two minutes.
UPPER_EDGES_SECONDS = (2 ** (np.arange(1, _BUCKETS + 1) / _BUCKETS_PER_DOUBLING) - 1) / 1e6

_SECOND, _TOTAL_SECONDS, _FIRST_COUNTER = range(3)
_FIRST_BUCKET = _FIRST_COUNTER + COUNTERS
_SHAPE = (WINDOW_SECONDS + 1, _FIRST_BUCKET + _BUCKETS)
"""A row for each second of the window, and a last row for all time."""


class Totals(NamedTuple):
    """The counters and buckets of a histogram, added up over some seconds and workers."""

    counters: NDArray[np.float64]
    buckets: NDArray[np.float64]
    seconds: float

    @classmethod
    def of(cls, rows: NDArray[np.float64]) -> "Totals":
        row = rows.sum(axis=0)
        return cls(row[_FIRST_COUNTER:_FIRST_BUCKET], row[_FIRST_BUCKET:], row[_TOTAL_SECONDS])

    def percentile_ms(self, share: float) -> float | None:
        """The upper edge of the percentile's bucket: never too low, and at most 4.5% too high."""
        cumulative = self.buckets.cumsum()
        if not cumulative[-1]:
            return None
        return round(
            1000 * float(UPPER_EDGES_SECONDS[cumulative.searchsorted(share * cumulative[-1])]), 3
        )


class SharedHistogram:
    """One worker's histogram and counters, in a file that others can read. For one thread."""

    def __init__(self, folder: Path, name: str) -> None:
        draft = folder / f"{name.encode().hex()}.{os.getpid()}-{id(self)}.new"
        self._rows = np.zeros(_SHAPE)
        # On a full disk these counts go unshared, and answers go on.
        with suppress(OSError):
            draft.write_bytes(self._rows.data)  # In full: a mapped hole would crash there later.
            self._rows = np.asarray(np.memmap(draft, np.float64, "r+", shape=_SHAPE))
            draft.rename(draft.with_suffix(".histogram"))
        self._second = 0
        self._this_second = self._all_time = self._rows[-1].data

    def advance_to(self, second: int) -> "SharedHistogram":
        if second != self._second:
            row = self._rows[second % WINDOW_SECONDS]
            row[:], row[_SECOND] = 0, second
            self._second, self._this_second = second, row.data
        return self

    def count(self, counter: int, amount: float = 1) -> None:
        self._this_second[_FIRST_COUNTER + counter] += amount
        self._all_time[_FIRST_COUNTER + counter] += amount

    def observe(self, seconds: float, times: int = 1) -> None:
        bucket = min(int(_BUCKETS_PER_DOUBLING * math.log2(seconds * 1e6 + 1)), _BUCKETS - 1)
        self._this_second[_FIRST_BUCKET + bucket] += times
        self._all_time[_FIRST_BUCKET + bucket] += times
        self._all_time[_TOTAL_SECONDS] += seconds * times


def read_seconds(folder: Path, prefix: str) -> list[Totals]:
    """The totals of each second of the window, oldest first, for the names with this prefix."""
    now = int(time.time())
    paths = folder.glob(f"{prefix.encode().hex()}*.histogram")
    windows = [np.memmap(path, np.float64, "r", shape=_SHAPE)[:-1] for path in paths]
    rows = np.concatenate([np.zeros((0, _SHAPE[1])), *windows])
    return [
        Totals.of(rows[rows[:, _SECOND] == second])
        for second in range(now - WINDOW_SECONDS + 1, now)
    ]


def read_totals(folder: Path, seconds: int | None) -> dict[str, Totals]:
    """Each histogram's totals over all workers, for the last `seconds` or else for all time."""
    found: dict[str, list[NDArray[np.float64]]] = defaultdict(list)
    now = time.time()
    for path in folder.glob("*.histogram"):
        rows = np.memmap(path, np.float64, "r", shape=_SHAPE)
        chosen = rows[-1:] if seconds is None else rows[rows[:, _SECOND] > now - seconds]
        found[bytes.fromhex(path.name.partition(".")[0]).decode()].append(chosen.sum(axis=0))
    return defaultdict(
        lambda: Totals.of(np.zeros((0, _SHAPE[1]))),
        {name: Totals.of(np.array(rows)) for name, rows in sorted(found.items())},
    )
