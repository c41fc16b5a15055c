"""The items and the users, as Arrow tables."""

import re
from collections.abc import Mapping
from pathlib import Path

import pyarrow as pa

from shortlist_index.catalogue.values import FieldType
from shortlist_index.errors import InputError
from shortlist_models.data.names import USUAL_NAMES, Role, plain
from shortlist_models.data.options import ReadOptions
from shortlist_models.data.report import TableReport
from shortlist_models.data.sheet import Sheet
from shortlist_models.data.values import typed

TYPE_NAMES = {
    pa.string(): "text",
    pa.int64(): "integer",
    pa.float64(): "number",
    pa.bool_(): "boolean",
    pa.timestamp("us", "UTC"): "time",
    pa.list_(pa.string()): "list",
}
UNNAMED = re.compile(r"|Unnamed: \d+|__index_level_\d+__")
"""A row index, or what follows a trailing separator."""


def read_table(
    sheet: Sheet,
    path: Path,
    noun: str,
    log_column: str | None,
    options: ReadOptions,
    known: Mapping[str, FieldType],
) -> tuple[pa.Table, TableReport]:
    """Read an items or users file, keeping its order. `noun` is "item" or "user"."""
    specific, vague = USUAL_NAMES[noun]
    usual = [specific | {"id"}, vague]
    if log_column:
        usual.insert(plain(log_column) in vague, {plain(log_column)})
    given = options.item_id_col if noun == "item" else options.user_id_col
    role = Role(f"{noun} id", f"--{noun}-id-col", given, usual)
    file = sheet.open(path, [role])
    id_title = str(role.find(file.header, file.name))
    others = [title for title in file.header if title != id_title and not UNNAMED.fullmatch(title)]
    if twice := [title for title in others if others.count(title) > 1]:
        raise InputError(f"{file.name} has two columns named {twice[0]!r}. Rename one.")
    attributes = {f"field{index}": title for index, title in enumerate(others)}
    sheet.append(file, {"id": id_title, **attributes})

    sheet.settle_ids("id")
    (last,) = sheet.select("coalesce(max(rowid), 0)", "id NOT NULL")
    has_gap = " OR ".join(f"{column} IS NULL" for column in sheet.titles)
    reasons = {
        "empty row": sheet.is_empty_row,
        "repeated header": sheet.is_header_row,
        "total row": f"rowid = {last} AND lower(id) IN ('total', 'grand total') AND ({has_gap})",
    }
    skipped = {reason: sheet.select("count(*)", test)[0] for reason, test in reasons.items()}
    kept = f"({' OR '.join(reasons.values())}) IS NOT TRUE"
    sheet.refuse("id", f"id IS NULL AND {kept}", f"is empty. Give the {noun} an id, or remove it.")
    if sheet.select("count(id) > count(DISTINCT id)", kept)[0]:
        firsts = f"SELECT min(rowid) FROM {sheet.table} GROUP BY id"
        problem = f"is also the id of an earlier row. Keep one row for each {noun}."
        sheet.refuse("id", f"{kept} AND rowid NOT IN ({firsts})", problem)
    values = ", ".join(["id", *(typed(sheet, column, options, known) for column in attributes)])
    query = f"SELECT {values} FROM {sheet.table} WHERE {kept} ORDER BY rowid"
    rows = sheet.db.sql(query).to_arrow_table()
    if noun == "item" and not len(rows):
        raise InputError(f"{file.name} has a header but no rows. Add the items.")
    table = with_titles(rows, others)
    return table, describe(table, id_title, {reason: n for reason, n in skipped.items() if n})


def with_titles(table: pa.Table, titles: list[str]) -> pa.Table:
    """Name the attributes as the file does; `id` is taken. Lists get Arrow's usual type."""
    names = ["id", *("id_" if title == "id" else title.strip() for title in titles)]
    types = [pa.list_(pa.string()) if pa.types.is_list(t) else t for t in table.schema.types]
    return table.rename_columns(names).cast(pa.schema(zip(names, types, strict=True)))


def describe(table: pa.Table, id_column: str | None, skipped: dict[str, int]) -> TableReport:
    attributes = {field.name: TYPE_NAMES[field.type] for field in list(table.schema)[1:]}
    return TableReport(len(table), id_column, attributes, skipped)
