"""Latency over the last minute, across workers.

Each worker counts into a mapped file of its own, so recording takes no lock and no system call,
and any worker can add up all the files.
"""

import math
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shortlist.retrieval.pipeline import STAGES
from shortlist.schema import Latency, Percentiles

_WINDOW_SECONDS = 60
_SERIES = ("total", *STAGES)
_BUCKETS_PER_DOUBLING = 16
_BUCKETS = 27 * _BUCKETS_PER_DOUBLING  # From one microsecond to two minutes.
_FIRST_BUCKET = {name: 1 + at * _BUCKETS for at, name in enumerate(_SERIES)}
_SHAPE = (_WINDOW_SECONDS, 1 + len(_SERIES) * _BUCKETS)
"""One line for each second: which second it is, then each series' buckets."""


class Telemetry:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        draft = folder / f"{os.getpid()}.new"
        self._lines = np.asarray(np.memmap(draft, np.uint32, "w+", shape=_SHAPE))
        draft.rename(draft.with_suffix(".counts"))
        self._second = 0
        self._line = self._lines[0].data

    def record(self, totals: Iterable[float], stages: Mapping[str, float]) -> None:
        """Take each request's seconds, and those of the stages that the batch shared."""
        second = int(time.time())
        if second != self._second:
            line = self._lines[second % _WINDOW_SECONDS]
            line[1:], line[0] = 0, second
            self._second, self._line = second, line.data
        count = 0
        for seconds in totals:
            self._line[1 + _bucket(seconds)] += 1
            count += 1
        for stage, seconds in stages.items():
            self._line[_FIRST_BUCKET[stage] + _bucket(seconds)] += count

    def latency(self, budget_ms: float) -> Latency:
        counts = np.zeros((len(_SERIES), _BUCKETS), np.int64)
        for path in self._folder.glob("*.counts"):
            lines = np.memmap(path, np.uint32, "r", shape=_SHAPE)
            recent = lines[lines[:, 0] > time.time() - _WINDOW_SECONDS]
            counts += recent[:, 1:].sum(axis=0, dtype=np.int64).reshape(counts.shape)
        total, *stages = map(_percentiles, counts)
        within = total.p99_ms is None or total.p99_ms <= budget_ms
        by_stage = dict(zip(STAGES, stages, strict=True))
        return Latency(total.count, total.p50_ms, total.p99_ms, budget_ms, within, by_stage)


def _bucket(seconds: float) -> int:
    return min(int(_BUCKETS_PER_DOUBLING * math.log2(seconds * 1e6 + 1)), _BUCKETS - 1)


def _percentiles(counts: NDArray[np.int64]) -> Percentiles:
    """Each is its bucket's upper edge: never too low, and at most 4.5% too high."""
    reached = counts.cumsum()
    if not reached[-1]:
        return Percentiles(0, None, None)
    buckets = reached.searchsorted(np.array([0.5, 0.99]) * reached[-1])
    p50, p99 = ((2 ** ((buckets + 1) / _BUCKETS_PER_DOUBLING) - 1) / 1000).round(3).tolist()
    return Percentiles(int(reached[-1]), p50, p99)
