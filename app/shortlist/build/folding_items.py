"""An items file against the API's writes: a write stands until the file's value changes."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.journal.entries import ItemState, Written
from shortlist.journal.snapshot import Snapshot
from shortlist.release import Release
from shortlist_index.arrays import Rows
from shortlist_index.catalogue.filters import FieldKind, field_kind
from shortlist_index.catalogue.values import ARROW_TYPES, conformed, patched
from shortlist_models.data.dataset import Dataset

FILE_VALUES = "file_values.json"

FileValues = dict[str, dict[str, tuple[Any, int]]]
"""For each written field of each item: what the file said, and up to what position it has won.

The field `id` stands for whether the item exists.
"""


def fold_items(
    base: Dataset,
    snapshot: Snapshot,
    named: pa.Array,
    previous: Release | None,
    is_from_files: bool,
    as_of: int | None,
) -> tuple[pa.Table, Rows, FileValues]:
    """The items, with any that events `named`; the lines of those that are absent; the record."""
    ids = pa.array([state.id for state in snapshot.items], pa.string())
    earlier, in_file, was_in_file = {}, None, None
    if previous and previous.about.lineage.journal in (snapshot.identity, None):
        earlier = read_file_values(previous.folder)
        was_in_file = _values_of(previous.items.table(), ids)
    if is_from_files:
        in_file = _values_of(base.items, ids)

    record: FileValues = {}
    standing: dict[str, dict[str, Written]] = {}
    presence: dict[str, bool] = {}
    for at, state in enumerate(snapshot.items):
        judged = record[state.id] = {}
        for name, write in {"id": state.present, **state.fields}.items():
            before, won = earlier.get(state.id, {}).get(name) or (_get(was_in_file, at, name), 0)
            now = before if in_file is None else in_file[at].get(name)
            has_changed = was_in_file is not None and now != before
            is_newer = (
                as_of is not None and as_of > write.time and (now is not None or name != "id")
            )
            judged[name] = now, snapshot.position if has_changed or is_newer else won
        standing[state.id], presence[state.id] = _standing(state, judged)

    items = with_values(base.items, pa.concat_arrays([ids, named.cast(pa.string())]), standing)
    is_absent = np.isin(np.arange(len(items)), base.absent)
    is_absent[pc.index_in(ids, items["id"].combine_chunks()).to_numpy()] = [
        not it for it in presence.values()
    ]
    return items, np.flatnonzero(is_absent).astype(np.int32), record


def read_file_values(folder: Path) -> FileValues:
    return msgspec.json.decode((folder / FILE_VALUES).read_bytes(), type=FileValues)


def with_values(
    table: pa.Table, needed: pa.Array, values: Mapping[str, Mapping[str, Written]]
) -> pa.Table:
    """Append the needed ids that it lacks, and then set the written values."""
    needed = pc.unique(needed)
    missing = needed.filter(pc.invert(pc.is_in(needed, table["id"].combine_chunks())))
    table = pa.concat_tables([table, pa.table({"id": missing})], promote_options="default")
    lines = pc.index_in(pa.array([*values], pa.string()), table["id"].combine_chunks()).to_pylist()
    by_field: dict[str, dict[int, Written]] = defaultdict(dict)
    for line, fields in zip(lines, values.values(), strict=True):
        for name, written in fields.items():
            by_field[name][line] = written
    columns = {name: table[name].combine_chunks() for name in table.column_names}
    for name, writes in sorted(by_field.items()):
        kind: FieldKind = min(writes.values(), key=lambda it: it.position).kind
        kind = field_kind(columns[name].type) if name in columns else kind
        column = columns[name] if name in columns else pa.nulls(len(table), ARROW_TYPES[kind])
        new = [conformed(it.value, kind) for it in writes.values()]
        columns[name] = patched(column, [*writes], new, kind)
    return pa.table(columns)


def _standing(
    state: ItemState, judged: Mapping[str, tuple[Any, int]]
) -> tuple[dict[str, Written], bool]:
    """The writes that the file has not overruled, and whether the item exists."""
    in_file, won = judged["id"]
    if state.present.position <= won and not state.present.value:  # The file brought it back whole.
        return {}, in_file is not None
    fields = {name: it for name, it in state.fields.items() if it.position > judged[name][1]}
    return fields, state.present.value if state.present.position > won else in_file is not None


def _values_of(items: pa.Table, ids: pa.Array) -> list[dict[str, Any]]:
    """As JSON would give them back. All are None for an id that is not there."""
    rows = items.take(pc.index_in(ids, items["id"].combine_chunks())).to_pylist()
    return msgspec.to_builtins(rows)


def _get(rows: list[dict[str, Any]] | None, at: int, name: str) -> Any:
    return rows[at].get(name) if rows else None
