"""The values that items have in one field, for the console's filter builder to offer."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from shortlist.engine.engine import Engine
from shortlist_index.catalogue.catalogue import plain_values

MAX_OFFERED = 30


class FieldValues(Struct, omit_defaults=True):
    """The commonest values of a text or a list, or else the range of a number or a time."""

    counts: list[tuple[str, int]] = []
    """Each value, with the number of items that have it."""
    low: Any = None
    high: Any = None


def field_values(engine: Engine, name: str, text: str) -> FieldValues:
    """Only the values that contain `text`, in any case. One that equals it comes first."""
    with engine.current() as view:  # The counting is done afterwards, so that it delays no request.
        attributes, present = view.items.attributes, view.items.filters.present
        released, kind = attributes.column(name), attributes.fields[name]
        changed = np.fromiter(view.items.changed, np.int32)
        written = attributes.take(name, changed[present.holds(changed)])
    if kind == "vector":
        return FieldValues()
    columns = released.take(np.setdiff1d(present.rows(), changed, assume_unique=True)), written
    if kind in ("text", "list"):
        return FieldValues(_commonest(pa.concat_tables(map(_counts, columns)), text))
    ends = [end for column in columns for end in pc.min_max(column).as_py().values()]
    known = [end for end in ends if end is not None]
    return FieldValues(low=min(known, default=None), high=max(known, default=None))


def _counts(column: pa.Array) -> pa.Table:
    flat = column.flatten() if pa.types.is_list(column.type) else column
    values, counts = pc.value_counts(flat.drop_null()).flatten()
    return pa.table({"value": plain_values(values).cast(pa.large_string()), "count": counts})


def _commonest(counts: pa.Table, text: str) -> list[tuple[str, int]]:
    matching = counts.filter(pc.match_substring(counts["value"], text, ignore_case=True))
    totals = matching.group_by("value", use_threads=False).aggregate([("count", "sum")])
    totals = totals.append_column("is_exact", pc.equal(totals["value"], text))
    order = [("is_exact", "descending"), ("count_sum", "descending"), ("value", "ascending")]
    best = totals.take(pc.select_k_unstable(totals, MAX_OFFERED, order)) if totals else totals
    return [(row["value"], row["count_sum"]) for row in best.to_pylist()]
