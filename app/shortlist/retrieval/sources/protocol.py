"""What a candidate source is. The built-in ones and users' own are all subclasses of `Source`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa

from shortlist.config import ResolvedRequest
from shortlist.retrieval.query import Proposal, Query
from shortlist.state.attributes import LiveIds
from shortlist.state.recent_events import UserHistory
from shortlist.state.vectors import Vectors
from shortlist_index.arrays import NO_ROWS, Floats, Matrix, Rows, Times

LATE_FROM = 0.35
"""The share of its budget that a request may wait before any of its work is cut."""

ScoreScale = Literal["similarity", "count", "log_odds", "probability"]


@dataclass(frozen=True)
class Interactions:
    """The positive events that a source is fitted on, by user and then oldest first."""

    users: Rows
    """From 0 up to `user_count`. An anonymous session is a user of its own."""
    items: Rows
    """The same rows that queries have."""
    times: Times | None
    """Microseconds since 1970 in UTC, or None for a log without times."""
    weights: Floats
    user_count: int
    item_count: int
    catalogue: pa.Table
    """The items' ids and attributes, a line for each row."""
    vectors: Matrix
    """The items' vectors, by row. One that has none has zeros."""


class Source:
    """A generator of candidates. Only `propose` must be written.

    An instance is used by one thread at a time. Only the built-in sources can override
    `fixed_weight`, `cut_at`, `stage`, `check`, `repeatable` and `affinity`.
    """

    backfill = True
    """Whether popular items may fill up an answer that comes from this source alone."""
    needs_vector = False
    """Whether the user tower should run, so that queries have their `vector`."""
    score_scale: ScoreScale = "similarity"
    """What its scores are, which decides how a boost changes them."""
    fixed_weight = ("rank", 2.0)
    """The one feature of its own that the blend weighs when nothing was learned, and its weight."""
    cut_at = LATE_FROM
    """The share of its budget that a request may wait before this source is left out."""
    stage = "sources"
    """The stage that its time counts towards."""
    item_vectors: Vectors
    """With those of live writes. A source of shortlist.toml is given them before `load`."""

    def fit(self, interactions: Interactions, folder: Path) -> None:
        """Learn during a build, and save the result in `folder`, which goes into the release."""

    def load(self, folder: Path, ids: LiveIds) -> None:
        """Read what `fit` saved. `ids.known_rows` and `ids.ids` convert between ids and rows."""

    def propose(self, queries: Sequence[Query]) -> Sequence[Proposal]:
        """One proposal for each query, as `query.best(scores)` makes."""
        raise NotImplementedError

    def check(self, request: ResolvedRequest) -> None:
        """Raise InputError if a request that names this source cannot be answered by it."""

    def repeatable(self, events: UserHistory | None) -> Rows:
        """The items that a request which names this source may get although its user saw them."""
        return NO_ROWS

    def affinity(self, items: Rows, rows: Rows) -> Matrix:
        """For `because`: how strongly each item alone leads this source to each row, from 0 up."""
        return np.zeros((len(items), len(rows)), np.float32)
