"""Encode: ranked rows become JSON directly, with no Python object for an item."""

import math
from collections.abc import Iterator
from itertools import compress, repeat
from typing import Any

import msgspec
import numpy as np

from shortlist.retrieval.blend import ORIGIN_NAMES, PARTS, Ranked
from shortlist.retrieval.query import Query
from shortlist.schema import MAX_ANSWER_BYTES, encode_json
from shortlist.state.attributes import LiveIds
from shortlist.state.view import View
from shortlist_index.arrays import Bytes, Floats, Offsets, Rows
from shortlist_index.compiled import copy_bytes, kernel, prefetch
from shortlist_index.errors import InputError

_ROWS_AT_ONCE = 500
_LONGEST_NUMBER = 20
_WIDE_COPY = 32
"""Copying this many bytes is one instruction, where copying just enough of them is a call."""


def _as_array(text: bytes) -> Bytes:
    return np.frombuffer(text, np.uint8)


def _end_to_end(texts: list[bytes]) -> tuple[Bytes, Offsets]:
    return _as_array(b"".join(texts)), np.cumsum([0, *map(len, texts)])


_OPEN, _SCORE = _as_array(b',{"id":"'), _as_array(b'","score":')
_THREE_DIGITS = _as_array(b"".join(b"%03d " % it for it in range(1000)))
_MINUS, _POINT, _ZERO, _E, _CLOSE, _START, _END = b"-.0e}[]"
_encode_lines = msgspec.json.Encoder().encode_lines
_NO_EXTRAS = _end_to_end([])
_SOURCE_LISTS = _end_to_end([b',"sources":' + encode_json(names) for names in ORIGIN_NAMES])


def encode_items(view: View, query: Query, ranked: Ranked) -> msgspec.Raw:
    """The answer's `items`, as a JSON array."""
    extras = _NO_EXTRAS
    if query.recipe.fields or query.recipe.explain or query.propensities:
        extras = _end_to_end(list(_extras(view, query, ranked)))
    ids = _spellings(view.items.ids, ranked.rows)
    text = _write_items(*ids, ranked.scores, ranked.origins, *_SOURCE_LISTS, *extras)
    if len(text) > MAX_ANSWER_BYTES:
        raise _too_large()
    return msgspec.Raw(text.data)


def _spellings(ids: LiveIds, rows: Rows) -> tuple[Bytes, Offsets, Rows]:
    """Ids as JSON spells them, end to end; their offsets; and which of them each row has."""
    if ids.are_plain_and_released(rows):
        return ids.released.text, ids.released.offsets, rows
    texts = [encode_json(it)[1:-1] for it in ids.ids(rows.tolist())]
    return *_end_to_end(texts), np.arange(len(rows), dtype=np.int32)


def _extras(view: View, query: Query, ranked: Ranked) -> Iterator[bytes]:
    """Each item's optional members, a slice at a time so that a huge answer stops early."""
    names = list(dict.fromkeys(query.recipe.fields))
    size = 0
    for start in range(0, len(ranked.rows), _ROWS_AT_ONCE):
        rows = ranked.rows[start : start + _ROWS_AT_ONCE]
        members: list[tuple[bytes, list[Any]]] = []
        if names:
            members.append((b',"fields":', view.items.attributes.values(rows, names)))
        if ranked.parts is not None:
            shares = ranked.parts[start : start + len(rows)].astype(float).round(6).tolist()
            parts = [*map(dict, map(compress, map(zip, repeat(PARTS), shares), shares))]
            members.append((b',"parts":', parts))
        columns = [_each_under(key, values) for key, values in members]
        if query.propensities:
            own = {row: b',"propensity":%g' % it for row, it in query.propensities.items()}
            columns.append([own.get(row, b"") for row in rows.tolist()])
        texts = list(map(b"".join, zip(*columns, strict=True)))
        size += sum(map(len, texts))
        if size > MAX_ANSWER_BYTES:
            raise _too_large()
        yield from texts


def _each_under(key: bytes, values: list[Any]) -> list[bytes]:
    """One call encodes them all, a line each: JSON escapes any line break inside a value."""
    return (key + _encode_lines(values).replace(b"\n", b"\n" + key)).split(b"\n")[:-1]


def _too_large() -> InputError:
    return InputError(
        f"The answer would pass the limit of {MAX_ANSWER_BYTES >> 20} MiB. "
        "Ask for a smaller `k`, or fewer `fields`."
    )


@kernel
def _write_items(
    id_text: Bytes,
    id_offsets: Offsets,
    rows: Rows,
    scores: Floats,
    origins: Bytes,
    source_lists: Bytes,
    source_offsets: Offsets,
    extras: Bytes,
    extra_offsets: Offsets,
) -> Bytes:
    """The helpers are closures, which numba inlines, as they all write to one buffer."""
    capacity = 2 + len(extras) + _WIDE_COPY
    for row in rows:
        prefetch(id_offsets, row)
    for position in range(len(rows)):
        row, origin = np.uint32(rows[position]), origins[position]
        prefetch(id_text, id_offsets[row])
        capacity += len(_OPEN) + id_offsets[row + 1] - id_offsets[row] + len(_SCORE)
        capacity += _LONGEST_NUMBER + source_offsets[origin + 1] - source_offsets[origin]
    out = np.empty(capacity, np.uint8)

    def put(at: int, byte: Any) -> int:
        out[np.uint64(at)] = byte
        return at + 1

    def put_piece(at: int, text: Bytes, start: int, end: int) -> int:
        if end - start <= _WIDE_COPY <= len(text) - start:
            copy_bytes(out, at, text, start, _WIDE_COPY)
        else:
            copy_bytes(out, at, text, start, end - start)
        return at + end - start

    def put_digits(at: int, number: int, count: int) -> int:
        for place in range(count):
            put(at + count - 1 - place, _ZERO + number % 10)
            number //= 10
        return at + count

    def put_score(at: int, score: float) -> int:
        """Six decimals, and an exponent if that would be too few digits or too many."""
        size, exponent = abs(np.float64(score)), 0
        if size and not 0.01 <= size < 1e6:
            exponent = math.floor(math.log10(size))
            size /= 10.0**exponent
        put(at, _MINUS)
        at += score < 0
        whole, part = divmod(np.uint64(size * 1e6 + 0.5), np.uint64(1_000_000))
        if whole < 10:
            at = put(at, np.uint64(_ZERO) + whole)
        else:
            at = put_digits(at, np.int64(whole), 1 + int(math.log10(whole + 0.5)))  # type: ignore[arg-type]
        high, low = divmod(part, np.uint64(1000))
        at = copy_bytes(out, put(at, _POINT), _THREE_DIGITS, 4 * np.int64(high), 4) - 1
        at = copy_bytes(out, at, _THREE_DIGITS, 4 * np.int64(low), 4) - 1
        if exponent:
            at = put(at, _E)
            at = put_digits(put(at, _MINUS) if exponent < 0 else at, abs(exponent), 2)
        return at

    at = 0
    for position in range(len(rows)):
        row, origin = np.uint32(rows[position]), origins[position]
        at = copy_bytes(out, at, _OPEN, 0, len(_OPEN))
        at = put_piece(at, id_text, id_offsets[row], id_offsets[row + 1])
        at = put_score(copy_bytes(out, at, _SCORE, 0, len(_SCORE)), scores[position])
        at = put_piece(at, source_lists, source_offsets[origin], source_offsets[origin + 1])
        if len(extras):
            start, end = extra_offsets[position], extra_offsets[position + 1]
            at = copy_bytes(out, at, extras, start, end - start)
        at = put(at, _CLOSE)
    put(0, _START)  # Over the first item's comma.
    return out[: put(max(at, 1), _END)]
