"""The mapping between string ids and integer rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shortlist_index.arrays import NO_ROWS, Bytes, Offsets, Rows
from shortlist_index.kernels.compiler import kernel, prefetch

UNKNOWN = -1
FINGERPRINT_BYTES = 5

Fingerprints = NDArray[np.int64]
"""Short hashes of ids, the same in every release. One pair of ids in a trillion shares one."""


@dataclass(frozen=True, slots=True)
class IdMap:
    """A hash table from ids to rows and back, held in three arrays that can be memory-mapped.

    Workers share the mapped pages. A dict of 10M ids would cost each of them 1 GB.
    """

    text: Bytes
    """Every id in UTF-8, end to end. Row r's runs from offsets[r] up to offsets[r + 1]."""
    offsets: Offsets
    slots: Rows
    """An open-addressed hash table of rows."""

    @classmethod
    def of(cls, ids: pa.ChunkedArray) -> Self:
        """Map distinct ids to their positions."""
        _, offset_buffer, text_buffer = pa.concat_arrays(
            [pa.array([], pa.large_string()), *ids.cast(pa.large_string()).chunks]
        ).buffers()
        offsets = np.frombuffer(offset_buffer, np.int64, len(ids) + 1)
        text = np.frombuffer(text_buffer, np.uint8, offsets[-1])
        return cls(text, offsets, _fill_slots(text, offsets))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def rows(self, ids: Sequence[str]) -> Rows:
        """The row of each id, or UNKNOWN."""
        if not ids:
            return NO_ROWS
        return _find(self.text, self.offsets, self.slots, _joined(ids), len(ids))

    def known_rows(self, ids: Sequence[str]) -> Rows:
        rows = self.rows(ids)
        return rows[rows != UNKNOWN] if ids else rows

    def rows_with(self, fingerprints: Fingerprints) -> Rows:
        """Every row whose id has one of these."""
        return _rows_with(self.text, self.offsets, self.slots, fingerprints)

    def ids(self, rows: Iterable[int]) -> list[str]:
        text, offsets = self.text.data, self.offsets.data
        return [str(text[offsets[row] : offsets[row + 1]], "utf-8") for row in rows]

    def is_plain(self) -> bool:
        """Whether no id holds a quote, a backslash or a control character."""
        return _count_special(self.text) == 0

    def to_arrow(self) -> pa.Array:
        offsets, text = pa.py_buffer(self.offsets), pa.py_buffer(self.text)
        return pa.LargeStringArray.from_buffers(len(self), offsets, text)


def fingerprints_of(ids: Sequence[str]) -> Fingerprints:
    return _fingerprints(_joined(ids), len(ids))


def _joined(ids: Sequence[str]) -> Bytes:
    return np.frombuffer(b"\xff".join(map(str.encode, ids)), np.uint8)  # UTF-8 has no such byte.


@kernel
def _count_special(text: Bytes) -> int:
    count = 0
    for offset in range(len(text)):
        count += (
            (text[offset] < ord(" ")) | (text[offset] == ord('"')) | (text[offset] == ord("\\"))
        )
    return count


@kernel
def _fingerprint(text: Bytes, start: int, end: int) -> int:
    """Folded FNV-1a. Releases' tables and callers' cursors rest on it, so it must not change."""
    digest = np.uint64(0xCBF29CE484222325)
    for offset in range(start, end):
        digest = (digest ^ np.uint64(text[offset])) * np.uint64(0x100000001B3)
    return np.int64((digest ^ (digest >> np.uint64(32))) & np.uint64(256**FINGERPRINT_BYTES - 1))  # type: ignore[return-value]


@kernel
def _home_slot(text: Bytes, start: int, end: int, slot_count: int) -> int:
    return _fingerprint(text, start, end) & (slot_count - 1)


@kernel
def _fingerprints(joined: Bytes, count: int) -> Fingerprints:
    fingerprints, start = np.empty(count, np.int64), 0
    for position in range(count):
        end = start
        while end < len(joined) and joined[end] != 0xFF:
            end += 1
        fingerprints[position], start = _fingerprint(joined, start, end), end + 1
    return fingerprints


@kernel
def _rows_with(text: Bytes, offsets: Offsets, slots: Rows, fingerprints: Fingerprints) -> Rows:
    """A fingerprint ends in its id's first slot, so the table of ids finds it too."""
    found, last_slot = [], len(slots) - 1
    for fingerprint in fingerprints:
        prefetch(slots, fingerprint & last_slot)
    for fingerprint in fingerprints:
        slot = fingerprint & last_slot
        while slots[slot] != UNKNOWN:
            row = slots[slot]
            if _fingerprint(text, offsets[row], offsets[row + 1]) == fingerprint:
                found.append(row)
            slot = (slot + 1) & last_slot
    return np.array(found, np.int32)


@kernel
def _fill_slots(text: Bytes, offsets: Offsets) -> Rows:
    slot_count = 2
    while slot_count < 2 * len(offsets):
        slot_count *= 2
    slots = np.full(slot_count, UNKNOWN, np.int32)
    for row in range(len(offsets) - 1):
        slot = _home_slot(text, offsets[row], offsets[row + 1], slot_count)
        while slots[slot] != UNKNOWN:
            slot = (slot + 1) & (slot_count - 1)
        slots[slot] = row
    return slots


@kernel
def _id_equals(
    text: Bytes, offsets: Offsets, row: int, joined: Bytes, start: int, end: int
) -> bool:
    if offsets[row + 1] - offsets[row] != end - start:
        return False
    offset = start
    while offset < end and joined[offset] == text[offsets[row] + offset - start]:
        offset += 1
    return offset == end


@kernel
def _find(text: Bytes, offsets: Offsets, slots: Rows, joined: Bytes, count: int) -> Rows:
    """Look up a batch of ids. Each takes three dependent loads, so all are prefetched first."""
    rows, starts = np.empty(count, np.int32), np.zeros(count + 1, np.int64)
    for position in range(count):
        end = starts[position]
        while end < len(joined) and joined[end] != 0xFF:
            end += 1
        starts[position + 1] = end + 1
        rows[position] = _home_slot(joined, starts[position], end, len(slots))
        prefetch(slots, rows[position])
    for home in rows:
        prefetch(offsets, slots[home] + 1)
    for home in rows:
        prefetch(text, offsets[max(slots[home], 0)])
    for position in range(count):
        slot, start, end = np.int64(rows[position]), starts[position], starts[position + 1] - 1
        while slots[slot] != UNKNOWN:
            if _id_equals(text, offsets, slots[slot], joined, start, end):
                break
            slot = (slot + 1) & (len(slots) - 1)
        rows[position] = slots[slot]
    return rows
