"""Filter evaluation: from a tree of clauses to a bitmap of the matching rows."""

import math
import sys
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import partial, reduce
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from cachetools import LRUCache

from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.catalogue.catalogue import Columns
from shortlist_index.catalogue.coarse_column import CoarseColumn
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
COARSE_FROM_ROWS, COARSE_AT_USE = 200_000, 16
"""A long column gets a coarse copy once its comparisons have cost about as much as making one."""

_COMPARISONS: Mapping[Operator, Callable[..., pa.Array]] = {
    "$gt": pc.greater,
    "$gte": pc.greater_equal,
    "$lt": pc.less,
    "$lte": pc.less_equal,
}


class Match(NamedTuple):
    """The rows that match a clause, and how long that result stays valid."""

    bitmap: Bitmap
    until: int = NEVER
    """The time at which the result expires, if the clause is relative to `now`."""


class Matcher:
    """Evaluates filters on a catalogue, with one pass over a column for each clause.

    Clauses are cached separately, so a new filter pays only for its new parts.
    """

    def __init__(self, catalogue: Columns, cache_bytes: int = CACHE_BYTES) -> None:
        self._catalogue = catalogue
        self._cache: LRUCache[Clause, tuple[Match, int]] = LRUCache(cache_bytes, itemgetter(1))
        self._comparisons: Counter[str] = Counter()
        self._coarse: dict[str, CoarseColumn] = {}

    def match(self, clause: Clause, now: int) -> Match:
        cached = self._cache.get(clause)
        if cached and now < cached[0].until:
            return cached[0]
        match = self._evaluate(clause, now)
        # Searches attach counts to a bitmap, and the key can outweigh a small one.
        size = 2 * match.bitmap.bits.nbytes + _size_in_bytes(clause)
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
            case Compare(field, operator, int() | float() as bound) if size >= COARSE_FROM_ROWS:
                if found := self._compare_coarsely(field, operator, bound):
                    return Match(found)
        return _match_values(self._catalogue.column(clause.field), clause, now)

    def _compare_coarsely(self, field: str, operator: Operator, bound: float) -> Bitmap | None:
        column = _times_as_integers(self._catalogue.column(field))
        if not pa.types.is_integer(column.type) and not pa.types.is_floating(column.type):
            return None
        self._comparisons[field] += 1
        if self._comparisons[field] < COARSE_AT_USE:
            return None
        if field not in self._coarse:
            self._coarse[field] = CoarseColumn(column)
        exactly = partial(_compare, operator=operator, value=bound)
        return self._coarse[field].compare(_as_float(bound), operator.startswith("$l"), exactly)


def _times_as_integers(column: pa.Array) -> pa.Array:
    return column.view(pa.int64()) if pa.types.is_timestamp(column.type) else column


def _match_values(column: pa.Array, clause: OneOf | Compare, now: int) -> Match:
    if pa.types.is_list(column.type):
        elements = _match_values(column.values, clause, now).bitmap
        return Match(Bitmap.of(elements.counts(column.offsets.to_numpy().astype(np.int64)) > 0))
    if pa.types.is_dictionary(column.type):
        codes = _match_values(column.dictionary, clause, now).bitmap.rows()
        return Match(_bitmap(_one_of(column.indices, codes.tolist())))
    column = _times_as_integers(column)
    given = clause.values if isinstance(clause, OneOf) else [clause.value]
    values = [now + value.microseconds if isinstance(value, FromNow) else value for value in given]
    moving = [now + value.microseconds for value in given if isinstance(value, FromNow)]
    until = min((_until_passed(column, bound, now) for bound in moving), default=NEVER)
    if isinstance(clause, OneOf):
        return Match(_bitmap(_one_of(column, values)), until)
    return Match(_bitmap(_compare(column, clause.operator, values[0])), until)


def _one_of(column: pa.Array, values: Collection[Any]) -> pa.Array:
    if pa.types.is_integer(column.type):
        values = [
            int(value) for value in values if value == int(value) and -(2**63) <= value < 2**63
        ]
    elif pa.types.is_floating(column.type):
        values = [_as_float(value) + 0.0 for value in values]
    wanted = pa.array(values, column.type)
    if 0 < len(wanted) <= 8:  # A few comparisons beat hashing every row.
        return reduce(pc.or_, (pc.equal(column, value) for value in wanted))
    return pc.is_in(column, wanted)


def _compare(column: pa.Array, operator: Operator, value: Any) -> pa.Array:
    """Compare in the column's own type, since a float cannot hold every 64-bit integer."""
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
    """The time at which a bound that is relative to `now` next crosses a value in the column."""
    upcoming = pc.min(times.filter(pc.greater_equal(times, bound))).as_py()
    return NEVER if upcoming is None else int(now + max(upcoming - bound, 1))


def _bitmap(matches: pa.Array) -> Bitmap:
    """Arrow packs booleans as a bitmap does. A missing value is no match."""
    known = pc.and_kleene(matches, matches.is_valid())
    packed = np.frombuffer(known.buffers()[1] or b"", np.uint8)
    return Bitmap.of_packed(packed, len(known))


def _size_in_bytes(clause: Clause) -> int:
    """About how many bytes a clause keeps alive."""
    values: Collection[Value] = ()
    match clause:
        case Not(inner):
            return _size_in_bytes(inner)
        case Combined(_, clauses):
            return sum(map(_size_in_bytes, clauses)) + 1000
        case OneOf():
            values = clause.values
        case Compare():
            values = [clause.value]
    return sum(map(sys.getsizeof, values)) + 50 * len(values) + 1000
