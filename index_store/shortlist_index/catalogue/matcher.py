"""Which rows match a filter. Each clause is one pass over a column, cached as a bitmap."""

import math
import sys
from collections.abc import Callable, Collection, Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from cachetools import LRUCache

from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.catalogue.catalogue import Columns
from shortlist_index.catalogue.filters import (
    Clause,
    Combined,
    Compare,
    Exists,
    FromNow,
    Not,
    OneOf,
    Operator,
    Value,
)
from shortlist_index.times import NEVER

CACHE_BYTES = 64 << 20

_COMPARISONS: Mapping[Operator, Callable[..., pa.Array]] = {
    "$gt": pc.greater,
    "$gte": pc.greater_equal,
    "$lt": pc.less,
    "$lte": pc.less_equal,
}


class Match(NamedTuple):
    bitmap: Bitmap
    until: int = NEVER
    """When `now` will have moved far enough to change it."""


class Matcher:
    """Clauses are cached one by one, so a new filter pays only for its new parts."""

    def __init__(self, catalogue: Columns, cache_bytes: int = CACHE_BYTES) -> None:
        self._catalogue = catalogue
        self._cache: LRUCache[Clause, tuple[Match, int]] = LRUCache(cache_bytes, lambda it: it[1])

    def match(self, clause: Clause, now: int) -> Match:
        cached = self._cache.get(clause)
        if cached and now < cached[0].until:
            return cached[0]
        match = self._evaluate(clause, now)
        # Searches attach counts to a bitmap, and the key can outweigh a small one.
        size = 2 * match.bitmap.bits.nbytes + _weight(clause)
        if size <= self._cache.maxsize:
            self._cache[clause] = match, size
        return match

    def _evaluate(self, clause: Clause, now: int) -> Match:
        size = len(self._catalogue)
        match clause:
            case Not(inner):
                bitmap, until = self.match(inner, now)
                return Match(~bitmap, until)
            case Combined(operator, clauses) if clauses:
                join = Bitmap.__and__ if operator == "$and" else Bitmap.__or__
                return reduce(
                    lambda a, b: Match(join(a.bitmap, b.bitmap), min(a.until, b.until)),
                    (self.match(part, now) for part in clauses),
                )
            case Combined(operator):
                return Match(Bitmap.of(np.full(size, operator == "$and")))
            case OneOf("id", ids):
                rows = self._catalogue.ids.known_rows([*map(str, ids)])
                return Match(Bitmap.of_rows(rows, size))
            case Exists(field):
                return Match(_bitmap(self._catalogue.column(field).is_valid()))
        return _match_values(self._catalogue.column(clause.field), clause, now)


def _match_values(column: pa.Array, clause: OneOf | Compare, now: int) -> Match:
    if pa.types.is_list(column.type):
        elements = _match_values(column.values, clause, now).bitmap
        return Match(Bitmap.of(elements.counts(column.offsets.to_numpy().astype(np.int64)) > 0))
    if pa.types.is_dictionary(column.type):
        codes = _match_values(column.dictionary, clause, now).bitmap.rows()
        return Match(_bitmap(_one_of(column.indices, codes.tolist())))
    if pa.types.is_timestamp(column.type):
        column = column.view(pa.int64())

    given = clause.values if isinstance(clause, OneOf) else [clause.value]
    values = [now + it.microseconds if isinstance(it, FromNow) else it for it in given]
    moving = [now + it.microseconds for it in given if isinstance(it, FromNow)]
    until = min((_until_passed(column, bound, now) for bound in moving), default=NEVER)
    if isinstance(clause, OneOf):
        return Match(_bitmap(_one_of(column, values)), until)
    return Match(_bitmap(_compare(column, clause.operator, values[0])), until)


def _one_of(column: pa.Array, values: Collection[Any]) -> pa.Array:
    if pa.types.is_integer(column.type):
        values = [int(it) for it in values if it == int(it) and -(2**63) <= it < 2**63]
    elif pa.types.is_floating(column.type):
        values = [_as_float(it) + 0.0 for it in values]
    wanted = pa.array(values, column.type)
    if 0 < len(wanted) <= 8:  # A few comparisons beat hashing every row.
        return reduce(pc.or_, (pc.equal(column, it) for it in wanted))
    return pc.is_in(column, wanted)


def _compare(column: pa.Array, operator: Operator, value: Any) -> pa.Array:
    """In the column's own type, since a float cannot hold every 64-bit integer."""
    if pa.types.is_integer(column.type):
        value = math.floor(value) if operator in ("$gt", "$lte") else math.ceil(value)
        if not -(2**63) <= value < 2**63:
            return pc.and_(column.is_valid(), (value > 0) == operator.startswith("$l"))
    elif pa.types.is_floating(column.type):
        value = _as_float(value)
    return _COMPARISONS[operator](column, pa.scalar(value, column.type))


def _as_float(number: float) -> float:
    return float(min(max(number, -sys.float_info.max), sys.float_info.max))


def _until_passed(times: pa.Array, bound: int, now: int) -> int:
    """When a bound that moves with the clock next meets a time of the column."""
    upcoming = pc.min(times.filter(pc.greater_equal(times, bound))).as_py()
    return NEVER if upcoming is None else int(now + max(upcoming - bound, 1))


def _bitmap(matches: pa.Array) -> Bitmap:
    """Arrow packs booleans as a bitmap does. A missing value is no match."""
    known = pc.and_kleene(matches, matches.is_valid())
    packed = np.frombuffer(known.buffers()[1] or b"", np.uint8)
    return Bitmap.of_packed(packed, len(known))


def _weight(clause: Clause) -> int:
    """About how many bytes a clause keeps alive."""
    values: Collection[Value] = ()
    match clause:
        case Not(inner):
            return _weight(inner)
        case Combined(_, clauses):
            return sum(map(_weight, clauses)) + 1000
        case OneOf():
            values = clause.values
        case Compare():
            values = [clause.value]
    return sum(map(sys.getsizeof, values)) + 50 * len(values) + 1000
