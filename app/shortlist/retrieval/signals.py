"""What is known of each candidate, as the numbers that a blend weighs."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from shortlist.retrieval.neighbours import CHANNELS, merge, sums_of
from shortlist.retrieval.query import Query
from shortlist.retrieval.sources import SHARE, SOURCES
from shortlist.schema import Source
from shortlist.state.view import View
from shortlist_index.arrays import NO_HITS, Bytes, Floats, Hits, Matrix, Rows
from shortlist_index.compiled import kernel, prefetch
from shortlist_models.contents import likeness

SIGNALS = (
    *("ann.lead", "related.lead", "popular.share", "trending.share"),
    *("ann.score", "ann.gap", "ann.like_latest", "base.history"),
    *(f"related.{span}_{it}" for span in ("quick", "slow") for it in ("after", "before", "with")),
    *("trending.quick", "trending.slow", "fresh.first_event"),
    "ann.like_content",
)
"""Each under the part of a score that it counts towards. A release stores weights in this order."""

FIXED_SIGNALS = 4
"""The first few are scaled to each answer, so that fixed weights suit any model."""

_FIRST_CHANNEL = SIGNALS.index("related.quick_after")
_FIRST_PRIOR = _FIRST_CHANNEL + CHANNELS
_SIGNAL_COUNT = len(SIGNALS)
_NO_SUMS = np.zeros((0, 0), np.float32)


class Candidates(NamedTuple):
    rows: Rows
    origins: Bytes
    """The bits of the sources that proposed each."""
    places: Rows
    """Where each proposed row is among `rows`, source after source."""
    signals: Matrix
    """[signals, rows]."""


def gather(view: View, query: Query, proposals: Sequence[Hits], every_signal: bool) -> Candidates:
    lists = [hits.rows for hits in proposals]
    lengths = np.array([len(it) for it in lists], np.int32)
    rows, places, origins = merge(np.concatenate(lists), lengths, _bits(query.sources))

    searched = tower = latest = NO_HITS.scores
    if query.found and query.vector is not None:
        searched = query.found.hits.scores
        tower = view.items.vectors.scores(rows[len(searched) :], query.vector)
    if every_signal:
        recent = query.seeds if len(query.seeds) else query.history
        latest = view.items.vectors.scores(rows, view.items.vectors.take(recent[-1:])[0])
    near, release = query.neighbourhood, view.release
    signals = _signals(
        rows,
        searched,
        tower,
        latest,
        sums_of(rows, CHANNELS * every_signal, *near) if near else _NO_SUMS,
        view.items.popular.by_row,
        view.items.popular.top_score() if "popular" in query.sources else 0,
        view.trends.by_row,
        view.trends.top_score() if "trending" in query.sources else 0,
        view.trends.priors,
        len(query.history),
    )
    if every_signal:
        signals[-1] = likeness(release.contents, rows, recent)
    return Candidates(rows, origins, places, signals)


@cache
def _bits(sources: tuple[Source, ...]) -> Bytes:
    return np.array([1 << [*SOURCES].index(name) for name in sources], np.uint8)


@kernel
def _signals(
    rows: Rows,
    searched: Floats,
    tower: Floats,
    latest: Floats,
    sums: Matrix,
    popularity: Floats,
    most_popular: float,
    trend: Floats,
    most_trending: float,
    priors: Matrix,
    history_length: int,
) -> Matrix:
    """`searched` and then `tower` score the rows. With no `latest`, only the fixed signals."""
    count = len(rows)
    signals = np.zeros((_SIGNAL_COUNT if len(latest) else FIXED_SIGNALS, count), np.float32)
    for at in range(count):
        if rows[at] < len(trend):
            signals[3, at] = trend[rows[at]]
        if rows[at] < len(popularity):
            signals[2, at] = popularity[rows[at]]
            if len(latest):
                prefetch(priors, rows[at] * priors.shape[1])
    highest = np.float32(0)
    for at in range(count if len(sums) else 0):
        signals[1, at] = sums[0, at]
        highest = max(highest, sums[0, at])
    for signal, top in ((1, highest), (2, most_popular), (3, most_trending)):
        scale = np.float32(1 / top if top else 0)
        for at in range(count):
            signals[signal, at] = np.sqrt(signals[signal, at] * scale)
    if not len(searched):
        return signals

    scores = np.empty(count, np.float32)
    for at in range(len(searched)):
        scores[at] = searched[at]
    for at in range(len(tower)):
        scores[len(searched) + at] = tower[at]
    best, floor = searched[0], searched[min(len(searched), SHARE) - 1]
    spread = max(best - floor, np.float32(1e-3) * abs(best), np.float32(1e-20))
    for at in range(count):
        # A long way below the search's results, how far no longer matters much.
        lead = min(max((scores[at] - floor) / spread, np.float32(-1e6)), np.float32(1e6))
        signals[0, at] = lead if lead > 0 else lead / (np.float32(1) - lead)
    if not len(latest):
        return signals

    length = np.float32(np.log1p(history_length))
    for at in range(count):
        signals[2, at], signals[3, at] = np.sqrt(signals[2, at]), np.sqrt(signals[3, at])
        signals[4, at], signals[5, at] = scores[at], scores[at] - best
        signals[6, at], signals[7, at] = latest[at], length
    for channel in range(CHANNELS):
        for at in range(count):
            signals[_FIRST_CHANNEL + channel, at] = np.sqrt(sums[1 + channel, at])
    for at in range(count):
        for prior in range(priors.shape[1] if rows[at] < len(priors) else 0):
            signals[_FIRST_PRIOR + prior, at] = priors[rows[at], prior]
    return signals
