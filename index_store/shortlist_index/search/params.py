"""Search parameters, and the tuning results in index.json that they are derived from."""

import math
from typing import NamedTuple

import msgspec
import numpy as np

from shortlist_index.search.approximate import IndexKind


class SearchParams(NamedTuple):
    """The parameters of one approximate search: how much to scan, and how many rows to re-score."""

    scan_size: int
    candidates: int


class TuningPoint(msgspec.Struct, frozen=True):
    """The cheapest parameters that reached the recall target at one k, and the recall reached."""

    k: int
    scan_size: int = msgspec.field(name="breadth")
    rescore: float
    recall: float


class IndexSettings(msgspec.Struct, frozen=True):
    """The contents of a release's index.json: the kind of index, and how it was tuned."""

    kind: IndexKind
    recall_target: float
    efforts: dict[IndexKind, list[TuningPoint]] = {}
    """The tuning curve of `kind`, and of `ivf-sq`, which serves filtered searches for any kind.

    `ivf-sq4` ranks the same cells, so its curve serves for both.
    """
    microseconds: dict[IndexKind, float] = {}
    """The time of one search at k = 100 on each kind that the build tried."""
    file_bytes: dict[IndexKind, int] = {}
    """The file size of each kind that the build tried."""


def params_for(curve: list[TuningPoint], k: int) -> SearchParams | None:
    """Interpolate a tuning curve at k, on logarithmic axes. None past the largest tuned k."""
    if not curve or k > curve[-1].k:
        return None
    depths = np.log([point.k for point in curve])
    scan_size = np.interp(math.log(k), depths, np.log([point.scan_size for point in curve]))
    rescore = np.interp(math.log(k), depths, [point.rescore for point in curve])
    return SearchParams(round(math.exp(scan_size)), candidate_count(k, rescore))


def candidate_count(k: int, rescore: float) -> int:
    return math.ceil(k * rescore) + 4
