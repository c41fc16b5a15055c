"""Field types, and the conversion of JSON values to fit Arrow columns of those types."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, Literal, NewType, cast

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist_index.arrays import LARGEST_VALUE
from shortlist_index.catalogue.filters import FieldKind, field_kind
from shortlist_index.times import parse_time

VectorType = NewType("VectorType", str)
"""Such as "vector[384]". A plain "vector" takes the width of its first value."""

FieldType = FieldKind | Literal["integer", "long integer"] | VectorType
"""A field's kind, with numbers told apart by how they are stored, and vectors by their width.

A `number` has fractions. A `long integer` has values that a float would round. An `integer` has
neither, and may widen to either.
"""

Subject = Literal["items", "users"]
"""The two tables that have fields."""

_ARROW_TYPES: dict[FieldType, pa.DataType] = {
    "text": pa.string(),
    "integer": pa.int64(),
    "long integer": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
    "time": pa.timestamp("us", "UTC"),
    "list": pa.list_(pa.string()),
}
MAX_FIELDS = 500
"""Of items, and again of users."""
LARGEST_EXACT_FLOAT = 2**53
NARROWEST_VECTOR, WIDEST_VECTOR = 16, 8192
"""A shorter list of numbers is a vector only if its field is said to be one."""
_TIMES = range(parse_time("0001-01-02"), parse_time("9999-12-31"))


@cache
def kind_of(field_type: FieldType) -> FieldKind:
    kind = field_type.partition("[")[0]
    return "number" if kind in ("integer", "long integer") else cast(FieldKind, kind)


def vector_type(width: int) -> VectorType:
    return VectorType(f"vector[{width}]")


def width_of(field_type: FieldType) -> int | None:
    """That of a vector, if it is settled."""
    return int(field_type[len("vector[") : -1]) if field_type.endswith("]") else None


def arrow_type(field_type: FieldType) -> pa.DataType:
    if kind_of(field_type) == "vector":
        return pa.list_(pa.float32(), width_of(field_type) or 1)
    return _ARROW_TYPES[field_type]


def narrowest(kind: FieldKind) -> FieldType:
    """The type that a field of this kind starts with."""
    return "integer" if kind == "number" else kind


def type_of(value: Any) -> FieldType:
    """The type that a new field gets from its first value."""
    if isinstance(value, str):
        is_time = re.match(r"\d{4}-\d\d-\d\d", value) and _microseconds(value) is not None
        return "time" if is_time else "text"
    if type(value) is int:
        return "integer" if abs(value) <= LARGEST_EXACT_FLOAT else "long integer"
    if isinstance(value, list) and len(value) >= NARROWEST_VECTOR and float in map(type, value):
        return vector_type(len(value))
    return "boolean" if isinstance(value, bool) else "list" if isinstance(value, list) else "number"


def column_type(column: pa.Array | pa.ChunkedArray) -> FieldType | None:
    """A column's type. None for an all-null text column, which is how an empty one is read."""
    kind = field_kind(column.type)
    if kind == "vector":
        return None if column.null_count == len(column) else vector_type(column.type.list_size)
    if kind != "number":
        return None if kind == "text" and column.null_count == len(column) else kind
    largest = max(abs(bound or 0) for bound in pc.min_max(column).as_py().values())
    if pa.types.is_floating(column.type) and (
        largest >= 2**63 or pc.any(pc.not_equal(pc.floor(column), column)).as_py()
    ):
        return "number"
    return type_of(int(largest))


def column_types(columns: Mapping[str, pa.Array | pa.ChunkedArray]) -> dict[str, FieldType]:
    types = {name: column_type(column) for name, column in columns.items() if name != "id"}
    return {name: field_type for name, field_type in types.items() if field_type}


@lru_cache
def widened(current: FieldType, other: FieldType) -> FieldType | None:
    """The type that holds the values of both, if there is one."""
    if kind_of(current) != kind_of(other):
        return None
    loosest = narrowest(kind_of(current))
    return other if current == loosest else current if other in (current, loosest) else None


def conformed(value: Any, kind: FieldKind) -> Any:
    """The value as a column of that kind takes it, or None if it is of another kind."""
    if kind == "time":
        return _microseconds(value) if isinstance(value, str) else None
    if kind == "number":
        fits = type(value) is int and abs(value) < 2**63
        return value if fits or (type(value) is float and math.isfinite(value)) else None
    if kind == "list":
        is_list = isinstance(value, list) and all(type(entry) is str for entry in value)
        return value if is_list else None
    if kind == "vector":
        return _vector(value)
    return value if type(value) is (str if kind == "text" else bool) else None


def as_list(value: Any) -> Any:
    """A value written to a list field, as a file's cell would be read. An empty list is missing.

    What is no list of texts and integers comes back unchanged.
    """
    entries = value.split("|") if isinstance(value, str) else value
    if not isinstance(entries, list) or not {*map(type, entries)} <= {str, int}:
        return value
    return [*filter(None, (str(entry).strip() for entry in entries))] or None


def converted(value: Any, kind: FieldKind) -> Any:
    """Like `conformed`, but a value of another kind is parsed as if it were text in a file."""
    if value is None or (fitting := conformed(value, kind)) is not None:
        return value if value is None else fitting
    if isinstance(value, list):
        text = "|".join(map(str, value))
    else:
        text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    if kind in ("text", "list"):
        return text if kind == "text" else text.split("|")
    if kind == "vector" and isinstance(value, list):
        text = f"[{text.replace('|', ',')}]"
    with suppress(msgspec.DecodeError, RecursionError):
        return conformed(msgspec.json.decode(text), kind)
    return None


def fitted(value: Any, field_type: FieldType) -> tuple[Any, FieldType]:
    """Convert a value for a field. Return it (None if it cannot fit) and the field's new type."""
    value = converted(value, kind := kind_of(field_type))
    if value is None or kind not in ("number", "vector"):
        return value, field_type
    wider = widened(field_type, type_of(value) if kind == "number" else vector_type(len(value)))
    return (value, wider) if wider else (None, field_type)


def patched(
    column: pa.Array, rows: Sequence[int], values: Sequence[Any], field_type: FieldType
) -> pa.Array:
    """A copy of the column in the field's type, with fitted values written at those rows."""
    new = pa.array(values, arrow_type(field_type))
    if column.type != new.type and column.null_count == len(column):
        column = pa.nulls(len(column), new.type)  # Arrow has no cast between some types.
    if not len(new):
        return column.cast(new.type, safe=False)
    order = np.arange(len(column))
    order[np.array(rows, np.int64)] = len(column) + np.arange(len(new))
    return pa.concat_arrays([column.cast(new.type, safe=False), new]).take(order)


def _vector(value: Any) -> tuple[float, ...] | None:
    """Rounded as it will be stored, so that a written vector equals its export."""
    is_list = isinstance(value, list | tuple) and 0 < len(value) <= WIDEST_VECTOR
    if not is_list or not {*map(type, value)} <= {int, float}:
        return None
    with suppress(OverflowError):
        # Not by the kernel `is_usable`, so that a file can be read without loading numba.
        if (np.abs(numbers := np.array(value, np.float64)) <= LARGEST_VALUE).all():
            return tuple(numbers.astype(np.float32).tolist())
    return None


def _microseconds(text: str) -> int | None:
    try:
        time = parse_time(text)
    except (ValueError, OverflowError):
        return None
    return time if time in _TIMES else None
