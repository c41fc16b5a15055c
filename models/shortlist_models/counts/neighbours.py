"""The item-to-item table: which items the same users choose close together."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shortlist_index.arrays import NO_HITS, Floats, Offsets, Rows
from shortlist_index.kernels.compiler import lazy_kernel
from shortlist_models.data.dataset import Events
from shortlist_models.data.timeline import is_discovery, starts_instant

AFTER, BEFORE, TOGETHER = range(3)
"""The relations: chosen just after an item, just before it, and at any distance from it."""

MAX_NEIGHBOURS = 50
WINDOWS = (20, 20, 150)
"""How many of a user's items, on a side, an item is paired with. TOGETHER's is the widest."""
POPULARITY_DAMPING = (0.15, 0.15, 0.5)
_SPARE = 14
"""Ranking this many neighbours too many costs less than narrowing them down further."""


class Neighbours(NamedTuple):
    """Lists of rows, end to end, each with a score. List n starts at offsets[n]."""

    offsets: Offsets
    rows: Rows
    scores: Floats


NO_NEIGHBOURS = Neighbours(np.zeros(1, np.int64), *NO_HITS)


def item_neighbours(events: Events, item_count: int) -> Neighbours:
    """List 3 * item + relation, best first: a sum over users, damped by popularity.

    A directed pair weighs 1 / (instants apart), and a basket's pairs count in both directions.
    For TOGETHER, which is a cosine, a user weighs less the more items they have.
    """
    events = events.where(is_discovery(events, item_count))
    instant = np.cumsum(starts_instant(events), dtype=np.int32)
    item = events.item[shuffle_within(events.item, instant)]
    counts = np.bincount(item, minlength=item_count)
    capacity = int(sum(np.minimum(counts * 2 * size, MAX_NEIGHBOURS).sum() for size in WINDOWS))
    # Memory that is reserved here but never written costs nothing.
    rows, scores = np.empty(capacity, np.int32), np.empty(capacity, np.float32)
    users = events.offsets(int(events.user.max(initial=0)) + 1)
    offsets = _fill_table(events.user, users, item, instant, counts, rows, scores)
    return Neighbours(offsets, rows[: offsets[-1]], scores[: offsets[-1]])


@lazy_kernel
def _scramble(first: int, second: int) -> np.uint64:
    """A hash of two numbers: an order that owes nothing to ids or to the file's order."""
    mixed = (np.uint64(first) << np.uint64(32)) + np.uint64(second)
    for _ in range(2):
        mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
    return mixed


@lazy_kernel
def shuffle_within(item: Rows, instant: Rows) -> Rows:
    """An order that makes a window a fair sample of a large basket, however it was sorted."""
    order = np.arange(len(item), dtype=np.int32)
    start = 0
    for end in range(1, len(item) + 1):
        if end == len(item) or instant[end] != instant[start]:
            if end - start > 1:
                keys = np.array([_scramble(instant[start], row) for row in item[start:end]])
                order[start:end] = start + np.argsort(keys)
            start = end
    return order


@lazy_kernel
def _fill_table(
    user: Rows,
    users: Offsets,
    item: Rows,
    instant: Rows,
    counts: NDArray[np.intp],
    rows: Rows,
    scores: Floats,
) -> Offsets:
    """Sum one item's pairs at a time, so that the pairs of the whole log are never held."""
    starts, by_item = group_by_item(item, counts)
    # An item's figures lie side by side, since each look-up of one is likely a cache miss.
    totals = np.zeros((len(counts), len(WINDOWS)), np.float32)
    damping = np.empty_like(totals)
    for relation, power in enumerate(POPULARITY_DAMPING):
        damping[:, relation] = np.maximum(counts, 1) ** -power
    offsets = np.zeros(len(WINDOWS) * len(counts) + 1, np.int64)
    met, found = np.empty(len(counts) + 1, np.int32), np.empty(len(counts), np.float32)
    keys, kept = np.empty(len(counts), np.int64), np.empty(len(counts), np.int32)
    for source in range(len(counts)):
        met_count = 0
        for event in by_item[starts[source] : starts[source + 1]]:
            first, stop = users[user[event]], users[user[event] + 1]
            share, reach = 1 / np.sqrt(stop - first), WINDOWS[TOGETHER]
            for other in range(max(event - reach, first), min(event + reach + 1, stop)):
                if other == event:
                    continue
                row, later = item[other], instant[other] - instant[event]
                met[met_count] = row
                met_count += totals[row, TOGETHER] == 0
                totals[row, TOGETHER] += share
                if later >= 0 and abs(other - event) <= WINDOWS[AFTER]:
                    totals[row, AFTER] += 1 / max(later, 1)
                if later <= 0 and abs(other - event) <= WINDOWS[BEFORE]:
                    totals[row, BEFORE] += 1 / max(-later, 1)

        own_damping = np.float32(np.sqrt(counts[source]))
        for relation in range(len(WINDOWS)):
            for index, row in enumerate(met[:met_count]):
                found[index] = totals[row, relation] * damping[row, relation] / own_damping
                totals[row, relation] = 0
            entry = len(WINDOWS) * source + relation
            start = offsets[entry]
            count = _best(source, met[:met_count], found[:met_count], keys, kept)
            for index in range(count):
                place = start + _rank(keys[:count], index)
                if place < start + MAX_NEIGHBOURS:
                    rows[place], scores[place] = met[kept[index]], found[kept[index]]
            offsets[entry + 1] = start + min(count, MAX_NEIGHBOURS)
    return offsets


@lazy_kernel
def group_by_item(item: Rows, counts: NDArray[np.intp]) -> tuple[Offsets, Rows]:
    """Where each item's events start, and the events, by a counting sort."""
    starts = np.append(np.cumsum(counts), len(item))
    by_item = np.empty(len(item), np.int32)
    for event, row in enumerate(item):
        starts[row] -= 1
        by_item[starts[row]] = event
    return starts, by_item


@lazy_kernel
def _best(source: int, rows: Rows, scores: Floats, keys: Offsets, kept: Rows) -> int:
    """Put the places of the best positive scores, and of a few more, at the front of `kept`.

    Returns their number. Their `keys` order them by score, and then by a hash. Both this and
    `_rank` count rather than sort: counting has no branches to mispredict, and runs in SIMD.
    """
    for index in range(len(rows)):
        bits = np.float32(scores[index]).view(np.int32)  # Positive floats' bits keep their order.
        keys[index] = np.int64(bits) << 32 | np.int64(
            ~_scramble(source, rows[index]) >> np.uint64(32)
        )
    least = _threshold(keys[: len(rows)])
    count = 0
    for index in range(len(rows)):
        keys[count], kept[count] = keys[index], index
        count += keys[index] >= least
    return count


@lazy_kernel
def _rank(keys: Offsets, index: int) -> int:
    """The place of one key, largest first. Equal keys keep their order."""
    key, rank = keys[index], 0
    for other in range(len(keys)):
        rank += keys[other] + (other < index) > key
    return rank


@lazy_kernel
def _threshold(keys: Offsets) -> int:
    """A key that the best reach, and few others, found by bisection. No score of 0 reaches it."""
    low = middle = 1 << 32
    high = 0x7FFF_FFFF << 32
    while high - low > 1:
        count = 0
        for index in range(len(keys)):
            count += keys[index] >= middle
        if count < MAX_NEIGHBOURS:
            high = middle
        elif count > MAX_NEIGHBOURS + _SPARE:
            low = middle
        else:
            return middle
        middle = low + (high - low) // 2
    return low
