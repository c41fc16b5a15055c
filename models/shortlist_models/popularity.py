"""Orders of the whole catalogue that are the same for everyone: popular, trending and fresh."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from shortlist_index.arrays import Floats, Rows, Times
from shortlist_index.times import DAY, NEVER, now, parse_time
from shortlist_models.data.dataset import Events
from shortlist_models.timeline import is_discovery

_LONGEST_HALF_LIFE = 7 * DAY
_HALF_LIVES_IN_A_LOG = 20


class Ordering(NamedTuple):
    """Every row, best first. A score of zero says that the row does not belong to the list."""

    rows: Rows
    scores: Floats
    by_row: Floats

    @classmethod
    def of(cls, by_row: NDArray[np.floating]) -> Self:
        scores = by_row.astype(np.float32)
        # Ids often tell the order in which items appeared, so rows must not break ties.
        shuffled = np.random.default_rng(0).permutation(len(scores)).astype(np.int32)
        rows = shuffled[np.argsort(-scores[shuffled], kind="stable")]
        return cls(rows, scores[rows], scores)


class Clock(NamedTuple):
    """Trends are measured from the newest event, so that an old log still has them."""

    newest: int
    half_life: int

    @classmethod
    def of(cls, times: Times) -> Self:
        """A week, or less for a log of under five months."""
        # One event dated in the future must not make all the others old.
        if len(past := times[times <= now() + DAY]):
            times = past
        span = int(times.max()) - int(times.min())
        return cls(
            int(times.max()), min(max(span // _HALF_LIVES_IN_A_LOG, DAY // 24), _LONGEST_HALF_LIFE)
        )

    def decay(self, times: Times, slower: float = 1) -> NDArray[np.float64]:
        """What an event counts for. One from the future counts as one of now."""
        ages = self.newest - np.minimum(times, max(now(), self.newest))
        return np.exp2(np.minimum(-ages / (slower * self.half_life), 60))

    def freshness(self, times: Times) -> NDArray[np.float64]:
        """1 at the newest event, 1/2 a day before, 2 a day after, and 0 for NEVER."""
        days = (times - float(self.newest)) / DAY
        return np.where(times == NEVER, 0, (1 + np.abs(days)) ** np.sign(days))


TIMELESS = Clock(parse_time("2025-01-01"), _LONGEST_HALF_LIFE)
"""For a log without times, whose items may still have dates to be ordered by."""


def popularity(events: Events, item_count: int) -> Floats:
    """Count the users with a positive event for each item, so no single user can make a hit."""
    discovered = events.item[is_discovery(events, item_count)]
    return np.bincount(discovered, minlength=item_count).astype(np.float32)


def trend(events: Events, item_count: int, clock: Clock, slower: float = 1) -> Floats:
    """Count each item's positive events, each fading with its age."""
    if events.time is None:
        return np.zeros(item_count, np.float32)
    counted = clock.decay(events.time, slower) * events.is_positive()
    return np.bincount(events.item, counted, item_count).astype(np.float32)


def first_seen(events: Events, item_count: int) -> Times:
    """The time of each item's first event, or NEVER."""
    times = np.full(item_count, NEVER)
    if events.time is not None:
        np.minimum.at(times, events.item, events.time)
    return times
