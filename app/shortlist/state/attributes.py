"""Items' ids and attributes: the release's, with what has been written since on top."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shortlist.journal.fields import FieldTypes
from shortlist.journal.records import WrittenValue
from shortlist_index.arrays import NO_ROWS, Floats, Rows, grown, values_at
from shortlist_index.catalogue.catalogue import Catalogue, Columns, plain_values
from shortlist_index.catalogue.ids import UNKNOWN, Fingerprints, IdMap, fingerprints_of
from shortlist_index.catalogue.values import (
    FieldType,
    arrow_type,
    fitted,
    kind_of,
    narrowest,
    patched,
)
from shortlist_index.errors import InputError
from shortlist_index.kernels.compiler import kernel

Hashes = NDArray[np.int64]
LabelTable = np.ndarray[tuple[int, int], np.dtype[np.int64]]
"""[rows, width]: the labels of each row's values, padded with zeros."""


class Labels:
    """One attribute's values as integers, for rules that compare items.

    A label is a hash of the attribute's name and a value, and is never zero.
    """

    def __init__(self, name: str, released: pa.Array, written: Mapping[int, Any]) -> None:
        self._name, self._released_count = name, len(released)
        self._offsets: Rows = NO_ROWS
        if pa.types.is_list(released.type):
            self._offsets, released = released.offsets.to_numpy(), released.values
        if pa.types.is_timestamp(released.type):
            released = released.view(pa.int64())
        coded = pc.dictionary_encode(released)
        self._codes: Rows = pc.fill_null(coded.indices, -1).to_numpy()
        self._label_of_code = np.fromiter(map(self._label, coded.dictionary.to_pylist()), np.int64)
        # Rows that were written share a slot for each set of values. Slot 0 stands for none.
        self._slot_of_row: Rows = NO_ROWS
        self._slots: dict[tuple[int, ...], int] = {}
        self._slot_offsets: Rows = np.zeros(2, np.int32)
        self._slot_labels: Hashes = np.zeros(0, np.int64)
        for row, value in written.items():
            self.write(row, value)

    def write(self, row: int, value: Any) -> None:
        values = [] if value is None else value if isinstance(value, list) else [value]
        labels = tuple(map(self._label, values))
        if labels not in self._slots:
            slot = self._slots[labels] = len(self._slots) + 1
            start = int(self._slot_offsets[slot])
            self._slot_offsets = grown(self._slot_offsets, slot + 2)
            self._slot_offsets[slot + 1] = end = start + len(labels)
            self._slot_labels = grown(self._slot_labels, end)
            self._slot_labels[start:end] = labels
        self._slot_of_row = grown(self._slot_of_row, max(row + 1, self._released_count))
        self._slot_of_row[row] = self._slots[labels]

    def take(self, rows: Rows) -> LabelTable:
        released = self._released_count, self._offsets, self._codes, self._label_of_code
        return _take(rows, *released, self._slot_of_row, self._slot_offsets, self._slot_labels)

    def _label(self, value: Any) -> int:
        is_whole = type(value) is float and value.is_integer()
        return hash(repr((self._name, int(value) if is_whole else value))) or 1


@kernel
def _take(
    rows: Rows,
    released_count: int,
    offsets: Rows,
    codes: Rows,
    label_of_code: Hashes,
    slot_of_row: Rows,
    slot_offsets: Rows,
    slot_labels: Hashes,
) -> LabelTable:
    """With no `offsets`, each released row has one code."""
    slots, starts, ends = np.zeros((3, len(rows)), np.int32)
    width = 0
    for index, row in enumerate(rows):
        slot = slots[index] = slot_of_row[row] if row < len(slot_of_row) else 0
        if slot:
            starts[index], ends[index] = slot_offsets[slot], slot_offsets[slot + 1]
        elif row < released_count and len(offsets):
            starts[index], ends[index] = offsets[row], offsets[row + 1]
        elif row < released_count:
            starts[index], ends[index] = row, row + 1
        width = max(width, ends[index] - starts[index])
    table = np.zeros((len(rows), width), np.int64)
    for index in range(len(rows)):
        for entry in range(starts[index], ends[index]):
            if slots[index]:
                table[index, entry - starts[index]] = slot_labels[entry]
            elif codes[entry] >= 0:
                table[index, entry - starts[index]] = label_of_code[codes[entry]]
    return table


class LiveIds:
    """The map between item ids and rows. Items newer than the release get rows after its last."""

    def __init__(self, released: IdMap) -> None:
        self.released, self.released_count = released, len(released)
        self._is_plain = released.is_plain()
        self._added: list[str] = []
        self._row_of: dict[str, int] = {}
        self._rows_by_fingerprint: dict[int, tuple[int, ...]] = {}
        self._fingerprinted = 0
        """How many of the added ids that holds. It catches up only when a cursor needs it."""

    def __len__(self) -> int:
        return self.released_count + len(self._added)

    def rows(self, ids: Sequence[str]) -> Rows:
        rows = self.released.rows(ids)
        if self._added:
            for index in np.flatnonzero(rows == UNKNOWN).tolist():
                rows[index] = self._row_of.get(ids[index], UNKNOWN)
        return rows

    def known_rows(self, ids: Sequence[str]) -> Rows:
        """The rows of these ids, leaving out any that are unknown."""
        rows = self.rows(ids)
        return rows[rows != UNKNOWN] if ids else rows

    def rows_with(self, fingerprints: Fingerprints) -> Rows:
        """Every row whose id has one of these."""
        rows, by_fingerprint = self.released.rows_with(fingerprints), self._rows_by_fingerprint
        if not self._added:
            return rows
        latest = fingerprints_of(self._added[self._fingerprinted :]).tolist()
        for row, fingerprint in enumerate(latest, self.released_count + self._fingerprinted):
            by_fingerprint[fingerprint] = (*by_fingerprint.get(fingerprint, ()), row)
        self._fingerprinted = len(self._added)
        added = [row for one in fingerprints.tolist() for row in by_fingerprint.get(one, ())]
        return np.append(rows, np.array(added, np.int32))

    def add(self, ids: Sequence[str]) -> Rows:
        """The row of each of these distinct ids, which is a new row if need be."""
        rows = self.rows(ids)
        for index in np.flatnonzero(rows == UNKNOWN).tolist():
            rows[index] = self._row_of[ids[index]] = len(self)
            self._added.append(ids[index])
        return rows

    def ids(self, rows: Iterable[int]) -> list[str]:
        rows, first = [*rows], self.released_count
        released = iter(self.released.ids(row for row in rows if row < first))
        return [next(released) if row < first else self._added[row - first] for row in rows]

    def are_plain_and_released(self, rows: Rows) -> bool:
        """Whether `released` has all their ids, with nothing in them for JSON to escape."""
        return self._is_plain and (not self._added or rows.max(initial=0) < self.released_count)


class Attributes(Columns):
    """The items' attributes, with writes applied.

    `take` gives current values. `column` gives the release's values alone, for filters to match
    once, and is all nulls for a field that is newer than the release.
    """

    def __init__(self, released: Catalogue, types: FieldTypes, ids: LiveIds) -> None:
        self._live_ids, self.ids = ids, released.ids
        self.fields = dict(released.fields)
        self._types: dict[str, FieldType] = {"id": "text", **types}
        """A column that has never had a value has no type, and takes that of its first write."""
        self._columns = {
            name: column for name, column in released.columns.items() if name in self._types
        }
        self._written: dict[str, dict[int, Any]] = {}
        """By field, then by row."""
        self._labels: dict[str, Labels] = {}
        self._released_lengths: dict[str, Floats] = {}

    def write(self, row: int, fields: Mapping[str, WrittenValue], after: int) -> None:
        """Apply those of the fields that were written after that position."""
        for name, written in fields.items():
            if written.position > after and written.value is None and name not in self._types:
                self.fields.setdefault(name, "text")
            elif written.position > after:
                # Another release may have changed the type. A value that cannot follow is missing.
                field_type = self._types.get(name) or narrowest(written.kind)
                value, self._types[name] = fitted(written.value, field_type)
                self.fields[name] = kind_of(field_type)
                self._written.setdefault(name, {})[row] = value
                if name in self._labels:
                    self._labels[name].write(row, value)

    def readable(self) -> list[str]:
        """The fields that are shown unasked, which are all but the vectors."""
        return [name for name, kind in self.fields.items() if kind != "vector"]

    def labels(self, name: str) -> Labels:
        if name not in self._labels:
            if self.fields.get(name) == "vector":
                raise InputError(f"{name!r} is a vector, so no two items share a value of it.")
            self._labels[name] = Labels(name, self.column(name), self._written.get(name, {}))
        return self._labels[name]

    def column(self, name: str) -> pa.Array:
        self.check(name)
        return self._columns[name] if name in self._columns else self._nulls(name, len(self.ids))

    def take(self, name: str, rows: Rows) -> pa.Array:
        """The current values of an attribute, for any rows."""
        self.check(name)
        is_added = rows >= len(self.ids)
        if name == "id" and is_added.any():
            return pa.array(self._live_ids.ids(rows.tolist()), pa.large_string())
        if name in self._columns:
            values = plain_values(self._columns[name].take(pa.array(rows, mask=is_added)))
        else:
            values = self._nulls(name, len(rows))
        if written := self._written.get(name):
            changed = {
                index: written[row] for index, row in enumerate(rows.tolist()) if row in written
            }
            if changed or values.type != arrow_type(self._types[name]):
                return patched(values, [*changed], [*changed.values()], self._types[name])
        return values

    def lengths(self, name: str, rows: Rows) -> Floats:
        """Of a text attribute's current values, in bytes. Unlike `take`, it copies no text."""
        if name not in self._released_lengths:
            coded = pc.dictionary_encode(self.column(name))
            released = pc.binary_length(coded.dictionary).take(coded.indices).fill_null(0)
            self._released_lengths[name] = released.to_numpy().astype(np.float32)
        lengths = values_at(self._released_lengths[name], rows)
        if written := self._written.get(name):
            for index, row in enumerate(rows.tolist()):
                if row in written:
                    lengths[index] = len((written[row] or "").encode())
        return lengths

    def values(self, rows: Rows, names: Sequence[str]) -> list[dict[str, Any]]:
        """The named attributes of each row, with None where one is missing."""
        columns = [self.take(name, rows).to_pylist() for name in names]
        return [*map(dict, map(zip, repeat(names), zip(*columns, strict=True)))]

    def table(self, rows: Rows) -> pa.Table:
        return pa.table({name: self.take(name, rows) for name in self.fields})

    def _nulls(self, name: str, count: int) -> pa.Array:
        return pa.nulls(count, arrow_type(self._types.get(name, "text")))


class RowSubset(Columns):
    """A subset of the rows, as a catalogue of its own for a filter to run on."""

    def __init__(self, attributes: Attributes, rows: Rows) -> None:
        self._attributes, self.rows = attributes, rows
        self.fields = attributes.fields
        self._columns: dict[str, pa.Array] = {}

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def ids(self) -> IdMap:  # type: ignore[override]
        return IdMap.of(pa.chunked_array([self.column("id")]))

    def column(self, name: str) -> pa.Array:
        if name not in self._columns:
            self._columns[name] = self._attributes.take(name, self.rows)
        return self._columns[name]
