"""The item-to-item table: which items the same users take up close together."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shortlist_index.arrays import Floats, Offsets, Rows
from shortlist_models.data.dataset import Events
from shortlist_models.jit import jit
from shortlist_models.timeline import is_discovery, starts_instant

AFTER, BEFORE, TOGETHER = range(3)
"""What users took up just after an item, just before it, and at any distance from it."""

MAX_NEIGHBOURS = 50
WINDOWS = (20, 20, 150)
"""How many of a user's items, on a side, an item is paired with."""
POPULARITY_DAMPING = (0.15, 0.15, 0.5)


class Neighbours(NamedTuple):
    """List 3 * item + relation, best first, runs from offsets[list] up to offsets[list + 1]."""

    offsets: Offsets
    rows: Rows
    scores: Floats


def item_neighbours(events: Events, item_count: int) -> Neighbours:
    """Sum over users, then damp by popularity.

    A directed pair weighs 1 / (instants apart), and a basket's pairs count in both directions.
    For TOGETHER, which is a cosine, a user weighs less the more items they have.
    """
    events = events.where(is_discovery(events, item_count))
    instant = np.cumsum(starts_instant(events), dtype=np.int32)
    item = _shuffle_within_instants(events.item, instant)
    counts = np.bincount(item, minlength=item_count)
    capacity = int(sum(np.minimum(counts * 2 * it, MAX_NEIGHBOURS).sum() for it in WINDOWS))
    # Memory that is reserved here but never written costs nothing.
    rows, scores = np.empty(capacity, np.int32), np.empty(capacity, np.float32)
    users = events.offsets(int(events.user.max(initial=0)) + 1)
    offsets = _fill_table(events.user, users, item, instant, counts, rows, scores)
    return Neighbours(offsets, rows[: offsets[-1]], scores[: offsets[-1]])


@jit
def _scramble(first: int, second: int) -> np.uint64:
    """A hash of two numbers: an order that owes nothing to ids or to the file's order."""
    mixed = (np.uint64(first) << np.uint64(32)) + np.uint64(second)
    for _ in range(2):
        mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
    return mixed


@jit
def _shuffle_within_instants(item: Rows, instant: Rows) -> Rows:
    """Make the window a fair sample of a large basket, however its lines were sorted."""
    shuffled = item.copy()
    start = 0
    for end in range(1, len(item) + 1):
        if end == len(item) or instant[end] != instant[start]:
            if end - start > 1:
                keys = np.array([_scramble(instant[start], row) for row in item[start:end]])
                shuffled[start:end] = item[start:end][np.argsort(keys)]
            start = end
    return shuffled


@jit
def _fill_table(
    user: Rows,
    users: Offsets,
    item: Rows,
    instant: Rows,
    counts: NDArray[np.intp],
    rows: Rows,
    scores: Floats,
) -> Offsets:
    """Sum one list's pairs at a time, so that the pairs of the whole log are never held."""
    latest_event = np.full(len(counts), -1, np.int32)
    previous_event = np.empty(len(item), np.int32)
    for event in range(len(item)):
        previous_event[event] = latest_event[item[event]]
        latest_event[item[event]] = event

    damping = np.empty((len(WINDOWS), len(counts)), np.float32)
    for relation, power in enumerate(POPULARITY_DAMPING):
        damping[relation] = np.maximum(counts, 1) ** -power
    offsets = np.zeros(len(WINDOWS) * len(counts) + 1, np.int64)
    totals = np.zeros(len(counts), np.float32)
    met = np.empty(len(counts), np.int32)
    for entry in range(len(offsets) - 1):
        source, relation = divmod(entry, len(WINDOWS))
        window, met_count = WINDOWS[relation], 0
        event = latest_event[source]
        while event >= 0:
            first, stop = users[user[event]], users[user[event] + 1]
            share = 1 / np.sqrt(stop - first)
            for other in range(max(event - window, first), min(event + window + 1, stop)):
                later = (instant[other] - instant[event]) * (-1 if relation == BEFORE else 1)
                if other != event and (relation == TOGETHER or later >= 0):
                    if totals[item[other]] == 0:
                        met[met_count] = item[other]
                        met_count += 1
                    totals[item[other]] += share if relation == TOGETHER else 1 / max(later, 1)
            event = previous_event[event]

        start = end = offsets[entry]
        for row in met[:met_count]:
            score = totals[row] * damping[relation, row] / np.float32(np.sqrt(counts[source]))
            end = _insert(source, row, score, rows, scores, start, end)
            totals[row] = 0
        offsets[entry + 1] = end
    return offsets


@jit
def _insert(
    source: int, row: int, score: float, rows: Rows, scores: Floats, start: int, end: int
) -> int:
    """Put a neighbour into the sorted list from start to end, and return the list's new end."""
    limit = start + MAX_NEIGHBOURS
    place = end
    while place > start and (
        score > scores[place - 1]
        or (
            score == scores[place - 1]
            and _scramble(source, row) < _scramble(source, rows[place - 1])
        )
    ):
        if place < limit:
            rows[place], scores[place] = rows[place - 1], scores[place - 1]
        place -= 1
    if place < limit:
        rows[place], scores[place] = row, score
    return min(end + 1, limit)
