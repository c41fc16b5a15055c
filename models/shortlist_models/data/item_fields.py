"""Item attributes from a log that comes with no items file."""

import re
from collections.abc import Sequence

from shortlist_models.data.files import File
from shortlist_models.data.names import plain
from shortlist_models.data.sheet import Sheet, reading

STUDIED_ROWS = 200_000
_MIN_REPEATS = 5
_TITLE = re.compile("(item|product)?(title|description)|(item|product)name")
_PRICE = re.compile("price")


def following_the_item(
    sheet: Sheet, file: File, user: str, item: str, candidates: Sequence[str]
) -> list[str]:
    """The columns whose value the item mostly decides, as the start of the file shows.

    On such a column, an item's other users agree with its commonest value, in over half of the
    cases that the column's own commonest value would miss. A user counts once for an item, or a
    regular customer's address would seem to follow it.
    """
    if not candidates:
        return []
    cells = [f"trimmed({file.cell(title)})" for title in (user, item, *candidates)]
    columns = [f"c{index}" for index in range(len(candidates))]
    with reading(file.name):
        sheet.db.execute(f"""CREATE OR REPLACE TABLE studied AS
            SELECT DISTINCT ON (user, item) * FROM (
                SELECT {", ".join(cells)} FROM {file.lenient_scan} LIMIT {STUDIED_ROWS}
            ) _(user, item, {", ".join(columns)})""")
    found = []
    for column, title in zip(columns, candidates, strict=True):
        ((repeats, agreeing, chance),) = sheet.db.sql(f"""
            WITH counts AS (SELECT item, {column} AS cell, count(*) AS n FROM studied
                WHERE {column} NOT NULL GROUP BY ALL)
            SELECT sum(total - 1), sum(most - 1), (SELECT max(n) / sum(n)
                FROM (SELECT sum(n) AS n FROM counts GROUP BY cell))
            FROM (SELECT sum(n) AS total, max(n) AS most FROM counts GROUP BY item)""").fetchall()
        if repeats is None:
            continue
        if _TITLE.fullmatch(plain(title)):
            follows = 2 * agreeing >= repeats
        else:
            follows = repeats >= _MIN_REPEATS and agreeing / repeats > (1 + chance) / 2
        if follows:
            found.append(title)
    return found


def chosen_cells(column: str, title: str, is_text: bool, order: str) -> str:
    """SQL for each item's cell of `kept`: the commonest text, or the latest of anything else."""
    if is_text:  # The latest is often a stock note, such as "damaged".
        return f"""SELECT item, arg_max({column}, (n, latest)) AS {column} FROM (
            SELECT item, {column}, count(*) AS n, max({order}) AS latest FROM kept GROUP BY ALL
        ) GROUP BY item"""
    if _PRICE.search(plain(title)):  # Stock corrections and gifts are booked at no price.
        order = f"(count_in({column}) IS DISTINCT FROM 0, {order})"
    return f"SELECT item, arg_max({column}, {order}) AS {column} FROM kept GROUP BY item"
