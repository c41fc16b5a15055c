"""Applying written values to a table, while each field keeps its type."""

from collections import defaultdict
from collections.abc import Mapping
from shlex import quote
from typing import Any

import msgspec
import pyarrow as pa

from shortlist.build.merge.rows import rows_in
from shortlist.build.merge.values import EXISTS, Unchecked
from shortlist.journal.fields import FieldTypes
from shortlist_index.catalogue.values import (
    ARROW_TYPES,
    FieldType,
    column_type,
    fitted,
    patched,
    widened,
)
from shortlist_index.errors import InputError
from shortlist_models.data.names import spelled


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
            column = pa.nulls(len(table), ARROW_TYPES[field_type])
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
