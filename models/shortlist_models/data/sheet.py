"""Files loaded into one DuckDB table of trimmed text, whose rows can be traced to their lines."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb

from shortlist_index.errors import InputError
from shortlist_models.data.files import (
    DelimitedFile,
    File,
    TypedFile,
    identifier,
    literal,
    open_file,
)
from shortlist_models.data.names import Role

MAX_ID_BYTES = 512
ID_SAMPLE_ROWS = 10_000


class Sheet:
    """Rows keep their order, so `rowid` is a row's place in the files. An empty cell is NULL."""

    def __init__(self, db: duckdb.DuckDBPyConnection, scratch: Path, table: str) -> None:
        self.db = db
        self.table = table
        self.titles: dict[str, str] = {}
        """What the first file calls each of our columns."""
        self.rows = 0
        self._scratch = scratch
        self._files: list[tuple[int, File]] = []

    def open(self, path: Path, roles: Sequence[Role]) -> File:
        with _reading(str(path)):
            return open_file(self.db, path, roles, self._scratch)

    def append(self, file: File, titles: Mapping[str, str], ids: Sequence[str]) -> None:
        """Load the file's columns `titles.values()` as `titles.keys()`, of which some are ids."""
        if not self._files:
            self.titles = dict(titles)
            columns = ", ".join(f"{column} VARCHAR" for column in titles)
            self.db.execute(f"CREATE TABLE {self.table} ({columns})")
        with _reading(file.name):
            try:
                added = self._insert(file, titles, ids)
            except (duckdb.InvalidInputException, duckdb.ConversionException):
                if not isinstance(file, DelimitedFile):
                    raise
                file = file.tidied(self._scratch)
                added = self._insert(file, titles, ids)
        self._files.append((self.rows, file))
        self.rows += added

    def _insert(self, file: File, titles: Mapping[str, str], ids: Sequence[str]) -> int:
        cells = []
        for column, title in titles.items():
            cell = f"trimmed({file.cell(title)})"
            if column in ids and self._holds_floats(file, cell):
                # A large float has lost digits. In E notation, `check_ids` refuses it.
                is_single = isinstance(file, TypedFile) and file.type_of(title) == "FLOAT"
                cell = rf"""CASE WHEN try_cast({cell} AS DOUBLE) >= 2^{24 if is_single else 53}
                    THEN printf('%E', {cell}::DOUBLE) ELSE regexp_replace({cell}, '\.0$', '') END"""
            cells.append(f"{cell} AS {column}")
        insert = f"INSERT INTO {self.table} BY NAME SELECT {', '.join(cells)} FROM {file.scan}"
        return int(self.db.execute(insert).fetchall()[0][0])

    def _holds_floats(self, file: File, cell: str) -> bool:
        """pandas writes 17850 as 17850.0 throughout a column that has a gap."""
        sample = f"SELECT {cell} AS id FROM {file.scan} WHERE id NOT NULL LIMIT {ID_SAMPLE_ROWS}"
        query = rf"SELECT bool_and(regexp_full_match(id, '-?(0|[1-9]\d*)\.0')) FROM ({sample})"
        return bool(self.db.execute(query).fetchall()[0][0])

    def select(self, expressions: str, condition: str = "true") -> tuple[Any, ...]:
        """Return one row of aggregates."""
        query = f"SELECT {expressions} FROM {self.table} WHERE {condition}"
        return self.db.execute(query).fetchall()[0]

    @property
    def name(self) -> str:
        more = len(self._files) - 1
        return self._files[0][1].name + (f" (and {more} more)" if more else "")

    @property
    def is_empty_row(self) -> str:
        return f"coalesce({', '.join(self.titles)}) IS NULL"

    @property
    def is_header_row(self) -> str:
        """True where files were joined end to end, each with its header."""
        return " AND ".join(f"{name} = {literal(title)}" for name, title in self.titles.items())

    @property
    def delimited_files(self) -> list[DelimitedFile]:
        return [file for _, file in self._files if isinstance(file, DelimitedFile)]

    def refuse(self, column: str, condition: str, problem: str) -> None:
        """Raise for the first row that meets the SQL condition, if any does."""
        row, value = self.select(f"min(rowid), arg_min({column}, rowid)", condition)
        if row is not None:
            start, file = next(entry for entry in reversed(self._files) if entry[0] <= row)
            shown = "the cell" if value is None else repr(value[:60])
            raise InputError(
                f"{file.place(row - start)}, column {identifier(self.titles[column])}: "
                f"{shown} {problem}"
            )

    def check_ids(self, column: str) -> None:
        self.refuse(
            column,
            f"strlen({column}) > {MAX_ID_BYTES}",
            f"is too long for an id. Shorten it to {MAX_ID_BYTES} bytes.",
        )
        self.refuse(
            column,
            rf"""CASE WHEN contains({column}, '+')
                THEN regexp_full_match({column}, '\d([.,]\d+)?[Ee]\+\d\d') END""",
            "is an id that was rounded as a number, so its last digits are lost. "
            "Export the file again with that column as text.",
        )


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except duckdb.OutOfMemoryException:
        raise
    except duckdb.Error as error:
        cause = re.sub(r""" in file "[^"]*",?""", "", first_line(error))
        raise InputError(f"Cannot read {name}: {cause} Fix the file or export it again.") from error


def first_line(error: duckdb.Error) -> str:
    """DuckDB goes on to quote our SQL, which would not help."""
    return str(error).splitlines()[0].partition("Error: ")[2].strip().rstrip(".!") + "."
