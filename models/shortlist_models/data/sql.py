"""Users' words as parts of DuckDB's SQL."""

import glob
import re
from pathlib import Path

import duckdb

_QUOTED = r"""("[^"]*"|'[^']*')"""


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def exactly(path: Path) -> str:
    """DuckDB would read `log[1].csv` as a pattern."""
    return literal(glob.escape(str(path.resolve())))


def mentions(sql: str, column: str) -> bool:
    outside_strings = re.sub(r"""("[^"]*")|'[^']*'""", r"\1", sql)
    word = rf"(?i)(?<![\w.]){re.escape(column)}(?!\w|\.\w)"
    return bool(column and re.search(word, outside_strings))


def with_dotted_names_quoted(sql: str, columns: list[str]) -> str:
    """To SQL, `geo.country` would be a column of the table `geo`."""
    dotted = {column.casefold() for column in columns if "." in column}

    def quoted(word: re.Match[str]) -> str:
        return identifier(word[0]) if word[0].casefold() in dotted else word[0]

    return re.sub(rf"{_QUOTED}|[\w.]+", quoted, sql)


def first_line(error: duckdb.Error) -> str:
    """DuckDB goes on to quote our SQL, which would not help."""
    return str(error).splitlines()[0].partition("Error: ")[2].strip().rstrip(".!") + "."
