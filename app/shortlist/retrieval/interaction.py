"""Target attention: each candidate meets each of the user's latest items.

A pair has three similarities: of the towers' vectors, of their content halves, and of the items'
TF-IDF vectors. Each head weighs an item by its age and by a power of that similarity, so one sums
up the user's taste and another finds the single closest item. The blend learns how to mix them.

The `attend_` kernels take a batch. Query q has the candidates from bounds[q] up to bounds[q + 1],
and likewise its latest items, oldest first. A similarity matrix has a line for each candidate and
a lane for each item, newest first, padded with zeros.
"""

import numpy as np

from shortlist_index.arrays import Counts, Floats, Matrix, Offsets, Rows
from shortlist_index.kernels.compiler import kernel, prefetch
from shortlist_index.kernels.simd import WIDTH, fma, load, relu, splat, store, total
from shortlist_models.onnx.item_tower import CONTENT_SCALE, Contents

HEADS = ("overall", "recent", "closest")
"""Their powers are 1, 2 and 4."""
DENSE_ITEMS, SPARSE_ITEMS = WIDTH, 128
"""How many of the latest items are met, by vectors and by TF-IDF."""
MOST_TOKENS = 4096
"""Fewer items are met by TF-IDF if they have more tokens than this between them."""

_DECAYS = (0, 1.5, 0.3)
_BY_AGE = np.float32(1 + np.arange(SPARSE_ITEMS)) ** -np.array(_DECAYS, np.float32)[:, None]
_BLOCK = 8
"""How many candidates `_products` takes: enough sums at once to keep the multipliers busy."""
_IN_ORDER = np.arange(_BLOCK, dtype=np.int32)
_NO_TOKEN = -1


@kernel
def _products(
    table: Matrix, rows: Rows, first: int, by_lane: Matrix, out: Matrix, line: int
) -> None:
    """out[line:][:_BLOCK] = table[rows[first:][:_BLOCK]] @ by_lane. The last row pads `rows`."""

    def row(place: int) -> np.uint64:
        return np.uint64(rows[np.uint64(min(first + place, len(rows) - 1))])

    of_a, of_b, of_c, of_d = row(0), row(1), row(2), row(3)
    of_e, of_f, of_g, of_h = row(4), row(5), row(6), row(7)
    a = b = c = d = e = f = g = h = splat(0)
    for column in range(len(by_lane)):
        prefetch(table, np.int64(row(2 * _BLOCK + column % _BLOCK)) * len(by_lane) + column)
        items = load(by_lane, column * WIDTH)
        a, b = fma(splat(table[of_a, column]), items, a), fma(splat(table[of_b, column]), items, b)
        c, d = fma(splat(table[of_c, column]), items, c), fma(splat(table[of_d, column]), items, d)
        e, f = fma(splat(table[of_e, column]), items, e), fma(splat(table[of_f, column]), items, f)
        g, h = fma(splat(table[of_g, column]), items, g), fma(splat(table[of_h, column]), items, h)
    store(out, line * WIDTH, a)
    store(out, (line + 1) * WIDTH, b)
    store(out, (line + 2) * WIDTH, c)
    store(out, (line + 3) * WIDTH, d)
    store(out, (line + 4) * WIDTH, e)
    store(out, (line + 5) * WIDTH, f)
    store(out, (line + 6) * WIDTH, g)
    store(out, (line + 7) * WIDTH, h)


@kernel
def _attend(
    similarities: Matrix, weights: Floats, count: int, out: Matrix, start: int, end: int
) -> None:
    """Write the heads for the latest `count` items, in as many lines as `out` has."""
    lanes, mean, zeros = similarities.shape[1], np.float32(0), splat(0)
    for weight in weights:
        mean += weight / np.float32(len(weights))
    scaled = np.zeros((len(HEADS), lanes), np.float32)
    for age in range(count):
        weight = weights[len(weights) - 1 - age] / max(mean, np.float32(1e-9))
        scaled[0, age] = weight * _BY_AGE[0, age] / np.float32(count)
        scaled[1, age], scaled[2, age] = weight * _BY_AGE[1, age], weight * _BY_AGE[2, age]
    sums = np.empty((len(HEADS), end - start), np.float32)
    for candidate in range(end - start):
        overall = recent = closest = zeros
        for lane in range(0, lanes, WIDTH):
            similarity = relu(load(similarities, candidate * lanes + lane))
            square = fma(similarity, similarity, zeros)
            overall = fma(load(scaled, lane), similarity, overall)
            recent = fma(load(scaled, lanes + lane), square, recent)
            closest = fma(load(scaled, 2 * lanes + lane), fma(square, square, zeros), closest)
        sums[0, candidate], sums[1, candidate] = total(overall), total(recent)
        sums[2, candidate] = total(closest)
    for head in range(len(out)):
        values = out[head, start:end]
        for candidate in range(len(values)):
            value = np.sqrt(sums[head, candidate]) if head else sums[head, candidate]
            values[candidate] = np.sqrt(value) if head == 2 else value


@kernel
def _mean_and_heads(
    similarities: Matrix, weights: Floats, averaged: int, out: Matrix, start: int, end: int
) -> None:
    """The first line is the mean similarity with the latest `averaged` items."""
    shares, means = np.zeros(WIDTH, np.float32), out[0, start:end]
    for age in range(averaged):
        shares[age] = 1 / averaged
    for candidate in range(len(means)):
        own = load(similarities, candidate * WIDTH)
        means[candidate] = total(fma(own, load(shares, 0), splat(0)))
    if len(out) > 1:
        _attend(similarities, weights, len(weights), out[1:], start, end)


@kernel
def attend_by_vector(
    vectors: Matrix,
    rows: Rows,
    bounds: Offsets,
    item_vectors: Matrix,
    weights: Floats,
    item_bounds: Offsets,
    out: Matrix,
) -> None:
    """The dot product with the latest item, and then the heads."""
    width = vectors.shape[1]
    by_lane = np.empty((width, WIDTH), np.float32)
    for query in range(len(bounds) - 1):
        start, end, newest = bounds[query], bounds[query + 1], item_bounds[query + 1] - 1
        own_weights = weights[item_bounds[query] : newest + 1]
        if not len(own_weights):
            continue
        for age in range(WIDTH):
            item, is_real = np.uint64(newest - age % len(own_weights)), age < len(own_weights)
            for column in range(width):
                by_lane[column, age] = item_vectors[item, column] * is_real
        similarities = np.empty((end - start + _BLOCK, WIDTH), np.float32)
        for first in range(start, end, _BLOCK):
            _products(vectors, rows, first, by_lane, similarities, first - start)
        _mean_and_heads(similarities, own_weights, 1, out, start, end)


@kernel
def attend_by_content(
    contents: Contents,
    rows: Rows,
    bounds: Offsets,
    items: Rows,
    weights: Floats,
    item_bounds: Offsets,
    averaged: Counts,
    out: Matrix,
) -> None:
    """The mean cosine with each query's latest few items, and then the heads.

    An item that is newer than the table is like no other.
    """
    known, width = contents.shape
    block, by_lane = np.zeros((_BLOCK, width), np.float32), np.empty((width, WIDTH), np.float32)
    for item in items:
        prefetch(contents, item * width)
        prefetch(contents, item * width + width // 2)
    for query in range(len(bounds) - 1 if known else 0):
        start, end, newest = bounds[query], bounds[query + 1], item_bounds[query + 1] - 1
        own_weights = weights[item_bounds[query] : newest + 1]
        if not len(own_weights):
            continue
        for age in range(WIDTH):
            item = items[newest - age] if age < len(own_weights) else known
            scale, item = np.float32((item < known) / CONTENT_SCALE**2), min(item, known - 1)
            for column in range(width):
                by_lane[column, age] = contents[np.uint64(item), column] * scale
        similarities = np.empty((end - start + _BLOCK, WIDTH), np.float32)
        for first in range(start, end, _BLOCK):
            for line in range(min(_BLOCK, end - first)):
                row = rows[first + line]
                ahead = rows[min(first + line + 2 * _BLOCK, len(rows) - 1)]
                for column in range(0, width + 63, 64):
                    prefetch(contents, ahead * width + column)
                scale, row = np.float32(row < known), min(row, known - 1)
                for column in range(width):
                    block[line, column] = contents[np.uint64(row), column] * scale
            _products(block, _IN_ORDER, 0, by_lane, similarities, first - start)
        _mean_and_heads(similarities, own_weights, averaged[query], out, start, end)


@kernel
def _tfidf_cosines(
    offsets: Offsets, tokens: Rows, values: Floats, rows: Rows, items: Rows
) -> tuple[Matrix, int]:
    """The similarities, and how many of the latest items fit within MOST_TOKENS.

    The items' tokens become the lines of a dense table, which each row then sums. A token that no
    item has gets line 0, of zeros, so that the loop has no branch to mispredict.
    """
    known, count, entries = len(offsets) - 1, 0, 0
    for row in rows:
        prefetch(offsets, min(row, known))
    for item in items[::-1]:
        own = offsets[min(item + 1, known)] - offsets[min(item, known)]
        if count and entries + own > MOST_TOKENS:
            break
        count, entries = count + 1, entries + own
    mask, lanes = 1023, -(-count // WIDTH) * WIDTH
    while mask < 4 * entries:
        mask = 2 * mask + 1
    keys, lines = np.full(mask + 1, _NO_TOKEN, np.int32), np.zeros(mask + 1, np.uint32)

    def slot_of(token: int) -> np.uint64:
        """Unlike in `hash_table`, a slot holds its key, which saves a load for each token."""
        slot = np.uint64((token * 0x9E3779B1 >> 15) & mask)
        while min(np.uint32(keys[slot] ^ token), np.uint32(keys[slot] ^ _NO_TOKEN)):
            slot = (slot + np.uint64(1)) & np.uint64(mask)
        return slot

    table, found = np.empty((entries + 1, lanes), np.float32), 1
    table[0] = 0
    for age in range(count):
        item = items[len(items) - 1 - age]
        for entry in range(offsets[min(item, known)], offsets[min(item + 1, known)]):
            slot = slot_of(tokens[entry])
            if not lines[slot]:
                keys[slot], lines[slot], found = tokens[entry], found, found + 1
                for lane in range(0, lanes, WIDTH):
                    store(table, lines[slot] * lanes + lane, splat(0))
            table[lines[slot], age] = values[entry]

    for row in rows:
        prefetch(tokens, offsets[np.uint64(min(row, known))])
        prefetch(values, offsets[np.uint64(min(row, known))])
    cosines = np.empty((len(rows), lanes), np.float32)
    for position, row in enumerate(rows):
        first, last = offsets[np.uint64(min(row, known))], offsets[np.uint64(min(row + 1, known))]
        for lane in range(0, lanes, 2 * WIDTH):
            next_lane, a, b = min(lane + WIDTH, lanes - WIDTH), splat(0), splat(0)
            for entry in range(np.uint64(first), np.uint64(last)):
                line, value = lines[slot_of(tokens[entry])] * lanes, splat(values[entry])
                a = fma(value, load(table, line + lane), a)
                b = fma(value, load(table, line + next_lane), b)
            store(cosines, position * lanes + lane, a)
            store(cosines, position * lanes + next_lane, b)
    return cosines, count


@kernel
def attend_by_tfidf(
    offsets: Offsets,
    tokens: Rows,
    values: Floats,
    rows: Rows,
    bounds: Offsets,
    items: Rows,
    weights: Floats,
    item_bounds: Offsets,
    out: Matrix,
) -> None:
    for item in items:
        prefetch(offsets, min(item, len(offsets) - 1))
    for item in items:
        prefetch(tokens, offsets[min(item, len(offsets) - 1)])
        prefetch(values, offsets[min(item, len(offsets) - 1)])
    for query in range(len(bounds) - 1 if len(tokens) else 0):
        start, end = bounds[query], bounds[query + 1]
        first, last = item_bounds[query], item_bounds[query + 1]
        if last > first:
            own = rows[start:end], items[first:last]
            cosines, count = _tfidf_cosines(offsets, tokens, values, *own)
            _attend(cosines, weights[first:last], count, out, start, end)
