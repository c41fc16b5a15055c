"""The start of a log, which shows what its other columns hold."""

import re
from collections.abc import Sequence

from shortlist_models.data.event_weights import is_usual
from shortlist_models.data.files import File
from shortlist_models.data.names import plain
from shortlist_models.data.sheet import Sheet, reading

SAMPLED_ROWS = 200_000
MAX_TYPES = 256
_MIN_REPEATS = 5
_TITLE = re.compile("(line)?(item|product)?(title|description)|(line)?(item|product)name")


class Sample:
    """Some columns of the first rows of a file."""

    def __init__(self, sheet: Sheet, file: File, user: str, item: str, titles: Sequence[str]):
        self._db = sheet.db
        self._column = {title: f"c{index}" for index, title in enumerate(titles)}
        cells = [f"trimmed({file.cell(title)})" for title in (user, item, *titles)]
        with reading(file.name):
            self._db.execute(f"""CREATE OR REPLACE TABLE sampled AS FROM (
                SELECT {", ".join(cells)} FROM {file.lenient_scan} LIMIT {SAMPLED_ROWS}
            ) _(user, item, {", ".join(self._column.values())})""")

    def preset_shares(self, titles: Sequence[str], status: str | None) -> dict[str, float]:
        """The share of each column's rows that hold a usual event type. Free text has none.

        In the `status` column, `cancelled` and the like have a meaning already, and do not count.
        """
        shares = {}
        for title in titles:
            counts = self._db.sql(f"""SELECT lower({self._column[title]}) AS cell, count(*)
                FROM sampled WHERE item NOT NULL AND NOT ({title == status} AND is_void(cell))
                GROUP BY ALL LIMIT {MAX_TYPES + 1}""").fetchall()
            usual = sum(count for cell, count in counts if cell and is_usual(cell))
            total = sum(count for _, count in counts)
            shares[title] = usual / total if 0 < len(counts) <= MAX_TYPES else 0
        return shares

    def following_the_item(self, titles: Sequence[str]) -> list[str]:
        """The columns whose value the item mostly decides.

        On such a column, an item's other users agree with its commonest value, in over half of the
        cases that the column's own commonest value would miss. A user counts once for an item, or
        a regular customer's address would seem to follow it.
        """
        self._db.execute("""CREATE OR REPLACE TABLE sampled_pairs AS FROM sampled WHERE rowid IN (
            SELECT min(rowid) FROM sampled WHERE item NOT NULL GROUP BY user, item)""")
        return [title for title in titles if self._follows_the_item(title)]

    def _follows_the_item(self, title: str) -> bool:
        column = self._column[title]
        ((repeats, agreeing, chance),) = self._db.sql(f"""
            WITH counts AS (SELECT item, {column} AS cell, count(*) AS n FROM sampled_pairs
                WHERE {column} NOT NULL GROUP BY ALL)
            SELECT sum(total - 1), sum(most - 1), (SELECT max(n) / sum(n)
                FROM (SELECT sum(n) AS n FROM counts GROUP BY cell))
            FROM (SELECT sum(n) AS total, max(n) AS most FROM counts GROUP BY item)""").fetchall()
        if repeats is None:
            return False
        if _TITLE.fullmatch(plain(title.rpartition(".")[2])):
            return bool(2 * agreeing >= repeats)
        return bool(repeats >= _MIN_REPEATS and agreeing / repeats > (1 + chance) / 2)
