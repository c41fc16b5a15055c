"""The rankings that are the same for every user: popular, trending and fresh."""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from shortlist_index.arrays import Floats, Mask, Matrix, Rows, Times
from shortlist_index.times import DAY, NEVER, now, parse_time
from shortlist_models.data.dataset import Events
from shortlist_models.data.timeline import is_discovery

_LONGEST_HALF_LIFE = 7 * DAY
_HALF_LIVES_IN_A_LOG = 20
_MOST_USERS_A_HALF_LIFE = 100
_HALF_LIVES_IN_A_SEASON = 8
_OLDEST = 64
"""In half-lives. An older event counts for nothing, however much older it is."""
_YEAR = 365 * DAY
_USERS_FOR_HALF_TRUST = 3


class SortedScores(NamedTuple):
    """A ranking of every row, best first. A row with a score of zero is not in the list."""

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


class TrendClock(NamedTuple):
    """The clock by which trends decay.

    Events age with time, but only as fast as other users come after them. So an old log still has
    trends, and one late or misdated user does not age everything else.
    """

    newest: int
    """Where the log ends, apart from a few users who came long after the rest."""
    half_life: int
    users_a_half_life: int = 0
    """How many later users it takes to halve an event. 0 in a release that counted without it."""

    @classmethod
    def of(cls, times: Times, users: Rows) -> Self:
        """A week, or less for a log of under five months."""
        is_dated = _is_dated(times)
        times, users = times[is_dated], users[is_dated]
        start, end = _span(times, users)
        half_life = min(max((end - start) // _HALF_LIVES_IN_A_LOG, DAY // 24), _LONGEST_HALF_LIFE)
        visits = last_visits(times, users)
        crowd = min(max(len(visits) // _HALF_LIVES_IN_A_LOG, 1), _MOST_USERS_A_HALF_LIFE)
        latest = visits[visits >= end]
        is_last = np.append(np.diff(latest) > half_life, True)
        return cls(int(latest[is_last.argmax()]), half_life, crowd)

    def ages(self, times: Times, visits: Times) -> NDArray[np.float64]:
        """In half-lives, given the users' `last_visits`.

        An age is the least, over those visits, of the visit's own age by the number of users
        after it, plus the time from the event up to it.
        """
        visits = visits[-_OLDEST * self.users_a_half_life :]
        later_users = np.arange(len(visits))[::-1]
        their_ages = (later_users - 1).clip(0) / self.users_a_half_life  # One user ages nobody.
        places = visits.searchsorted(times)
        through = their_ages + (visits - self.newest) / self.half_life
        through_later = np.append(np.minimum.accumulate(through[::-1])[::-1], np.inf)
        by_time = through_later[places] - (times - self.newest) / self.half_life
        return np.minimum(by_time, np.append(np.inf, their_ages)[places])

    def freshness(self, times: Times) -> NDArray[np.float64]:
        """1 at `newest`, 1/2 a day before and 2 a day after. A time over a year ahead is none."""
        days = (times - float(self.newest)) / DAY
        is_missing = (times == NEVER) | (times > max(now(), self.newest) + _YEAR)
        return np.where(is_missing, 0, (1 + np.abs(days)) ** np.sign(days))


TIMELESS = TrendClock(parse_time("2025-01-01"), _LONGEST_HALF_LIFE, 1)
"""For a log without times, whose items may still have dates to be ordered by."""


def popularity(events: Events, item_count: int) -> Floats:
    """Count the users with a positive event for each item, so no single user can make a hit."""
    discovered = events.item[is_discovery(events, item_count)]
    return np.bincount(discovered, minlength=item_count).astype(np.float32)


class TrendCounts(NamedTuple):
    """Each item's trend and first appearance, by row."""

    clock: TrendClock | None
    """None for a log without times."""
    trend: Floats
    """The users with a positive event for the item, each fading as their latest one ages."""
    first_seen: Times
    """The time of its first event, or NEVER."""
    priors: Matrix
    """For the blend: a quicker trend, a slower one, and its freshness. None is over 1."""

    @classmethod
    def of(cls, events: Events, item_count: int) -> Self:
        """`events` must be weighed."""
        first_seen, trends = np.full(item_count, NEVER), np.zeros((3, item_count))
        if not len(events):  # Live events will have times.
            clock = TIMELESS._replace(newest=now() // DAY * DAY)
        elif events.time is None:
            priors = priors_by_order(events, item_count)
            return cls(None, np.zeros(item_count, np.float32), first_seen, priors)
        else:
            is_dated, is_positive = _is_dated(events.time), events.is_positive()
            start, end = _span(events.time[is_dated], events.user[is_dated])
            is_plausible = is_dated & (events.time >= start - max(end - start, _YEAR))
            np.minimum.at(first_seen, events.item[is_plausible], events.time[is_plausible])
            clock = TrendClock.of(events.time, events.user)
            if (is_counted := is_dated & is_positive).any():
                trends = _trends(events, is_counted, item_count, clock)
        freshness = np.minimum(clock.freshness(first_seen), 1)
        priors = np.stack([*map(_damped_shares, trends[1:]), freshness**0.25], 1, dtype=np.float32)
        return cls(clock, trends[0].astype(np.float32), first_seen, priors)


def slow_fading(events: Events, clock: TrendClock | None) -> NDArray[np.float64]:
    """Each event's weight by its age, for habits that change with the seasons. It never ends."""
    if not clock or events.time is None:
        return np.ones(len(events))
    ages = clock.ages(events.time, last_visits(events.time, events.user))
    return np.exp2(-ages / _HALF_LIVES_IN_A_SEASON).clip(0.05, 1)


def last_visits(times: Times, users: NDArray[np.integer]) -> Times:
    """The time of each user's latest event, in rising order. Users are numbered from 0."""
    latest = np.full(int(users.max(initial=-1)) + 1, -NEVER)
    np.maximum.at(latest, users, times)
    return np.sort(latest[latest > -NEVER])


def _trends(
    events: Events, is_counted: Mask, item_count: int, clock: TrendClock
) -> NDArray[np.float64]:
    """At the usual speed, a quicker and a slower: [3, items]."""
    events = replace(events, context=None, exposure=None)
    events = events.where(np.flatnonzero(is_counted)[::-1])  # So each user's latest comes first.
    events = events.where(is_discovery(events, item_count))
    assert events.time is not None
    ages = clock.ages(events.time, last_visits(events.time, events.user))
    counted = (np.exp2(-ages * speed) for speed in (1, 3, 1 / 6))
    return np.stack([np.bincount(events.item, weights, item_count) for weights in counted])


def priors_by_order(events: Events, item_count: int) -> Matrix:
    """Without times, an event is as old as the number of its user's later ones.

    An item's freshness is then its mean place in its users' histories, from -0.5 to 0.5.
    """
    events = events.where(is_discovery(events, item_count))
    lengths = np.bincount(events.user)
    later = lengths.cumsum()[events.user] - 1 - np.arange(len(events))
    trends = (np.bincount(events.item, np.exp2(-later / half), item_count) for half in (1, 6))
    places = np.bincount(events.item, 0.5 - (later + 0.5) / lengths[events.user], item_count)
    freshness = places / (np.bincount(events.item, minlength=item_count) + _USERS_FOR_HALF_TRUST)
    return np.stack([*map(_damped_shares, trends), freshness], axis=1, dtype=np.float32)


def _damped_shares(counts: NDArray[np.number]) -> NDArray[np.number]:
    return (counts / max(counts.max(initial=0), 1e-30)) ** 0.25


def _is_dated(times: Times) -> Mask:
    """An event over a day ahead has a wrong time, unless they all are: then ours is wrong."""
    is_past = times <= now() + DAY
    return is_past if is_past.any() else ~is_past


def _span(times: Times, users: Rows) -> tuple[int, int]:
    """When a log starts and ends, without its earliest and its latest hundredth of users."""
    ends, starts = last_visits(times, users), -last_visits(-times, users)
    strays = min(1 + len(ends) // 100, (len(ends) - 1) // 2)
    return int(starts[-1 - strays]), int(ends[-1 - strays])
