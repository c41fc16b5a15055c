"""A release's items, or its users: their ids and typed attributes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shortlist_index.arrays import Rows
from shortlist_index.catalogue.filters import field_kind
from shortlist_index.catalogue.ids import IdMap
from shortlist_index.errors import InputError
from shortlist_index.store.files import load_arrays, load_table, save_arrays, save_table


class Catalogue:
    def __init__(self, stem: Path) -> None:
        self.ids = load_arrays(stem.with_suffix(".ids"), IdMap)
        table = load_table(stem.with_suffix(".arrow"))
        self.columns: dict[str, pa.Array] = {"id": self.ids.to_arrow()} | {
            name: table[name].chunk(0) if table.num_rows else table[name].combine_chunks()
            for name in table.column_names
        }
        self.fields = {name: field_kind(column.type) for name, column in self.columns.items()}

    @staticmethod
    def save(stem: Path, table: pa.Table) -> None:
        """Store a table with distinct ids in its column `id`."""
        save_arrays(stem.with_suffix(".ids"), IdMap.of(table["id"]))
        names = [name for name in table.column_names if name != "id"]
        save_table(stem.with_suffix(".arrow"), pa.table({n: _compact(table[n]) for n in names}))

    def __len__(self) -> int:
        return len(self.ids)

    def column(self, name: str) -> pa.Array:
        if name not in self.columns:
            raise InputError(f"Unknown field {name!r}. The fields are: {', '.join(self.columns)}.")
        return self.columns[name]

    def take(self, name: str, rows: Rows) -> pa.Array:
        return _plain(self.column(name).take(rows))

    def values(self, rows: Rows, names: Sequence[str]) -> list[dict[str, Any]]:
        """The named attributes of each row, with None where one is missing."""
        columns = [self.take(name, rows).to_pylist() for name in names]
        return [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]


def _compact(column: pa.ChunkedArray) -> pa.Array:
    """Store each text once, so that a filter compares small integers."""
    array = column.combine_chunks()
    if pa.types.is_string(array.type):
        return pc.dictionary_encode(array)
    if pa.types.is_list(array.type):
        values = pc.dictionary_encode(array.values)
        return pa.ListArray.from_arrays(array.offsets, values, mask=array.is_null())
    return array


def _plain(array: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(array.type):
        return array.dictionary_decode()
    return array.cast(pa.list_(pa.string())) if pa.types.is_list(array.type) else array
