"""One attribute's values as integers, so that a cap counts them without touching their text."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shortlist.state.growing import grown
from shortlist_index.arrays import NO_ROWS, Rows
from shortlist_index.compiled import kernel

Hashes = NDArray[np.int64]
LabelTable = np.ndarray[tuple[int, int], np.dtype[np.int64]]
"""A line for each row, with a label for each of its values, and then zeros."""


class Labels:
    """A label is a hash of the attribute's name and a value, and is never zero."""

    def __init__(self, name: str, released: pa.Array, written: Mapping[int, Any]) -> None:
        self._name, self._released_count = name, len(released)
        self._offsets: Rows = NO_ROWS
        if pa.types.is_list(released.type):
            self._offsets, released = released.offsets.to_numpy(), released.values
        if pa.types.is_timestamp(released.type):
            released = released.view(pa.int64())
        coded = pc.dictionary_encode(released)
        self._codes: Rows = pc.fill_null(coded.indices, -1).to_numpy()
        self._of_code = np.fromiter(map(self._label, coded.dictionary.to_pylist()), np.int64)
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
        released = self._released_count, self._offsets, self._codes, self._of_code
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
    of_code: Hashes,
    slot_of_row: Rows,
    slot_offsets: Rows,
    slot_labels: Hashes,
) -> LabelTable:
    """With no `offsets`, each released row has one code."""
    slots, starts, ends = np.zeros((3, len(rows)), np.int32)
    width = 0
    for at, row in enumerate(rows):
        slot = slots[at] = slot_of_row[row] if row < len(slot_of_row) else 0
        if slot:
            starts[at], ends[at] = slot_offsets[slot], slot_offsets[slot + 1]
        elif row < released_count and len(offsets):
            starts[at], ends[at] = offsets[row], offsets[row + 1]
        elif row < released_count:
            starts[at], ends[at] = row, row + 1
        width = max(width, ends[at] - starts[at])
    table = np.zeros((len(rows), width), np.int64)
    for at in range(len(rows)):
        for place in range(starts[at], ends[at]):
            if slots[at]:
                table[at, place - starts[at]] = slot_labels[place]
            elif codes[place] >= 0:
                table[at, place - starts[at]] = of_code[codes[place]]
    return table
