"""Parquet, JSON and query results, whose nested fields are columns with dotted names."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import msgspec
from duckdb import DuckDBPyConnection
from duckdb.sqltypes import DuckDBPyType

from shortlist_index.errors import InputError
from shortlist_models.data.names import plain
from shortlist_models.data.sql import exactly, identifier, literal

Steps = tuple[str | None, ...]
"""The way to a value: the keys of objects, and None for each entry of a list."""

_MOST_KEYS = 1000
"""An object with more is keyed by data, such as ids, and stays one column."""
_LISTS = ("list", "array")


class Column(NamedTuple):
    """A field at any depth."""

    steps: Steps
    type: DuckDBPyType
    is_group: bool
    """Whether it holds other columns."""


@dataclass(frozen=True)
class TypedFile:
    """A table whose columns have types."""

    name: str
    db: DuckDBPyConnection
    rows: str
    """SQL for its rows, before any list is unnested."""
    columns: Mapping[str, Column]
    unnested: tuple[Steps, ...] = ()
    """The lists that give a row for each entry, outermost first."""

    @classmethod
    def of(cls, db: DuckDBPyConnection, name: str, rows: str, wanted: Iterable[str] = ()) -> Self:
        """A map or a text of JSON is opened up too, if a `wanted` name reaches into it."""
        table = db.sql(f"FROM {rows}")
        groups = groups_named(wanted, table.columns)
        for title, kind in zip(table.columns, table.types, strict=True):
            if title in groups and kind.id in ("map", "varchar"):
                quoted = identifier(title)
                value = f"to_json({quoted})" if kind.id == "map" else f"try_cast({quoted} AS JSON)"
                if isinstance(shape := _shape_of(db, value, rows), dict | list):
                    opened = f"try_cast({value} AS {_sql_type(shape)}) AS {quoted}"
                    rows = f"(SELECT * REPLACE ({opened}) FROM {rows})"
        table = db.sql(f"FROM {rows}")
        columns: dict[str, Column] = {}
        for title, kind in zip(table.columns, table.types, strict=True):
            for column in _columns((title,), kind):
                columns.setdefault(".".join(filter(None, column.steps)), column)
        return cls(name, db, rows, columns)

    @classmethod
    def of_json(cls, db: DuckDBPyConnection, name: str, path: Path, wanted: Iterable[str]) -> Self:
        """Values are read as text, because DuckDB's own guesses would round long numbers."""
        file = (
            f"{exactly(path)}, format='auto', compression='uncompressed', hive_partitioning=false"
        )
        shape = _shape_of(db, "json", f"read_json_objects({file})")
        if not isinstance(shape, dict) or not _usable(shape):
            raise InputError(f"{name} must hold one JSON object for each row, with named fields.")
        types = (f"{literal(key)}: {literal(_sql_type(s))}" for key, s in _usable(shape).items())
        rows = f"read_json({file}, records=true, columns={{{', '.join(types)}}})"
        return cls.of(db, name, rows, wanted)

    @property
    def header(self) -> list[str]:
        return [title for title, column in self.columns.items() if not column.is_group]

    @property
    def groups(self) -> list[str]:
        return [title for title, column in self.columns.items() if column.is_group]

    @property
    def scan(self) -> str:
        return self._unnesting(self.rows)

    lenient_scan = scan

    def with_entries_of(self, title: str) -> Self:
        """Give a row for each entry of the lists on the way to this column."""
        column = self.columns[title]
        if column.type.id in _LISTS:
            column = Column((*column.steps, None), _entry_type(column.type), is_group=False)
        ends = [end for end, step in enumerate(column.steps, 1) if step is None]
        unnested = tuple(column.steps[:end] for end in ends)
        return replace(self, columns={**self.columns, title: column}, unnested=unnested)

    def is_list(self, title: str) -> bool:
        steps, kind, _ = self.columns[title]
        return kind.id in _LISTS or None in self._start_of(steps)[1]

    def cell(self, title: str) -> str:
        """SQL for the column as text, so that one set of rules types every format.

        An object with an empty list stands in for its one entry. So Segment's `properties`
        describe a product, unless they have `products`.
        """
        steps, kind, _ = self.columns[title]
        text = _as_text(self._value(steps), kind, self.is_list(title))
        entry = self.unnested[-1] if self.unnested else ()
        if len(entry) > 2 and steps[: len(entry)] == entry and len(steps) > len(entry):
            beside = ".".join(filter(None, entry[:-2] + steps[len(entry) :]))
            if beside in self.columns:
                has_entries = f"len({self._value(entry[:-1])}) > 0"
                return f"CASE WHEN {has_entries} THEN {text} ELSE {self.cell(beside)} END"
        return text

    def place(self, row: int) -> str:
        if self.unnested:
            numbered = self._unnesting(f"(SELECT *, row_number() OVER () AS _row FROM {self.rows})")
            ((row,),) = self.db.sql(
                f"SELECT _row - 1 FROM {numbered} LIMIT 1 OFFSET {row}"
            ).fetchall()
        return f"{self.name}, row {row + 1}"

    def _unnesting(self, rows: str) -> str:
        """A row with an empty list stays, so that it is counted."""
        for depth, steps in enumerate(self.unnested):
            entries = self._value(steps[:-1])
            rows = f"""(SELECT *, unnest(CASE WHEN len({entries}) > 0 THEN {entries}[:]
                ELSE [NULL] END) AS _entry{depth} FROM {rows})"""
        return rows

    def _start_of(self, steps: Steps) -> tuple[str, Steps]:
        for depth, entry in reversed([*enumerate(self.unnested)]):
            if steps[: len(entry)] == entry:
                return f"_entry{depth}", steps[len(entry) :]
        return identifier(str(steps[0])), steps[1:]

    def _value(self, steps: Steps) -> str:
        return _reach(*self._start_of(steps))


def groups_named(wanted: Iterable[str], header: Sequence[str]) -> list[str]:
    """The columns that dotted names reach into."""
    names = {*map(plain, header)}
    starts = {plain(title.partition(".")[0]) for title in wanted if plain(title) not in names}
    return [title for title in header if plain(title) in starts]


def _columns(steps: Steps, kind: DuckDBPyType) -> Iterator[Column]:
    inner, inner_steps = kind, steps
    while inner.id in _LISTS:
        inner, inner_steps = _entry_type(inner), (*inner_steps, None)
    yield Column(steps, kind, is_group=inner.id == "struct")
    for key, child in inner.children if inner.id == "struct" else ():
        yield from _columns((*inner_steps, key), cast(DuckDBPyType, child))


def _entry_type(kind: DuckDBPyType) -> DuckDBPyType:
    return cast(DuckDBPyType, kind.children[0][1])


def _reach(value: str, steps: Steps) -> str:
    if not steps:
        return value
    if steps[0] is not None:
        return _reach(f"{value}[{literal(steps[0])}]", steps[1:])
    entry = f"_each{len(steps)}"
    values = f"list_transform({value}, lambda {entry}: {_reach(entry, steps[1:])})"
    return f"flatten({values})" if None in steps[1:] else values


def _as_text(value: str, kind: DuckDBPyType, is_list: bool) -> str:
    if is_list or kind.id in ("struct", "map"):
        return f"to_json({value})::VARCHAR"
    if kind.id in ("float", "double"):
        return f"nullif({value}, 'NaN')::VARCHAR"
    if str(kind) == "JSON":
        return f"({value} ->> '$')"
    return f"decode({value})" if kind.id == "blob" else f"{value}::VARCHAR"


def _shape_of(db: DuckDBPyConnection, value: str, rows: str) -> Any:
    """The keys and lists that all of the JSON values have between them."""
    shapes = db.execute(f"""FROM (SELECT DISTINCT json_structure({value}) AS shape FROM {rows})
        ORDER BY length(shape) DESC, shape""")
    merged: Any = "NULL"
    while batch := shapes.fetchmany(10_000):
        for (shape,) in batch:
            merged = merged if shape is None else _merged(merged, msgspec.json.decode(shape))
    return merged


def _merged(one: Any, other: Any) -> Any:
    if one == "NULL" or other == "NULL":
        return other if one == "NULL" else one
    if isinstance(one, dict) and isinstance(other, dict):
        one |= {key: _merged(one.get(key, "NULL"), shape) for key, shape in other.items()}
        return one
    if isinstance(one, list) and isinstance(other, list):
        return [_merged(one[0], other[0])]
    return "VARCHAR"


def _usable(shape: dict[str, Any]) -> dict[str, Any]:
    """To DuckDB, keys that differ only in case are one. The first of them is kept."""
    first = {key.lower(): key for key in reversed(shape)}
    return {key: value for key, value in shape.items() if key and first[key.lower()] == key}


def _sql_type(shape: Any) -> str:
    if isinstance(shape, list):
        entry = _sql_type(shape[0])
        return "JSON[]" if entry == "VARCHAR" else f"{entry}[]"  # Numbers stay numbers.
    if isinstance(shape, dict) and 0 < len(keys := _usable(shape)) <= _MOST_KEYS:
        return f"STRUCT({', '.join(f'{identifier(key)} {_sql_type(keys[key])}' for key in keys)})"
    return "VARCHAR"
