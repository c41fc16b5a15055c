"""Semantic ids by residual quantisation, and the tree that they form.

An item's semantic id is DEPTH codes. Each names the codeword that is nearest to what the earlier
ones left of its unit vector. A node is a prefix of an id, and a leaf is a whole one. Nodes are
numbered level by level from the root, and within a level in the order of their codes.
"""

from itertools import pairwise
from typing import NamedTuple, Self

import faiss
import numpy as np

from shortlist_index.arrays import Bits, Counts, Floats, Matrix, Offsets, Rows, unit_length
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.kernels.compiler import kernel
from shortlist_index.search.partition import chunks, nearest, sample_rows
from shortlist_models.generative.model import Level

DEPTH = 3
ROOT = 0
"""It also stands for the leaf of an item that has no vector, where no search looks."""

_ITEMS_PER_LEAF = 8
_SAMPLE_PER_CODEWORD = 100


class Quantiser:
    """A codebook for each level, and the numbering of the nodes that follows from their sizes."""

    def __init__(self, codewords: Matrix, branches: Counts) -> None:
        self.codewords, self.branches = codewords, branches
        self.codebooks = np.split(codewords, branches.cumsum()[:-1])
        self.bounds: list[int] = np.cumsum([ROOT, 1, *branches.cumprod()]).tolist()
        """The nodes at depth d are those from bounds[d] up to bounds[d + 1]."""

    @classmethod
    def trained_on(cls, vectors: Matrix) -> Self:
        """A larger catalogue gets more codewords, so that its leaves stay small.

        The first level gets half of the bits. With too few codewords there, the later ones would
        go to telling the same topics apart, and leave most leaves empty and a few huge.
        """
        total = round(np.log2(max(len(vectors) / _ITEMS_PER_LEAF, 2**DEPTH)))
        later = max(total // (2 * (DEPTH - 1)), 1)
        bits = [total - later * (DEPTH - 1), *[later] * (DEPTH - 1)]
        width, size, sizes = vectors.shape[1], _SAMPLE_PER_CODEWORD << bits[0], faiss.UInt64Vector()
        faiss.copy_array_to_vector(np.array(bits, np.uint64), sizes)
        quantiser = faiss.ResidualQuantizer(width, sizes)
        quantiser.train_type, quantiser.max_beam_size = faiss.ResidualQuantizer.Train_default, 1
        sample = unit_length(vectors[sample_rows(len(vectors), size)])
        quantiser.train(np.resize(sample, (size, width)))  # Faiss refuses too small a sample.
        codewords = faiss.vector_to_array(quantiser.codebooks).reshape(-1, width)
        return cls(codewords, 1 << np.array(bits, np.int32))

    def leaves_of(self, vectors: Matrix) -> Rows:
        """Each vector's semantic id, as the number of its leaf."""
        residuals, places = unit_length(vectors), np.zeros(len(vectors), np.int32)
        for codebook in self.codebooks:
            codes = nearest(residuals, codebook)
            residuals -= codebook[codes]
            places = places * len(codebook) + codes
        return np.where(vectors.any(axis=1), self.bounds[DEPTH] + places, ROOT)

    def children(self, nodes: Rows, depth: int) -> Rows:
        """Of nodes at that depth."""
        codes = np.arange(self.branches[depth], dtype=np.int32)
        firsts = self.bounds[depth + 1] + (nodes - self.bounds[depth]) * len(codes)
        return (firsts[:, None] + codes).ravel()

    def ancestors(self, leaves: Rows, depth: int) -> Rows:
        places = (leaves - self.bounds[DEPTH]) // int(self.branches[depth:].prod())
        return np.where(leaves == ROOT, ROOT, self.bounds[depth] + places)

    def reconstructed(self) -> Matrix:
        """For each node, the sum of its codewords."""
        sums = [np.zeros_like(self.codewords[:1])]
        for codebook in self.codebooks:
            sums.append((sums[-1][:, None] + codebook).reshape(-1, codebook.shape[1]))
        return np.concatenate(sums)

    def sum_upwards(self, by_node: Floats | Counts) -> None:
        """Give each node above the leaves the sum of its children's values."""
        levels = [by_node[start:end] for start, end in pairwise(self.bounds)]
        for children, parents in pairwise(reversed(levels)):
            parents[:] = children.reshape(len(parents), -1, *by_node.shape[1:]).sum(axis=1)

    def counts(self, allowed: Bitmap, leaves: Rows) -> Counts:
        """How many allowed items are under each node, if the items are in those leaves."""
        counts = _count_by_leaf(allowed.bits, leaves[: allowed.size], self.bounds[-1])
        self.sum_upwards(counts)
        return counts


class Tree(NamedTuple):
    """The tree over a release's items. Every node exists, though some hold no item."""

    codewords: Matrix
    branches: Counts
    vectors: Matrix
    """By node: the direction of its items' mean, or of its codewords' sum if it has none."""
    frequencies: Floats
    """By node: the sum of its items' frequencies, and at least 1."""
    leaves: Rows
    """By item."""
    members: Rows
    """The items, leaf by leaf."""
    starts: Offsets
    """Leaf n has the members from starts[n] up to starts[n + 1]."""

    @classmethod
    def of(cls, vectors: Matrix, frequencies: Floats) -> Self:
        quantiser = Quantiser.trained_on(vectors)
        reconstructed = quantiser.reconstructed()
        sums, leaves = np.zeros_like(reconstructed), np.empty(len(vectors), np.int32)
        for rows in chunks(np.arange(len(vectors), dtype=np.int32)):
            leaves[rows] = quantiser.leaves_of(vectors[rows])
            _add_to(leaves[rows], unit_length(vectors[rows]) * frequencies[rows, None], sums)
        totals = np.bincount(leaves, frequencies, len(sums)).astype(np.float32)
        quantiser.sum_upwards(sums)
        quantiser.sum_upwards(totals)
        means = unit_length(np.where(totals[:, None] > 0, sums, reconstructed))
        members = np.argsort(leaves, kind="stable").astype(np.int32)
        starts = np.searchsorted(leaves[members], np.arange(len(sums) + 1))
        codewords, branches = quantiser.codewords, quantiser.branches
        return cls(codewords, branches, means, totals.clip(1), leaves, members, starts)

    def quantiser(self) -> Quantiser:
        return Quantiser(self.codewords, self.branches)

    def levels(self) -> list[Level]:
        """From the root's children down to the leaves."""
        paths = (self.quantiser().ancestors(self.leaves, depth + 1) for depth in range(DEPTH))
        return [Level(self.vectors, self.frequencies, nodes) for nodes in paths]

    def members_of(self, leaves: Rows) -> Rows:
        ends = self.starts[leaves + 1]
        sizes = ends - self.starts[leaves]
        return self.members[np.arange(sizes.sum()) + (ends - sizes.cumsum()).repeat(sizes)]


@kernel
def _add_to(leaves: Rows, vectors: Matrix, out: Matrix) -> None:
    for position, leaf in enumerate(leaves):
        for column in range(vectors.shape[1]):
            out[leaf, column] += vectors[position, column]


@kernel
def _count_by_leaf(bits: Bits, leaves: Rows, node_count: int) -> Counts:
    counts = np.zeros(node_count, np.int32)
    for row, leaf in enumerate(leaves):
        counts[np.uint32(leaf)] += np.int32(bits[row >> 6] >> np.uint64(row & 63) & np.uint64(1))
    return counts
