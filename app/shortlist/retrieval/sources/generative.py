"""The source `generative`: a beam search that decodes items' semantic ids, one code at a time."""

from collections.abc import Sequence
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np

from shortlist.retrieval.query import NO_PROPOSAL, Proposal, Query
from shortlist.retrieval.sources.protocol import Interactions, Source
from shortlist.state.attributes import LiveIds
from shortlist_index.arrays import (
    NO_ROWS,
    Counts,
    Floats,
    Hits,
    Matrix,
    Rows,
    distinct,
    grown,
    values_at,
)
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.catalogue.eligibility import Eligible
from shortlist_index.errors import InputError
from shortlist_index.kernels.dot import take_rows
from shortlist_index.kernels.top_k import threshold
from shortlist_index.store.files import load_array, load_arrays, save_arrays
from shortlist_models.generative.model import (
    HISTORY_LENGTH,
    InterestModel,
    Level,
    fit_levels,
    pooled,
)
from shortlist_models.generative.tree import DEPTH, ROOT, Tree

_ITEMS_PER_NODE = 32
"""The most items that one node counts for, so that a large one leaves room for other interests."""


class Generative(Source):
    """The items under the branches that best suit any of the user's interests."""

    def __init__(self, beam: int = 32) -> None:
        """`beam` is the least number of nodes that the search keeps at each level."""
        if type(beam) is not int or not 1 <= beam <= 10_000:
            raise InputError(f"`beam` takes a whole number from 1 to 10,000, and not {beam!r:.80}.")
        self._beam = beam

    def fit(self, interactions: Interactions, folder: Path) -> None:
        vectors, items = interactions.vectors, interactions.items
        frequencies = np.bincount(items, minlength=len(vectors)).astype(np.float32) + 1
        tree = Tree.of(vectors, frequencies)
        last = Level(vectors, frequencies, np.arange(len(vectors), dtype=np.int32))
        models = fit_levels(interactions.users, items, vectors, [*tree.levels(), last])
        save_arrays(folder / "tree", tree)
        np.save(folder / "frequencies.npy", frequencies)
        for depth, model in enumerate(models):
            save_arrays(folder / f"model.{depth}", model)

    def load(self, folder: Path, ids: LiveIds) -> None:
        self._tree = load_arrays(folder / "tree", Tree)
        self._quantiser = self._tree.quantiser()
        self._frequencies = load_array(folder / "frequencies.npy")
        *self._node_models, self._item_model = (
            load_arrays(folder / f"model.{depth}", InterestModel) for depth in range(DEPTH + 1)
        )
        self._leaves, self._revision = self._tree.leaves, 0
        self._written = NO_ROWS
        """The items whose vectors are newer than the tree, which may not list them."""
        self._counts: WeakKeyDictionary[Bitmap, Counts] = WeakKeyDictionary()

    def propose(self, queries: Sequence[Query]) -> list[Proposal]:
        if self._revision != self.item_vectors.revision:
            self._place_written()
        return [*map(self._propose, queries)]

    def scores(self, pools: Matrix, rows: Rows) -> Floats:
        """The model's last level, for a user's `pools_of`. The search seeks the highest."""
        frequencies = values_at(self._frequencies, rows).clip(1)
        return self._item_model.scores(pools, self.item_vectors.take(rows), frequencies)

    def pools_of(self, query: Query) -> Matrix:
        return pooled(self.item_vectors.take(query.recent[::-1][:HISTORY_LENGTH].copy()))

    def _place_written(self) -> None:
        vectors = self.item_vectors
        rows, self._revision = vectors.written_since(self._revision), vectors.revision
        self._leaves = grown(self._leaves, int(rows.max(initial=0)) + 1)
        self._leaves[rows] = self._quantiser.leaves_of(vectors.take(rows))
        self._written = vectors.written_since(0)
        self._counts.clear()

    def _propose(self, query: Query) -> Proposal:
        pools, eligible = self.pools_of(query), query.eligible
        if not pools.any():
            return NO_PROPOSAL
        rows = self._items_in(self._search(pools, eligible, query.limit), eligible)
        return Proposal(*eligible.best(Hits(rows, self.scores(pools, rows)), query.limit))

    def _search(self, pools: Matrix, eligible: Eligible, limit: int) -> Rows:
        """The best leaves. The beam widens until it holds enough items that pass the filter."""
        tree, allowed = self._tree, eligible.allowed
        if (counts := self._counts.get(allowed)) is None:
            counts = self._counts[allowed] = self._quantiser.counts(allowed, self._leaves)
        # The counts are shared between users, so they include the items that this one has seen.
        enough = max(self._beam * _ITEMS_PER_NODE, 2 * limit) + eligible.blocked_count
        most_per_node = enough // self._beam
        nodes = np.array([ROOT], np.int32)
        for depth, model in enumerate(self._node_models):
            nodes = self._quantiser.children(nodes, depth)
            nodes = nodes[counts[nodes] > 0]
            weights = np.minimum(counts[nodes], most_per_node)
            if weights.sum() > enough:
                scores = model.scores(
                    pools, take_rows(tree.vectors, nodes), tree.frequencies[nodes]
                )
                nodes = nodes[scores >= threshold(scores, weights, enough)]
        return nodes

    def _items_in(self, leaves: Rows, eligible: Eligible) -> Rows:
        rows = self._tree.members_of(leaves)
        if len(self._written):
            rows = distinct(np.concatenate([rows, self._written]))
            rows = rows[np.isin(self._leaves[rows], leaves, kind="table")]
        return rows[eligible.holds(rows)]
