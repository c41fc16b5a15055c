"""Encode: ranked rows become JSON directly, with no Python object for an item."""

import math
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import chain, compress, repeat
from typing import Any

import msgspec
import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from shortlist.api.schema import MAX_ANSWER_BYTES, PLACEMENTS, SCORE_PARTS, Item, encode_json
from shortlist.retrieval.because import because
from shortlist.retrieval.query import Query
from shortlist.retrieval.ranked import Origins, Ranked, names_in
from shortlist.retrieval.sources.registry import SourceRegistry
from shortlist.state.items import Items
from shortlist_index.arrays import Bytes, Floats, Offsets, Rows
from shortlist_index.errors import InputError
from shortlist_index.kernels.compiler import copy_bytes, kernel, prefetch

_ROWS_AT_ONCE = 500
_LONGEST_NUMBER = 20
_WIDE_COPY = 32
"""Copying this many bytes is one instruction, where copying just enough of them is a call."""


def _as_array(text: bytes) -> Bytes:
    return np.frombuffer(text, np.uint8)


def _end_to_end(texts: list[bytes]) -> tuple[Bytes, Offsets]:
    return _as_array(b"".join(texts)), np.cumsum([0, *map(len, texts)])


_OPEN, _SCORE, _SOURCES = map(_as_array, (b',{"id":"', b'","score":', b',"sources":['))
_THREE_DIGITS = _as_array(b"".join(b"%03d " % number for number in range(1000)))
_MINUS, _POINT, _ZERO, _E, _CLOSE, _START, _END, _NEWLINE = b"-.0e}[]\n"
_encode_lines = msgspec.json.Encoder().encode_lines
_NO_EXTRAS = _end_to_end([])


class Encoder:
    """Writes an answer's `items` as a JSON array."""

    def __init__(self, items: Items, sources: SourceRegistry) -> None:
        self._ids, self._attributes, self._sources = items.ids, items.attributes, sources
        self.origin_names = (*PLACEMENTS, *sources.names)
        """What each bit of `Ranked.origins` stands for."""
        names = [encode_json(name) + b"," for name in self.origin_names]
        self._origins = _end_to_end([*names, bytes(_WIDE_COPY)])
        self._names_in = lru_cache(4096)(partial(names_in, names=self.origin_names))
        self._part_names = (*sources.names, *SCORE_PARTS)

    def encode(self, query: Query, ranked: Ranked) -> msgspec.Raw:
        """Raises InputError if it would be too large."""
        extras = _NO_EXTRAS
        if _has_extras(query, ranked):
            extras = self._extras(query, ranked)
        ids = self._spellings(ranked.rows)
        text = _write_items(*ids, ranked.scores, ranked.origins, *self._origins, *extras)
        if len(text) > MAX_ANSWER_BYTES:
            raise too_large()
        return msgspec.Raw(text.data)

    def objects(self, query: Query, ranked: Ranked) -> list[Item] | msgspec.Raw:
        """What decoding the JSON would give. Items with optional members are left as JSON."""
        if _has_extras(query, ranked):
            return self.encode(query, ranked)
        rows, released = ranked.rows, self._ids.released
        if self._ids.are_plain_and_released(rows):
            ids = str(_lines(released.text, released.offsets, rows).data, "utf-8").split("\n")
        else:
            ids = self._ids.ids(rows.tolist())
        scores = np.divide(*_fractions(ranked.scores)).tolist()
        return [*map(Item, ids, scores, map(self._names_in, ranked.origins.tolist()))]

    def _spellings(self, rows: Rows) -> tuple[Bytes, Offsets, Rows]:
        """Ids as JSON spells them, end to end; their offsets; and which of them each row has."""
        if self._ids.are_plain_and_released(rows):
            return self._ids.released.text, self._ids.released.offsets, rows
        texts = [encode_json(item_id)[1:-1] for item_id in self._ids.ids(rows.tolist())]
        return *_end_to_end(texts), np.arange(len(rows), dtype=np.int32)

    def _extras(self, query: Query, ranked: Ranked) -> tuple[Bytes, Offsets]:
        """The optional members as lines, one column after another, and where each line ends.

        They are written a slice of the items at a time, so that a huge answer stops early.
        """
        slices, size = list[list[bytes]](), 0
        for start in range(0, len(ranked.rows), _ROWS_AT_ONCE):
            slices.append([])
            for lines in self._columns(query, ranked.take(slice(start, start + _ROWS_AT_ONCE))):
                slices[-1].append(lines)
                if (size := size + len(lines)) > MAX_ANSWER_BYTES:
                    raise too_large()
        text = _as_array(b"".join([b"\n", *chain(*zip(*slices, strict=True))]))
        return text, np.flatnonzero(text == _NEWLINE)

    def _columns(self, query: Query, ranked: Ranked) -> Iterator[bytes]:
        """Each has a line for every item. An item's lines, joined, are its optional members."""
        if names := [*dict.fromkeys(query.request.fields)]:
            for name in names:
                start = b',"fields":{' if name == names[0] else b","
                values = self._attributes.take(name, ranked.rows).to_pylist()
                yield _between(start + encode_json(name) + b":", values, b"}" * (name == names[-1]))
        if ranked.parts is not None:
            is_used = np.count_nonzero(ranked.parts, axis=0) > 0
            shares = ranked.parts[:, is_used].astype(float).round(6).tolist()
            named = map(zip, repeat([*compress(self._part_names, is_used)]), shares)
            yield _between(b',"parts":', [*map(dict, map(compress, named, shares))])
            causes, strongest = because(query, ranked, self._sources)
            ids = self._ids.ids(causes.tolist())
            yield _between(b',"because":', [[*map(ids.__getitem__, own)] for own in strongest])
        if ranked.propensities:
            own = {row: b',"propensity":%g\n' % p for row, p in ranked.propensities.items()}
            yield b"".join(map(own.get, ranked.rows.tolist(), repeat(b"\n")))


def _has_extras(query: Query, ranked: Ranked) -> bool:
    return bool(query.request.fields or query.request.explain or ranked.propensities)


def _between(start: bytes, values: list[Any], end: bytes = b"") -> bytes:
    """One call encodes them all, a line each: JSON escapes any line break inside a value."""
    return (start + _encode_lines(values).replace(b"\n", end + b"\n" + start))[: -len(start)]


def too_large() -> InputError:
    return InputError(
        f"The answer would pass the limit of {MAX_ANSWER_BYTES >> 20} MiB. "
        "Ask for a smaller `k`, or fewer `fields`."
    )


@kernel
def _decimal(score: float) -> tuple[np.uint64, int]:
    """Its size in millionths, with a power of ten if those would be too few digits or too many."""
    size, exponent = abs(np.float64(score)), 0
    if size and not 0.01 <= size < 1e6:
        exponent = math.floor(math.log10(size))
        size /= 10.0**exponent
    # A little over a half, or a tie would go by how each caller was compiled.
    return np.uint64(size * 1e6 + 0.500001), exponent


@kernel
def _fractions(scores: Floats) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The scores as JSON spells them. A kernel's own division would not round as a parser does."""
    numerators, denominators = np.empty(len(scores)), np.empty(len(scores))
    for position, score in enumerate(scores):
        millionths, exponent = _decimal(score)
        size = millionths * 10.0 ** (exponent - 6) if exponent > 6 else np.float64(millionths)
        numerators[position] = -size if score < 0 else size
        denominators[position] = 10.0 ** max(6 - exponent, 0) if exponent else 1e6
    return numerators, denominators


@kernel
def _lines(text: Bytes, offsets: Offsets, rows: Rows) -> Bytes:
    """The rows' ids, each on a line."""
    size = 0
    for row in rows:
        prefetch(text, offsets[np.uint32(row)])
        size += offsets[np.uint32(row + 1)] - offsets[np.uint32(row)] + 1
    out, cursor = np.empty(size, np.uint8), 0
    for row in rows:
        start, end = offsets[np.uint32(row)], offsets[np.uint32(row + 1)]
        cursor = copy_bytes(out, cursor, text, start, end - start) + 1
        out[np.uint64(cursor - 1)] = _NEWLINE
    return out


@kernel
def _write_items(
    id_text: Bytes,
    id_offsets: Offsets,
    rows: Rows,
    scores: Floats,
    origins: Origins,
    names: Bytes,
    name_offsets: Offsets,
    extras: Bytes,
    line_ends: Offsets,
) -> Bytes:
    """The helpers are closures, which numba inlines, as they all write to one buffer."""
    capacity = 2 + len(extras) + _WIDE_COPY
    for row in rows:
        prefetch(id_offsets, row)
    every_origin = 0
    for position in range(len(rows)):
        row, every_origin = np.uint32(rows[position]), every_origin | origins[position]
        prefetch(id_text, id_offsets[row])
        capacity += len(_OPEN) + id_offsets[row + 1] - id_offsets[row] + len(_SCORE)
    longest_names = len(_SOURCES) + 1
    for bit in range(len(name_offsets) - 1):
        longest_names += (every_origin >> bit & 1) * (name_offsets[bit + 1] - name_offsets[bit])
    capacity += len(rows) * (_LONGEST_NUMBER + longest_names)
    out = np.empty(capacity, np.uint8)

    def put(cursor: int, byte: Any) -> int:
        out[np.uint64(cursor)] = byte
        return cursor + 1

    def put_piece(cursor: int, text: Bytes, start: int, end: int) -> int:
        if end - start <= _WIDE_COPY <= len(text) - start:
            copy_bytes(out, cursor, text, start, _WIDE_COPY)
        else:
            copy_bytes(out, cursor, text, start, end - start)
        return cursor + end - start

    def put_digits(cursor: int, number: int, count: int) -> int:
        for place in range(count):
            put(cursor + count - 1 - place, _ZERO + number % 10)
            number //= 10
        return cursor + count

    def put_score(cursor: int, score: float) -> int:
        millionths, exponent = _decimal(score)
        put(cursor, _MINUS)
        cursor += score < 0
        whole, part = divmod(millionths, np.uint64(1_000_000))
        if whole < 10:
            cursor = put(cursor, np.uint64(_ZERO) + whole)
        else:
            cursor = put_digits(cursor, np.int64(whole), 1 + int(math.log10(whole + 0.5)))  # type: ignore[arg-type]
        high, low = divmod(part, np.uint64(1000))
        cursor = copy_bytes(out, put(cursor, _POINT), _THREE_DIGITS, 4 * np.int64(high), 4) - 1
        cursor = copy_bytes(out, cursor, _THREE_DIGITS, 4 * np.int64(low), 4) - 1
        if exponent:
            cursor = put(cursor, _E)
            cursor = put_digits(put(cursor, _MINUS) if exponent < 0 else cursor, abs(exponent), 2)
        return cursor

    cursor = 0
    for position in range(len(rows)):
        row, origin = np.uint32(rows[position]), np.int64(origins[position])
        cursor = copy_bytes(out, cursor, _OPEN, 0, len(_OPEN))
        cursor = put_piece(cursor, id_text, id_offsets[row], id_offsets[row + 1])
        cursor = put_score(copy_bytes(out, cursor, _SCORE, 0, len(_SCORE)), scores[position])
        cursor = copy_bytes(out, cursor, _SOURCES, 0, len(_SOURCES))
        while origin:
            name = np.uint64(trailing_zeros(origin))
            cursor = put_piece(cursor, names, name_offsets[name], name_offsets[name + np.uint64(1)])
            origin &= origin - 1
        put(cursor - 1, _END)  # Over the last name's comma.
        for line in range(position, len(line_ends) - 1, len(rows)):
            cursor = put_piece(cursor, extras, line_ends[line] + 1, line_ends[line + 1])
        cursor = put(cursor, _CLOSE)
    put(0, _START)  # Over the first item's comma.
    return out[: put(max(cursor, 1), _END)]
