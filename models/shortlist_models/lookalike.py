"""The lookalike model, which says who is likeliest to take up some items next.

It is a ridge regression of "has the seeds" on all the other items that a user has, which is one
column of EASE (Steck, 2019). It is fitted for each request, with one pass over the users for each
step, so it needs no training and includes the latest events.
"""

from collections.abc import Sequence
from mmap import ACCESS_COPY, mmap
from typing import NamedTuple

import numpy as np

from shortlist_index.arrays import Counts, Floats, Mask, Offsets, Rows, Times, Types
from shortlist_index.kernels.compiler import kernel
from shortlist_models.data.event_weights import HIDE, UNDO

RIDGE = 120.0
STEPS = 5
NEGATIVE_SCALE = 0.85
"""Negative weights are noisier than positive ones, and are shrunk by this."""
_FLOOR = 1e-3
"""A weight for every item, as a share of the mean. It orders users whom the fit cannot."""
_RECENCY_EDGES = (0.2, 0.4, 0.6, 0.8)
_PRIOR_ITEMS = 100
"""A group's recency factor is drawn towards 1, as if by this many more items."""


class Interests(NamedTuple):
    """A sparse matrix of users and items. User u has items[offsets[u] : offsets[u + 1]]."""

    offsets: Offsets
    items: Rows
    values: Floats
    """The fourth root of the number of the user's positive events on the item."""
    latest: Times
    """When each user last took up an item that was new to them."""
    earlier_count: Counts
    """How many items they had before the cut-off."""
    earlier_latest: Times

    def dot(self, weights: Floats) -> Floats:
        return _dot(self.offsets, self.items, self.values, weights)


def room_for(event_count: int) -> Rows:
    """Memory for `interests`. A mapping is freed without the GIL, which an array would hold for
    10 ms at 20M events.
    """
    return np.frombuffer(mmap(-1, 8 * event_count + 4, access=ACCESS_COPY), np.int32)


def item_counts(blocks: Sequence[Interests], item_count: int) -> Floats:
    """How many users have each item."""
    return np.sum([_counts(block.items, item_count) for block in blocks], axis=0, dtype=np.float32)


def fit(blocks: Sequence[Interests], counts: Floats, target: Floats, seeds: Rows) -> Floats:
    """A weight for each item, by conjugate gradients with a diagonal preconditioner.

    What is predicted for a user is their row times `target`, and the seeds' own
    weights are not fitted. `blocks` are the parts of one matrix.
    """

    def gram_times(vector: Floats) -> Floats:
        product = np.zeros_like(vector)
        for block in blocks:
            _add_gram_product(block.offsets, block.items, block.values, vector, product)
        product[seeds] = 0
        return product

    diagonal = np.full_like(target, RIDGE)
    for block in blocks:
        _add_gram_diagonal(block.offsets, block.items, block.values, diagonal)
    weights, residual = np.zeros_like(target), gram_times(target)
    direction, previous = np.zeros_like(target), np.inf
    for _ in range(STEPS):
        scaled = residual / diagonal
        if (size := _inner(residual, scaled)) < 1e-20:
            break
        direction, previous = scaled + size / previous * direction, size
        change = gram_times(direction) + RIDGE * direction
        step = size / _inner(direction, change)
        weights += step * direction
        residual -= step * change
    weights[weights < 0] *= NEGATIVE_SCALE
    mean_weight = _inner(np.abs(weights), counts) / max(float(counts.sum()), 1)
    return weights + (_FLOOR * mean_weight or 1.0)


def recency_factors(
    latest: Times, counts: Counts, earlier_latest: Times, earlier: Counts
) -> Floats:
    """How much likelier each user is to come back, given how lately they were active.

    It is measured on the log itself. Users are grouped by their recency at the cut-off, and each
    group's new items after it are compared with its items before. Wholesale customers come back
    after months, and a news site's readers do not.
    """
    was_there, is_there = earlier > 0, counts > 0
    later = (counts - earlier)[was_there]
    if not later.any():
        return np.ones(len(counts), np.float32)
    groups = _recency_groups(earlier_latest[was_there])
    found, expected = (
        np.bincount(groups, weights, len(_RECENCY_EDGES) + 1)
        for weights in (later, earlier[was_there])
    )
    by_group = (found + _PRIOR_ITEMS) / (expected * found.sum() / expected.sum() + _PRIOR_ITEMS)
    factors = np.ones(len(counts), np.float32)
    factors[is_there] = by_group[_recency_groups(latest[is_there])]
    return factors


def _recency_groups(latest: Times) -> Offsets:
    sample = latest[:: 1 + len(latest) // 20_000]
    return np.quantile(sample, _RECENCY_EDGES, method="lower").searchsorted(latest)


def _inner(one: Floats, other: Floats) -> float:
    return float((one * other).sum(dtype=np.float64))


@kernel
def interests(
    offsets: Offsets,
    item: Rows,
    time: Times,
    type_: Types,
    weight: Floats,
    type_weights: Floats,
    is_left_out: Mask,
    item_count: int,
    cutoff: int,
    out: Rows,
) -> tuple[Offsets, Rows, Floats, Times, Counts, Times]:
    """The fields of Interests: the items with a positive that was not undone, and not hidden.

    The items and their values are kept in `out`, which `room_for` makes.
    """
    user_count = len(offsets) - 1
    starts, items = np.zeros(user_count + 1, np.int64), out[: len(item)]
    latest, earlier_latest = np.zeros(user_count, np.int64), np.zeros(user_count, np.int64)
    earlier_count, standing = np.zeros(user_count, np.int32), np.zeros(item_count, np.int32)
    values, size = out[len(item) :].view(np.float32), 0
    for user in range(user_count):
        first, stop = offsets[user], offsets[user if is_left_out[user] else user + 1]
        for event in range(first, stop):
            row, type_weight = item[event], type_weights[type_[event]]
            if type_weight == HIDE:
                standing[row] = -1
            elif type_weight == UNDO:
                standing[row] -= standing[row] > 0
            else:
                standing[row] += standing[row] >= 0 and type_weight > 0 and weight[event] > 0
        for event in range(first, stop):
            row = item[event]
            if standing[row] > 0 and type_weights[type_[event]] <= 0:
                continue
            if standing[row] > 0:
                items[size], latest[user] = row, time[event]
                values[size] = np.sqrt(np.sqrt(np.float32(standing[row])))
                size += 1
                if time[event] < cutoff:
                    earlier_count[user] += 1
                    earlier_latest[user] = time[event]
            standing[row] = 0
        starts[user + 1] = size
    return starts, items[:size], values[:size], latest, earlier_count, earlier_latest


@kernel
def has_any(offsets: Offsets, item: Rows, type_: Types, is_item: Mask, is_type: Mask) -> Mask:
    """Mark the users with an event on one of those items, of one of those types."""
    found = np.zeros(len(offsets) - 1, np.bool_)
    for user in range(len(found)):
        for event in range(offsets[user], offsets[user + 1]):
            if is_item[item[event]] and is_type[type_[event]]:
                found[user] = True
    return found


@kernel
def _counts(items: Rows, item_count: int) -> Counts:
    """`np.bincount` would hold the GIL, and copy the items."""
    counts = np.zeros(item_count, np.int32)
    for row in items:
        counts[np.uint32(row)] += 1
    return counts


@kernel
def _dot(offsets: Offsets, items: Rows, values: Floats, weights: Floats) -> Floats:
    totals = np.zeros(len(offsets) - 1, np.float32)
    for user in range(len(totals)):
        for entry in range(np.uint64(offsets[user]), np.uint64(offsets[user + 1])):
            totals[user] += values[entry] * weights[np.uint32(items[entry])]
    return totals


@kernel
def _user_weight(item_count: int) -> np.float32:
    """In the fit, a user who has everything says less about any one item."""
    return np.float32(1 / np.sqrt(item_count + 10))


@kernel
def _add_gram_diagonal(offsets: Offsets, items: Rows, values: Floats, out: Floats) -> None:
    for user in range(len(offsets) - 1):
        weight = _user_weight(offsets[user + 1] - offsets[user])
        for entry in range(np.uint64(offsets[user]), np.uint64(offsets[user + 1])):
            out[np.uint32(items[entry])] += weight * values[entry] ** 2


@kernel
def _add_gram_product(
    offsets: Offsets, items: Rows, values: Floats, vector: Floats, out: Floats
) -> None:
    """out += X.T @ (user weights * X @ vector), in one pass over X."""
    for user in range(len(offsets) - 1):
        total, entries = (
            np.float32(0),
            range(np.uint64(offsets[user]), np.uint64(offsets[user + 1])),
        )
        for entry in entries:
            total += values[entry] * vector[np.uint32(items[entry])]
        if total != 0:
            total *= _user_weight(offsets[user + 1] - offsets[user])
            for entry in entries:
                out[np.uint32(items[entry])] += total * values[entry]
