"""Counters and a histogram of times, for the last minute and for all time, across workers.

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

_BUCKETS_A_DOUBLING = 16
_BUCKETS = 27 * _BUCKETS_A_DOUBLING  # From one microsecond to two minutes.
UPPER_EDGES_SECONDS = (2 ** (np.arange(1, _BUCKETS + 1) / _BUCKETS_A_DOUBLING) - 1) / 1e6

_SECOND, _TOTAL_SECONDS, _FIRST_COUNTER = range(3)
_FIRST_BUCKET = _FIRST_COUNTER + COUNTERS
_SHAPE = (WINDOW_SECONDS + 1, _FIRST_BUCKET + _BUCKETS)
"""A line for each second of the window, and a last line for all time."""


class Sum(NamedTuple):
    counters: NDArray[np.float64]
    buckets: NDArray[np.float64]
    seconds: float

    @classmethod
    def of(cls, lines: NDArray[np.float64]) -> "Sum":
        line = lines.sum(axis=0)
        return cls(line[_FIRST_COUNTER:_FIRST_BUCKET], line[_FIRST_BUCKET:], line[_TOTAL_SECONDS])

    def percentile_ms(self, share: float) -> float | None:
        """Its bucket's upper edge: never too low, and at most 4.5% too high."""
        reached = self.buckets.cumsum()
        if not reached[-1]:
            return None
        return round(
            1000 * float(UPPER_EDGES_SECONDS[reached.searchsorted(share * reached[-1])]), 3
        )


class SharedHistogram:
    """For one thread."""

    def __init__(self, folder: Path, name: str) -> None:
        draft = folder / f"{name.encode().hex()}.{os.getpid()}-{id(self)}.new"
        self._lines = np.zeros(_SHAPE)
        # On a full disk these counts go unshared, and answers go on.
        with suppress(OSError):
            draft.write_bytes(self._lines.data)  # In full: a mapped hole would crash there later.
            self._lines = np.asarray(np.memmap(draft, np.float64, "r+", shape=_SHAPE))
            draft.rename(draft.with_suffix(".tally"))
        self._second = 0
        self._now = self._ever = self._lines[-1].data

    def turn_to(self, second: int) -> "SharedHistogram":
        if second != self._second:
            line = self._lines[second % WINDOW_SECONDS]
            line[:], line[_SECOND] = 0, second
            self._second, self._now = second, line.data
        return self

    def count(self, counter: int, amount: float = 1) -> None:
        self._now[_FIRST_COUNTER + counter] += amount
        self._ever[_FIRST_COUNTER + counter] += amount

    def time(self, seconds: float, times: int = 1) -> None:
        bucket = min(int(_BUCKETS_A_DOUBLING * math.log2(seconds * 1e6 + 1)), _BUCKETS - 1)
        self._now[_FIRST_BUCKET + bucket] += times
        self._ever[_FIRST_BUCKET + bucket] += times
        self._ever[_TOTAL_SECONDS] += seconds * times


def read_seconds(folder: Path, prefix: str) -> list[Sum]:
    """Each whole second of the window, oldest first, over the tallies whose names start so."""
    now = int(time.time())
    paths = folder.glob(f"{prefix.encode().hex()}*.tally")
    windows = [np.memmap(it, np.float64, "r", shape=_SHAPE)[:-1] for it in paths]
    lines = np.concatenate([np.zeros((0, _SHAPE[1])), *windows])
    return [Sum.of(lines[lines[:, _SECOND] == it]) for it in range(now - WINDOW_SECONDS + 1, now)]


def read_tallies(folder: Path, seconds: int | None) -> dict[str, Sum]:
    """By name, over all workers: the last so many seconds, or else all time."""
    found: dict[str, list[NDArray[np.float64]]] = defaultdict(list)
    now = time.time()
    for path in folder.glob("*.tally"):
        lines = np.memmap(path, np.float64, "r", shape=_SHAPE)
        chosen = lines[-1:] if seconds is None else lines[lines[:, _SECOND] > now - seconds]
        found[bytes.fromhex(path.name.partition(".")[0]).decode()].append(chosen.sum(axis=0))
    return defaultdict(
        lambda: Sum.of(np.zeros((0, _SHAPE[1]))),
        {name: Sum.of(np.array(lines)) for name, lines in sorted(found.items())},
    )
