"""Choosing, for each field, between the value in a file and the one written through the API.

A dated file is compared with each write by time. An undated one wins where it has changed since the
previous file, unless its new value only echoes a write that has been superseded since then.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from shlex import quote
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from shortlist.build.merge.rows import rows_in
from shortlist.journal.fields import FieldTypes
from shortlist.journal.records import WrittenValue, value_fingerprint
from shortlist.journal.snapshot import Snapshot
from shortlist.release import Release
from shortlist_index.arrays import Rows
from shortlist_index.catalogue.catalogue import Catalogue, plain_values
from shortlist_index.catalogue.values import (
    FieldType,
    Subject,
    arrow_type,
    column_type,
    fitted,
    kind_of,
    patched,
    widened,
)
from shortlist_index.errors import InputError
from shortlist_models.data.dataset import Dataset
from shortlist_models.data.names import spelled

EXISTS = "id"
"""The name under which an item's existence is compared, as if it were a field."""

Values = dict[str, Any]


class Unchecked(NamedTuple):
    """A value that a journal of format 1 took. If it cannot fit, it is left out, as it was then."""

    value: Any


class Comparison(NamedTuple):
    """The state of one written field's comparison with the files."""

    file_value: Any = None
    """Its value in the latest file that had it. For EXISTS, None if no file has listed the item."""
    overruled: int = 0
    """The position up to which writes to it have lost to a file."""


class TableRecord(msgspec.Struct, frozen=True):
    """What a release remembers of its items file, or of its users file."""

    position: int = 0
    """The journal's, when that file was merged."""
    comparisons: dict[str, dict[str, Comparison]] = {}
    """By item id, or by the digest of a user's id, and then by field."""


class Conflict(NamedTuple):
    """The written values of one item or user, beside its values in the file and the release."""

    id: str
    key: str
    """Its key in `TableRecord.comparisons`."""
    salt: str
    """What the journal hashed its superseded values with."""
    written: Mapping[str, WrittenValue]
    in_file: Values
    """A file says nothing of the columns that it lacks."""
    in_release: Values | None
    """Where nothing had been written, this is what the previous file said."""


def item_conflicts(
    snapshot: Snapshot, given: Dataset | None, live: Release | None
) -> list[Conflict]:
    ids = [item.id for item in snapshot.items]
    in_file, in_release = _in_file(given, "items", ids), _in_release(live, "items", ids)
    return [
        Conflict(item.id, item.id, item.id, {EXISTS: item.present, **item.fields}, now, before)
        for item, now, before in zip(snapshot.items, in_file, in_release, strict=True)
    ]


def user_conflicts(
    snapshot: Snapshot, given: Dataset | None, live: Release | None
) -> list[Conflict]:
    users = {user.id: user for user in snapshot.people if user.id and user.fields}
    in_file, in_release = _in_file(given, "users", [*users]), _in_release(live, "users", [*users])
    return [
        Conflict(user_id, user.digest, user.salt, user.fields, now, before)
        for (user_id, user), now, before in zip(users.items(), in_file, in_release, strict=True)
    ]


def standing_writes(
    conflicts: Sequence[Conflict],
    earlier: TableRecord,
    snapshot: Snapshot,
    types: FieldTypes,
    as_of: int | None,
) -> tuple[dict[str, Values], dict[str, dict[str, Comparison]]]:
    """By id, the written values that no file has overruled. Also the comparisons to remember."""
    superseded = snapshot.superseded_after(earlier.position)

    def compare(conflict: Conflict, name: str, write: WrittenValue) -> Comparison:
        first = Comparison((conflict.in_release or {}).get(name))
        before = earlier.comparisons.get(conflict.key, {}).get(name, first)
        now, old = conflict.in_file.get(name), before.file_value
        if name not in conflict.in_file or (name == EXISTS and not now and old is None):
            return before
        if as_of is not None:
            return Comparison(now, snapshot.position if as_of > write.time else 0)
        if name == EXISTS:
            # A file that lists a deleted item may only be stale, and the item may be recalled.
            has_changed = write.value is not False and now != bool(old)
            fingerprint = value_fingerprint(conflict.salt, name, now, "boolean")
        else:
            kind = kind_of(types.get(name, "text"))
            fingerprint = value_fingerprint(conflict.salt, name, now, kind)
            has_changed = fingerprint != value_fingerprint(conflict.salt, name, old, kind)
        is_news = has_changed and conflict.in_release is not None and fingerprint not in superseded
        return Comparison(now, snapshot.position if is_news else before.overruled)

    standing, comparisons = {}, {}
    for conflict in conflicts:
        compared = {
            name: compare(conflict, name, write) for name, write in conflict.written.items()
        }
        values = {
            name: write.value if write.is_checked or name == EXISTS else Unchecked(write.value)
            for name, write in conflict.written.items()
            if write.position > compared[name].overruled
        }
        if values.get(EXISTS) and compared[EXISTS].file_value is False:
            # Only the write keeps this item, so it keeps the values that its last file gave it.
            values = (conflict.in_release or {}) | values
        standing[conflict.id], comparisons[conflict.key] = values, compared
    return standing, comparisons


def absent_items(base: Dataset, standing: Mapping[str, Values]) -> Rows:
    exists = {item_id: values.get(EXISTS) for item_id, values in standing.items()}
    decided = {item_id: value for item_id, value in exists.items() if value is not None}
    is_present = ~np.isin(np.arange(len(base.items)), base.absent)
    is_present[rows_in(base.items, pa.array([*decided], pa.string()))] = [*decided.values()]
    return np.flatnonzero(~is_present).astype(np.int32)


def _in_file(given: Dataset | None, subject: Subject, ids: Sequence[str]) -> list[Values]:
    if given is None or not ids:
        return [{} for _ in ids]
    # With no items file, the log's own columns describe the items.
    listed = given.listed_users if subject == "users" else given.listed_items or None
    file = getattr(given, subject).slice(0, listed)
    rows = rows_in(file, pa.array(ids, pa.string()))
    values = _values_at({name: file[name].combine_chunks() for name in file.column_names}, rows)
    if subject == "items" and listed:
        for found, row in zip(values, rows.tolist(), strict=True):
            found[EXISTS] = row >= 0
    return values


def _in_release(live: Release | None, subject: Subject, ids: Sequence[str]) -> list[Values | None]:
    if live is None:
        return [None for _ in ids]
    catalogue: Catalogue = getattr(live, subject)
    rows = catalogue.ids.rows(ids)
    values = _values_at(catalogue.columns, rows)
    if subject == "items":
        for found, row in zip(values, rows.tolist(), strict=True):
            if row >= 0 and live.item_lines[row] < live.metadata.lineage.listed_items:
                found[EXISTS] = True
    return [*values]


def _values_at(columns: Mapping[str, pa.Array], rows: Rows) -> list[Values]:
    """As JSON would give them back. A negative row has none."""
    taken = {name: plain_values(column.take(rows[rows >= 0])) for name, column in columns.items()}
    found = iter(msgspec.to_builtins(pa.table(taken).to_pylist()))
    values: list[Values] = [next(found) if row >= 0 else {} for row in rows.tolist()]
    for fields in values:
        fields.pop("id", None)
    return values


def typed_table(
    table: pa.Table,
    standing: Mapping[str, Mapping[str, Any]],
    known: FieldTypes,
    chosen: FieldTypes,
) -> tuple[pa.Table, dict[str, FieldType]]:
    """The table with the standing writes, which are by id, and the type of every field."""
    names, types = {*known, *table.column_names[1:]}, dict(known)
    for name, field_type in chosen.items():
        if spelled(name, names) in names:
            types[spelled(name, names)] = field_type
    written: dict[str, dict[str, Any]] = defaultdict(dict)
    for row_id, values in standing.items():
        for name in values.keys() - {EXISTS}:
            written[name][row_id] = values[name]

    columns = {name: table[name].combine_chunks() for name in table.column_names}
    for name in dict.fromkeys([*table.column_names[1:], *sorted(written)]):
        column = columns[name] if name in columns else pa.nulls(len(table), pa.string())
        found = column_type(column)
        if not (settled := types.get(name) or found):
            continue
        field_type, values = settled, written[name]
        if found and (wider := widened(field_type, found)):
            field_type = wider
        else:  # The column is empty or of another type, so its own values are converted too.
            filled = table.filter(column.is_valid())
            own = msgspec.to_builtins(column.drop_null().to_pylist())
            values = dict(zip(filled["id"].to_pylist(), own, strict=True)) | values
            column = pa.nulls(len(table), arrow_type(field_type))
        fitting, types[name] = _fitting(values, name, field_type)
        rows = rows_in(table, pa.array([*values], pa.string())).tolist() if values else []
        columns[name] = patched(column, rows, fitting, types[name])
    return pa.table(columns), types


def _fitting(
    values: Mapping[str, Any], name: str, field_type: FieldType
) -> tuple[list[Any], FieldType]:
    fitting = []
    for row_id, value in values.items():
        is_unchecked = isinstance(value, Unchecked)
        stored, field_type = fitted(value.value if is_unchecked else value, field_type)
        if stored is None and value is not None and not is_unchecked:
            raise InputError(
                f"The field {name!r} has the type {field_type}, which cannot hold the value "
                f"{value!r:.60} of {row_id!r}. Put another value there, or change the type on "
                f"purpose with --field-type {quote(f'{name}=text')}."
            )
        fitting.append(stored)
    return fitting, field_type
