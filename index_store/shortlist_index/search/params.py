"""How hard to search: what tuning found, as a release stores it."""

import math
from typing import NamedTuple

import msgspec
import numpy as np

from shortlist_index.search.approximate import IndexKind


class SearchParams(NamedTuple):
    breadth: int
    candidates: int


class Tuned(msgspec.Struct, frozen=True):
    """The least effort that reached the recall target at one k."""

    k: int
    breadth: int
    rescore: float
    recall: float


class IndexSettings(msgspec.Struct, frozen=True):
    kind: IndexKind
    recall_target: float
    efforts: dict[IndexKind, list[Tuned]] = {}
    """For `kind`, and for `ivf-sq`, whose cells serve filters whatever the kind."""
    microseconds: dict[IndexKind, float] = {}
    """The time of one search at k = 100 on each kind that the build tried."""
    file_bytes: dict[IndexKind, int] = {}
    """The size of each of those."""


def effort_at(curve: list[Tuned], k: int) -> SearchParams | None:
    """Interpolate on logarithmic axes. None past the largest k that was tuned."""
    if not curve or k > curve[-1].k:
        return None
    depths = np.log([point.k for point in curve])
    breadth = np.interp(math.log(k), depths, np.log([point.breadth for point in curve]))
    rescore = np.interp(math.log(k), depths, [point.rescore for point in curve])
    return SearchParams(round(math.exp(breadth)), candidate_count(k, rescore))


def candidate_count(k: int, rescore: float) -> int:
    return math.ceil(k * rescore) + 4
