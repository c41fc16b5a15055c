"""Deduplication of events, across exports and between an export and the journal.

Two events are the same if they come from different places, have the same user, item and type, and
have the same id or, failing ids, the same time at the coarser precision. Each is matched at most
once for each other place, so the lines of one file never merge.
"""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shortlist_index.arrays import Floats, Mask, Offsets, Times
from shortlist_index.kernels.compiler import lazy_kernel
from shortlist_index.times import DAY, SECOND
from shortlist_models.data.dataset import DEFAULT_TYPE, ORIGIN, Events, or_blank
from shortlist_models.data.event_weights import PARTIAL_RETURN, RETURN, UNDO
from shortlist_models.data.event_weights import is_purchase as is_purchase_type

CLOCK_ERROR = 3 * SECOND
"""How far each of two clocks may be off. Minutes and dates get none, or neighbours would meet."""
MINUTE, HOUR = 60 * SECOND, 3600 * SECOND
FURTHEST_ZONE = 14 * HOUR

_ZONE_OFFSETS = sorted(range(-12 * HOUR, FURTHEST_ZONE + 1, 15 * MINUTE), key=abs)
_USERS_FOR_AN_OFFSET = 5
_EXPORT, _JOURNAL = range(2)
_ANY_TIME = 2**61
_SAMPLED_EVENTS = 10_000
_WHOLE_HOURS_FOR_A_PRECISION = 10

Keys = Sequence[NDArray[Any]]


class _Candidates(NamedTuple):
    """Events that may have a copy. Each happened from `start` up to `end`."""

    row: Offsets
    origin: Offsets
    """The place that it came from."""
    pair: Offsets
    """Its user and item."""
    type: Offsets
    id: Offsets
    """A number for its id, or -1."""
    start: Times
    end: Times

    def where(self, keep: Mask) -> "_Candidates":
        return _Candidates._make(column[keep] for column in self)

    def shifted(self, origin: int, by: int) -> "_Candidates":
        moved = by * (self.origin == origin)
        return self._replace(start=self.start + moved, end=self.end + moved)


class Copies(NamedTuple):
    """Pairs of an exported event and a journal event that are the same event."""

    exported: Offsets
    written: Offsets
    """Each is the same event as its neighbour in `exported`."""
    zone_offset: int = 0
    """How far the export's clock is ahead, where it gives local times with no zone."""


def without_overlap(events: Events) -> Events:
    """Keep one of each event that several files hold: the copy with the finest time."""
    assert events.origin is not None
    if not (file := events.origin["file"].to_numpy()).any():
        return events
    ids = _numbered(events.origin["id"])
    precision = _precision_by_file(events)
    may_meet = (events.user[1:] == events.user[:-1]) & (file[1:] != file[:-1])
    if events.time is not None and ids.max() < 0:
        may_meet &= np.diff(events.time) <= precision.max() + 2 * CLOCK_ERROR
    rows = np.flatnonzero(np.isin(events.user, events.user[1:][may_meet]))
    found = _candidates(events, rows, file[rows], ids[rows], precision[file[rows]])

    with_id, without_id = found.where(found.id >= 0), found.where(found.id < 0)
    groups = [(with_id, _groups_by_id(with_id))]
    if events.time is not None:  # With no times, a repeat cannot be told from a copy.
        groups.append((without_id, _groups_by_time(without_id)))
    is_kept = np.ones(len(events), np.bool_)
    for members, group in groups:
        order = np.lexsort((members.origin, precision[members.origin], group))
        is_kept[members.row[order][np.diff(group[order], prepend=-1) == 0]] = False
    return events.where(is_kept)


def exact_copies(held: Events, written: Events) -> Copies:
    """For a release's own events, which keep the journal's times to the microsecond."""
    if held.time is None or written.time is None:
        return _pairs([])
    both = _side_by_side(held, written)
    is_held = both.origin == _EXPORT
    time = np.concatenate([held.time[both.row[is_held]], written.time[both.row[~is_held]]])
    return _pairs([(both, _groups_by_time(both._replace(start=time, end=time + 1)))])


def exported_copies(exported: Events, written: Events, type_weight: Floats) -> Copies:
    """Both share their rows and their type names, whose weights are `type_weight`."""
    free = _side_by_side(exported, written)
    rounds = [np.ones(len(free.row), np.bool_)]
    names = {exported.type_names[code] for code in np.unique(exported.type)}
    if names - {RETURN, PARTIAL_RETURN} == {DEFAULT_TYPE}:
        is_rated = np.zeros(len(free.row), np.bool_)
        for origin, rating in enumerate((exported.rating, written.rating)):
            if rating is not None:
                is_rated[free.origin == origin] = rating[free.row[free.origin == origin]] >= 0
        free, rounds = _untyped(free, is_rated, exported.type_names, type_weight)
    matched: list[tuple[_Candidates, Offsets]] = []
    is_free = np.ones(len(free.row), np.bool_)

    def match(events: _Candidates, among: Mask, group: Callable[[_Candidates], Offsets]) -> None:
        members = events.where(among := among & is_free)
        matched.append((members, groups := group(members)))
        is_free[among] = np.bincount(groups)[groups] < 2

    for among in rounds:
        match(free, among & (free.id >= 0), _groups_by_id)
    offsets: list[int] = []
    for _ in ("winter", "summer"):
        rest = free.where(is_free & np.any(rounds, axis=0))
        near = [offsets[0] + change for change in (0, -HOUR, HOUR)] if offsets else _ZONE_OFFSETS
        offsets.append(0 if exported.time is None else _zone_offset(rest, near))
        in_utc = free.shifted(_EXPORT, -offsets[-1])
        for among, side in product(rounds, (_EXPORT, _JOURNAL)):
            # Events with different ids are different, so one side must have none.
            match(in_utc, among & ((free.id < 0) | (free.origin == side)), _groups_by_time)
    return _pairs(matched)._replace(zone_offset=offsets[0])


def _untyped(
    both: _Candidates, is_rated: Mask, type_names: Sequence[str], type_weight: Floats
) -> tuple[_Candidates, list[Mask]]:
    """A row with no type may be a live purchase or, if its time is exact, any other positive.

    One with a negative quantity may be any live undo. A rating is never the copy of a purchase,
    which a low one would then cancel.
    """
    is_purchase = np.array([name == DEFAULT_TYPE or is_purchase_type(name) for name in type_names])
    is_partial = np.array([name == PARTIAL_RETURN for name in type_names])
    is_return = (is_partial | (type_weight == UNDO))[both.type]
    is_exact = both.end - both.start <= SECOND + 2 * CLOCK_ERROR
    is_exported = both.origin == _EXPORT
    rounds = [
        is_purchase[both.type] | is_return,
        np.where(is_exported, is_exact, type_weight[both.type] > 0),
    ]
    is_rating = is_rated & ~np.array([*map(is_purchase_type, type_names)])[both.type]
    return both._replace(type=np.select([is_return, is_rating], [1, 2])), rounds


def _zone_offset(both: _Candidates, choices: Sequence[int]) -> int:
    """The offset at which many users' exported and written events coincide, or else the first."""
    pairs, counts = np.unique(both.pair, return_counts=True)
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero((counts > 1) & (counts < 50)))
    chosen = shuffled[counts[shuffled].cumsum() <= _SAMPLED_EVENTS]
    sample = both.where(np.isin(both.pair, pairs[chosen]))

    def matches(events: _Candidates) -> Offsets:
        groups = _groups_by_time(events)
        return events.pair[(np.bincount(groups)[groups] > 1) & (events.origin == _JOURNAL)]

    if not (in_any_zone := len(matches(sample._replace(end=sample.end + FURTHEST_ZONE)))):
        return choices[0]
    found = [matches(sample.shifted(_EXPORT, -offset)) for offset in choices]
    best = max(range(len(choices)), key=lambda choice: len(found[choice]))
    gained_users = np.unique(np.setdiff1d(found[best], found[0]) >> 32)
    # Most dates are the same in any zone. If few agree as they stand, these are just repeats.
    is_by_date = np.median((sample.end - sample.start)[sample.origin == _EXPORT]) == DAY
    agrees = 3 * len(found[0 if is_by_date else best]) >= in_any_zone
    return choices[best if agrees and len(gained_users) >= _USERS_FOR_AN_OFFSET else 0]


def _side_by_side(exported: Events, written: Events) -> _Candidates:
    """The events of each side whose user and item the other side has too."""
    sides = exported, written
    pairs = [side.pairs() for side in sides]
    rows = [np.flatnonzero(np.isin(own, other)) for own, other in (pairs, pairs[::-1])]
    origins = [
        or_blank(side.where(some).origin, ORIGIN, len(some))
        for side, some in zip(sides, rows, strict=True)
    ]
    ids = np.split(_numbered(pa.concat_tables(origins)["id"]), [len(rows[_EXPORT])])
    parts = []
    for origin, side in enumerate(sides):
        precision = _precision_by_file(side)[origins[origin]["file"].fill_null(0).to_numpy()]
        own = np.full(len(precision), origin)
        parts.append(_candidates(side, rows[origin], own, ids[origin], precision))
    return _Candidates._make(map(np.concatenate, zip(*parts, strict=True)))


def _candidates(
    events: Events, rows: Offsets, origin: NDArray[np.integer], ids: Offsets, precision: Times
) -> _Candidates:
    start, end = np.full(len(rows), -_ANY_TIME), np.full(len(rows), _ANY_TIME)
    if events.time is not None:
        error = CLOCK_ERROR * (precision <= SECOND)
        start, end = events.time[rows] - error, events.time[rows] + precision + error
    pair = events.pairs(rows)
    types = events.type[rows].astype(np.int64)
    return _Candidates(rows, origin.astype(np.int64), pair, types, ids, start, end)


def _numbered(ids: pa.ChunkedArray) -> Offsets:
    codes = pc.dictionary_encode(ids.combine_chunks()).indices
    return codes.fill_null(-1).to_numpy().astype(np.int64)


def _precision_by_file(events: Events) -> Times:
    """The largest unit that all of a file's times are whole numbers of."""
    file = None if events.origin is None else events.origin["file"].to_numpy()
    precision = np.ones(1 if file is None else int(file.max(initial=0)) + 1, np.int64)
    if events.time is None:
        return precision
    for unit in (SECOND, MINUTE, HOUR, DAY):
        is_broken = events.time % unit != 0
        is_whole = np.array([not is_broken.any()])
        if file is not None:
            is_whole = np.bincount(file[is_broken], minlength=len(precision)) == 0
        if unit == HOUR and is_whole.any():  # A few times may fall on the hour by chance.
            is_whole &= len(np.unique(events.time[~is_broken])) >= _WHOLE_HOURS_FOR_A_PRECISION
        precision[is_whole] = unit
    return precision


def _groups_by_id(events: _Candidates) -> Offsets:
    always = np.full(len(events.row), _ANY_TIME)
    return _groups([events.pair, events.type, events.id], events._replace(end=always))


def _groups_by_time(events: _Candidates) -> Offsets:
    return _groups([events.pair, events.type], events)


def _groups(keys: Keys, events: _Candidates) -> Offsets:
    """A number for each event, which it shares with its copies."""
    order = np.lexsort((events.start, *keys))
    starts_key = np.any([np.diff(key[order], prepend=-2) != 0 for key in keys], axis=0)
    groups = np.empty(len(order), np.int64)
    groups[order] = _group_overlapping(
        starts_key, events.start[order], events.end[order], events.origin[order]
    )
    return groups


@lazy_kernel
def _group_overlapping(starts_key: Mask, start: Times, end: Times, origin: Offsets) -> Offsets:
    """In time order, each event joins the earliest open group that has none from its origin."""
    groups, group_end = np.empty(len(start), np.int64), np.empty(len(start), np.int64)
    next_group = np.zeros(origin.max() + 1 if len(origin) else 0, np.int64)
    count = first_of_key = 0
    for event in range(len(start)):
        if starts_key[event]:
            first_of_key = count
        group = max(next_group[origin[event]], first_of_key)
        while group < count and group_end[group] <= start[event]:
            group += 1
        if group == count:
            group_end[group] = end[event]
            count += 1
        group_end[group] = min(group_end[group], end[event])
        groups[event], next_group[origin[event]] = group, group + 1
    return groups


def _pairs(matched: Sequence[tuple[_Candidates, Offsets]]) -> Copies:
    """From groups of at most one exported and one written event, to the rows of the full ones."""
    sides = [np.empty((2, 0), np.int64)]
    for members, groups in matched:
        rows = np.full((2, len(groups)), -1)
        rows[members.origin, groups] = members.row
        sides.append(rows[:, (rows >= 0).all(axis=0)])
    exported, written = np.concatenate(sides, axis=1)
    return Copies(exported, written)
