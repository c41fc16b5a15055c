"""Files loaded into one DuckDB table of trimmed text, whose rows can be traced to their lines."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import duckdb

from shortlist_index.errors import InputError
from shortlist_index.limits import MAX_ID_BYTES
from shortlist_models.data.delimited_file import DelimitedFile
from shortlist_models.data.files import File, open_file
from shortlist_models.data.names import Role
from shortlist_models.data.options import ReadOptions
from shortlist_models.data.sources import Source
from shortlist_models.data.sql import first_line, identifier, literal
from shortlist_models.data.typed_file import TypedFile

_ROWS_SEARCHED_FOR_JSON = 10_000
_TITLES_THAT_MAKE_A_HEADER = 20
"""Every column's queries hold the test, so with all titles the work would grow as their square."""


class _Part(NamedTuple):
    """One file's rows in a Sheet."""

    file: File
    titles: Mapping[str, str]
    rows: range


class Sheet:
    """A staging table of text. `rowid` is a row's place in the files, and an empty cell is NULL."""

    def __init__(
        self, db: duckdb.DuckDBPyConnection, scratch: Path, table: str, options: ReadOptions
    ) -> None:
        self.db, self.options = db, options
        self.table = table
        self.titles: dict[str, str] = {}
        """What the first file calls each of our columns."""
        self.optional: Collection[str] = ()
        """The columns that some of the files may lack."""
        self.comma_lists: Collection[str] = ()
        """The plain names of the columns that the file's layout says are lists with commas."""
        self.rows = 0
        self._scratch = scratch
        self._distinct: set[str] = set()
        self._parts: list[_Part] = []

    def open(self, source: Source, roles: Sequence[Role]) -> File:
        with reading(source.name):
            return open_file(self.db, source, roles, self.options, self._scratch)

    def append(self, file: File, titles: Mapping[str, str]) -> None:
        """Load the file's columns `titles.values()` as `titles.keys()`."""
        if not self._parts:
            self.titles = dict(titles)
            columns = ", ".join(f"{column} VARCHAR" for column in titles)
            self.db.execute(f"CREATE TABLE {self.table} ({columns})")
        for column in sorted(titles.keys() - self.titles.keys()):
            self.titles[column] = titles[column]
            self.db.execute(f"ALTER TABLE {self.table} ADD COLUMN {column} VARCHAR")
        with reading(file.name):
            try:
                added = self._insert(file, titles)
            except (duckdb.InvalidInputException, duckdb.ConversionException):
                if not isinstance(file, DelimitedFile):
                    raise
                tidied = file.tidied(self._scratch)
                added = self._insert(tidied, titles)
                file.check_quotes(0)
                file = tidied
            if isinstance(file, DelimitedFile):
                file.check_quotes(added)
        self._parts.append(_Part(file, titles, range(self.rows, self.rows + added)))
        self.rows += added

    def _insert(self, file: File, titles: Mapping[str, str]) -> int:
        cells = [f"trimmed({file.cell(title)}) AS {column}" for column, title in titles.items()]
        insert = f"INSERT INTO {self.table} BY NAME SELECT {', '.join(cells)} FROM {file.scan}"
        return int(self.db.execute(insert).fetchall()[0][0])

    def rewrite(self, column: str, value: str) -> None:
        """An UPDATE would hold every changed row in memory."""
        self._distinct.discard(column)
        self.db.execute(f"""CREATE OR REPLACE TABLE {self.table} AS
            SELECT * REPLACE ({value} AS {column}) FROM {self.table} ORDER BY rowid""")

    def rewrite_by_group(self, key: str, values: Mapping[str, str]) -> None:
        """Rewrite the rows that have a key. The SQL's window `whole` is all rows with that key."""
        self._distinct -= values.keys()
        is_left = f"{key} IS NULL OR {self.is_header_row}"
        replaced = [
            f"CASE WHEN {is_left} THEN {column} ELSE {value} END AS {column}"
            for column, value in {key: key, **values}.items()
        ]
        self.db.execute(f"""CREATE OR REPLACE TABLE {self.table} AS
            SELECT * REPLACE ({", ".join(replaced)}) FROM {self.table}
            WINDOW whole AS (PARTITION BY {key} ORDER BY rowid
                ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING)
            ORDER BY rowid""")

    def count_in_files(self, condition: Callable[[File], str | None]) -> int:
        """Count rows by a test on any of their cells, loaded or not. None passes over a file."""
        count = 0
        for file in self.files:
            if test := condition(file):
                with reading(file.name):
                    query = f"SELECT count(*) FROM {file.scan} WHERE {test}"
                    count += self.db.execute(query).fetchall()[0][0]
        return count

    def select(self, expressions: str, condition: str = "true") -> tuple[Any, ...]:
        """Return one row of aggregates."""
        query = f"SELECT {expressions} FROM {self.table} WHERE {condition}"
        return self.db.execute(query).fetchall()[0]

    @property
    def name(self) -> str:
        more = len(self._parts) - 1
        return self._parts[0].file.name + (f" (and {more} more)" if more else "")

    @property
    def is_empty_row(self) -> str:
        return f"coalesce({', '.join(self.titles)}) IS NULL"

    @property
    def is_header_row(self) -> str:
        """True where files were joined end to end, each with its header."""
        if any(isinstance(file, DelimitedFile) and not file.has_header for file in self.files):
            return "false"
        titles = {name: title for name, title in self.titles.items() if name not in self.optional}
        tests = [f"{name} = {literal(title)}" for name, title in titles.items()]
        return " AND ".join(tests[:_TITLES_THAT_MAKE_A_HEADER])

    @property
    def files(self) -> list[File]:
        return [part.file for part in self._parts]

    def titles_of(self, *columns: str) -> list[str]:
        """All that the files call these columns."""
        titles = (part.titles.get(column) for column in columns for part in self._parts)
        return [*dict.fromkeys(filter(None, titles))]

    @property
    def first_rows(self) -> list[int]:
        """Where each file starts."""
        return [part.rows.start for part in self._parts]

    def refuse(self, column: str, condition: str, problem: str) -> None:
        """Raise for the first row that meets the SQL condition, if any does."""
        row, value = self.select(f"min(rowid), arg_min({column}, rowid)", condition)
        if row is not None:
            file, titles, rows = next(part for part in self._parts if row in part.rows)
            shown = "the cell" if value is None else repr(value[:60])
            raise InputError(
                f"{file.place(row - rows.start)}, column {identifier(titles[column])}: "
                f"{shown} {problem}"
            )

    def distinct(self, column: str) -> str:
        """The name of a table of the column's values, which is made once."""
        if column not in self._distinct:
            self._distinct.add(column)
            self.db.execute(f"""CREATE OR REPLACE TABLE {self.table}_{column} AS
                SELECT DISTINCT {column} FROM {self.table}""")
        return f"{self.table}_{column}"

    def settle_ids(self, column: str, repeat_often: bool = False) -> None:
        """Undo what pandas does to ids, and refuse those that are damaged for good."""
        self.refuse(
            column,
            f"rowid < {_ROWS_SEARCHED_FOR_JSON} AND is_nested({column})",
            "is an object or a list, not an id. If it is JSON with fields, name one with a dotted "
            "name, as in items.item_id. Otherwise, export a row for each id.",
        )
        # A cheap test comes first, so that a sound column is passed over just once.
        ids = self.distinct(column) if repeat_often else self.table
        damaged = f"FROM {ids} WHERE may_be_damaged({column}, {MAX_ID_BYTES}) LIMIT 1"
        if not self.db.sql(damaged).fetchall():
            return
        if cases := " ".join(
            filter(None, (self._as_integers(part, column) for part in self._parts))
        ):
            self.rewrite(column, f"CASE {cases} ELSE {column} END")
        self.refuse(
            column,
            f"strlen({column}) > {MAX_ID_BYTES}",
            f"is too long for an id. Shorten it to {MAX_ID_BYTES} bytes.",
        )
        self.refuse(
            column,
            f"is_rounded({column})",
            "is an id that was rounded as a number, so its last digits are lost. "
            "Export the file again with that column as text.",
        )

    def _as_integers(self, part: _Part, column: str) -> str | None:
        """pandas writes 17850 as 17850.0 in a column, or just a chunk of one, that has a gap."""
        file, titles, rows = part
        in_file = f"rowid >= {rows.start} AND rowid < {rows.stop}"
        (are_floats,) = self.select(
            f"bool_or(contains({column}, '.0')) AND bool_and(is_whole_number({column}))",
            f"{in_file} AND {column} != {literal(titles[column])}",
        )
        is_single = isinstance(file, TypedFile) and file.columns[titles[column]].type.id == "float"
        whole = f"without_point_zero({column}, {24 if is_single else 53})"
        return f"WHEN {in_file} THEN {whole}" if are_floats else None


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except duckdb.OutOfMemoryException:
        raise
    except duckdb.Error as error:
        cause = re.sub(r""" in file "[^"]*",?""", "", first_line(error))
        raise InputError(f"Cannot read {name}: {cause} Fix the file or export it again.") from error
