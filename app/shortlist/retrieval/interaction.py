"""Target attention: each candidate meets each of the user's latest items.

A pair has three similarities: of the towers' vectors, of their content halves, and of the items'
TF-IDF vectors. Each head weighs an item by its age and by a power of that similarity, so one sums
up the user's taste and another finds the single closest item. The blend learns how to mix them.
"""

import numpy as np

from shortlist.retrieval.neighbourhood import hash_table, slot_of
from shortlist_index.arrays import Floats, Matrix, Offsets, Rows
from shortlist_index.kernels.compiler import kernel, prefetch
from shortlist_models.onnx.feeds import UserState
from shortlist_models.onnx.item_tower import CONTENT_SCALE, Contents

HEADS = ("overall", "recent", "closest")
"""Their powers are 1, 2 and 4."""
DENSE_ITEMS, SPARSE_ITEMS = 16, 128
"""How many of the latest items are met, by vectors and by TF-IDF."""
MOST_TOKENS = 4096
"""Fewer items are met by TF-IDF if they have more tokens than this between them."""

_DECAYS = (0, 1.5, 0.3)
_BY_AGE = np.float32(1 + np.arange(SPARSE_ITEMS)) ** -np.array(_DECAYS, np.float32)[:, None]


def latest(user: UserState, count: int) -> tuple[Rows, Floats]:
    """The latest items, newest first, and their weights."""
    return user.history_then_seeds(count)[::-1].copy(), user.weights_then_seeds(count)[::-1].copy()


def attend(similarities: Matrix, weights: Floats, out: Matrix, start: int) -> None:
    """Write each head's value, from `start` on. `similarities` is [candidates, latest items]."""
    _attend(similarities, weights, _BY_AGE, out, start)


@kernel
def contents_at(contents: Contents, rows: Rows) -> Matrix:
    """Unit vectors, and zeros for a row that is newer than the table."""
    width = contents.shape[1]
    for row in rows:
        for column in range(0, width if row < len(contents) else 0, 64):
            prefetch(contents, row * width + column)
    taken = np.zeros((len(rows), width), np.float32)
    for position, row in enumerate(rows):
        for column in range(width if row < len(contents) else 0):
            taken[position, column] = contents[np.uint32(row), column] * np.float32(
                1 / CONTENT_SCALE
            )
    return taken


@kernel
def products(vectors: Matrix, others: Matrix) -> Matrix:
    """`vectors @ others.T`. BLAS would start threads for it, which stall on a busy machine."""
    last, result = len(others) - 1, np.empty((len(vectors), len(others)), np.float32)
    for first in range(0, len(others), 4):  # Four at once, to load each vector less often.
        second, third, fourth = min(first + 1, last), min(first + 2, last), min(first + 3, last)
        for line in range(len(vectors)):
            a = b = c = d = np.float32(0)
            for column in range(vectors.shape[1]):
                value = vectors[line, column]
                a += value * others[first, column]
                b += value * others[second, column]
                c += value * others[third, column]
                d += value * others[fourth, column]
            result[line, first], result[line, second] = a, b
            result[line, third], result[line, fourth] = c, d
    return result


@kernel
def _attend(similarities: Matrix, weights: Floats, by_age: Matrix, out: Matrix, start: int) -> None:
    count = similarities.shape[1]
    scaled = by_age[:, :count] * (weights[:count] / max(weights.mean(), np.float32(1e-9)))
    for candidate in range(len(similarities)):
        overall = recent = closest = np.float32(0)
        for age in range(count):
            similarity = max(similarities[candidate, age], np.float32(0))
            square = similarity * similarity
            overall += scaled[0, age] * similarity
            recent += scaled[1, age] * square
            closest += scaled[2, age] * square * square
        values = overall / np.float32(max(count, 1)), np.sqrt(recent), np.sqrt(np.sqrt(closest))
        for head in range(len(out)):
            out[head, start + candidate] = values[head]


@kernel
def tfidf_cosines(
    offsets: Offsets, tokens: Rows, weights: Floats, rows: Rows, items: Rows
) -> Matrix:
    """[rows, items], less the last items if they are past MOST_TOKENS.

    The items' tokens become the lines of a dense table, which each row then sums.
    """
    known, count, entries = len(offsets) - 1, 0, 0
    for item in items:
        own = offsets[item + 1] - offsets[item] if item < known else 0
        if count and entries + own > MOST_TOKENS:
            break
        count, entries = count + 1, entries + own
    met, lines = np.empty(entries, np.int32), np.empty(entries, np.int32)
    slots, found, entry = hash_table(met[:0], entries), 0, 0
    for item in items[:count]:
        for token in tokens[offsets[min(item, known)] : offsets[min(item + 1, known)]]:
            slot = slot_of(slots, met, token)
            if slots[slot] < 0:
                slots[slot], met[found] = found, token
                found += 1
            lines[entry], entry = slots[slot], entry + 1
    table, entry = np.zeros((found, count), np.float32), 0
    for age, item in enumerate(items[:count]):
        for weight in weights[offsets[min(item, known)] : offsets[min(item + 1, known)]]:
            table[lines[entry], age], entry = weight, entry + 1

    for row in rows:
        prefetch(offsets, min(row, known))
    cosines = np.zeros((len(rows), count), np.float32)
    for position, row in enumerate(rows):
        for entry in range(offsets[min(row, known)], offsets[min(row + 1, known)]):
            line = slots[np.uint64(slot_of(slots, met, tokens[np.uint64(entry)]))]
            if line >= 0:
                weight = weights[np.uint64(entry)]
                for age in range(count):
                    cosines[position, age] += weight * table[np.uint32(line), age]
    return cosines
