"""Reading a column of embeddings, which is a vector attribute."""

import shlex

from shortlist_index.arrays import LARGEST_VALUE
from shortlist_index.catalogue.values import NARROWEST_VECTOR, WIDEST_VECTOR
from shortlist_models.data.sheet import Sheet

_SAMPLED_CELLS = 100


def holds_vectors(sheet: Sheet, column: str) -> bool:
    """Whether most of the first cells are long lists of numbers, some of them with fractions."""
    ((share, has_fractions),) = sheet.db.sql(f"""SELECT
        avg(IF(cell LIKE '[%]' AND NOT contains(cell, '"'),
            list_count({_numbers("cell")}) >= {NARROWEST_VECTOR}, false)::INTEGER),
        bool_or(regexp_matches(cell, '\\d[.eE]'))
        FROM (SELECT {column} AS cell FROM {sheet.table}
            WHERE {_is_given(sheet, column)} LIMIT {_SAMPLED_CELLS})""").fetchall()
    return bool(has_fractions and share > 0.5)


def vectors(sheet: Sheet, column: str, width: int | None) -> str:
    """SQL for the column as vectors of that width, or else of its own commonest width."""
    title, is_given = sheet.titles[column].strip(), _is_given(sheet, column)
    numbers = _numbers(column)
    usable = f"list_count([1 FOR x IN numbers IF abs(x) <= {LARGEST_VALUE}])"
    sheet.db.execute(f"""CREATE OR REPLACE TABLE widths AS
        SELECT line, len(numbers) AS width, {usable} AS usable
        FROM (SELECT rowid AS line, {numbers} AS numbers FROM {sheet.table} WHERE {is_given})""")

    def refuse(condition: str, problem: str) -> None:
        sheet.refuse(column, f"rowid IN (SELECT line FROM widths WHERE {condition})", problem)

    as_list = f"If the column is no vector, pass --field-type {shlex.quote(f'{title}=list')}."
    refuse("usable < width", f"holds NaN, infinity or no number. Fix or empty it. {as_list}")
    refuse(f"width > {WIDEST_VECTOR}", f"is past the limit of {WIDEST_VECTOR:,} dimensions.")
    advice = f"To change the width on purpose, pass --vector-cols {shlex.quote(title)}."
    if not width:
        ((width,),) = sheet.db.sql("SELECT coalesce(mode(width), 1) FROM widths").fetchall()
        advice = f"Fix or empty it. {as_list}"
    refuse(
        f"width != {width}", f"does not have {width} numbers, as this field's vectors do. {advice}"
    )
    return f"IF({is_given}, {numbers}, NULL)::FLOAT[{width}]"


def _is_given(sheet: Sheet, column: str) -> str:
    is_missing = f"means_missing({column}) OR {column} = '[]' OR {sheet.is_header_row}"
    return f"({column} NOT NULL AND ({is_missing}) IS NOT TRUE)"


def _numbers(cell: str) -> str:
    """JSON, or numbers between spaces, commas or bars, as NumPy prints them. Others are NULL."""
    entries = f"string_split_regex(trim({cell}, '[] '), '[\\s,|]+')"
    return f"""IF({cell} LIKE '[%,%]', coalesce(try_cast({cell} AS FLOAT[]), [NULL]),
        try_cast({entries} AS FLOAT[]))"""
