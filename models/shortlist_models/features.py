"""Turns the attributes of items into weighted bags of tokens, for the item tower to embed."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist_index.arrays import Floats, Offsets, Rows

NUMBER_BUCKETS = 16
MAX_VALUES = 32
"""The words of a text, or entries of a list, that are read. It bounds the cost of a step."""


class Features(NamedTuple):
    """Item i has the tokens and weights from offsets[i] up to offsets[i + 1]."""

    offsets: Offsets
    tokens: Rows
    weights: Floats
    token_count: int

    def select(self, rows: Rows) -> "Features":
        counts = self.offsets[rows + 1] - self.offsets[rows]
        offsets = np.concatenate([[0], np.cumsum(counts)])
        places = np.repeat(self.offsets[rows] - offsets[:-1], counts) + np.arange(offsets[-1])
        return Features(offsets, self.tokens[places], self.weights[places], self.token_count)


def item_features(items: pa.Table) -> Features:
    """Every column but the id gives tokens of its own, and carries the same weight."""
    owners, tokens = [np.empty(0, np.int32)], [np.empty(0, np.int32)]
    weights = [np.empty(0, np.float32)]
    token_count = 0
    for column in items.columns[1:]:
        owner, token = _shared_values(*_values(column))
        owners.append(owner)
        tokens.append(token + token_count)
        weights.append(np.bincount(owner)[owner].astype(np.float32) ** -0.5)
        token_count += int(token.max(initial=-1)) + 1
    owner = np.concatenate(owners)
    order = np.argsort(owner, kind="stable")
    offsets = np.searchsorted(owner[order], np.arange(len(items) + 1, dtype=np.int32))
    return Features(
        offsets, np.concatenate(tokens)[order], np.concatenate(weights)[order], token_count
    )


def _values(column: pa.ChunkedArray) -> tuple[Rows, pa.ChunkedArray]:
    """The column's discrete values, each with the row that holds it."""
    if pa.types.is_string(column.type):
        column = pc.split_pattern_regex(pc.utf8_lower(column), r"[^\pL\pN\pM_-]+")
    if pa.types.is_list(column.type):
        column = pc.list_slice(column, 0, MAX_VALUES)
        owner, values = pc.list_parent_indices(column), pc.list_flatten(column)
        is_present = pc.not_equal(values, "")
        return owner.filter(is_present).to_numpy().astype(np.int32), values.filter(is_present)
    owner = np.flatnonzero(column.is_valid().to_numpy()).astype(np.int32)
    return owner, _buckets(column.drop_null())


def _buckets(numbers: pa.ChunkedArray) -> pa.ChunkedArray:
    """Few distinct numbers are codes, and stay apart. Many are cut into equal shares."""
    if pc.count_distinct(numbers).as_py() <= 4 * NUMBER_BUCKETS:
        return numbers
    ranks = pc.rank(numbers, tiebreaker="min").to_numpy() - 1
    return pa.chunked_array([ranks * NUMBER_BUCKETS // len(ranks)])


def _shared_values(owner: Rows, values: pa.ChunkedArray) -> tuple[Rows, Rows]:
    """Number the values that occur more than once. A unique one would only be a second id."""
    codes = pc.index_in(values, values.unique()).to_numpy()
    is_shared = np.bincount(codes) > 1
    token_of_code = np.cumsum(is_shared, dtype=np.int32) - 1
    keep = is_shared[codes]
    return owner[keep], token_of_code[codes[keep]]
