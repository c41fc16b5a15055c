"""The items and the users, as Arrow tables."""

import re
from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa

from shortlist_index.catalogue.values import MAX_FIELDS, FieldType, vector_type
from shortlist_index.errors import InputError
from shortlist_models.data.delimited_file import DelimitedFile
from shortlist_models.data.layouts import ITEMS, layout_of
from shortlist_models.data.names import TYPE_SUFFIX, UNNAMED, USUAL_NAMES, Role, plain
from shortlist_models.data.report import TableReport
from shortlist_models.data.sheet import Sheet
from shortlist_models.data.sources import Source
from shortlist_models.data.values import typed

TYPE_NAMES = {
    pa.string(): "text",
    pa.int64(): "integer",
    pa.float64(): "number",
    pa.bool_(): "boolean",
    pa.timestamp("us", "UTC"): "time",
    pa.list_(pa.string()): "list",
}
HANDLES = ("handle", "urlhandle")
"""Shopify's ids, which have a row for each variant and each image of a product."""
VARIANT_IDS = ("variantsku", "sku")
_OF_EACH_VARIANT = re.compile(r"option\dvalue|(variant)?(sku|barcode)")
_STOCK = re.compile("(variant)?inventory(qty|quantity)")


def read_table(
    sheet: Sheet,
    source: Source,
    noun: str,
    log_column: str | None,
    known: Mapping[str, FieldType],
) -> tuple[pa.Table, TableReport]:
    """Read an items or users file, keeping its order. `noun` is "item" or "user"."""
    options, (specific, vague) = sheet.options, USUAL_NAMES[noun]
    given = options.item_id_col if noun == "item" else options.user_id_col
    role = Role(f"{noun} id", f"--{noun}-id-col", given, [specific | {"id"}, vague, {*HANDLES}])
    file = sheet.open(source, [_like_the_log(role, log_column, vague)])
    layout = layout_of(file.header, ITEMS)
    role = _like_the_log(layout.applied_to(role), log_column, vague)
    if isinstance(file, DelimitedFile) and not file.has_header and given is None:
        role = replace(role, given="1")
    id_title = str(role.find(file.header, file.name))
    if file.is_list(id_title):
        raise InputError(f"{file.name}: {id_title!r} is a list. Name the id with {role.option}.")
    sheet.comma_lists = {*map(plain, layout.comma_lists.split(","))}
    others = [title for title in file.header if title != id_title and not UNNAMED.fullmatch(title)]
    if len(others) > MAX_FIELDS:
        raise InputError(
            f"{file.name} has {len(others):,} columns beside the id, and the limit is {MAX_FIELDS} "
            "fields. Export only those that you need, and an embedding as one column of lists."
        )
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
    firsts = f"SELECT min(rowid) FROM {sheet.table} GROUP BY id"
    if plain(id_title) in HANDLES:
        _gather_variants(sheet)
        reasons["further variant"] = f"id NOT NULL AND rowid NOT IN ({firsts})"
    skipped = {reason: sheet.select("count(*)", test)[0] for reason, test in reasons.items()}
    kept = f"({' OR '.join(reasons.values())}) IS NOT TRUE"
    sheet.refuse("id", f"id IS NULL AND {kept}", f"is empty. Give the {noun} an id, or remove it.")
    if sheet.select("count(id) > count(DISTINCT id)", kept)[0]:
        problem = f"is also the id of an earlier row. Keep one row for each {noun}."
        sheet.refuse("id", f"{kept} AND rowid NOT IN ({firsts})", problem)
    values = ", ".join(["id", *(typed(sheet, column, options, known) for column in attributes)])
    query = f"SELECT {values} FROM {sheet.table} WHERE {kept} ORDER BY rowid"
    rows = sheet.db.sql(query).to_arrow_table()
    if noun == "item" and not len(rows):
        raise InputError(f"{file.name} has a header but no rows. Add the items.")
    table = with_titles(rows, others)
    return table, describe(table, id_title, {reason: n for reason, n in skipped.items() if n})


def _like_the_log(role: Role, log_column: str | None, vague: set[str]) -> Role:
    """The name of the log's column comes first, unless it is as vague as `item`."""
    if not log_column:
        return role
    usual = [*role.usual]
    place = usual.index(vague) if plain(log_column) in vague else 0
    usual[place:place] = [{plain(log_column)}, {plain(log_column.rpartition(".")[2])}]
    return replace(role, usual=usual)


def _gather_variants(sheet: Sheet) -> None:
    """Give each row the values of its whole product: lists of options and SKUs, and total stock."""
    values = {}
    for column, title in [*sheet.titles.items()][1:]:
        if _OF_EACH_VARIANT.fullmatch(plain(title)):  # Shopify guards a SKU with an apostrophe.
            each = f"list(ltrim({column}, chr(39))) FILTER ({column} NOT NULL) OVER whole"
            value = f"to_json(list_sort(list_distinct({each})))::VARCHAR"
        elif _STOCK.fullmatch(plain(title)):
            value = f"(sum(any_number({column})) OVER whole)::VARCHAR"
        else:
            value = f"first_value({column} IGNORE NULLS) OVER whole"
        values[column] = value
    sheet.rewrite_by_group("id", values)


def with_titles(table: pa.Table, titles: list[str]) -> pa.Table:
    """Name the attributes as the file does; `id` is taken. Lists get Arrow's usual type."""
    names = [TYPE_SUFFIX.sub("", title.strip()) for title in titles]
    names = ["id", *("id_" if name == "id" else name for name in names)]
    types = map(_usual_type, table.schema.types)
    return table.rename_columns(names).cast(pa.schema(zip(names, types, strict=True)))


def describe(table: pa.Table, id_column: str | None, skipped: dict[str, int]) -> TableReport:
    attributes = {field.name: _type_name(field.type) for field in list(table.schema)[1:]}
    return TableReport(len(table), id_column, attributes, skipped)


def _usual_type(given: pa.DataType) -> pa.DataType:
    if pa.types.is_fixed_size_list(given):
        return pa.list_(pa.float32(), given.list_size)
    return pa.list_(pa.string()) if pa.types.is_list(given) else given


def _type_name(given: pa.DataType) -> str:
    return vector_type(given.list_size) if pa.types.is_fixed_size_list(given) else TYPE_NAMES[given]
