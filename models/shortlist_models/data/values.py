"""Type inference for columns of text. Each function studies a whole column and returns SQL."""

import re
import shlex
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, get_args

import duckdb

from shortlist_index.catalogue.filters import FieldKind
from shortlist_index.catalogue.values import FieldType, kind_of, narrowest, width_of
from shortlist_index.errors import InputError
from shortlist_models.data.delimited_file import DelimitedFile
from shortlist_models.data.names import TYPE_SUFFIX, plain, spelled
from shortlist_models.data.options import ReadOptions
from shortlist_models.data.sheet import Sheet
from shortlist_models.data.sql import first_line, literal
from shortlist_models.data.vector_column import holds_vectors, vectors

MACROS = Path(__file__).with_name("values.sql")
TIME_UNITS = {
    "s": "from_micros(round({} * 1e6))",
    "ms": "from_micros(round({} * 1e3))",
    "us": "from_micros(round({}))",
    "ns": "from_micros(round({} / 1e3))",
    "excel": "from_serial({})",
}
DATED = re.compile(
    "^date|(date|timestamp|(published|created|updated|modified|released|added|listed|expires)"
    "(at|on|time)?)$"
)
"""Columns in which a number may be a time."""
PROSE = re.compile("title|name|description")
"""Columns in which `|` is punctuation."""
PRICED = re.compile("(price|cost)$")
"""Columns that are numbers if any cell is one."""
_NO_TYPES: Mapping[str, FieldType] = MappingProxyType({})


def chosen_types(options: ReadOptions) -> dict[str, FieldType]:
    """The types that the options give to fields on purpose."""
    for name, kind in options.field_types.items():
        if kind not in get_args(FieldKind):
            choices = ", ".join(get_args(FieldKind))
            raise InputError(f"--field-type {name}={kind} must end in one of: {choices}.")
    texts = {spelled(name, options.field_types): "text" for name in options.text_cols}
    embeddings = {spelled(name, options.field_types): "vector" for name in options.vector_cols}
    chosen: dict[str, Any] = {**texts, **embeddings, **options.field_types}
    return {name: narrowest(kind) for name, kind in chosen.items()}


def typed(
    sheet: Sheet, column: str, options: ReadOptions, known: Mapping[str, FieldType] = _NO_TYPES
) -> str:
    """Read a column as its field's type, or else by its look. A stray value is an error."""
    title, on_purpose = sheet.titles[column].strip(), chosen_types(options)
    chosen = on_purpose.get(spelled(title, on_purpose))
    if chosen == "text":
        return column
    field_type = chosen or known.get(spelled(title, known))
    if kind_of(field_type) == "vector" if field_type else holds_vectors(sheet, column):
        return vectors(sheet, column, width_of(field_type or "vector"))
    sheet.db.execute(f"""CREATE OR REPLACE TABLE cells AS
        SELECT cell, n, kind_of(cell) AS kind FROM (SELECT {column} AS cell, count(*) AS n
            FROM {sheet.table} WHERE ({sheet.is_header_row}) IS NOT TRUE GROUP BY cell)
        WHERE NOT means_missing(cell)""")
    if field_type in (None, "list") and (separator := _list_separator(sheet, title)):
        return f"as_list(replace({column}, '{separator}', '|'))"
    may_be_time = field_type == "time" if field_type else DATED.search(plain(title))
    if may_be_time and (value := _counted_time(sheet, column)):
        return f"{value}::TIMESTAMPTZ"
    look = _kind(sheet, plain(title))
    kind = kind_of(field_type) if field_type else look
    problem = (
        f"is not a {kind}, as the rest of the column is. "
        f"Fix or empty the cell, or pass --text-cols {title!r}."
    )
    if field_type:
        change = shlex.quote(f"{title}={'text' if look == kind else look}")
        problem = (
            f"does not suit this field, whose type is {field_type}. Fix or empty the cell, or "
            f"change the type on purpose with --field-type {change}."
        )
    if misfit := _misfit(kind, look, field_type):
        sheet.refuse(column, f"{column} IN (SELECT cell FROM cells WHERE {misfit})", problem)
    if kind == "text":
        return column
    if kind == "time":
        return _time_attribute(sheet, column, options)
    return _numbers(sheet, column, options) if kind == "number" else f"as_{kind}({column})"


def _list_separator(sheet: Sheet, title: str) -> str | None:
    """Where the file's layout says that a column is a list."""
    if title.endswith("_seq") and TYPE_SUFFIX.search(title) and not PROSE.search(plain(title)):
        return " "
    return "," if plain(title) in sheet.comma_lists else None


def _misfit(kind: str, look: str, field_type: FieldType | None) -> str | None:
    """SQL that marks the rows of `cells` that a column of that kind cannot hold."""
    if kind == "text":  # As one text, "new|recalled" would slip past a filter on "recalled".
        return "kind = 'list' OR contains(cell, '|')" if look == "list" else None
    if kind == "number" and field_type in ("integer", "long integer"):
        has_long = "true" if field_type == "long integer" else "bool_or(is_long_integer(cell))"
        return f"""CASE WHEN (SELECT {has_long} FROM cells LIMIT 1) THEN as_integer(cell) IS NULL
            ELSE kind != 'number' END"""
    return {"list": None, "boolean": "as_boolean(cell) IS NULL"}.get(kind, f"kind != '{kind}'")


def _numbers(sheet: Sheet, column: str, options: ReadOptions) -> str:
    if sheet.db.sql("FROM cells WHERE is_long_integer(cell) LIMIT 1").fetchall():
        return f"as_integer({column})"  # A double would round them.
    value = number(sheet, column, options)
    ((is_whole,),) = sheet.db.sql(f"""SELECT bool_and(x % 1 = 0 AND abs(x) < 2^53)
        FROM (SELECT {value} AS x FROM cells AS _({column}))""").fetchall()
    return f"{value}::BIGINT" if is_whole else value


def _counted_time(sheet: Sheet, column: str) -> str | None:
    """Read a spreadsheet's day numbers, or epoch times, if every cell gives a likely date so."""
    ((are_days, are_epochs),) = sheet.db.sql("""SELECT bool_and(may_count_days(cell) IS TRUE),
        bool_and((count_in(cell) > 1e7 AND year(as_time(cell, false)) < 2101) IS TRUE)
        FROM cells""").fetchall()
    if are_days:
        return f"from_serial(count_in({column}))"
    return f"as_time({column}, false)" if are_epochs else None


def _kind(sheet: Sheet, name: str) -> str:
    """The kind that the table `cells` is meant to have, allowing for a few strays."""
    kinds = sheet.db.sql("SELECT kind, sum(n), count(*) FROM cells GROUP BY 1").fetchall()
    rows = Counter({kind: count for kind, count, _ in kinds})
    total, distinct = rows.total(), sum(count for *_, count in kinds)
    ((is_flag, piped, has_decimals, is_fixed_width),) = sheet.db.sql("""SELECT
        bool_and(as_boolean(cell) NOT NULL), sum(n) FILTER (contains(cell, '|')),
        bool_or(kind = 'number' AND regexp_matches(cell, '[.,]')),
        min(length(cell)) = max(length(cell)) FROM cells""").fetchall()
    if is_flag and (rows["boolean"] or (rows["text"] and distinct > 1)):
        return "boolean"
    is_piped = piped and not PROSE.search(name) and (10 * piped >= total or 2 * distinct <= total)
    if is_piped or 2 * rows["list"] > total:
        return "list"
    if rows["number"] and PRICED.search(name) and not rows["code"]:
        return "number"
    if rows["code"] and not has_decimals and (is_fixed_width or 10 * rows["code"] >= total):
        return "text"
    # Digits alone may be references, such as 536365 among a few C536379. Decimals are amounts.
    nearly_all = (0.9 if has_decimals else 0.99) * total
    for kind, fitting, fitting_distinct in kinds:
        # Yes and No are also plain words, as among the values of a product's options.
        is_nearly_pure = distinct - fitting_distinct <= 3 and kind != "boolean"
        has_few_strays = is_nearly_pure or fitting >= nearly_all
        if kind in ("boolean", "number", "time") and 2 * fitting > total and has_few_strays:
            return str(kind)
    return "text"


def number(sheet: Sheet, column: str, options: ReadOptions) -> str:
    """Settle the decimal mark. The SQL gives a double, or NULL for what is no number."""
    if options.decimal not in (None, ".", ","):
        raise InputError(f"--decimal is {options.decimal!r}, but must be '.' or ','.")
    point, comma = f"with_point({column})", f"with_comma({column})"
    ((only_point, only_comma, either, has_commas),) = sheet.db.sql(f"""SELECT
        bool_or(point NOT NULL AND comma IS NULL), bool_or(comma NOT NULL AND point IS NULL),
        bool_or(point != comma), bool_or(contains({column}, ','))
        FROM (SELECT *, {point} AS point, {comma} AS comma
            FROM (SELECT DISTINCT {column} FROM {sheet.table}))""").fetchall()
    is_comma = only_comma and not only_point
    if either and only_point == only_comma:
        is_in_doubt = has_commas or _may_use_decimal_commas(sheet)
        if is_in_doubt and options.decimal is None:
            problem = "could have decimals or thousands. Pass --decimal '.' or --decimal ','."
            sheet.refuse(column, f"{point} != {comma}", problem)
        is_text = any(isinstance(file, DelimitedFile) for file in sheet.files)
        is_comma = options.decimal == "," and (has_commas or is_text)
    if is_comma:
        return f"coalesce(plain_number(translate({column}, ',.', '.,')), {comma})"
    return f"coalesce(plain_number({column}), {point}, {comma})"


def _may_use_decimal_commas(sheet: Sheet) -> bool:
    """Judge by the separator, or else by any cell of any column."""
    if any(
        isinstance(file, DelimitedFile) and file.dialect.separator == ";" for file in sheet.files
    ):
        return True
    test = r"regexp_matches(concat_ws('|', *COLUMNS(*)), '(^|\|) *-?[\d.]+,\d\d? *(\||$)')"
    return sheet.count_in_files(lambda file: test if isinstance(file, DelimitedFile) else None) > 0


def event_time(sheet: Sheet, column: str, options: ReadOptions) -> str:
    """The SQL gives a timestamp in UTC, or NULL for what is no time."""
    if options.time_format in TIME_UNITS:
        return TIME_UNITS[options.time_format].format(f"count_in({column})")
    if options.time_format is None:
        days = f"may_count_days({column})"  # Any other value ends the search.
        others = f"""FROM {sheet.table} WHERE NOT means_missing({column})
            AND ({days} OR {sheet.is_header_row}) IS NOT TRUE LIMIT 1"""
        if not sheet.db.sql(others).fetchall():
            problem = "could count days or seconds. Pass --time-format excel or --time-format s."
            sheet.refuse(column, days, problem)
    return _calendar_time(sheet, column, options)


def _time_attribute(sheet: Sheet, column: str, options: ReadOptions) -> str:
    value = _calendar_time(sheet, column, options)
    sheet.refuse(
        column,
        f"{column} IN (SELECT cell FROM cells) AND {value} IS NULL",
        f"is not a real date. Fix it, or pass --text-cols {sheet.titles[column]!r}.",
    )
    return f"{value}::TIMESTAMPTZ"


def _calendar_time(sheet: Sheet, column: str, options: ReadOptions) -> str:
    pattern = options.time_format
    if pattern is None or pattern in TIME_UNITS:
        return f"as_time({column}, {_has_day_first(sheet, column)})"
    advice = f"Give a pattern such as '%d/%m/%Y %H:%M', or one of {', '.join(TIME_UNITS)}."
    if "%" not in pattern:
        raise InputError(f"--time-format {pattern!r} has no % field. {advice}")
    try:
        sheet.db.sql(f"SELECT try_strptime('', {literal(pattern)})").fetchall()
    except duckdb.Error as error:
        raise InputError(f"--time-format: {first_line(error)} {advice}") from error
    exact = f"by_pattern({column}, {literal(pattern)})"
    # The pattern's order of day and month also holds for the cells that it does not fit.
    order = re.match("%-?([dm])", pattern)
    day_first = order[1] == "d" if order else _has_day_first(sheet, column, f"{exact} IS NULL")
    return f"coalesce({exact}, as_time({column}, {day_first}))"


def _has_day_first(sheet: Sheet, column: str, rows: str = "true") -> bool:
    first, second = f"date_part_at({column}, 1)", f"date_part_at({column}, 2)"
    ((day_first, month_first, differ),) = sheet.db.sql(f"""SELECT
        bool_or({first} > 12), bool_or({second} > 12), bool_or({first} != {second})
        FROM (SELECT DISTINCT left({column}, 10) AS {column} FROM {sheet.table}
            WHERE may_lead_with_day({column}) AND {rows})""").fetchall()
    if day_first and month_first:
        problem = "has the month first, but other rows have the day first. Write them one way."
        sheet.refuse(column, f"{second} > 12", problem)
    if differ and not day_first and not month_first:
        sheet.refuse(
            column,
            f"{first} != {second}",
            "could have the day or the month first. "
            "Pass --time-format '%d/%m/%Y' or --time-format '%m/%d/%Y'.",
        )
    if month_first is False:  # It is None if no cell is in doubt.
        _refuse_if_year_may_lead(sheet, column, rows)
    return bool(day_first)


def _refuse_if_year_may_lead(sheet: Sheet, column: str, rows: str) -> None:
    """24/02/04 is settled by first parts that pass this year, and vary more than the last do."""
    ((is_in_doubt,),) = sheet.db.sql(f"""SELECT bool_and(day NOT NULL) AND (
            max(year(day)) <= year(now())
            OR max(year(day)) - min(year(day)) <= max(day(day)) - min(day(day)))
        FROM (SELECT with_year_first(cell) AS day
            FROM (SELECT DISTINCT left({column}, 10) AS cell FROM {sheet.table}
                WHERE may_lead_with_day({column}) AND {rows})
            WHERE date_part_at(cell, 1) NOT NULL)""").fetchall()
    if is_in_doubt:
        sheet.refuse(
            column,
            f"with_year_first({column}) NOT NULL AND {rows}",
            "could have the year first or last. Pass the whole pattern, such as "
            "--time-format '%y/%m/%d %H:%M' or --time-format '%d/%m/%y'.",
        )
