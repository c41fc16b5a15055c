"""Items' vectors: the release's and its index, and a small exact index of newer ones beside it."""

from collections.abc import Sequence
from typing import Protocol
from weakref import WeakKeyDictionary

import numpy as np

from shortlist_index.arrays import NO_ROWS, Floats, Hits, Matrix, Offsets, Rows, grown
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.catalogue.eligibility import Eligible
from shortlist_index.kernels.dot import dot_rows, take_rows
from shortlist_index.kernels.top_k import best
from shortlist_index.search.planner import Search, SearchResult


class Searcher(Protocol):
    """The search of a release's vectors."""

    def search(self, searches: Sequence[Search]) -> list[SearchResult]: ...


class Vectors:
    """The items' vectors, and the search over them.

    A vector written since the release takes a slot in a small delta matrix, which is searched
    exactly. Its row is then masked out of the release's index.
    """

    def __init__(self, released: Matrix, vectorless: Rows, searcher: Searcher) -> None:
        self._released, self._searcher = released, searcher
        self._count, self.width = released.shape
        self._indexed = ~Bitmap.of_rows(vectorless, self._count)
        self._searchable: WeakKeyDictionary[Bitmap, Bitmap] = WeakKeyDictionary()
        self.waiting = set(vectorless.tolist())
        """The rows with no usable vector."""
        # Slot 0 stands for none, and holds zeros.
        self._delta: Matrix = np.zeros((1, self.width), np.float32)
        self._slot_of: Rows = NO_ROWS
        self._row_of: Rows = np.zeros(1, np.int32)
        self._usable: Rows = NO_ROWS
        self._slot_count = 1
        self.revision = 0
        """It rises each time that vectors are written."""
        self._revision_of: Offsets = np.zeros(1, np.int64)

    def reserve(self, size: int) -> None:
        """Make room for rows up to `size`."""
        self._slot_of = grown(self._slot_of, size + 1)  # The last is for the padding row, -1.

    def set(self, rows: Rows, vectors: Matrix) -> None:
        """A vector of zeros says that the row has none."""
        new = rows[self._slot_of[rows] == 0]
        self._slot_of[new] = slots = self._slot_count + np.arange(len(new))
        self._slot_count += len(new)
        self._delta = grown(self._delta, self._slot_count)
        self._row_of = grown(self._row_of, self._slot_count)
        self._row_of[slots] = new
        self._delta[self._slot_of[rows]] = vectors
        self.revision += 1
        self._revision_of = grown(self._revision_of, self._slot_count)
        self._revision_of[self._slot_of[rows]] = self.revision
        has_vector = vectors.any(axis=1)
        self.waiting.difference_update(rows[has_vector].tolist())
        self.waiting.update(rows[~has_vector].tolist())
        kept = np.setdiff1d(self._usable, self._slot_of[rows], assume_unique=True)
        self._usable = np.concatenate([kept, self._slot_of[rows[has_vector]]])
        if len(replaced := new[new < self._count]):
            self._indexed &= ~Bitmap.of_rows(replaced, self._count)
            self._searchable.clear()

    def written_since(self, revision: int) -> Rows:
        """The rows whose vectors were written after that revision. The release's own is 0."""
        return self._row_of[np.flatnonzero(self._revision_of > revision)]

    def take(self, rows: Rows) -> Matrix:
        """Zeros for a negative row, and for one with no vector."""
        if not len(self._slot_of):
            return take_rows(self._released, rows)
        slots = self._slot_of.take(rows)
        vectors = take_rows(self._released, np.where(rows < self._count, rows, -1))
        if slots.any():
            vectors[slots > 0] = self._delta[slots[slots > 0]]
        return vectors

    def locate(self, rows: Rows) -> tuple[Matrix, Rows]:
        """A table with the rows' vectors, and where each is in it. It copies only if it must."""
        if len(self._slot_of) and self._slot_of.take(rows).any():
            return self.take(rows), np.arange(len(rows), dtype=np.int32)
        return self._released, rows

    def scores(self, rows: Rows, query: Floats) -> Floats:
        if not len(self._slot_of):
            return dot_rows(self._released, rows, query)
        slots = self._slot_of.take(rows)
        if not slots.any():
            return dot_rows(self._released, rows, query)
        scores = dot_rows(self._delta, slots, query)
        scores[slots == 0] = dot_rows(self._released, rows[slots == 0], query)
        return scores

    def search(self, searches: Sequence[Search]) -> list[SearchResult]:
        """Search the index and the delta. Rows that have no vector are never found."""
        if not self.waiting and self._slot_count == 1:
            return self._searcher.search(searches)
        indexed = [Search(query, k, self.within_index(eligible)) for query, k, eligible in searches]
        found = self._searcher.search(indexed)
        if not len(self._usable):
            return found
        return [
            result._replace(hits=self._merged_with_delta(result.hits, *search))
            for result, search in zip(found, searches, strict=True)
        ]

    def within_index(self, eligible: Eligible) -> Eligible:
        """The eligible rows whose current vector is in the release's index."""
        allowed = eligible.allowed
        searchable = self._searchable.get(allowed)  # Read once: an audit asks from another thread.
        if searchable is None:
            within = Bitmap.of_packed(allowed.bits.view(np.uint8), self._count)
            searchable = self._searchable[allowed] = within & self._indexed
        blocked = eligible.blocked_rows()
        return Eligible(searchable, blocked[blocked < self._count])

    def _merged_with_delta(self, hits: Hits, query: Floats, k: int, eligible: Eligible) -> Hits:
        scores = dot_rows(self._delta, self._usable, query)
        slots = self._usable
        if len(hits.rows) == k:
            better = np.flatnonzero(scores > hits.scores[-1])
            if not len(better):
                return hits
            slots, scores = slots[better], scores[better]
        newer = eligible.first(Hits(self._row_of[slots], scores), len(slots))
        return best(Hits(np.append(hits.rows, newer.rows), np.append(hits.scores, newer.scores)), k)
