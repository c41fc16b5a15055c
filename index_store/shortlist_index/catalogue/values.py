"""Attribute values as JSON gives them, and as Arrow columns hold them."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shortlist_index.catalogue.filters import FieldKind
from shortlist_index.times import parse_time

ARROW_TYPES: dict[FieldKind, pa.DataType] = {
    "text": pa.string(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
    "time": pa.timestamp("us", "UTC"),
    "list": pa.list_(pa.string()),
}
_TIMES = range(parse_time("0001-01-02"), parse_time("9999-12-31"))


def kind_of(value: Any) -> FieldKind:
    """What a new field becomes, given its first value."""
    if isinstance(value, str):
        is_time = re.match(r"\d{4}-\d\d-\d\d", value) and _microseconds(value) is not None
        return "time" if is_time else "text"
    return "boolean" if isinstance(value, bool) else "list" if isinstance(value, list) else "number"


def conformed(value: Any, kind: FieldKind) -> Any:
    """The value as a column of that kind takes it, or None if it has no such form."""
    if kind == "time":
        return _microseconds(value) if isinstance(value, str) else None
    if kind == "number":
        fits = type(value) is int and abs(value) < 2**63
        return value if fits or (type(value) is float and math.isfinite(value)) else None
    if kind == "list":
        return value if isinstance(value, list) and all(type(it) is str for it in value) else None
    return value if type(value) is (str if kind == "text" else bool) else None


def patched(
    column: pa.Array, places: Sequence[int], values: Sequence[Any], kind: FieldKind
) -> pa.Array:
    """A copy with conformed values at those places. Integers become floats if they must."""
    is_whole = pa.types.is_integer(column.type) and all(type(it) is not float for it in values)
    if is_whole:
        new = pa.array(values, column.type)
    else:
        plain = [float(it) if type(it) is int and kind == "number" else it for it in values]
        new = pa.array(plain, ARROW_TYPES[kind])
    order = np.arange(len(column))
    order[np.array(places, np.int64)] = len(column) + np.arange(len(new))
    return pa.concat_arrays([column.cast(new.type, safe=False), new]).take(order)


def _microseconds(text: str) -> int | None:
    try:
        time = parse_time(text)
    except (ValueError, OverflowError):
        return None
    return time if time in _TIMES else None
