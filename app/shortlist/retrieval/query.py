"""A query, which is a request with rows in place of ids, and a source's proposal of candidates."""

from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

from shortlist.api.schema import Flag
from shortlist.config import ResolvedRequest
from shortlist.retrieval.cursors import Cursor
from shortlist.retrieval.intents import Intent
from shortlist.retrieval.memo import NO_MEMO, Memo
from shortlist.state.recent_events import UserHistory
from shortlist_index.arrays import NO_HITS, Floats, Hits, Rows
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.catalogue.eligibility import Eligible
from shortlist_index.errors import InputError
from shortlist_index.text.match import Match
from shortlist_models.onnx.feeds import UserState


class Proposal(Struct, frozen=True):
    """One source's candidates for one query: distinct eligible rows, best first."""

    rows: Rows
    scores: Floats
    is_degraded: bool = False
    """The source failed, or gave rows that had to be dropped."""


NO_PROPOSAL = Proposal(*NO_HITS)

Proposals = Mapping[str, Proposal]
"""For one query, by the name of the source."""


class Query(Struct, frozen=True):
    """What one request asks of the cascade."""

    request: ResolvedRequest
    intent: Intent
    user: UserState
    """What a model may be told: the history, the seeds, the user's id and fields, the context."""
    subject: UserState
    """What the answer is about: `user`, or only its seeds if the intent is about those."""
    events: UserHistory | None
    """All of the user's stored events, of any type."""
    follows: Sequence[str]
    eligible: Eligible
    sources: tuple[str, ...]
    depth: int
    """How many candidates the blend keeps: k, or more for a later stage to choose from."""
    limit: int
    """How many candidates each source should propose."""
    vector: Floats | None = None
    """Of the subject."""
    taste: Floats | None = None
    """The user's own vector, if the subject is the seeds."""
    match: Match | None = None
    """What the request's `query` finds. No other item is eligible."""
    flags: tuple[Flag, ...] = ()
    is_blended: bool = True
    """If not, it has one source, whose own order and scores stand."""
    rank_count: int = 0
    """How many candidates the ranker scores."""
    is_late: bool = False
    """Its budget is at risk, so any work that it can do without is skipped."""
    boosted: Sequence[Bitmap] = ()
    """The items that each of the request's boosts matches."""
    cursor: Cursor | None = None
    """What earlier answers have shown, if the request pages."""
    memo: Memo = NO_MEMO
    """Shared with the other rows of its page."""

    @property
    def history(self) -> Rows:
        """The items of the user's positive events, oldest first."""
        return self.user.history

    @property
    def seeds(self) -> Rows:
        return self.user.seeds

    @property
    def recent(self) -> Rows:
        """The items that the answer should follow on from: the seeds, or else the history."""
        return self.user.seeds if len(self.user.seeds) else self.user.history

    @property
    def has_search(self) -> bool:
        return self.vector is not None and "ann" in self.sources

    def best(self, scores: ArrayLike, rows: ArrayLike | None = None) -> Proposal:
        """The `limit` eligible rows that score highest. By default, score i is that of row i.

        Rows that do not exist, repeats, and scores that are not finite are left out.
        """
        with np.errstate(over="ignore"):
            values = np.asarray(scores, np.float32)
        given = np.arange(len(values)) if rows is None else np.asarray(rows)
        if values.ndim != 1 or given.shape != values.shape:
            raise InputError(f"Rows of shape {given.shape} have scores of shape {values.shape}.")
        if len(given) and given.dtype.kind not in "iu":
            raise InputError(f"Rows must be integers, and these are {given.dtype}.")
        usable = np.isfinite(values) & (given >= 0) & (given < self.eligible.allowed.size)
        given, values = given[usable].astype(np.int32), values[usable]
        if rows is not None:
            first = np.sort(np.unique(given, return_index=True)[1])
            given, values = given[first], values[first]
        return Proposal(*self.eligible.best(Hits(given, values), self.limit))
