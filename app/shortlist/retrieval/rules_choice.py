"""Choosing a page from a ranked list, one place at a time, under caps and for diversity."""

import numpy as np

from shortlist.state.labels import LabelTable
from shortlist_index.arrays import Counts, Floats, Matrix, Rows
from shortlist_index.compiled import kernel

DIVERSE_PLACES = 100
"""Later places go by score alone, or the work would grow with the square of k."""


@kernel
def choose(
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
    (1 - diversity) * score - diversity * likeness, where scores are scaled from 0 to 1, and
    likeness is the highest cosine, if above 0, with an item of the page.
    """
    total, width = len(scores), len(limits)
    count = min(count, total)
    size = 16
    while size < 2 * count * width:
        size *= 2
    keys, uses, last_users = np.zeros((3, size), np.int64)
    page, is_open = np.empty(count, np.int32), np.ones(total, np.bool_)
    # Likeness only grows, so it is brought up to date only for a candidate that could still win.
    likeness, inverse_lengths = np.zeros((2, len(vectors)), np.float32)
    compared = np.zeros(len(vectors), np.int32)

    def slot_of(label: int) -> int:
        slot = label & (size - 1)
        while keys[slot] and keys[slot] != label:
            slot = (slot + 1) & (size - 1)
        return slot

    def fits(at: int) -> bool:
        for column in range(width):
            if labels[at, column] and uses[slot_of(labels[at, column])] >= limits[column]:
                return False
        return True

    def dot(one: int, other: int) -> np.float32:
        product = np.float32(0)
        for column in range(vectors.shape[1]):
            product += vectors[np.uint64(one), column] * vectors[np.uint64(other), column]
        return product

    for at in range(len(vectors)):
        inverse_lengths[at] = 1 / np.sqrt(max(dot(at, at), np.float32(1e-30)))
    lowest = scores[-1] if total else np.float32(0)
    spread = scores[placed] - lowest if placed < total else 0
    scale = (1 - diversity) / spread if spread > 0 else 0.0

    first_open = placed
    for place in range(count):
        chosen, best = (place if place < placed else -1), -2.0
        is_diverse = len(vectors) > 0 and place < DIVERSE_PLACES
        for at in range(first_open, total if chosen < 0 else 0):
            worth = scale * (scores[at] - lowest)
            if worth <= best:
                break
            if not is_open[at] or (is_diverse and worth - diversity * likeness[at] <= best):
                continue
            if not fits(at):
                is_open[at] = False
                continue
            if not is_diverse:
                chosen = at
                break
            while compared[at] < place and worth - diversity * likeness[at] > best:
                other = page[compared[at]]
                cosine = dot(at, other) * inverse_lengths[at] * inverse_lengths[other]
                likeness[at] = max(likeness[at], cosine)
                compared[at] += 1
            if worth - diversity * likeness[at] > best:
                chosen, best = at, worth - diversity * likeness[at]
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
