"""The vectors of items' texts, by which a query finds items that share no word with it."""

from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from shortlist.release import TextVectors
from shortlist.state.attributes import Attributes
from shortlist.state.vectors import Vectors
from shortlist_index.arrays import NO_ROWS, Bits, Hits, Matrix, Rows
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.catalogue.eligibility import Eligible
from shortlist_index.kernels.compiler import kernel
from shortlist_index.search.fixed_effort import FixedEffortSearch
from shortlist_index.search.planner import Search
from shortlist_index.text.fields import searchable
from shortlist_models.onnx.text_model import hashes_of, texts_of

LEAST_SIMILARITY = 0.35
"""On a scale from 0 for unrelated texts to 1 for the same. Nonsense seldom reaches it."""

_ENCODED_AT_ONCE = 8
_TEXTS_IN_A_JOB = 256
"""A process waits for the running job before it exits, so none may take long."""


class _Job(NamedTuple):
    """Some texts that the background thread is encoding."""

    rows: Rows
    vectors: Future[Matrix]


class Meanings:
    """The text vectors of the current items, and the search over them.

    Their index has its own order of *positions*. An item newer than the release keeps its row.
    A text takes a millisecond to encode, so those of a large write are left to a thread.
    """

    def __init__(self, released: TextVectors, attributes: Attributes) -> None:
        self._released, self.model, self._attributes = released, released.model, attributes
        searcher = FixedEffortSearch(released.folder, released.vectors)
        self._vectors = Vectors(released.vectors, released.vectorless, searcher)
        self._allowed: WeakKeyDictionary[Bitmap, Bitmap] = WeakKeyDictionary()
        self._hashes: dict[int, int] = {}
        """Of the texts that were written, by row."""
        self._queued: dict[int, str] = {}
        self._thread = ThreadPoolExecutor(1, "text")
        self._job: _Job | None = None

    def fields(self) -> list[str]:
        """Those that make up an item's text."""
        return searchable(self._released.fields, self._attributes.fields)

    def write(self, rows: Rows, size: int) -> None:
        """Encode those of the rows whose text has changed, or queue them if they are many."""
        self._vectors.reserve(size)
        table = pa.table({name: self._attributes.take(name, rows) for name in self.fields()})
        texts, released, changed = texts_of(table, len(rows)), self._released.hashes, {}
        positions = self._positions(rows).tolist()
        for row, position, text, now in zip(
            rows.tolist(), positions, texts, hashes_of(texts).tolist(), strict=True
        ):
            if now != self._hashes.get(row, released[position] if row < len(released) else None):
                self._hashes[row], changed[row] = now, text
        if self._job or len(changed) > _ENCODED_AT_ONCE:
            self._queued |= changed
            self._job = self._job or self._next_job()
        elif changed:
            self._set(np.fromiter(changed, np.int32), self.model.embed_items([*changed.values()]))

    def collect(self) -> Rows:
        """Take in the vectors that the thread has finished, and return their rows."""
        if not (self._job and self._job.vectors.done()):
            return NO_ROWS
        (rows, vectors), self._job = self._job, self._next_job()
        self._set(rows, vectors.result())
        return rows

    def take(self, rows: Rows) -> Matrix:
        return self._vectors.take(self._positions(rows))

    def nearest(self, text: str, count: int, eligible: Eligible) -> Hits:
        """Of the `count` eligible items nearest in meaning, those that are near enough."""
        allowed = self._allowed.get(eligible.allowed)
        if allowed is None:
            bits = _in_positions(eligible.allowed.bits, self._released.rows)
            allowed = self._allowed[eligible.allowed] = Bitmap(bits, eligible.allowed.size)
        within = Eligible(allowed, self._positions(eligible.blocked_rows()))
        ((hits, _, _),) = self._vectors.search(
            [Search(self.model.embed_query(text), count, within)]
        )
        unrelated = self.model.settings.unrelated
        similarity = (hits.scores - np.float32(unrelated)) / np.float32(max(1 - unrelated, 1e-6))
        is_near = similarity >= LEAST_SIMILARITY
        return Hits(_renumbered(hits.rows[is_near], self._released.rows), similarity[is_near])

    def _next_job(self) -> _Job | None:
        if not self._queued:
            return None
        rows = np.fromiter(islice(self._queued, _TEXTS_IN_A_JOB), np.int32)
        texts = [*map(self._queued.pop, rows.tolist())]
        return _Job(rows, self._thread.submit(self.model.embed_items, texts))

    def _set(self, rows: Rows, vectors: Matrix) -> None:
        self._vectors.set(self._positions(rows), vectors)

    def _positions(self, rows: Rows) -> Rows:
        return _renumbered(rows, self._released.positions)


def _renumbered(numbers: Rows, table: Rows) -> Rows:
    """A number past the table's end stays as it is."""
    renumbered, is_listed = numbers.copy(), numbers < len(table)
    renumbered[is_listed] = table[numbers[is_listed]]
    return renumbered


@kernel
def _in_positions(bits: Bits, row_of_position: Rows) -> Bits:
    """A bitmap of rows, as one of positions."""
    moved = bits.copy()
    for word in range(-(-len(row_of_position) // 64)):
        rows, gathered = row_of_position[64 * word : 64 * word + 64], np.uint64(0)
        for bit in range(len(rows)):
            is_set = (bits[np.uint64(rows[bit] >> 6)] >> np.uint64(rows[bit] & 63)) & np.uint64(1)
            gathered |= is_set << np.uint64(bit)
        if len(rows) < 64:  # Newer rows share the last word.
            gathered |= bits[word] >> np.uint64(len(rows)) << np.uint64(len(rows))
        moved[word] = gathered
    return moved
