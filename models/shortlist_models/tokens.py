"""The tokeniser, which turns attributes into weighted bags of tokens for training and serving."""

from contextlib import suppress
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from shortlist_index.arrays import NO_ROWS, Floats, Mask, Matrix, Offsets, Rows, unit_length

KNOTS = 16
MAX_VALUES = 32
"""The words of a text, or entries of a list, that are read. It bounds the cost of a step."""
MAX_TOKENS = 100_000
"""Of one column. Its rarer values are hashed."""
MAX_BUCKETS = 1024
HASHED_WEIGHT = 0.25
VECTOR_AXES = 64
"""A vector is read along this many of its principal axes, each of which is a token."""

_VECTORS_AT_ONCE = 16_384

# Spaces and punctuation. Unicode's own classes take a millisecond to compile, on every call.
_BETWEEN_WORDS = r"[\x00-,./:-@\[-^`{-\xbf\x{2000}-\x{206f}\x{3000}-\x{3003}]+"
_NO_WEIGHTS = np.empty(0, np.float32)

Kind = Literal["number", "words", "list", "category", "vector"]


class Bags(NamedTuple):
    """A weighted bag of tokens for each row. Bag i runs from offsets[i] up to offsets[i + 1]."""

    offsets: Offsets
    tokens: Rows
    weights: Floats

    def select(self, rows: Rows) -> "Bags":
        counts = self.offsets[rows + 1] - self.offsets[rows]
        offsets = np.concatenate([[0], np.cumsum(counts)])
        places = np.repeat(self.offsets[rows] - offsets[:-1], counts) + np.arange(offsets[-1])
        return Bags(offsets, self.tokens[places], self.weights[places])

    def is_filled(self) -> Mask:
        return np.diff(self.offsets) > 0


class _Entries(NamedTuple):
    """One column's tokens, each with the row that owns it."""

    owner: Rows
    token: Rows
    weight: Floats
    is_known: Mask


_NO_ENTRIES = _Entries(NO_ROWS, NO_ROWS, _NO_WEIGHTS, np.empty(0, np.bool_))


class Column(msgspec.Struct, frozen=True, dict=True):
    """One column's vocabulary: its knots, its axes, or else its hash buckets and its values."""

    name: str
    kind: Kind
    knots: list[float] = []
    buckets: int = 0
    values: list[str] = []
    centre: list[float] = []
    axes: list[list[float]] = []

    @classmethod
    def infer(cls, name: str, kind: Kind, column: pa.Array) -> Self:
        if kind == "number":
            _, numbers = _numbers(column)
            knots = np.unique(numbers)
            if len(knots) > 4 * KNOTS:  # Fewer may be codes, and each keeps a token of its own.
                knots = np.unique(np.quantile(numbers, np.linspace(0, 1, KNOTS), method="nearest"))
            return cls(name, kind, knots=knots.tolist())
        if kind == "vector":
            centre, axes = _principal_axes(column)
            return cls(name, kind, centre=_rounded(centre), axes=_rounded(axes))
        shared, rare_count = _shared_values(column, kind)
        # Rare values train the buckets. With none, an unknown value would only add noise.
        buckets = 0 if kind == "category" else min(rare_count, MAX_BUCKETS)
        return cls(name, kind, buckets=buckets, values=shared)

    def grown(self, column: pa.Array) -> Self:
        if self.kind in ("number", "vector") or pa.types.is_fixed_size_list(column.type):
            return self
        shared, _ = _shared_values(column, self.kind)
        new = [value for value in shared if value not in self._token_of]
        return msgspec.structs.replace(self, values=[*self.values, *new][:MAX_TOKENS])

    @property
    def size(self) -> int:
        return len(self.knots) + len(self.axes) + self.buckets + len(self.values)

    def encode(self, column: pa.Array) -> _Entries:
        if self.kind == "vector" or pa.types.is_fixed_size_list(column.type):
            has_our_width = getattr(column.type, "list_size", None) == len(self.centre)
            return self._along_axes(column) if has_our_width else _NO_ENTRIES
        if self.kind == "number":
            return self._between_knots(*_numbers(column))
        owner, texts = _texts(column, self.kind)
        coded = texts.dictionary_encode()
        tokens = np.array([self._token(text) for text in coded.dictionary.to_pylist()], np.int32)
        token = tokens[coded.indices.to_numpy()]
        owner, token = owner[token >= 0], token[token >= 0]
        is_known = token >= self.buckets
        weight = np.where(is_known, 1, HASHED_WEIGHT) / np.sqrt(np.bincount(owner)[owner])
        return _Entries(owner, token, weight.astype(np.float32), is_known)

    def _between_knots(self, owner: Rows, numbers: NDArray[np.float64]) -> _Entries:
        """A number, normalised by its quantile, is a mix of the two knots around it."""
        place = np.interp(numbers, self.knots, np.arange(len(self.knots)))
        below = place.astype(np.int32)
        weight = np.concatenate([below + 1 - place, place - below]).astype(np.float32)
        used = weight > 0
        token = np.concatenate([below, below + 1])
        return _Entries(np.tile(owner, 2)[used], token[used], weight[used], used[used])

    def _along_axes(self, column: pa.Array) -> _Entries:
        """The weights are coordinates, so the sum of the tokens is a linear map of the vector."""
        centre, axes = self._projection
        owners, weights = [NO_ROWS], [_NO_WEIGHTS]
        for start in range(0, len(column), _VECTORS_AT_ONCE):
            owner, vectors = _vectors(column.slice(start, _VECTORS_AT_ONCE))
            owners.append(start + owner.repeat(len(axes)))
            weights.append(((vectors - centre) @ axes.T).ravel())
        owner = np.concatenate(owners)
        token = np.tile(np.arange(len(axes), dtype=np.int32), len(owner) // len(axes))
        return _Entries(owner, token, np.concatenate(weights), np.ones(len(owner), np.bool_))

    @cached_property
    def _projection(self) -> tuple[Floats, Matrix]:
        return np.array(self.centre, np.float32), np.array(self.axes, np.float32)

    def _token(self, value: str) -> int:
        if value in self._token_of:
            return self._token_of[value]
        return xxhash.xxh3_64_intdigest(value.encode()) % self.buckets if self.buckets else -1

    @cached_property
    def _token_of(self) -> dict[str, int]:
        return {value: token for token, value in enumerate(self.values, self.buckets)}


class Vocabulary(msgspec.Struct, frozen=True):
    """The tokens of all columns. Each column has its own, and carries the same weight."""

    columns: list[Column] = []

    def grown(self, table: pa.Table, text_as: Kind = "words") -> "Vocabulary":
        """With the table's new columns and values. Known tokens keep their order."""
        columns = {column.name: column for column in self.columns}
        for name in table.column_names:
            column = table[name].combine_chunks()
            if name in columns:
                columns[name] = columns[name].grown(column)
            else:
                kind = text_as if pa.types.is_string(column.type) else "number"
                kind = "list" if pa.types.is_list(column.type) else kind
                kind = "vector" if pa.types.is_fixed_size_list(column.type) else kind
                columns[name] = Column.infer(name, kind, column)
        return Vocabulary([kept for kept in columns.values() if kept.size > kept.buckets])

    def starts(self) -> list[int]:
        """Each column's first token, and last the number of tokens."""
        return np.cumsum([0, *(column.size for column in self.columns)]).tolist()

    def places_in(self, grown: "Vocabulary") -> Offsets:
        """What each token's number has become."""
        pairs = zip(self.columns, grown.starts(), strict=False)
        places = (start + np.arange(column.size) for column, start in pairs)
        return np.concatenate([np.arange(0), *places])

    def encode(self, table: pa.Table) -> Bags:
        """Other columns are ignored. A row with no known token gets an empty bag."""
        parts, names = [_NO_ENTRIES], table.column_names
        for column, start in zip(self.columns, self.starts(), strict=False):
            if column.name in names:
                entries = column.encode(table[column.name].combine_chunks())
                parts.append(entries._replace(token=entries.token + start))
        owner, token, weight, is_known = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(owner, kind="stable")
        order = order[np.bincount(owner[is_known], minlength=len(table))[owner[order]] > 0]
        offsets = np.searchsorted(owner[order], np.arange(len(table) + 1, dtype=np.int32))
        return Bags(offsets, token[order], weight[order])


def _numbers(column: pa.Array) -> tuple[Rows, NDArray[np.float64]]:
    """The finite values, each with the row that holds it."""
    if pa.types.is_timestamp(column.type):
        column = column.cast(pa.timestamp("us", column.type.tz), safe=False).cast(pa.int64())
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):  # It now holds something else.
        numbers = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        owner = np.flatnonzero(np.isfinite(numbers)).astype(np.int32)
        return owner, numbers[owner]
    return NO_ROWS, np.empty(0)


def _vectors(column: pa.Array) -> tuple[Rows, Matrix]:
    """The vectors at unit length, each with the row that holds it. Zeros count as missing."""
    owner = np.flatnonzero(column.is_valid().to_numpy(zero_copy_only=False)).astype(np.int32)
    vectors = column.flatten().to_numpy().reshape(len(owner), column.type.list_size)
    is_given = vectors.any(axis=1)
    return owner[is_given], unit_length(vectors[is_given])


def _principal_axes(column: pa.Array) -> tuple[Floats, Matrix]:
    """The mean, and axes that are scaled to give a bag the same weight as one of words."""
    given = pc.indices_nonzero(column.is_valid()).to_numpy()
    _, sample = _vectors(column.take(given[:: 1 + len(given) // _VECTORS_AT_ONCE]))
    centre = sample.sum(axis=0) / max(len(sample), 1)
    sample -= centre
    variances, axes = np.linalg.eigh(sample.T @ sample / max(len(sample), 1))
    largest = np.flatnonzero(variances > 1e-6)[::-1][:VECTOR_AXES]
    return centre, axes.T[largest] / np.sqrt(variances[largest].sum())


def _rounded(values: Floats) -> Any:
    """As lists, in few enough digits to be stored as JSON."""
    return values.astype(np.float64).round(6).tolist()


def _texts(column: pa.Array, kind: Kind) -> tuple[Rows, pa.Array]:
    """The words, entries or whole values, each with the row that holds it."""
    if not pa.types.is_list(column.type):
        column = column.cast(pa.string())
        if kind == "words":
            column = pc.split_pattern_regex(pc.utf8_lower(column), _BETWEEN_WORDS)
        elif kind == "list":
            column = pc.split_pattern(column, "|")
    owner = np.arange(len(column), dtype=np.int32)
    if pa.types.is_list(column.type):
        column = pc.list_slice(column, 0, MAX_VALUES)
        owner = pc.list_parent_indices(column).to_numpy().astype(np.int32)
        column = pc.list_flatten(column).cast(pa.string())
    is_present = pc.not_equal(column, "").fill_null(False)
    return owner[is_present.to_numpy(zero_copy_only=False)], column.filter(is_present)


def _shared_values(column: pa.Array, kind: Kind) -> tuple[list[str], int]:
    """The values that occur more than once, commonest first, and how many are left."""
    counted = _texts(column, kind)[1].value_counts()
    counts = counted.field("counts").to_numpy()
    order = np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts > 1), MAX_TOKENS)]
    return counted.field("values").take(order).to_pylist(), len(counts) - len(order)
