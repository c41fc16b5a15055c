"""What the text of a column means. Each function studies the whole column and returns SQL."""

import re
from pathlib import Path

import duckdb

from shortlist_index.errors import InputError
from shortlist_models.data.files import literal
from shortlist_models.data.names import plain
from shortlist_models.data.options import ReadOptions
from shortlist_models.data.sheet import Sheet, first_line

MACROS = Path(__file__).with_name("values.sql")
TIME_UNITS = {"s": 1e6, "ms": 1e3, "us": 1, "ns": 1e-3, "excel": 86_400e6}
"""Microseconds in each."""
EXCEL_DAYS_TO_1970 = 25_569
PROSE = re.compile("title|name|description")
"""Columns in which `|` is punctuation."""


def typed(sheet: Sheet, column: str, options: ReadOptions) -> str:
    """Choose among boolean, number, time, list and text. A stray value is an error."""
    title = sheet.titles[column]
    if plain(title) in map(plain, options.text_cols):
        return column
    sheet.db.execute(f"""CREATE OR REPLACE TABLE cells AS
        SELECT {column} AS cell, count(*) AS n, kind_of(cell) AS kind FROM {sheet.table}
        WHERE NOT means_missing(cell) AND NOT ({sheet.is_header_row}) IS TRUE GROUP BY cell""")
    kinds = sheet.db.sql("SELECT kind, sum(n), count(*) FROM cells GROUP BY 1").fetchall()
    rows = {kind: count for kind, count, _ in kinds}
    total, distinct = sum(rows.values()), sum(count for *_, count in kinds)
    ((is_flag, piped),) = sheet.db.sql("""SELECT bool_and(as_boolean(cell) NOT NULL),
        coalesce(sum(n) FILTER (contains(cell, '|')), 0) FROM cells""").fetchall()
    if is_flag and ("boolean" in rows or ("text" in rows and distinct > 1)):
        return f"as_boolean({column})"
    is_piped = piped and (10 * piped >= total or 2 * distinct <= total)
    if 2 * rows.get("list", 0) > total or (is_piped and not PROSE.search(plain(title))):
        return f"as_list({column})"
    if "code" in rows:
        return column
    for kind, fitting, fitting_distinct in kinds:
        has_few_strays = distinct - fitting_distinct <= 3 or fitting >= 0.99 * total
        if kind in ("boolean", "number", "time") and 2 * fitting > total and has_few_strays:
            sheet.refuse(
                column,
                f"{column} IN (SELECT cell FROM cells WHERE kind != '{kind}')",
                f"is not a {kind}, as the rest of the column is. "
                f"Fix or empty the cell, or pass --text-cols {title!r}.",
            )
            if kind == "time":
                return _time_attribute(sheet, column, options)
            value = number(sheet, column, options)
            (is_whole,) = sheet.select(f"bool_and({value} % 1 = 0 AND abs({value}) < 2^53)")
            return f"{value}::BIGINT" if is_whole else value
    return column


def number(sheet: Sheet, column: str, options: ReadOptions) -> str:
    """Settle the decimal mark. The SQL gives a double, or NULL for what is no number."""
    if options.decimal not in (None, ".", ","):
        raise InputError(f"--decimal is {options.decimal!r}, but must be '.' or ','.")
    point, comma = f"with_point({column})", f"with_comma({column})"
    only_point, only_comma, either, has_commas = sheet.db.sql(f"""SELECT
        bool_or({point} NOT NULL AND {comma} IS NULL), bool_or({comma} NOT NULL AND {point} IS NULL),
        bool_or({point} != {comma}), bool_or(contains({column}, ','))
        FROM (SELECT DISTINCT {column} FROM {sheet.table})""").fetchall()[0]
    if options.decimal is None and only_point == only_comma and either:  # noqa: SIM102
        if has_commas or sheet.has_semicolons:
            problem = "could have decimals or thousands. Pass --decimal '.' or --decimal ','."
            sheet.refuse(column, f"{point} != {comma}", problem)
    if not has_commas and not sheet.has_semicolons and options.decimal != ",":
        return f"coalesce(plain_number({column}), {point})"
    prefers_comma = options.decimal == "," if options.decimal else only_comma
    return f"coalesce({comma}, {point})" if prefers_comma else f"coalesce({point}, {comma})"


def event_time(sheet: Sheet, column: str, options: ReadOptions) -> str:
    """The SQL gives a timestamp in UTC, or NULL for what is no time."""
    if options.time_format in TIME_UNITS:
        start = EXCEL_DAYS_TO_1970 if options.time_format == "excel" else 0
        count = f"({number(sheet, column, options)} - {start})"
        return f"from_micros({count} * {TIME_UNITS[options.time_format]})"
    if options.time_format is None:
        # Days from 1982 to 2064. A row outside them usually comes first, and ends the search.
        other = f"""SELECT 1 FROM {sheet.table} WHERE {column} NOT NULL
            AND coalesce(try_cast(replace({column}, ',', '.') AS DOUBLE), 0) NOT BETWEEN 3e4 AND 6e4"""
        if not sheet.db.sql(f"{other} LIMIT 1").fetchall():
            problem = "could count days or seconds. Pass --time-format excel or --time-format s."
            sheet.refuse(column, f"{column} NOT NULL", problem)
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
    pattern = None if options.time_format in TIME_UNITS else options.time_format
    day, month = f"date_part_at({column}, 1)", f"date_part_at({column}, 2)"
    day_first, month_first, differ = sheet.select(
        f"bool_or({day} > 12), bool_or({month} > 12), bool_or({day} != {month})",
        f"may_lead_with_day({column})",
    )
    if day_first == month_first and differ:
        if order := re.search("%-?([dm])", pattern or ""):
            day_first = order[1] == "d"
        else:
            sheet.refuse(
                column,
                f"{month} > 12" if day_first else f"{day} != {month}",
                ("has the month first, but other rows the day. " if day_first else "")
                + ("" if day_first else "could have the day or the month first. ")
                + "Pass --time-format '%d/%m/%Y' or --time-format '%m/%d/%Y'.",
            )
    usual = f"as_time({column}, {bool(day_first)})"
    if pattern is None:
        return usual
    try:
        sheet.db.execute(f"SELECT try_strptime('', {literal(pattern)})")
        if "%" not in pattern:
            raise duckdb.InvalidInputException("Error: it has no % field")
    except duckdb.Error as error:
        raise InputError(
            f"--time-format {pattern!r} cannot be used: {first_line(error)} Give a pattern such "
            f"as '%d/%m/%Y %H:%M', or one of {', '.join(TIME_UNITS)}."
        ) from error
    return f"coalesce(by_pattern({column}, {literal(pattern)}), {usual})"
