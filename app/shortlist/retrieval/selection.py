"""Selecting a page from a ranked list, under caps and by maximal marginal relevance."""

import numpy as np

from shortlist.state.attributes import LabelTable
from shortlist_index.arrays import Counts, Floats, Matrix, Rows
from shortlist_index.kernels.compiler import kernel

DIVERSE_PLACES = 100
"""Later places go by score alone, or the work would grow with the square of k."""
NO_VECTORS = np.zeros((0, 0), np.float32)
"""For a page with no diversity."""


@kernel
def select(
    scores: Floats,
    placed: int,
    count: int,
    labels: LabelTable,
    limits: Counts,
    vectors: Matrix,
    diversity: float,
) -> Rows:
    """The positions of up to `count` candidates. The first `placed` are on the page already.

    The others come best first. One is passed over if the page holds as many items with one of
    its labels as that column's limit. Of the rest, the next is the one with the most of
    (1 - diversity) * score - diversity * similarity, where scores are scaled from 0 to 1, and
    similarity is the highest cosine, if above 0, with an item of the page.
    """
    total, width = len(scores), len(limits)
    count = min(count, total)
    size = 16
    while size < 2 * count * width:
        size *= 2
    keys, uses, last_users = np.zeros((3, size), np.int64)
    page, is_open = np.empty(count, np.int32), np.ones(total, np.bool_)
    # Similarity only grows, so it is brought up to date only for a candidate that could still win.
    similarity, inverse_lengths = np.zeros((2, len(vectors)), np.float32)
    compared = np.zeros(len(vectors), np.int32)

    def slot_of(label: int) -> int:
        slot = label & (size - 1)
        while keys[slot] and keys[slot] != label:
            slot = (slot + 1) & (size - 1)
        return slot

    def fits(candidate: int) -> bool:
        for column in range(width):
            if (
                labels[candidate, column]
                and uses[slot_of(labels[candidate, column])] >= limits[column]
            ):
                return False
        return True

    def dot(one: int, other: int) -> np.float32:
        product = np.float32(0)
        for column in range(vectors.shape[1]):
            product += vectors[np.uint64(one), column] * vectors[np.uint64(other), column]
        return product

    for candidate in range(len(vectors)):
        inverse_lengths[candidate] = 1 / np.sqrt(max(dot(candidate, candidate), np.float32(1e-30)))
    lowest = scores[-1] if total else np.float32(0)
    spread = scores[placed] - lowest if placed < total else 0
    scale = (1 - diversity) / spread if spread > 0 else 0.0

    first_open = placed
    for place in range(count):
        chosen, best = (place if place < placed else -1), -2.0
        is_diverse = len(vectors) > 0 and place < DIVERSE_PLACES
        for candidate in range(first_open, total if chosen < 0 else 0):
            worth = scale * (scores[candidate] - lowest)
            if worth <= best:
                break
            if not is_open[candidate] or (
                is_diverse and worth - diversity * similarity[candidate] <= best
            ):
                continue
            if not fits(candidate):
                is_open[candidate] = False
                continue
            if not is_diverse:
                chosen = candidate
                break
            while compared[candidate] < place and worth - diversity * similarity[candidate] > best:
                other = page[compared[candidate]]
                cosine = dot(candidate, other) * inverse_lengths[candidate] * inverse_lengths[other]
                similarity[candidate] = max(similarity[candidate], cosine)
                compared[candidate] += 1
            if worth - diversity * similarity[candidate] > best:
                chosen, best = candidate, worth - diversity * similarity[candidate]
        if chosen < 0:
            return page[:place]
        page[place], is_open[chosen] = chosen, False
        while first_open < total and not is_open[first_open]:
            first_open += 1
        for label in labels[chosen]:
            if label:
                slot = slot_of(label)
                uses[slot] += last_users[slot] != place + 1  # A list may repeat a value.
                keys[slot], last_users[slot] = label, place + 1
    return page


@kernel
def move_pins(count: int, positions: Rows) -> Rows:
    """The order that takes a page's first items to those positions, or else to its end."""
    order, pin, other = np.empty(count, np.int32), 0, len(positions)
    for place in range(count):
        if pin < len(positions) and (positions[pin] == place or other == count):
            order[place] = pin
            pin += 1
        else:
            order[place] = other
            other += 1
    return order
