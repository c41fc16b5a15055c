"""A release's items, or its users: their ids and typed attributes."""

from abc import ABC, abstractmethod
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from shortlist_index.catalogue.filters import FieldKind, field_kind
from shortlist_index.catalogue.ids import IdMap
from shortlist_index.errors import InputError
from shortlist_index.store.files import load_arrays, load_table, save_arrays, save_table


class Columns(ABC):
    """A table of ids and attributes, which is all that a filter needs to read."""

    ids: IdMap
    fields: dict[str, FieldKind]

    def __len__(self) -> int:
        return len(self.ids)

    @abstractmethod
    def column(self, name: str) -> pa.Array: ...

    def check(self, name: str) -> None:
        if name not in self.fields:
            raise InputError(f"Unknown field {name!r}. The fields are: {', '.join(self.fields)}.")


class Catalogue(Columns):
    """A read-only table of items or users, memory-mapped from a release's files."""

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

    def column(self, name: str) -> pa.Array:
        self.check(name)
        return self.columns[name]

    def table(self) -> pa.Table:
        """The table that was given to `save`."""
        columns = {name: plain_values(column) for name, column in self.columns.items()}
        return pa.table(columns | {"id": self.columns["id"].cast(pa.string())})


def _compact(column: pa.ChunkedArray) -> pa.Array:
    """Dictionary-encode text, so that a filter compares small integers."""
    array = column.combine_chunks()
    if pa.types.is_string(array.type):
        return pc.dictionary_encode(array)
    if pa.types.is_list(array.type):
        values = pc.dictionary_encode(array.values)
        return pa.ListArray.from_arrays(array.offsets, values, mask=array.is_null())
    return array


def plain_values(array: pa.Array) -> pa.Array:
    """Undo the dictionary encoding of a stored column."""
    if pa.types.is_dictionary(array.type):
        return array.dictionary_decode()
    return array.cast(pa.list_(pa.string())) if pa.types.is_list(array.type) else array
