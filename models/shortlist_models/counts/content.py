"""Items' attributes as TF-IDF vectors, which tell what is alike where no event does."""

from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from shortlist_index.arrays import Floats, Offsets, Rows
from shortlist_index.kernels.compiler import kernel, prefetch
from shortlist_models.counts.neighbours import Neighbours
from shortlist_models.tokens import Bags, Vocabulary

MAX_POSTINGS = 200
"""A token lists only its most popular items, so that a common word costs no more than a rare."""
LATEST_SEEDS = 10


class ContentIndex(NamedTuple):
    """Each item's unit TF-IDF vector, and the inverted index of them."""

    vectors: Bags

    postings: Neighbours
    """For each token, its items and their weights."""

    @classmethod
    def of(cls, items: pa.Table, popularity: Floats) -> Self:
        vocabulary = Vocabulary().grown(items.drop_columns("id"))
        offsets, token, weight = vocabulary.encode(items)
        owner = np.repeat(np.arange(len(items), dtype=np.int64), np.diff(offsets))
        pairs, places = np.unique(owner << 32 | token, return_inverse=True)  # A word may repeat.
        owner, token = (pairs >> 32).astype(np.int32), pairs.astype(np.int32)
        counts = np.bincount(token, minlength=vocabulary.starts()[-1])
        tfidf = np.bincount(places, weight) * np.log((1 + len(items)) / counts[token])
        weight = (tfidf / np.sqrt(np.bincount(owner, tfidf**2))[owner]).astype(np.float32)

        order = np.lexsort((-popularity[owner], token))
        place = np.arange(len(order)) - np.repeat(counts.cumsum() - counts, counts)
        listed = order[place < MAX_POSTINGS]
        return cls(
            Bags(owner.searchsorted(np.arange(len(items) + 1, dtype=np.int32)), token, weight),
            Neighbours(
                np.append(0, counts.clip(max=MAX_POSTINGS).cumsum()), owner[listed], weight[listed]
            ),
        )

    def mean_vector(self, rows: Rows) -> tuple[Rows, Floats]:
        """The tokens and weights of the mean of the latest rows. A token may come twice."""
        return _mean_vector(*self.vectors, rows[-LATEST_SEEDS:])

    def cosines(self, rows: Rows, seeds: Rows) -> Floats:
        """Each row's mean cosine with the latest seeds. A row that is too new counts as 0."""
        return _dot(*self.vectors, rows, *self.mean_vector(seeds))


@kernel
def _mean_vector(
    offsets: Offsets, tokens: Rows, weights: Floats, rows: Rows
) -> tuple[Rows, Floats]:
    found_tokens, found_weights = tokens[:0].copy(), weights[:0].copy()
    for row in rows:
        if row < len(offsets) - 1:
            found_tokens = np.concatenate((found_tokens, tokens[offsets[row] : offsets[row + 1]]))
            found_weights = np.concatenate(
                (found_weights, weights[offsets[row] : offsets[row + 1]])
            )
    return found_tokens, found_weights / np.float32(max(len(rows), 1))


@kernel
def _dot(
    offsets: Offsets, tokens: Rows, weights: Floats, rows: Rows, wanted: Rows, factors: Floats
) -> Floats:
    """Few of a row's tokens are wanted, and a table of the low bits spares the others a search."""
    may_be_wanted = np.zeros(4096, np.bool_)
    for token in wanted:
        may_be_wanted[token & 4095] = True
    for row in rows:
        prefetch(offsets, min(row, len(offsets) - 1))
    products = np.zeros(len(rows), np.float32)
    for column, row in enumerate(rows):
        if row < len(offsets) - 1:
            for entry in range(offsets[row], offsets[row + 1]):
                token = tokens[np.uint64(entry)]
                if may_be_wanted[token & 4095]:
                    factor = np.float32(0)
                    for index in range(len(wanted)):
                        factor += factors[index] * (wanted[index] == token)
                    products[column] += factor * weights[entry]
    return products
